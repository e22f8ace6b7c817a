"""Compiles absorbed attention for an H100 as start-up's dry run does, with no GPU.

It prints each kernel's name and shared memory. Triton must not be interpreting.
"""

from contextlib import contextmanager

import torch
import triton
from triton.backends.compiler import GPUTarget

from model_executor.kernels.interface import HeadLayout, LayerCache, Query, QueryTiles
from model_executor.kernels.triton.absorbed_attention import plan_absorbed_attention
from model_executor.specs.block import PagedState


class NoDevice:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


@contextmanager
def launches():
    """Within it, each distinct launch is noted by its specialisation, and is not run."""
    wanted = {}

    def note(*, fn, compile, **_):
        wanted[compile["specialization_data"]] = fn.jit_function
        return True

    triton.runtime.driver.set_active(NoDevice())
    triton.knobs.runtime.jit_cache_hook = note
    yield wanted
    triton.knobs.runtime.jit_cache_hook = None


def run_steps(*steps):
    """Each step is (tiles, tokens in each)."""
    dtype = torch.bfloat16
    heads = HeadLayout(128, PagedState(1, 576, 0), dtype, 0.1, None, page_size=16, tail_dim=64)
    cache = LayerCache(torch.empty(4, 1, 16, 576, dtype=dtype), torch.empty(0))
    for count, width in steps:
        ints = torch.zeros(count * width + 2, dtype=torch.int32)[count % 2 :]
        tiles = QueryTiles(ints[: count + 1], width, ints, ints, ints.new_zeros(1, count))
        main = torch.empty(count * width, 128, 512, dtype=dtype)
        plan_absorbed_attention(tiles, heads)(Query(main, main[..., :64]), cache, main)


if __name__ == "__main__":
    with launches() as wanted:
        run_steps((1, 1), (16, 1), (67, 3), (2, 32))
    for specialization, function in wanted.items():
        kernel = function.preload(specialization)
        print(kernel.name, kernel.metadata.shared)
