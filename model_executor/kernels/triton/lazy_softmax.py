"""A running softmax for Hopper's kernels that seldom rescales its weighted sum.

The peak that is subtracted from the scores need not be their maximum, only near enough for the
weights to stay in range. So it rises only when a score passes it by far, and most blocks of keys
leave the sum as it is.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

HEADROOM = gl.constexpr(8.0)  # In base 2, so a weight is at most 256.
VALUES = gl.constexpr(64)  # A thread's share of a warpgroup's result of 128 columns.


def _rescaling_code(count: int) -> str:
    """Its operands are `count` results, sums and decays. Values 0 and 2 are of a thread's rows."""
    decays = 2 * count
    products = "".join(f"mul.f32 ${one}, ${one}, ${decays + one};" for one in range(count))
    return (
        f"{{ .reg .pred decayed; setp.neu.f32 decayed, ${decays}, 1.0;"
        f"setp.neu.or.f32 decayed, ${decays + 2}, 1.0, decayed;"
        "vote.sync.any.pred decayed, decayed, -1;"
        f"@!decayed bra.uni kept; {products} kept: }}"
    )


CODE = gl.constexpr(_rescaling_code(VALUES.value))
# Each result has the register of its sum, so that a skipped product costs nothing.
CONSTRAINTS = gl.constexpr(
    ",".join(["=f"] * VALUES.value + [*map(str, range(VALUES.value))] + ["f"] * VALUES.value)
)


@gluon.jit
def raise_peak(peak, block_peak):
    """Each row's peak after a block of keys, and the decay of what was summed before it."""
    new_peak = gl.where(block_peak > peak + HEADROOM, block_peak, peak)
    return new_peak, gl.exp2(peak - new_peak)


@gluon.jit
def rescale(weighted, decay):
    """Multiply a warpgroup's result, [64, columns], by `decay`, [64]. A warp skips if all are 1."""
    operands = [weighted, decay[:, None]]
    return gl.inline_asm_elementwise(CODE, CONSTRAINTS, operands, gl.float32, True, VALUES)
