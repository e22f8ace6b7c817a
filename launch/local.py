"""Rank processes on this machine."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from distributed.errors import StartupError

# A Unix socket's whole path must fit in 107 bytes.
LONGEST_TEMPORARY_PATH = 70


def private_folder() -> Path:
    """A new folder for the ranks' sockets, which only this user can open."""
    if len(os.fsencode(parent := tempfile.gettempdir())) > LONGEST_TEMPORARY_PATH:
        raise StartupError(f"{parent} is too long a path for sockets; set TMPDIR to a shorter one")
    return Path(tempfile.mkdtemp(prefix="lockstep-"))


class LocalRanks:
    """Runs `entry_point(rank, folder)` in one process per rank, and removes `folder` after them.

    `entry_point` is "module:function". `on_exit(rank, cause)` is called, from another thread, for a
    rank that ends by itself.
    """

    def __init__(
        self, entry_point: str, folder: Path, count: int, on_exit: Callable[[int, str], None]
    ) -> None:
        self._folder = folder
        self._stopping = False
        self._on_exit = on_exit
        command = [sys.executable, "-P", "-m", "launch.rank_process", str(os.getpid()), entry_point]
        # Ranks import the same code as this process, whatever their working directory holds.
        import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        self._processes = [
            subprocess.Popen(
                [*command, str(folder), str(rank)],
                stdin=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": import_path},
                start_new_session=True,  # Ctrl-C is for this process to handle.
            )
            for rank in range(count)
        ]
        for rank in range(count):
            threading.Thread(target=self._watch, args=(rank,), daemon=True).start()

    def stop(self) -> None:
        """End every rank. They keep nothing worth saving, and a kill cannot get stuck."""
        self._stopping = True
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _watch(self, rank: int) -> None:
        code = self._processes[rank].wait()
        if not self._stopping:
            if code < 0:
                self._on_exit(rank, f"was killed by signal {-code} ({signal.strsignal(-code)})")
            else:
                self._on_exit(rank, f"exited with code {code}")
