"""`python -m runtime.launch_server --model-path MODEL`."""

import os
import sys

from distributed.errors import StartupError
from runtime.flags.config import locations_of, topology_of
from runtime.flags.foreign import log_ignored
from runtime.flags.parser import parse_flags
from runtime.flags.speculation import check_draft_flags
from runtime.logs import configure_logging


def _run() -> str | None:
    flags = parse_flags(sys.argv[1:])
    locations_of(flags, topology_of(flags))
    check_draft_flags(flags)
    configure_logging(flags.log_level, f"node {flags.node_rank}" if flags.node_rank else "server")
    log_ignored(flags)
    # Imported only now, so that `--help` and a bad flag answer at once.
    import uvloop

    from runtime.api.server import serve

    return uvloop.run(serve(flags))


def main() -> None:
    try:
        failure = _run()
    except StartupError as error:
        failure = str(error)
    except KeyboardInterrupt:
        failure = None
    if failure:
        print(f"error: {failure}", file=sys.stderr, flush=True)
    os._exit(1 if failure else 0)  # An orderly exit would wait for a download in progress.


if __name__ == "__main__":
    main()
