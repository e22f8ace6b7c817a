"""A rank's entry point: start the executor, then lead or follow its attention group."""

import gc
import logging
import threading
from pathlib import Path
from typing import Any

from distributed.errors import StartupError
from distributed.transport import Inbox, Outbox
from model_executor.phases import phase
from runtime.logs import configure_logging
from runtime.messages import Addresses, Failed, Fetched, Ready, RunStep, Setup, ToFrontEnd

logger = logging.getLogger(__name__)


def main(rank: int, folder: Path) -> None:
    addresses = Addresses(folder)
    front_end: Outbox[ToFrontEnd] = Outbox(addresses.front_end)
    try:
        _serve(rank, addresses, front_end)
    except StartupError as error:
        front_end.send(Failed(f"rank {rank}: {error}" if rank else str(error)))
    except Exception as error:
        if folder.exists():  # If not, the launcher is gone, and this error only follows from that.
            logger.exception("Rank %d failed", rank)
        summary = str(error).strip().partition("\n")[0]
        front_end.send(Failed(f"rank {rank} failed with {type(error).__name__}: {summary}"))
    # The launcher ends every rank. Exiting first would bury the cause under the peers' errors.
    threading.Event().wait()


def _serve(rank: int, addresses: Addresses, front_end: Outbox[ToFrontEnd]) -> None:
    start_up = Inbox[Any](addresses.setup(rank), Setup | Fetched)
    setup: Setup = start_up.receive()
    configure_logging(setup.log_level, f"rank {rank}")
    with phase("Importing torch"):
        import torch

        from model_executor.startup import start_executor
        from runtime.leader import Leader

    with torch.inference_mode():
        executor, page_count = start_executor(
            setup.config, rank, addresses.rendezvous, lambda: start_up.receive().checkpoints
        )
        gc.freeze()  # Or a full collection would walk all of torch in the middle of a step.
        config = executor.config
        resolved = {
            "device": config.device,
            "dtype": config.dtype,
            "graph_backend": config.graphs.backend,
            "attention_backend": executor.models[0].attention.prefill_backend,
        }
        front_end.send(Ready(rank, page_count, resolved, list(executor.plans.values())))
        if config.topology.placement(rank).attention.part == 0:
            leader = Leader(rank, addresses, front_end, executor, page_count)
            while True:
                leader.step()
        steps = Inbox[RunStep](addresses.work(rank), RunStep)
        while True:
            step = steps.receive()
            executor.run(step.plan, step.needs, read=False)
