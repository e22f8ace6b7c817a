"""The options that every Triton launch takes, and programmatic dependent launch.

From compute capability 9.0, a kernel can start launching while the previous one is still running.
A kernel launched with `overlap=True` must call `await_inputs` before it touches any memory that an
earlier kernel may write or still read.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from model_executor.kernels.gpu import current_gpu


def launch_options(*, overlap: bool) -> dict[str, bool]:
    return {
        "launch_pdl": overlap and current_gpu().capability >= (9, 0),
        # Triton 3.10 stops fusing multiplies with adds by default, which would change rounding.
        "enable_fp_fusion": True,
    }


@triton.jit
def await_inputs():
    """Let the next kernel start launching, and wait until the previous one has finished."""
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(pointers, BYTES: tl.constexpr):
    """Start fetching BYTES from each pointer into L2. A hint may come before `await_inputs`."""
    if tl.target_info.cuda_capability_geq(9, 0):
        sizes = tl.full(pointers.shape, BYTES, tl.int32)
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
            "=r,l,r", [pointers.to(tl.int64), sizes], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
