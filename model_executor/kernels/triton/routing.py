"""Chooses each token's experts, and groups the tokens by expert without a sort."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executor.kernels.interface import ExpertWeights
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.launching import await_inputs, launch_options
from model_executor.specs.experts import Routing

INF = tl.constexpr(float("inf"))


class Routes(NamedTuple):
    """The routing of a batch. A pair is a token and one of its choices: token * top_k + choice."""

    weights: Tensor  # [tokens, top_k]. It is 0 for padding, and for another rank's expert.
    counts: Tensor | None  # [local experts]: each expert's pair count, if grouped by expert.
    # If grouped, [local experts, tokens]: each expert's pairs, in no fixed order. Otherwise
    # [tokens, top_k]: each pair's expert or -1, which needs no zeroed counts and no atomics.
    pairs: Tensor


@triton.jit
def _close_weak_groups(
    merit, experts, GROUP_SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, BEST_TWO: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
):  # fmt: skip
    """`merit`, [BLOCK_EXPERTS], with -inf for the experts outside the TOP_GROUPS best groups."""
    groups = tl.arange(0, BLOCK_GROUPS)
    member = (experts // GROUP_SIZE)[None, :] == groups[:, None]
    grouped = tl.where(member, merit[None, :], -INF)
    strength, best = tl.max(grouped, 1, return_indices=True)
    if BEST_TWO:
        strength += tl.max(tl.where(experts[None, :] == best[:, None], -INF, grouped), 1)
    ties = (strength[None, :] == strength[:, None]) & (groups[None, :] < groups[:, None])
    stronger = tl.sum(((strength[None, :] > strength[:, None]) | ties).to(tl.int32), 1)
    is_open = tl.max((member & (stronger < TOP_GROUPS)[:, None]).to(tl.int32), 0)
    return tl.where(is_open > 0, merit, -INF)


@triton.jit
def _record_choices(
    weights_ptr, counts_ptr, pairs_ptr, token, choices, local, weights, wanted,
    LOCAL_EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
):  # fmt: skip
    """Write a token's part of the `Routes`. `local` numbers its experts from this rank's first."""
    taken = wanted & (local >= 0) & (local < LOCAL_EXPERTS)
    pairs = token * TOP_K + choices
    tl.store(weights_ptr + pairs, tl.where(taken, weights, 0.0), choices < TOP_K)
    if counts_ptr is None:
        tl.store(pairs_ptr + pairs, tl.where(taken, local, -1), choices < TOP_K)
    else:
        place = tl.atomic_add(counts_ptr + local, 1, taken, sem="relaxed")
        tl.store(pairs_ptr + local * tl.num_programs(0) + place, pairs, taken)


@triton.jit
def is_taken(weights_ptr, token, TOP_K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Whether any of this rank's experts takes the token, by `Routes.weights`."""
    choices = tl.arange(0, BLOCK_K)
    weights = tl.load(weights_ptr + token * TOP_K + choices, choices < TOP_K, 0.0)
    return tl.max((weights != 0).to(tl.int32)) != 0


@triton.jit(do_not_specialize=["first_expert"])
def _route(
    logits_ptr, bias_ptr, is_real_ptr, weights_ptr, counts_ptr, pairs_ptr, first_expert, scale,
    EXPERTS: tl.constexpr, LOCAL_EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
    PRESCORED: tl.constexpr,
):  # fmt: skip
    """Route one token. `route` and `Routes` have the shapes."""
    await_inputs()
    token = tl.program_id(0)
    experts = tl.arange(0, BLOCK_EXPERTS)
    exists = experts < EXPERTS
    wanted = tl.where(tl.load(is_real_ptr + token) != 0, TOP_K, 0)
    logits = tl.load(logits_ptr + token * EXPERTS + experts, exists, -INF)
    if PRESCORED:
        scores = tl.where(exists, logits, 0.0)
    elif SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merit = scores
    if bias_ptr is not None:
        merit += tl.load(bias_ptr + experts, exists)
    # Replace NaNs: an expert with one could be chosen twice, which would overflow its pair list.
    merit = tl.where(exists, tl.where(merit == merit, merit, 0.0), -INF)
    if GROUPS > 1:
        merit = _close_weak_groups(
            merit, experts, EXPERTS // GROUPS, TOP_GROUPS, SIGMOID, BLOCK_GROUPS
        )

    choices = tl.arange(0, BLOCK_K)
    chosen = tl.full([BLOCK_K], -1, tl.int32)
    # Map the merits to integers of the same order, whose maximum a warp finds in one instruction.
    bits = merit.to(tl.int32, bitcast=True)
    order = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    for choice in tl.static_range(TOP_K):
        best = tl.min(tl.where(order == tl.max(order), experts, BLOCK_EXPERTS))
        chosen = tl.where(choices == choice, best, chosen)
        order = tl.where(experts == best, -0x7FFFFFFF, order)
    weights = tl.sum(tl.where(chosen[:, None] == experts[None, :], scores[None, :], 0.0), 1)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20

    _record_choices(
        weights_ptr, counts_ptr, pairs_ptr, token, choices, chosen - first_expert, weights * scale,
        choices < wanted, LOCAL_EXPERTS, TOP_K,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_expert"])
def _take_choices(
    ids_ptr, chosen_weights_ptr, weights_ptr, counts_ptr, pairs_ptr, first_expert,
    STRIDE: tl.constexpr, LOCAL_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Record one token's choices. `take_choices` and `Routes` have the shapes."""
    await_inputs()
    token, choices = tl.program_id(0), tl.arange(0, BLOCK_K)
    sources = token.to(tl.int64) * STRIDE + choices
    local = tl.load(ids_ptr + sources, choices < TOP_K, -1) - first_expert
    weights = tl.load(chosen_weights_ptr + sources, choices < TOP_K, 0.0)
    # Without this test, a row of zeros would choose one expert TOP_K times and overflow its list.
    _record_choices(
        weights_ptr, counts_ptr, pairs_ptr, token, choices, local, weights, weights != 0,
        LOCAL_EXPERTS, TOP_K,
    )  # fmt: skip


def _allocate(like: Tensor, top_k: int, local: int, grouped: bool) -> Routes:
    """`like` is float32 [tokens, ...]."""
    tokens = len(like)
    return Routes(
        like.new_empty(tokens, top_k),
        like.new_zeros(local, dtype=torch.int32) if grouped else None,
        like.new_empty((local, tokens) if grouped else (tokens, top_k), dtype=torch.int32),
    )


def _route_among(
    own: range,
    logits: Tensor,
    is_real: Tensor,
    routing: Routing,
    bias: Tensor | None,
    grouped: bool,
) -> Routes:
    tokens, count = logits.shape
    routes = _allocate(logits, routing.top_k, len(own), grouped)
    _route[(tokens,)](
        logits_ptr=logits, bias_ptr=bias, is_real_ptr=is_real,
        weights_ptr=routes.weights, counts_ptr=routes.counts, pairs_ptr=routes.pairs,
        first_expert=own.start, scale=routing.scale,
        EXPERTS=count, LOCAL_EXPERTS=len(own), TOP_K=routing.top_k, SIGMOID=routing.biased_sigmoid,
        NORMALIZE=routing.normalize, GROUPS=routing.groups, TOP_GROUPS=routing.top_groups,
        BLOCK_EXPERTS=block_for(count), BLOCK_K=block_for(routing.top_k),
        BLOCK_GROUPS=block_for(routing.groups), PRESCORED=routing.prescored,
        num_warps=1, **launch_options(overlap=True),
    )  # fmt: skip
    return routes


def route(
    logits: Tensor, is_real: Tensor, routing: Routing, experts: ExpertWeights, grouped: bool
) -> Routes:
    """Route by `logits`, float32 [tokens, experts]. `is_real`, [tokens], is 0 for padding."""
    own = range(experts.first, experts.first + experts.down.shape[0])
    return _route_among(own, logits, is_real, routing, experts.choice_bias, grouped)


def choose_experts(
    logits: Tensor, is_real: Tensor, routing: Routing, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each token's experts among all of the model's, or -1 for padding, and their weights."""
    routes = _route_among(range(logits.shape[1]), logits, is_real, routing, bias, grouped=False)
    return routes.pairs, routes.weights


def take_choices(ids: Tensor, weights: Tensor, experts: ExpertWeights, grouped: bool) -> Routes:
    """This rank's routes, from what `choose_experts` gave. Both [tokens, top_k] have one stride."""
    (tokens, top_k), local = ids.shape, experts.down.shape[0]
    routes = _allocate(weights, top_k, local, grouped)
    _take_choices[(tokens,)](
        ids_ptr=ids, chosen_weights_ptr=weights, weights_ptr=routes.weights,
        counts_ptr=routes.counts, pairs_ptr=routes.pairs, first_expert=experts.first,
        STRIDE=ids.stride(0), LOCAL_EXPERTS=local, TOP_K=top_k, BLOCK_K=block_for(top_k),
        num_warps=1, **launch_options(overlap=True),
    )  # fmt: skip
    return routes
