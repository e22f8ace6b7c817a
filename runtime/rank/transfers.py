"""A rank's part in moving pages between servers: NIXL's agent, and the thread that drives it."""

import logging
import queue
import threading
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import torch

from distributed.network import Contact
from distributed.transport import Outbox
from model_executor.executor import Executor
from model_executor.state.page_map import PageMap, pieces_of, plan_write
from runtime.messages import Failed, PagesReady, Push, Pushed
from scheduler.step_plan import StepPlan

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.0005


class _Step(NamedTuple):
    handovers: dict[int, list[int]]
    has_run: torch.cuda.Event | None


@dataclass
class _Write:
    push_id: int
    handles: list[Any] = field(default_factory=list)  # One for each peer that is being written.
    error: str | None = None


class Transfers:
    """Reports to the front end when pages are ready for a transfer, and when a write has stopped.

    The prefill server writes. If the decode server read instead and died meanwhile, UCX over TCP
    would abort the process that was being read.
    """

    def __init__(self, rank: int, executor: Executor, front_end: Contact) -> None:
        from nixl import nixl_agent, nixl_agent_config

        history, caches = executor.table.history, [model.caches for model in executor.models]
        self._device, self._rank = history.device, rank
        self._group = rank // executor.config.topology.attn_tp_size
        # NIXL's own thread keeps a core busy. Only a rank that is written to needs it.
        is_written = executor.config.limits.disaggregation == "decode"
        settings = nixl_agent_config(enable_prog_thread=is_written)
        self._agent = agent = nixl_agent(uuid.uuid4().hex, settings)
        memory, index = "VRAM" if history.is_cuda else "DRAM", self._device.index or 0
        storages = [one.untyped_storage() for one in (history, caches[0][0].keys)]
        agent.register_memory(
            [(one.data_ptr(), one.nbytes(), index, "") for one in storages], memory
        )
        pieces = pieces_of(executor.config, rank, history, caches)
        self._own = PageMap(agent.name, agent.get_agent_metadata(), memory, index, pieces)
        self._work: queue.SimpleQueue[_Step | Push] = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=(front_end,), daemon=True).start()

    @property
    def page_map(self) -> bytes:
        return msgspec.msgpack.encode(self._own)

    def follow(self, plan: StepPlan) -> None:
        """Call it once a step is enqueued."""
        if plan.handovers:
            event = None
            if self._device.type == "cuda":
                event = torch.cuda.Event()
                event.record()
            self._work.put(_Step(plan.handovers, event))

    def push(self, message: Push) -> None:
        self._work.put(message)

    def _serve(self, front_end: Contact) -> None:
        outbox = Outbox[PagesReady | Pushed | Failed](front_end.secret, front_end.address)
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            steps, writes = deque[_Step](), list[_Write]()
            while True:
                with suppress(queue.Empty):
                    work = self._work.get(timeout=POLL_SECONDS if steps or writes else None)
                    if isinstance(work, Push):
                        writes.append(self._start(work))
                    else:
                        steps.append(work)
                while steps and (steps[0].has_run is None or steps[0].has_run.query()):
                    for request_id, pages in steps.popleft().handovers.items():
                        outbox.send(PagesReady(self._group, request_id, pages))
                for write in writes:
                    write.handles = [one for one in write.handles if self._is_running(write, one)]
                    if not write.handles:
                        outbox.send(Pushed(write.push_id, write.error))
                writes = [write for write in writes if write.handles]
        except Exception as error:
            logger.exception("Moving pages failed")
            outbox.send(Failed(f"rank {self._rank} failed in moving pages: {error}"))

    def _start(self, push: Push) -> _Write:
        write, agent = _Write(push.push_id), self._agent
        try:
            for turn, page_map in enumerate(push.page_maps, push.push_id):
                peer = msgspec.msgpack.decode(page_map, type=PageMap)
                if not (spans := plan_write(self._own, push.pages, peer, push.remote_pages, turn)):
                    continue
                if not agent.check_remote_metadata(peer.agent):
                    agent.add_remote_agent(peer.metadata)
                here = agent.get_xfer_descs(spans[0], self._own.memory)
                there = agent.get_xfer_descs(spans[1], peer.memory)
                handle = agent.initialize_xfer("WRITE", here, there, peer.agent)
                agent.transfer(handle)
                write.handles.append(handle)
        except Exception as error:  # NIXL's errors have no base class of their own.
            write.error = _describe(error)
        return write

    def _is_running(self, write: _Write, handle: Any) -> bool:
        try:
            state = self._agent.check_xfer_state(handle)
        except Exception as error:
            state, write.error = "", _describe(error)
        if state == "ERR":
            write.error = "NIXL reported an error"
        return bool(state == "PROC")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
