"""DeepSeek-V4's scores for its experts."""

import triton
import triton.language as tl
from torch import Tensor

from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.launching import await_inputs, launch_options


@triton.jit(do_not_specialize_on_alignment=["ids_ptr"])
def _score_experts(
    logits_ptr, ids_ptr, table_ptr,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = logits_ptr + token * EXPERTS + experts
    logits = tl.load(row, experts < EXPERTS, 0.0)
    small = tl.exp(-tl.abs(logits))
    # Adding 1 would round away most of a tiny term, so that takes the logarithm's series.
    log1p = tl.where(small < 2e-3, small * (1 - small / 2), tl.log(1 + small))
    scores = tl.sqrt(tl.maximum(logits, 0.0) + log1p)
    if table_ptr is not None:
        listed = tl.zeros([BLOCK], tl.float32)
        for choice in tl.static_range(CHOICES):
            expert = tl.load(table_ptr + tl.load(ids_ptr + token) * CHOICES + choice)
            listed += (experts == expert).to(tl.float32)
        scores *= listed
    tl.store(row, scores, experts < EXPERTS)


def score_experts(logits: Tensor, token_ids: Tensor, table: Tensor | None) -> None:
    tokens, experts = logits.shape
    _score_experts[(tokens,)](
        logits_ptr=logits, ids_ptr=token_ids, table_ptr=table,
        EXPERTS=experts, CHOICES=0 if table is None else table.shape[1], BLOCK=block_for(experts),
        num_warps=1, **launch_options(overlap=True),
    )  # fmt: skip
