"""A step's results on their way to the host. Only `wait` blocks."""

from collections.abc import Mapping
from itertools import islice

import torch
from torch import Tensor

from model_executor.upload import upload
from scheduler.requests import LogprobQuery, TokenLogprobs
from scheduler.step_plan import StepResult

# Logprobs are taken this many rows at a time, which bounds the copies of the logits.
LOGPROB_ROWS = 32


class PendingResult:
    def __init__(self, queries: Mapping[int, LogprobQuery]) -> None:
        self._queries = queries
        self._sampled: list[Tensor] = []
        self._logprobs: list[tuple[list[int], Tensor, Tensor, Tensor]] = []
        self._copied: torch.cuda.Event | None = None

    def add(self, sampled: Tensor, logits: Tensor) -> None:
        """Enqueue the copies of a forward's results, so that the next may overwrite them."""
        first = sum(map(len, self._sampled))
        self._sampled.append(_to_host(sampled))
        own = (index for index in self._queries if first <= index < first + len(sampled))
        while indices := list(islice(own, LOGPROB_ROWS)):
            by_row = {index - first: self._queries[index] for index in indices}
            self._logprobs.append((indices, *_enqueue_logprobs(sampled, logits, by_row)))
        if sampled.is_cuda:
            self._copied = torch.cuda.Event()
            self._copied.record()

    def wait(self) -> StepResult:
        if self._copied is not None:
            self._copied.synchronize()
        logprobs = {}
        for indices, *columns in self._logprobs:
            rows = zip(indices, *(column.tolist() for column in columns), strict=True)
            for index, (sampled, *requested), top, top_ids in rows:
                count, ids = self._queries[index].top, self._queries[index].token_ids
                logprobs[index] = TokenLogprobs(
                    sampled, top_ids[:count], top[:count], requested[: len(ids)]
                )
        return StepResult([i for part in self._sampled for i in part.tolist()], logprobs)


def _enqueue_logprobs(
    sampled: Tensor, logits: Tensor, queries: Mapping[int, LogprobQuery]
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's logprobs for its sampled and requested ids, its top logprobs, and their ids."""
    width = max(len(query.token_ids) for query in queries.values())
    padded = [i for query in queries.values() for i in (*query.token_ids, *[0] * width)[:width]]
    rows, requested = upload(logits.device, list(queries), padded)
    logprobs = logits.index_select(0, rows).log_softmax(dim=1)
    ids = torch.cat(
        [sampled.index_select(0, rows).clamp(min=0)[:, None], requested.view(len(rows), width)], 1
    )
    top = logprobs.topk(max(query.top for query in queries.values()))
    return _to_host(logprobs.gather(1, ids.long())), _to_host(top.values), _to_host(top.indices)


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)
