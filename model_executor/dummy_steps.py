"""Steps that warm up kernels and reach peak memory before any request exists.

They use the padding row, whose pages are all the padding page, so they leave no trace.
"""

from collections.abc import Iterator

from scheduler.config import SchedulerConfig
from scheduler.requests import LogprobQuery
from scheduler.step_plan import PADDING_ROW, PrefillChunk, StepPlan


def dummy_step(limits: SchedulerConfig, tokens: int, decodes: int, prefix: int = 0) -> StepPlan:
    """`decodes` decoding rows, and chunks for the rest. No sequence exceeds the context."""
    plan = StepPlan(decode_rows=[PADDING_ROW] * decodes, logprobs={0: LogprobQuery(1, (0,))})
    for done in range(decodes, tokens, limits.context_length):
        length = min(tokens - done, limits.context_length)
        start = min(prefix, limits.context_length - length)
        plan.chunks.append(PrefillChunk(PADDING_ROW, start, [0] * length, samples=True))
    return plan


def warm_up_steps(limits: SchedulerConfig, prefix: int) -> Iterator[StepPlan]:
    """The largest step, then halved sizes down to one token, which meets every kernel variant."""
    tokens = limits.max_step_tokens
    while tokens:
        decodes = min(limits.max_running_requests - 1, tokens // 2)
        yield dummy_step(limits, tokens, decodes, prefix)
        tokens, prefix = tokens // 2, 0
