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
    """Enqueues its copies at once, so the next step may overwrite `sampled` and `logits`."""

    def __init__(
        self, sampled: Tensor, logits: Tensor, queries: Mapping[int, LogprobQuery]
    ) -> None:
        self._sampled = _to_host(sampled)
        self._logprobs = []
        remaining = iter(queries.items())
        while some := dict(islice(remaining, LOGPROB_ROWS)):
            self._logprobs.append((some, *_enqueue_logprobs(sampled, logits, some)))
        self._copied = None
        if sampled.is_cuda:
            self._copied = torch.cuda.Event()
            self._copied.record()

    def wait(self) -> StepResult:
        if self._copied is not None:
            self._copied.synchronize()
        logprobs = {}
        for queries, *columns in self._logprobs:
            rows = zip(queries.items(), *(column.tolist() for column in columns), strict=True)
            for (index, query), (sampled, *requested), top, top_ids in rows:
                logprobs[index] = TokenLogprobs(
                    sampled,
                    top_ids[: query.top],
                    top[: query.top],
                    requested[: len(query.token_ids)],
                )
        return StepResult(self._sampled.tolist(), logprobs)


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
