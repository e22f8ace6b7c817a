"""Capture plans, static buffers, and capture and replay of a callable.

`get_batch_sizes_to_capture` and `DecodeCudaGraphRunner.decode_graph_gather_requirements` are
public. Importing them does not import torch.
"""

from graph_runner.decode_runner import DecodeCudaGraphRunner
from graph_runner.plan import get_batch_sizes_to_capture

__all__ = ["DecodeCudaGraphRunner", "get_batch_sizes_to_capture"]
