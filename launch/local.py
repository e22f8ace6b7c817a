"""Rank processes on this machine."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from distributed.network import Contact, Network
from launch.launcher import Launcher, RankLocation
from launch.socket_folder import SocketFolder

# How long to wait for killed ranks, which can still hang in a driver.
LONGEST_EXIT_SECONDS = 7


def start_process(command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,  # Carries the secret, as a command line is public.
        env=environment,
        start_new_session=True,  # Keeps the terminal's Ctrl-C from reaching the rank.
    )


class RankProcesses:
    """This node's rank processes. `on_exit` gets the cause, on the loop, if one ends by itself."""

    def __init__(self, on_exit: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_exit = on_exit
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stopping = False

    def start(self, entry_point: str, contact: Contact, ranks: Iterable[int]) -> None:
        command = [sys.executable, "-P", "-m", "launch.rank_process", str(os.getpid()), entry_point]
        # Ranks import the same code as this process, whatever their working directory holds.
        import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        environment = {**os.environ, "PYTHONPATH": import_path}
        for rank in ranks:
            started: Future[subprocess.Popen[bytes]] = Future()
            own_command = [*command, contact.address, str(rank)]
            arguments = (rank, own_command, environment, contact.secret, started)
            threading.Thread(target=self._run, args=arguments, daemon=True).start()
            try:
                self._processes.append(started.result())
            except OSError as error:
                self._on_exit(f"rank {rank} could not be started: {error}")
                return

    def kill(self) -> None:
        """Kill every rank. Ranks have no state to save, and an orderly stop could hang."""
        self._stopping = True
        for process in self._processes:
            process.kill()

    def wait(self) -> None:
        deadline = time.monotonic() + LONGEST_EXIT_SECONDS
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())

    def _run(
        self,
        rank: int,
        command: list[str],
        environment: dict[str, str],
        secret: str | None,
        started: Future[subprocess.Popen[bytes]],
    ) -> None:
        """Start a rank and wait for it. The kernel kills a rank when its starting thread ends."""
        try:
            process = start_process(command, environment)
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        process.communicate(json.dumps(secret).encode())
        code = process.returncode
        if code < 0:
            cause = f"rank {rank} was killed by signal {-code} ({signal.strsignal(-code)})"
        else:
            cause = f"rank {rank} exited with code {code}"
        if not self._stopping:
            with suppress(RuntimeError):  # The loop may have closed meanwhile.
                self._loop.call_soon_threadsafe(self._on_exit, cause)


class LocalLauncher(Launcher):
    """Runs all ranks on this node. Their sockets are files in a folder private to this user."""

    def __init__(self, locations: list[RankLocation], on_failure: Callable[[str], None]) -> None:
        super().__init__(on_failure)
        self._locations = locations
        self._processes = RankProcesses(on_failure)
        self._folder: SocketFolder | None = None

    async def place(self) -> tuple[Network, list[RankLocation]]:
        self._folder = SocketFolder()
        return Network(folder=self._folder.path), self._locations

    def start(self, entry_point: str, contact: Contact) -> None:
        self._processes.start(entry_point, contact, range(len(self._locations)))

    def stop(self, cause: str | None) -> None:
        self._processes.kill()

    def wait(self) -> None:
        self._processes.wait()
        if self._folder is not None:
            self._folder.remove()
            self._folder = None
