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


class LocalRanks:
    """Runs `entry_point(rank, folder)` in one process per rank.

    `entry_point` is "module:function". `folder` is private to this user and lasts as long as the
    ranks. `on_exit(rank, cause)` is called, from another thread, for a rank that ends by itself.
    """

    def __init__(self, entry_point: str, count: int, on_exit: Callable[[int, str], None]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="lockstep-"))
        self._stopping = False
        self._on_exit = on_exit
        command = [sys.executable, "-P", "-m", "launch.rank_process", entry_point, str(self.folder)]
        # Ranks import the same code as this process, whatever their working directory holds.
        import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        self._processes = [
            subprocess.Popen(
                [*command, str(rank)],
                stdin=subprocess.PIPE,  # Never written: its closing tells a rank that we are gone.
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
            process.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _watch(self, rank: int) -> None:
        code = self._processes[rank].wait()
        if not self._stopping:
            if code < 0:
                self._on_exit(rank, f"was killed by signal {-code} ({signal.strsignal(-code)})")
            else:
                self._on_exit(rank, f"exited with code {code}")
