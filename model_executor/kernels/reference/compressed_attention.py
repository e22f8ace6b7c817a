"""Attention to a window of tokens and to compressed entries, where a key is also its value."""

import torch
from torch import Tensor

from model_executor.kernels.compressed import Compressor, Entries, Recent, WindowHeads
from model_executor.kernels.fp8_matrix import E4M3, to_e4m3
from model_executor.kernels.reference.norm import rms_norm
from model_executor.kernels.reference.rope import rotate
from scheduler.step_plan import NO_SNAPSHOT, PADDING_PAGE


def _turned(x: Tensor, angles: Tensor, sign: int = 1) -> Tensor:
    """`x` is [tokens, heads, dim]. Its last channels turn in adjacent pairs."""
    cos, sin = angles.chunk(2, dim=-1)
    rest, last = x.float().tensor_split([-angles.shape[-1]], dim=-1)
    return torch.cat([rest, rotate(last, torch.cat([cos, sign * sin], -1), True)], dim=-1)


def _last_rows(recent: Recent, token: int, count: int) -> Tensor:
    """The rows of the `count` positions that end with the token's, but none before position 0."""
    rows, ring, request_indices, positions = recent
    request_index, position = request_indices[token], int(positions[token])
    backs = torch.arange(min(count, position + 1), device=rows.device).flip(0)
    tokens = (token - backs).clamp(min=0)
    in_step = (backs <= token) & (request_indices[tokens] == request_index)
    return rows[tokens].where(
        in_step[:, None], ring[request_index, (position - backs) % ring.shape[1]]
    )


def norm_and_turn(
    x: Tensor, positions: Tensor, cos_sin: Tensor, norm: Tensor | None, eps: float
) -> None:
    """Give the heads of `x`, [tokens, heads, dim], any RMS norm, and turn their last channels."""
    wide = x if norm is None else rms_norm(x.float(), norm, eps)
    x.copy_(_turned(wide, cos_sin.index_select(0, positions)))


def keep_recent(
    recent: Recent, kv_slots: Tensor, page_size: int, snapshots: Tensor | None, history: int
) -> None:
    """Save the step's rows in the ring, once nothing more will read it.

    A token with a snapshot slot saves there the last `history` rows, its own included.
    """
    rows, ring, request_indices, positions = recent
    length = ring.shape[1]
    for token, slot in enumerate([] if snapshots is None else snapshots.tolist()):
        if slot != NO_SNAPSHOT:
            last = _last_rows(recent, token, history)
            ring[slot, (positions[token] - torch.arange(len(last)).to(positions)) % length] = (
                last.flip(0)
            )
    index = torch.arange(len(rows), device=rows.device)
    overwritten = (index < len(rows) - length) & (request_indices == request_indices.roll(-length))
    keep = (kv_slots // page_size != PADDING_PAGE) & ~overwritten
    ring[request_indices[keep], positions[keep] % length] = rows[keep]


def compress(projected: Recent, kv_slots: Tensor, compressor: Compressor, entries: Tensor) -> None:
    """For each token that ends a group, store the group's row of `entries`, [entry slots, dim].

    A token's projection holds its values, and then their gates. Each channel of the entry is a mean
    of its group's values, weighted by a softmax of the gates. If groups overlap, that is over the
    previous group's first halves and its own second halves. FP8 entries are unscaled.
    """
    bias, norm, eps, cos_sin = compressor
    (ratio, width), dim = bias.shape, len(norm)
    for token, position in enumerate(projected.positions.tolist()):
        if (position + 1) % ratio:
            continue
        groups = (
            _last_rows(projected, token, ratio * width // dim).float().view(-1, ratio, 2, width)
        )
        values, gates = (
            torch.cat([part[:-1, :, :dim], part[-1:, :, -dim:]]).flatten(0, 1)
            for part in (groups[:, :, 0], groups[:, :, 1] + bias)
        )
        pooled = rms_norm((values * gates.softmax(0)).sum(0), norm, eps)
        entry = _turned(pooled[None, None], cos_sin[None, position + 1 - ratio]).flatten()
        entries[kv_slots[token] // ratio] = to_e4m3(entry) if entries.dtype == E4M3 else entry


def attend_compressed(
    query: Tensor, window: Recent, entries: Entries | None, heads: WindowHeads, out: Tensor
) -> None:
    """Fill `out` from `query`, both [tokens, heads, dim], with one softmax over all that each sees.

    The query is first normalised and turned, and the result is turned back.
    """
    dim, angles = query.shape[-1], heads.cos_sin.index_select(0, window.positions)
    for token, own in enumerate(query):
        keys = _last_rows(window, token, heads.window).float()
        if entries is not None:
            numbers, page = torch.arange(int(entries.counts[token])), entries.keys.shape[1]
            pages = entries.table[entries.rows[token], numbers // page]
            keys = torch.cat([keys, entries.keys[pages, numbers % page].float()])
        normed = rms_norm(own.float(), heads.sinks.new_ones(()), heads.eps)
        scores = _turned(normed[None], angles[None, token])[0] @ keys.T * dim**-0.5
        weights = torch.cat([scores, heads.sinks[:, None]], dim=1).softmax(1)[:, :-1]
        out[token] = _turned((weights @ keys)[None], angles[None, token], -1)[0]
