"""Brings one rank's executor up: device, weights, warm-up, KV pool and graphs."""

import logging
from pathlib import Path

import torch

from distributed.agreement import StepNeed
from distributed.collectives import join_process_groups
from distributed.errors import StartupError
from graph_runner.backends import CudaGraphBackend, StaticBackend
from graph_runner.decode_runner import CaptureBackend
from model_executor.config import ExecutorConfig
from model_executor.devices import activate, resolve_auto, select_device
from model_executor.dummy_steps import dummy_step, warm_up_steps
from model_executor.executor import Executor
from model_executor.layers.decoder import Decoder
from model_executor.memory import count_pages
from model_executor.phases import gib, phase
from model_executor.readback import PendingResult
from model_executor.weights import Weights
from scheduler.step_plan import StepPlan

logger = logging.getLogger(__name__)
BACKENDS: dict[str, type[CaptureBackend]] = {"cuda": CudaGraphBackend, "static": StaticBackend}


def start_executor(config: ExecutorConfig, rank: int, rendezvous: str) -> tuple[Executor, int]:
    """The executor, ready to serve, and its group's page count."""
    try:
        return _start(resolve_auto(config), rank, rendezvous)
    except torch.OutOfMemoryError as error:
        free, total = torch.cuda.mem_get_info()
        raise StartupError(
            f"rank {rank} ran out of GPU memory, with {gib(torch.cuda.memory_allocated())} "
            f"allocated and {gib(free)} of {gib(total)} free; raise --tp-size, or lower "
            "--mem-fraction-static, --chunked-prefill-size or --cuda-graph-max-bs"
        ) from error


def _start(config: ExecutorConfig, rank: int, rendezvous: str) -> tuple[Executor, int]:
    topology, limits = config.topology, config.limits
    with phase("Opening the device") as current:
        device = select_device(config, rank)
        kernels = activate(device, topology.tp_size)
        shares_card = device.type == "cuda" and len(set(config.gpu_ids)) < len(config.gpu_ids)
        groups = join_process_groups(topology, rank, rendezvous, device, shares_card)
        current.status = f"{device}, {config.dtype}"

    with phase("Loading weights") as current:
        weights = Weights(getattr(torch, config.dtype), device)
        placement = topology.placement(rank)
        model = Decoder(config.model, limits.context_length, placement, weights, kernels)
        if config.checkpoint is None:
            progress = weights.randomize()
        else:
            progress = weights.load(Path(config.checkpoint), config.model.unused_prefixes)
        for done in progress:
            current.status = f"{gib(done)} of {gib(weights.nbytes)}"

    with phase("Warming up") as current:
        backend = BACKENDS.get(config.graphs.backend)
        executor = Executor(config, model, groups, backend() if backend else None)
        current.status = f"prefill attention: {executor.attention.prefill_backend}"
        executor.allocate_cache(0)
        if device.type == "cuda":
            logger.info("Compiling any kernels that are not cached yet")
            for plan in warm_up_steps(limits, prefix=2 * executor.attention.round_keys):
                _run_dummy(executor, plan)
        _run_dummy(executor, dummy_step(limits, tokens=1, decodes=0))

    with phase("Allocating the KV pool") as current:
        page_count = count_pages(config, rank, weights, groups)
        executor.allocate_cache(page_count)
        size = sum(tensor.nbytes for cache in executor.caches for tensor in cache)
        current.status = f"{page_count * limits.page_size:,} tokens, {gib(size)}"

    if executor.runner is not None:
        _capture(executor, executor.runner.plan.capture_bs, device)
    return executor, page_count


def _run_dummy(executor: Executor, plan: StepPlan) -> None:
    shape = executor.decide([StepNeed(plan.token_count, uniform=False)] * executor.step_groups)
    PendingResult(*executor.run(plan, shape), plan.logprobs).wait()


def _capture(executor: Executor, buckets: tuple[int, ...], device: torch.device) -> None:
    real = executor.config.graphs.backend == "cuda"
    with phase(
        "Capturing decode CUDA graphs" if real else "Preparing static decode steps"
    ) as current:
        free = torch.cuda.mem_get_info(device)[0] if real else 0
        for done, _ in enumerate(executor.capture(), start=1):
            current.status = f"{done} of {len(buckets)}"
        current.status = f"capture_bs {list(buckets)}"
        if real:
            current.status += f", {gib(free - torch.cuda.mem_get_info(device)[0])}"
