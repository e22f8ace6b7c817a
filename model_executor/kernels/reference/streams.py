"""Residual streams: several hidden rows for each token, which every block mixes."""

import torch
from torch import Tensor

from model_executor.kernels.compressed import StreamGate
from model_executor.kernels.reference.norm import rms_norm


def mix_streams(branch: Tensor | None, streams: Tensor, mixing: Tensor, gate: StreamGate) -> Tensor:
    """End one block and begin the next. Returns the next one's normalised input, [rows, hidden].

    `streams` is [rows, streams, hidden], and `mixing` is float32 [rows, 1 + streams, streams]. With
    a `branch`, stream j first becomes the sum of it and the old streams, weighted by column j of
    `mixing`. `gate` then replaces `mixing`, unless it has rows only for reading.
    """
    count, eps = streams.shape[1], gate.eps
    if branch is not None:
        terms = torch.cat([branch[:, None], streams], dim=1).float()
        streams.copy_((mixing[..., None] * terms[:, :, None]).sum(1))
    flat = streams.flatten(1).float()
    logits = flat @ gate.matrix.T * torch.rsqrt(flat.square().mean(1, keepdim=True) + gate.norm_eps)
    reading = (logits[:, :count] * gate.scales[0] + gate.bias[:count]).sigmoid() + eps
    if len(gate.bias) > count:
        logits, bias = logits.unflatten(1, (-1, count)), gate.bias.view(-1, count)
        mixing[:, 0] = 2 * (logits[:, 1] * gate.scales[1] + bias[1]).sigmoid()
        pairs = (logits[:, 2:] * gate.scales[2] + bias[2:]).softmax(2) + eps
        for axis in [1, *[2, 1] * (gate.iterations - 1)]:
            pairs = pairs / (pairs.sum(axis, keepdim=True) + eps)
        mixing[:, 1:] = pairs
    collapsed = (reading[..., None] * streams).sum(1)
    return rms_norm(collapsed, gate.norm, gate.norm_eps).to(streams.dtype)
