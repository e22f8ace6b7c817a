"""What a rank's process runs: the entry point, for no longer than its launcher lives."""

import os
import pkgutil
import shutil
import sys
import threading
from pathlib import Path


def _exit_with_launcher(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    entry_point, folder, rank = sys.argv[1:]
    threading.Thread(target=_exit_with_launcher, args=(Path(folder),), daemon=True).start()
    try:
        pkgutil.resolve_name(entry_point)(int(rank), Path(folder))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()
        os._exit(1)  # An orderly exit could wait for ever on a collective.


if __name__ == "__main__":
    main()
