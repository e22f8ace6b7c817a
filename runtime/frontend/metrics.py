"""The Prometheus metrics of `/metrics`, under SGLang's names."""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, cast

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from model_executor.planning.config import ExecutorConfig
from runtime.frontend.generation import Generation
from runtime.messages import Ready

# Histogram bucket bounds in seconds, from a millisecond to 40 minutes, five to a decade.
BOUNDS = [round(s * 10.0**e, 4) for e in range(-3, 4) for s in (1, 1.5, 2.5, 4, 6)][:-2]
TOKEN_BOUNDS = [step * 10**power for power in range(1, 7) for step in (1, 2, 5)]
THROUGHPUT_SECONDS = 5
RECENT_PROMPTS = 256
FULL_POOL_USAGE = 0.9  # SGLang's `utilization` counts a pool as full at this share.
STAGE_LABELS = {
    "queue": "prefill_waiting",
    "prefill": "prefill_forward",
    "decode": "decode_forward",
}
Labels = dict[str, str]


class _Histogram:
    """A histogram cheap enough for every token. prometheus_client's locks and scans its bounds."""

    def __init__(self, bounds: Sequence[float] = BOUNDS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._total = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._total += value

    def add_to(self, family: HistogramMetricFamily, *label_values: str) -> None:
        bounds = [*map(str, map(float, self._bounds)), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        family.add_metric(label_values, buckets, self._total)


class HttpCounts:
    """Kept apart from `Metrics`, because HTTP requests arrive before the ranks are ready."""

    def __init__(self) -> None:
        self.requests = Counter[tuple[str, str]]()  # By route and method.
        self.responses = Counter[tuple[str, str, int]]()  # By route, method and status.


class _Recent:
    """One attention group's latest traffic."""

    def __init__(self) -> None:
        # Each recent prompt's cached tokens and length.
        self.prompts: deque[tuple[int, int]] = deque(maxlen=RECENT_PROMPTS)
        self._tokens: dict[int, int] = {}  # Output tokens in each whole second.

    def add_tokens(self, count: int, now: float) -> None:
        self._tokens[int(now)] = self._tokens.get(int(now), 0) + count
        if len(self._tokens) > THROUGHPUT_SECONDS + 1:
            del self._tokens[next(iter(self._tokens))]

    def throughput(self, now: float) -> float:
        start = int(now) - THROUGHPUT_SECONDS
        return sum(count for second, count in self._tokens.items() if second >= start) / (
            now - start
        )

    def hit_rate(self) -> float:
        return sum(cached for cached, _ in self.prompts) / (sum(n for _, n in self.prompts) or 1)


class Metrics:
    def __init__(
        self,
        model_name: str,
        config: ExecutorConfig,
        ready: Sequence[Ready],
        start_up_seconds: float,
    ) -> None:
        self._model_name = model_name
        self._topology = topology = config.topology
        self._limits = config.limits
        self._target_runners = [runner for runner in config.target_runners() if runner]
        self._free_gpu_gib = [one.free_gpu_bytes / 2**30 for one in ready[:: topology.attn_tp_size]]
        self._start_up_seconds = start_up_seconds
        self._first_token, self._between_tokens, self._whole = (_Histogram() for _ in range(3))
        self._queued = _Histogram()
        self._stages = {name: _Histogram() for name in STAGE_LABELS}
        self._prompts, self._uncached, self._outputs = (_Histogram(TOKEN_BOUNDS) for _ in range(3))
        self._recent = [_Recent() for _ in range(topology.group_count)]
        self._requests = self._aborted = self._prompt = self._cached = self._generated = 0

    def count_step(self, group: int, tokens: int, now: float) -> None:
        self._recent[group].add_tokens(tokens, now)

    def count_admission(self, generation: Generation, now: float) -> None:
        self._queued.observe(now - generation.job.started)

    def count_token(self, generation: Generation, now: float) -> None:
        """Record the token that was just added to `generation`."""
        if generation.last_token_at is None:
            self._first_token.observe(now - generation.job.started)
            cached, length = generation.cached_tokens, len(generation.request.prompt_ids)
            self._recent[generation.route.group].prompts.append((cached, length))
            self._cached += cached
            self._prompt += length
            self._prompts.observe(length)
            self._uncached.observe(length - cached)
        else:
            self._between_tokens.observe(now - generation.last_token_at)
        self._generated += generation.request.max_tokens != 0

    def count_end(self, generation: Generation, aborted: bool) -> None:
        if aborted:
            self._aborted += 1
        else:
            self._requests += 1
            self._whole.observe(generation.seconds)
            self._outputs.observe(len(generation.token_ids))
            for name, start, end in generation.stages():
                self._stages[name].observe(end - start)

    def render(self, states: Sequence[dict[str, Any]], http: HttpCounts) -> bytes:
        """`states` are the `internal_states` of `/server_info`, with `num_paused_reqs` added."""
        families = [*self._of_server(), *self._histograms(), *self._of_http(http)]
        families += [*self._of_groups(states), *self._of_runners(states)]
        families += [*self._graph_passes(states), *self._of_adaptive_speculation(states)]
        return generate_latest(cast(Collector, SimpleNamespace(collect=lambda: families)))

    def _of_server(self) -> Iterator[Metric]:
        labels = {"model_name": self._model_name}
        for name, meaning, value in (
            ("num_requests_total", "Requests that ran to their end.", self._requests),
            ("num_aborted_requests_total", "Requests that did not.", self._aborted),
            ("prompt_tokens_total", "Prompt tokens, cached or not.", self._prompt),
            ("cached_tokens_total", "Prompt tokens that were cached.", self._cached),
            ("generation_tokens_total", "Output tokens.", self._generated),
        ):
            yield _family(CounterMetricFamily, f"sglang:{name}", meaning, [(labels, value)])
        start_up = [(labels, self._start_up_seconds)]
        yield _family(GaugeMetricFamily, "sglang:startup_time_seconds", "Start-up.", start_up)

    def _histograms(self) -> Iterator[Metric]:
        for name, meaning, histogram in (
            ("time_to_first_token_seconds", "From submission to a token.", self._first_token),
            ("inter_token_latency_seconds", "Between a request's tokens.", self._between_tokens),
            ("e2e_request_latency_seconds", "From submission to the last token.", self._whole),
            ("queue_time_seconds", "From submission to admission.", self._queued),
            ("prompt_tokens_histogram", "A prompt's tokens.", self._prompts),
            ("uncached_prompt_tokens_histogram", "A prompt's uncached tokens.", self._uncached),
            ("generation_tokens_histogram", "An answer's tokens.", self._outputs),
        ):
            family = HistogramMetricFamily(f"sglang:{name}", meaning, labels=["model_name"])
            histogram.add_to(family, self._model_name)
            yield family
        name, meaning = "sglang:per_stage_req_latency_seconds", "A request's time in each stage."
        family = HistogramMetricFamily(name, meaning, labels=["model_name", "stage"])
        for stage, histogram in self._stages.items():
            histogram.add_to(family, self._model_name, STAGE_LABELS[stage])
        yield family

    def _of_http(self, http: HttpCounts) -> Iterator[Metric]:
        for name, meaning, labels, counts in (
            ("requests", "HTTP requests that arrived.", [], http.requests),
            ("responses", "HTTP requests that ended.", ["status_code"], http.responses),
        ):
            labels = ["model_name", "endpoint", "method", *labels]
            family = CounterMetricFamily(f"sglang:http_{name}_total", meaning, labels=labels)
            for values, count in counts.items():
                family.add_metric([self._model_name, *map(str, values)], count)
            yield family

    def _of_groups(self, states: Sequence[dict[str, Any]]) -> Iterator[Metric]:
        now = time.monotonic()
        groups = [state | self._derived_figures(state, now) for state in states]
        for name, meaning in (
            ("num_running_reqs", "Requests that are running."),
            ("num_queue_reqs", "Requests that wait for one."),
            ("num_used_tokens", "KV tokens that running requests hold."),
            ("max_total_num_tokens", "The KV pool."),
            ("token_usage", "The share of the pool that running requests hold."),
            ("gen_throughput", f"Output tokens a second, over about {THROUGHPUT_SECONDS} s."),
            ("cache_hit_rate", f"The cached share of the last {RECENT_PROMPTS} prompts' tokens."),
            ("spec_accept_length", "Tokens a verification."),
            ("num_retracted_requests_total", "Preemptions."),
            ("num_retracted_reqs", "Preempted requests that wait to resume."),
            ("num_paused_reqs", "Requests that wait for a pause to end."),
            ("kv_used_tokens", "KV tokens that running requests hold."),
            ("kv_available_tokens", "KV tokens that are free."),
            ("kv_evictable_tokens", "KV tokens that only the prefix cache holds."),
            ("hicache_host_total_tokens", "The host tier, or 0 if there is none."),
            ("hicache_host_used_tokens", "Tokens that the host tier holds."),
            ("load_back_tokens_total", "Tokens that came back from the host tier."),
            ("num_pages", "The pages of the KV pool."),
            ("context_len", "The context length."),
            ("utilization", "The share in use of request indices or of the pool, if greater."),
            ("startup_available_gpu_memory_gb", "GiB free on the leader's GPU after start-up."),
        ):
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            samples = [(self._labels(group), group[name]) for group in groups]
            yield _family(kind, f"sglang:{name}", meaning, samples)
        page_size = {"page_size": str(self._limits.page_size)}
        pools = [
            (self._labels(group) | page_size | {"num_pages": str(group["num_pages"])}, 1)
            for group in groups
        ]
        yield _family(GaugeMetricFamily, "sglang:cache_config_info", "The pool's layout.", pools)

    def _derived_figures(self, state: dict[str, Any], now: float) -> dict[str, float]:
        limits, recent = self._limits, self._recent[state["dp_rank"]]
        running_share = state["num_running_reqs"] / limits.max_running_requests
        return {
            "num_queue_reqs": state["num_waiting_reqs"],
            "cache_hit_rate": recent.hit_rate(),
            "gen_throughput": recent.throughput(now),
            "spec_accept_length": state["avg_spec_accept_length"] or 0,
            "num_retracted_requests_total": state["num_retractions"],
            "kv_used_tokens": state["num_used_tokens"],
            "kv_available_tokens": state["free_tokens"],
            "kv_evictable_tokens": state["evictable_tokens"],
            "hicache_host_total_tokens": state["host_total_tokens"],
            "hicache_host_used_tokens": state["host_used_tokens"],
            "load_back_tokens_total": state["host_loaded_tokens_total"],
            "num_pages": state["max_total_num_tokens"] // limits.page_size,
            "context_len": limits.context_length,
            "utilization": max(running_share, state["token_usage"] / FULL_POOL_USAGE),
            "startup_available_gpu_memory_gb": self._free_gpu_gib[state["dp_rank"]],
        }

    def _graph_passes(self, states: Sequence[dict[str, Any]]) -> Iterator[Metric]:
        """The counters of the target's runners, summed under SGLang's modes."""
        samples = []
        for state in states:
            passes = Counter[str]()
            for runner in self._target_runners:
                if totals := state["runners"].get(runner.name):
                    kind = "prefill" if runner.breakable else "decode"
                    passes[f"{kind}_cuda_graph"] += totals["replays"]
                    passes[f"{kind}_none"] += totals["eager_steps"]
            samples += [(self._labels(state) | {"mode": mode}, n) for mode, n in passes.items()]
        if samples:
            meaning = "The target's forwards, by whether a graph held them."
            yield _family(CounterMetricFamily, "sglang:cuda_graph_passes_total", meaning, samples)

    def _of_runners(self, states: Sequence[dict[str, Any]]) -> Iterator[Metric]:
        runners = [
            (self._labels(state) | {"runner": runner}, totals)
            for state in states
            for runner, totals in state["runners"].items()
        ]
        for key, meaning in (
            ("replays", "Graph replays with real rows."),
            ("eager_steps", "Steps that no graph could hold."),
            ("real_rows", "Real rows in replays."),
            ("padded_rows", "Rows in replays, padding included."),
        ):
            if samples := [(labels, totals[key]) for labels, totals in runners]:
                yield _family(CounterMetricFamily, f"lockstep:graph_{key}_total", meaning, samples)

    def _of_adaptive_speculation(self, states: Sequence[dict[str, Any]]) -> Iterator[Metric]:
        switches = [(self._labels(state), state["adaptive_speculation"]) for state in states]
        for key, name, meaning in (
            ("speculates", "spec_active", "1 if the next step is to speculate, and otherwise 0."),
            ("gain", "spec_gain", "Speculation's speed over plain decoding's, or 0 if unmeasured."),
            ("plain_steps", "spec_plain_steps_total", "Decode steps that did not speculate."),
        ):
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            if samples := [(labels, float(one[key] or 0)) for labels, one in switches if one]:
                yield _family(kind, f"lockstep:{name}", meaning, samples)

    def _labels(self, state: dict[str, Any]) -> Labels:
        topology, group = self._topology, state["dp_rank"]
        leader = topology.members(group)[0] % topology.tp_size
        labels = {"model_name": self._model_name, "tp_rank": str(leader)}
        return labels | ({"dp_rank": str(group)} if topology.group_count > 1 else {})


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    samples: Sequence[tuple[Labels, float]],
) -> Metric:
    family = kind(name, meaning, labels=list(samples[0][0]))
    for labels, value in samples:
        family.add_metric(list(labels.values()), value)
    return family
