"""An HTTP server's life: listen, start the ranks, serve until a signal or a failure, stop."""

import asyncio
import gc
import logging
import signal
from argparse import Namespace

from aiohttp import web

from distributed.errors import StartupError
from runtime.api.http import build_app
from runtime.front_end import FrontEnd

logger = logging.getLogger(__name__)
# Time for the last error responses to be written.
SHUTDOWN_SECONDS = 2.0


async def serve(flags: Namespace) -> str | None:
    """Returns why the ranks failed, or None after a signal."""
    front_end = FrontEnd(flags)
    runner = web.AppRunner(
        build_app(front_end),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=SHUTDOWN_SECONDS,
    )
    await runner.setup()
    serving = asyncio.ensure_future(_listen_and_serve(flags, runner, front_end))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, serving.cancel)
    try:
        return await serving
    except asyncio.CancelledError:
        logger.info("Stopping")
        return None
    finally:
        front_end.close()
        await runner.cleanup()


async def _listen_and_serve(flags: Namespace, runner: web.AppRunner, front_end: FrontEnd) -> str:
    # First, so that a busy port fails at once and probes get a 503 while the model loads.
    try:
        await web.TCPSite(runner, flags.host, flags.port, backlog=4096).start()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {flags.host}:{flags.port}: {error}") from error
    flags.port = runner.addresses[0][1]
    await front_end.start()
    gc.freeze()  # Or a full collection would walk all of transformers in the middle of a stream.
    host = f"[{flags.host}]" if ":" in flags.host else flags.host
    logger.info("Serving %s at http://%s:%d", front_end.model_name, host, flags.port)
    return await asyncio.shield(front_end.failure)
