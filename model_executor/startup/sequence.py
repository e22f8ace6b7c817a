"""Brings one rank's executor up: device, weights, warm-up, KV pool and graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from distributed.errors import StartupError
from graph_runner.backends import CudaGraphBackend, StaticBackend
from model_executor.executor import Executor
from model_executor.layers.decoder import Decoder
from model_executor.passes.dummy_steps import dummy_step, warm_up_steps
from model_executor.passes.mixed_pass import MixedPass
from model_executor.planning.budget import kv_bytes_per_token
from model_executor.planning.host_budget import host_limits
from model_executor.startup.devices import RankContext
from model_executor.startup.host_tier import check_host_memory, open_host_pool
from model_executor.startup.loading import UnfilledModel, open_model
from model_executor.startup.phases import Phase, gib, phase
from model_executor.startup.pool_size import consolidate_cache, count_pages
from scheduler.footprint import longest_request
from scheduler.step_plan import StepPlan

SMALLER_STEPS = "lower --chunked-prefill-size, --max-running-requests or --page-size"


def start_executor(
    context: RankContext,
    checkpoints: Sequence[str | None],
    on_loaded: Callable[[], None] = lambda: None,
) -> tuple[Executor, int]:
    """The executor, ready to serve, and its group's page count.

    `checkpoints` has each model's folder, or None for random weights. `on_loaded` is called
    once every rank has its weights and its built kernels, whose times have no bound.
    """
    config = context.config
    decoders, cache_scales = _load_models(context, checkpoints)

    with _allocating("Allocating buffers", SMALLER_STEPS):
        backend = CudaGraphBackend() if config.graphs.backend == "cuda" else StaticBackend()
        executor = Executor(config, decoders, cache_scales, context.groups, backend)
        executor.allocate_cache(0)  # Until the pool is sized, steps run over the padding page.
    for model in executor.models:
        model.attention.build()
    context.groups.host.share(0)
    on_loaded()
    steps = [dummy_step(config.limits, tokens=1, decodes=0)]
    if config.device == "cuda":
        prefix = max(model.attention.warm_up_prefix for model in executor.models)
        steps = list(warm_up_steps(config.limits, prefix))
        torch.cuda.reset_peak_memory_stats()
        _compile(context, executor, decoders, steps)
    with _allocating("Warming up", SMALLER_STEPS) as current:
        current.status = f"prefill attention: {executor.models[0].attention.prefill_backend}"
        if config.device == "cuda":
            consolidate_cache()
        _warm_up(context, executor, steps)

    with _allocating("Allocating the KV pool", "lower --mem-fraction-static") as current:
        static_bytes = sum(one.weights.nbytes + one.slot_states.nbytes for one in decoders)
        page_count = count_pages(context, static_bytes)
        with context.regions.cache.placing():
            executor.allocate_cache(page_count)
        tokens = page_count * config.limits.page_size
        size = tokens * kv_bytes_per_token(config, context.rank)
        current.status = f"{tokens:,} tokens, {gib(size)}"
        if config.limits.table_windows:
            longest = longest_request(config.limits, page_count)
            current.status += f"; with its sliding windows, a request may have {longest:,}"

    if host := host_limits(config, page_count):
        with _allocating("Allocating the host tier", "lower --hicache-ratio") as current:
            size = check_host_memory(context, page_count)
            current.status = f"{host.pages * config.limits.page_size:,} tokens, {gib(size)}"
            executor.host_pool = open_host_pool(context, executor, host)

    for runner in executor.passes:
        _capture(executor, runner)
    return executor, page_count


@contextmanager
def _allocating(name: str, advice: str) -> Iterator[Phase]:
    """A phase that can run out of memory, and what to change if it does."""
    try:
        with phase(name) as current:
            yield current
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        figures = ""
        if torch.cuda.is_initialized():
            free, total = torch.cuda.mem_get_info()
            held = torch.cuda.memory_reserved()
            figures = f", holding {gib(held)} with {gib(free)} of {gib(total)} free"
        status = f" ({current.status})" if current.status else ""
        raise StartupError(f"out of memory in '{name}'{status}{figures}; {advice}") from error


def _is_out_of_memory(error: BaseException | None) -> bool:
    """The driver, cuBLAS and the CPU allocator report it only in their errors' text.

    A failed clean-up may hide that error, so the chain of causes is searched too.
    """
    signs = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    return error is not None and (
        any(sign in str(error) for sign in signs) or _is_out_of_memory(error.__context__)
    )


def _load_models(
    context: RankContext, checkpoints: Sequence[str | None]
) -> tuple[list[Decoder], list[Tensor | None]]:
    """Every checkpoint is checked before any is read, so that a bad draft costs no wait."""
    config, advice = context.config, "raise --tp-size"
    if config.target.spec.has_slot_state:
        advice += ", or lower --max-running-requests"
    models: list[UnfilledModel] = []
    with ExitStack() as files:
        with _allocating("Loading weights", advice) as current:
            for one, folder in zip(config.models, checkpoints, strict=True):
                target = models[0].decoder if one.is_draft else None
                models.append(files.enter_context(open_model(context, one, folder, target)))
            models[0].fill(current)
        for draft in models[1:]:
            with _allocating("Loading the draft's weights", advice) as current:
                draft.fill(current)
    return [one.decoder for one in models], [one.cache_scales for one in models]


def _compile(
    context: RankContext, executor: Executor, decoders: Sequence[Decoder], steps: Sequence[StepPlan]
) -> None:
    from model_executor.startup.dry_run import compile_dry_run

    with ExitStack() as stack:
        current = stack.enter_context(_allocating("Compiling or loading kernels", SMALLER_STEPS))
        stack.enter_context(compile_dry_run(current))
        for decoder in decoders:
            stack.enter_context(decoder.one_layer_per_kind())
        for plan in steps:
            executor.run(plan, [plan.counts] * context.config.topology.dp_size, read=False)
        for part in executor.passes.values():
            if isinstance(part, MixedPass):
                part.dry_run()


def _warm_up(context: RankContext, executor: Executor, steps: Sequence[StepPlan]) -> None:
    config, group = context.config, context.config.topology.placement(context.rank).group
    for plan in steps:
        if result := executor.run(plan, [plan.counts] * config.topology.dp_size, read=True):
            result.wait()
    if config.groups_agree:  # A step with one busy group is packed, and uses other collectives.
        plans = [steps[0], *[StepPlan()] * (config.topology.dp_size - 1)]
        executor.run(plans[group], [plan.counts for plan in plans], read=False)


def _capture(executor: Executor, runner: str) -> None:
    real, buckets = executor.config.graphs.backend == "cuda", executor.plans[runner].capture_bs
    name = f"Capturing {runner} CUDA graphs" if real else f"Preparing static {runner} steps"
    breakable = executor.config.runners()[runner].breakable
    flag = "--cuda-graph-bs-prefill" if breakable else "--cuda-graph-max-bs"
    with _allocating(name, f"lower {flag} or --mem-fraction-static") as current:
        free = torch.cuda.mem_get_info()[0] if real else 0
        current.status = f"0 of {len(buckets)} done, the largest {buckets[-1]}"
        for done, _ in enumerate(executor.passes[runner].capture(), start=1):
            current.status = f"{done} of {len(buckets)} done, the largest {buckets[-1]}"
        current.status = f"capture_bs {list(buckets)}"
        if real:
            current.status += f", {gib(free - torch.cuda.mem_get_info()[0])}"
