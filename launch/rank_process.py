"""What a rank's process runs: the entry point, for no longer than its launcher lives."""

import os
import pkgutil
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

POLL_SECONDS = 0.25


def _exit_with_launcher(launcher: int, folder: Path) -> None:
    # A pipe would outlive the launcher in any process that it forked, and a death signal would come
    # as soon as the thread that started us ended.
    while os.getppid() == launcher:
        time.sleep(POLL_SECONDS)
    # Renamed first, so that no rank can add a socket meanwhile. A peer may have got there before.
    with suppress(OSError):
        shutil.rmtree(folder.rename(folder.with_suffix(".ended")))
    os._exit(1)


def main() -> None:
    launcher, entry_point, folder, rank = sys.argv[1:]
    threading.Thread(
        target=_exit_with_launcher, args=(int(launcher), Path(folder)), daemon=True
    ).start()
    try:
        pkgutil.resolve_name(entry_point)(int(rank), Path(folder))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()
        os._exit(1)  # An orderly exit could wait for ever on a collective.


if __name__ == "__main__":
    main()
