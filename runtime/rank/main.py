"""A rank's entry point: start the executor, then lead or follow its attention group."""

import gc
import logging
import os
import threading
import time
import traceback
from typing import Any

from distributed.agreement import StepRecord
from distributed.errors import StartupError
from distributed.network import Contact, Network, Rendezvous, offer_rendezvous
from distributed.transport import RECONNECT_SECONDS, Inbox, Outbox
from launch.build_tools import add_ninja_to_path
from model_executor.startup.phases import phase
from model_executor.weights.checkpoint import digest_files, fetch_weights
from runtime.logs import configure_logging
from runtime.messages import Failed, Fetched, Hello, Ready, Setup, ToFrontEnd, ToRank
from runtime.rank.heartbeat import HeartbeatThread, is_among_peers, own_innermost

logger = logging.getLogger(__name__)
# A rank whose collective fails waits this long to report, so that the peer at fault is named first.
DEFERENCE_SECONDS = RECONNECT_SECONDS + 3.0


def main(rank: int, contact: Contact) -> None:
    add_ninja_to_path()
    network = Network.of(contact)
    inbox, agreement = Inbox[Any](network, ToRank), Inbox[StepRecord](network, StepRecord)
    place, listener = offer_rendezvous(network) if rank == 0 else (None, None)
    front_end = Outbox[ToFrontEnd](contact.secret, contact.address)
    heartbeat = HeartbeatThread(rank, contact)
    front_end.send(Hello(rank, network.host, os.getpid(), inbox.address, agreement.address, place))
    setup: Setup = inbox.receive()
    options = setup.options
    configure_logging(options.log_level, f"rank {rank}")
    if rank in setup.fetchers:
        threading.Thread(target=_fetch, args=(rank, setup, contact), daemon=True).start()
    rendezvous = Rendezvous(network, str(setup.peers[0].rendezvous), options.dist_timeout, listener)
    try:
        with phase("Importing torch"):
            import torch

            from model_executor.startup.devices import open_rank
            from model_executor.startup.sequence import start_executor
            from runtime.rank.changes import Changes
            from runtime.rank.collective_times import time_collectives
            from runtime.rank.follower import Follower, RankChannels
            from runtime.rank.leader import Leader
            from runtime.rank.transfers import Transfers

        with torch.inference_mode():
            heartbeat.mark_busy()
            context = open_rank(setup.config, rank, rendezvous)
            collectives = time_collectives(context) if options.time_collectives else []
            heartbeat.mark_idle()
            executor, page_count = start_executor(
                context, inbox.receive().checkpoints, heartbeat.mark_busy
            )
            is_split = executor.config.limits.disaggregation is not None
            transfers = Transfers(rank, executor, contact) if is_split else None
            heartbeat.mark_idle()
            gc.freeze()  # Keeps a full collection from walking all of torch's objects in mid-step.
            plans, flags = list(executor.plans.values()), executor.resolved_flags()
            limits = executor.config.limits
            free = torch.cuda.mem_get_info()[0] if executor.config.device == "cuda" else 0
            page_map = transfers.page_map if transfers else b""
            ready = Ready(rank, page_count, limits, flags, plans, collectives, free, page_map)
            front_end.send(ready)
            channels = RankChannels(
                rank, network, inbox, agreement, front_end, heartbeat, transfers
            )
            changes = Changes(context, executor, heartbeat)
            role = (
                Follower(channels, executor, changes)
                if context.groups.attention.index
                else Leader(channels, setup.peers, executor, page_count, changes)
            )
            while True:
                role.step()
    except Exception as error:
        heartbeat.mark_idle()
        front_end.send(_report(rank, error))
    # Wait to be killed by the launcher. Exiting would bury the cause under the peers' errors.
    threading.Event().wait()


def _fetch(rank: int, setup: Setup, contact: Contact) -> None:
    """Fetch this node's weights. It runs in a thread, so a device error is reported meanwhile."""
    front_end = Outbox[ToFrontEnd](contact.secret, contact.address)
    paths, dummy = setup.options.model_paths, setup.options.dummy_weights
    try:
        with phase("Fetching weights"):
            folders = [] if dummy else [fetch_weights(path, commit) for path, commit in paths]
            digests = digest_files(folders) if len(setup.fetchers) > 1 else {}
        checkpoints: list[str | None] = [*map(str, folders)] or [None] * len(paths)
        front_end.send(Fetched(rank, checkpoints, digests))
    except Exception as error:
        front_end.send(_report(rank, error))


def _report(rank: int, error: Exception) -> Failed:
    if isinstance(error, StartupError):
        return Failed(f"rank {rank}: {error}" if rank else str(error))
    if is_among_peers(own_innermost(reversed([*traceback.walk_tb(error.__traceback__)]))):
        time.sleep(DEFERENCE_SECONDS)
    logger.error("Rank %d failed", rank, exc_info=error)
    summary = str(error).strip().partition("\n")[0]
    return Failed(f"rank {rank} failed with {type(error).__name__}: {summary}")
