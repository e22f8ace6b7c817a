"""The figures of one load test, from its requests' outcomes."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from benchmark.clients import Result
from benchmark.settings import Settings
from benchmark.streaming import Outcome


class Percentiles(msgspec.Struct):
    p50: float
    p90: float
    p99: float


class Failures(msgspec.Struct):
    count: int
    example: str


class Summary(msgspec.Struct):
    """Tokens, rates and latencies are those of the completed requests."""

    requests: int
    completed: int
    failures: dict[str, Failures]  # By cause.
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    goodput_per_s: float | None  # None with no goal.
    first_token_ms: Percentiles | None
    inter_token_ms: Percentiles | None
    end_to_end_ms: Percentiles | None
    requests_without_usage: int
    busiest_client_cpu: float  # As a share of one core.


def summarize(results: Sequence[Result], settings: Settings) -> Summary:
    outcomes = [outcome for result in results for outcome in result.outcomes]
    seconds = max(each.ended for each in outcomes) - min(each.started for each in outcomes)
    completed = [each for each in outcomes if each.failure is None]
    answered = [each for each in completed if each.chunk_times]
    failures = [each.failure for each in outcomes if each.failure]
    examples = {failure.cause: failure.message for failure in failures}
    causes = Counter(failure.cause for failure in failures)
    prompt_tokens = sum(each.prompt_tokens for each in completed)
    output_tokens = sum(each.output_tokens for each in completed)
    goal = (settings.goal_first_token_ms, settings.goal_inter_token_ms, settings.goal_end_to_end_ms)
    return Summary(
        requests=len(outcomes),
        completed=len(completed),
        failures={cause: Failures(count, examples[cause]) for cause, count in causes.most_common()},
        seconds=seconds,
        prompt_tokens=prompt_tokens,
        cached_tokens=sum(each.cached_tokens for each in completed),
        output_tokens=output_tokens,
        requests_per_s=len(completed) / seconds,
        prompt_tokens_per_s=prompt_tokens / seconds,
        output_tokens_per_s=output_tokens / seconds,
        goodput_per_s=sum(_meets(each, goal) for each in answered) / seconds if any(goal) else None,
        first_token_ms=_percentiles([each.chunk_times[0] - each.started for each in answered]),
        inter_token_ms=_percentiles([gap for each in answered for gap in _token_gaps(each)]),
        end_to_end_ms=_percentiles([each.ended - each.started for each in completed]),
        requests_without_usage=sum(not each.has_usage for each in completed),
        busiest_client_cpu=max(result.cpu_seconds for result in results) / seconds,
    )


def _token_gaps(outcome: Outcome) -> list[float]:
    """The tokens of a chunk share the time since the chunk before."""
    tokens = np.array(outcome.chunk_tokens[1:], dtype=int)
    gaps: list[float] = np.repeat(np.diff(outcome.chunk_times) / tokens, tokens).tolist()
    return gaps


def _meets(outcome: Outcome, goal_ms: Sequence[float | None]) -> bool:
    first, last = outcome.chunk_times[0], outcome.chunk_times[-1]
    later_tokens = max(1, outcome.output_tokens - outcome.chunk_tokens[0])
    taken = first - outcome.started, (last - first) / later_tokens, outcome.ended - outcome.started
    return all(ms is None or s * 1000 <= ms for s, ms in zip(taken, goal_ms, strict=True))


def _percentiles(seconds: list[float]) -> Percentiles | None:
    return Percentiles(*(np.percentile(seconds, (50, 90, 99)) * 1000).tolist()) if seconds else None
