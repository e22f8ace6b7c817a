"""DeepSeek-V4's scores for its experts, by which `Routing.prescored` then chooses."""

import torch
from torch import Tensor
from torch.nn.functional import softplus


def score_experts(logits: Tensor, token_ids: Tensor, table: Tensor | None) -> None:
    """Replace each of the float32 `logits`, [tokens, experts], with the root of its softplus.

    With a `table`, [vocabulary, choices], a score is multiplied by how often the token's row lists
    its expert. No other expert then has any weight, so the choice is the table's.
    """
    for row in logits:  # By row, since rounding depends on where a value lies in the tensor.
        row.copy_(softplus(row).sqrt())
    if table is not None:
        experts = torch.arange(logits.shape[1], device=logits.device)
        logits *= (table[token_ids, :, None] == experts).sum(1)
