"""A step's results on their way to the host. Only `wait` blocks."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.planning.budget import COPIED_ROWS
from model_executor.state.routed_experts import RoutedExperts
from model_executor.upload import upload
from scheduler.requests import LogprobQuery, TokenLogprobs
from scheduler.step_plan import ExpertRead, StepResult


class _Logprobs(NamedTuple):
    """The logprobs of some rows of the logits, on their way to the host."""

    queries: Sequence[LogprobQuery]
    chosen: Tensor  # The row's own token, then the requested ones.
    top: Tensor
    top_ids: Tensor

    def unpack(self) -> Iterator[TokenLogprobs]:
        columns = (column.tolist() for column in (self.chosen, self.top, self.top_ids))
        for query, (own, *requested), top, top_ids in zip(self.queries, *columns, strict=True):
            count = query.top
            yield TokenLogprobs(
                own, top_ids[:count], top[:count], requested[: len(query.token_ids)]
            )


class PendingResult:
    def __init__(self, queries: Mapping[int, LogprobQuery]) -> None:
        self._queries = queries
        self._sampled: list[Tensor] = []
        self._logprobs: list[tuple[list[int], _Logprobs]] = []
        self._prompt_logprobs: list[_Logprobs] = []
        self._routed_experts: list[Tensor] = []
        self._copied: torch.cuda.Event | None = None

    def add(self, sampled: Tensor, logits: Tensor) -> None:
        """Enqueue the copies of a forward's results, so that the next may overwrite them."""
        first = sum(map(len, self._sampled))
        self._sampled.append(_to_host(sampled))
        own = (index for index in self._queries if first <= index < first + len(sampled))
        # The rows are copied twice, by the gather and by the softmax, so half as many go at once.
        while indices := list(islice(own, COPIED_ROWS // 2)):
            (rows,) = upload(logits.device, [index - first for index in indices])
            token_ids = sampled.index_select(0, rows).clamp(min=0)
            queries = [self._queries[index] for index in indices]
            logprobs = _enqueue_logprobs(token_ids, logits.index_select(0, rows), queries)
            self._logprobs.append((indices, logprobs))
        self._mark(sampled)

    def add_prompt(self, next_ids: Sequence[int], logits: Tensor, query: LogprobQuery) -> None:
        (token_ids,) = upload(logits.device, next_ids)
        self._prompt_logprobs.append(_enqueue_logprobs(token_ids, logits, [query] * len(next_ids)))
        self._mark(logits)

    def add_routed_experts(self, experts: RoutedExperts, reads: Sequence[ExpertRead]) -> None:
        self._routed_experts = experts.read(reads)
        self._mark(experts.ids)

    def wait(self) -> StepResult:
        if self._copied is not None:
            self._copied.synchronize()
        logprobs: dict[int, TokenLogprobs] = {}
        for indices, part in self._logprobs:
            logprobs.update(zip(indices, part.unpack(), strict=True))
        return StepResult(
            [i for part in self._sampled for i in part.tolist()],
            logprobs,
            [entry for part in self._prompt_logprobs for entry in part.unpack()],
            [part.numpy() for part in self._routed_experts],
        )

    def _mark(self, source: Tensor) -> None:
        if source.is_cuda:
            self._copied = torch.cuda.Event()
            self._copied.record()


def _enqueue_logprobs(
    token_ids: Tensor, logits: Tensor, queries: Sequence[LogprobQuery]
) -> _Logprobs:
    ids = token_ids[:, None]
    if width := max(len(query.token_ids) for query in queries):
        padded = [i for query in queries for i in (*query.token_ids, *[0] * width)[:width]]
        ids = torch.cat([ids, upload(logits.device, padded)[0].view(-1, width)], 1)
    logprobs = logits.log_softmax(dim=1)
    top = logprobs.topk(max(query.top for query in queries))
    return _Logprobs(queries, *map(_to_host, (logprobs.gather(1, ids.long()), *top)))


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)
