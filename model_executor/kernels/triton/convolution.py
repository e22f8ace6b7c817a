"""A short causal convolution. It reads only per-token arrays, so a CUDA graph can hold it."""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.interface import SlotTokens
from model_executor.kernels.triton.launching import await_inputs, launch_options
from scheduler import step_plan

NO_SNAPSHOT = tl.constexpr(step_plan.NO_SNAPSHOT)
PADDING_PAGE = tl.constexpr(step_plan.PADDING_PAGE)
# A tile's tokens share their loads of the weights, and find each other's inputs in L1.
TILE_TOKENS, TILE_CHANNELS = tl.constexpr(16), tl.constexpr(256)


@triton.jit
def _own_tile():
    """The program's tokens, [TILE_TOKENS, 1], and channels, [1, TILE_CHANNELS]."""
    tokens = tl.program_id(1).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    channels = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    return tokens[:, None], channels[None, :]


@triton.jit(do_not_specialize=["count"])
def _convolve(
    x_ptr, weight_ptr, state_ptr, request_indices_ptr, positions_ptr, snapshots_ptr, kv_slots_ptr,
    out_ptr, count,
    X_STRIDE: tl.constexpr, STATE_STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, RING: tl.constexpr, ACTIVATES: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """Convolve one tile. Each tap comes from the batch, or else from `state`.

    A batch of one tile also has its inputs kept, since no other program reads their places.
    """
    await_inputs()
    tokens, channels = _own_tile()
    present, inside = tokens < count, channels < CHANNELS
    slots = tl.load(request_indices_ptr + tokens, present, 0).to(tl.int64)
    positions = tl.load(positions_ptr + tokens, present, -1)
    total = tl.zeros([TILE_TOKENS, TILE_CHANNELS], tl.float32)
    for back in tl.static_range(TAPS):
        earlier = tl.load(request_indices_ptr + tokens - back, present & (tokens >= back), -1)
        place, exists = (positions - back) % RING, (positions >= back) & inside
        rows = tl.where(
            earlier == slots,
            x_ptr + (tokens - back) * X_STRIDE,
            state_ptr + (slots * RING + place) * STATE_STRIDE,
        )
        tap = tl.load(rows + channels, exists, 0.0)
        if back == 0 and not ACTIVATES:
            total += tap.to(tl.float32)
        weight = tl.load(weight_ptr + channels * TAPS + TAPS - 1 - back, inside)
        total += tap.to(tl.float32) * weight.to(tl.float32)
        if snapshots_ptr is not None and back < TAPS - 1:
            copies = tl.load(snapshots_ptr + tokens, present, NO_SNAPSHOT).to(tl.int64)
            targets = state_ptr + (copies * RING + place) * STATE_STRIDE + channels
            tl.store(targets, tap, exists & (copies != NO_SNAPSHOT))
    if ACTIVATES:
        total *= tl.sigmoid(total)
    tl.store(out_ptr + tokens * CHANNELS + channels, total, present & inside)
    if count <= TILE_TOKENS:
        tl.debug_barrier()
        _keep_tile(
            x_ptr, state_ptr, request_indices_ptr, positions_ptr, kv_slots_ptr, count,
            X_STRIDE, STATE_STRIDE, CHANNELS, RING, PAGE,
        )  # fmt: skip


@triton.jit
def _keep_tile(
    x_ptr, state_ptr, request_indices_ptr, positions_ptr, kv_slots_ptr, count,
    X_STRIDE: tl.constexpr, STATE_STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
    RING: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """Save each token's input in its request's ring, unless a later token takes its place."""
    tokens, channels = _own_tile()
    present = tokens < count
    slots = tl.load(request_indices_ptr + tokens, present, 0).to(tl.int64)
    later = tl.load(request_indices_ptr + tokens + RING, tokens + RING < count, -1)
    pages = tl.load(kv_slots_ptr + tokens, present, PADDING_PAGE * PAGE) // PAGE
    places = slots * RING + tl.load(positions_ptr + tokens, present, 0) % RING
    kept = (later != slots) & (pages != PADDING_PAGE) & (channels < CHANNELS)
    x = tl.load(x_ptr + tokens * X_STRIDE + channels, kept)
    tl.store(state_ptr + places * STATE_STRIDE + channels, x, kept)


@triton.jit(do_not_specialize=["count"])
def _keep_inputs(
    x_ptr, state_ptr, request_indices_ptr, positions_ptr, kv_slots_ptr, count,
    X_STRIDE: tl.constexpr, STATE_STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
    RING: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    await_inputs()
    _keep_tile(
        x_ptr, state_ptr, request_indices_ptr, positions_ptr, kv_slots_ptr, count,
        X_STRIDE, STATE_STRIDE, CHANNELS, RING, PAGE,
    )  # fmt: skip


def convolve(
    x: Tensor, weight: Tensor, state: Tensor, batch: SlotTokens, page_size: int, activates: bool
) -> Tensor:
    """The convolution of `x`, [tokens, channels], by `weight`, [channels, taps].

    The result is its SiLU if `activates`, and otherwise its sum with `x`. `state` is
    [state slots, ring, channels].
    """
    count, channels = x.shape
    ring, tokens = state.shape[1], batch.tokens
    out = x.new_empty(count, channels)
    _convolve[_grid(x)](
        x_ptr=x, weight_ptr=weight, state_ptr=state, request_indices_ptr=batch.request_indices,
        positions_ptr=tokens.positions, snapshots_ptr=batch.snapshots, kv_slots_ptr=tokens.kv_slots,
        out_ptr=out, count=count,
        X_STRIDE=x.stride(0), STATE_STRIDE=state.stride(1), CHANNELS=channels, TAPS=weight.shape[1],
        RING=ring, ACTIVATES=activates, PAGE=page_size, **launch_options(overlap=True),
    )  # fmt: skip
    # Saving is a second launch, since a request's first tiles read state that its last replaces.
    if count > TILE_TOKENS.value:
        keep_inputs(x, state, batch.request_indices, tokens.positions, tokens.kv_slots, page_size)
    return out


def keep_inputs(
    x: Tensor,
    state: Tensor,
    request_indices: Tensor,
    positions: Tensor,
    kv_slots: Tensor,
    page_size: int,
) -> None:
    count, channels = x.shape
    _keep_inputs[_grid(x)](
        x_ptr=x, state_ptr=state, request_indices_ptr=request_indices, positions_ptr=positions,
        kv_slots_ptr=kv_slots, count=count,
        X_STRIDE=x.stride(0), STATE_STRIDE=state.stride(1), CHANNELS=channels, RING=state.shape[1],
        PAGE=page_size, **launch_options(overlap=True),
    )  # fmt: skip


def _grid(x: Tensor) -> tuple[int, int]:
    return ceil_div(x.shape[1], TILE_CHANNELS.value), ceil_div(len(x), TILE_TOKENS.value)
