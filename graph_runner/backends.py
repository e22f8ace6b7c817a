"""Ways to repeat a step: as a CUDA graph, or by calling it again."""

import gc
from collections.abc import Callable

import torch


class CudaGraphBackend:
    """Graphs share one memory pool, so replays must not overlap.

    Capture runs on the current stream, which must not be the default one.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        step()  # Compiling and lazy set-up cannot happen under capture.
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # A collection could free CUDA objects, which is illegal under capture.
        gc.disable()
        try:
            # NCCL's watchdog thread keeps polling events meanwhile.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            step()
            graph.capture_end()
        finally:
            gc.enable()
        return graph.replay


class StaticBackend:
    """Keeps the buckets, padding and static buffers but records nothing, so a CPU can test them."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        step()
        return step
