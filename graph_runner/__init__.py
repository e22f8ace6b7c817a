"""Capture plans, static buffers, and capture and replay of a callable.

The two names exported here are public. Importing them does not import torch.
"""

from graph_runner.decode_runner import DecodeCudaGraphRunner
from graph_runner.plan import get_batch_sizes_to_capture

__all__ = ["DecodeCudaGraphRunner", "get_batch_sizes_to_capture"]
