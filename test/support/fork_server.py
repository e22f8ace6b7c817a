"""Imports what a rank or a server needs once, and then forks one for each request of `forks.py`.

multiprocessing's fork server would not do: it has one set of imports, and a process that it forks
cannot ask it for another. Nothing here may initialise CUDA, which does not survive a fork.
"""

import gc
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib.machinery import PathFinder

from forks import FORKS, LONGEST_MESSAGE, RANK, SERVER

from launch import local
from launch.kill_timer import signal_at_parents_end
from launch.packages import SERVER_PACKAGES

IMPORTS = {
    RANK: [
        "runtime.rank.main",
        "model_executor.startup.sequence",
        "runtime.rank.collective_times",
        "runtime.rank.follower",
        "runtime.rank.leader",
    ],
    SERVER: [
        "uvloop",
        "runtime.api.server",
        "transformers:TokenizersBackend",
        "transformers.models.auto.tokenization_auto",
    ],
}


def accept_and_fork(listener):
    """Returns a connection, in a new process each time. The original ends when its input does."""
    while True:
        ready, _, _ = select.select([listener, sys.stdin], [], [], 1)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if sys.stdin in ready:
            os._exit(0)
        if ready:
            connection, _ = listener.accept()
            if not os.fork():
                listener.close()
                return connection
            connection.close()


def fork_and_watch(connection):
    """Returns in a child, whose pid and exit code the parent sends. A hang-up ends them both."""
    if not (pid := os.fork()):
        signal_at_parents_end(signal.SIGKILL)
        connection.close()
        return

    def kill_at_hang_up():
        with suppress(OSError):
            connection.recv(1)
        with suppress(ProcessLookupError):  # The hang-up may answer the exit code.
            os.kill(pid, signal.SIGKILL)

    with suppress(OSError):
        connection.send(b"%d" % pid)
        threading.Thread(target=kill_at_hang_up).start()
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def become(module, arguments, environment, folder, addresses):
    """Do what a new interpreter would do for `python -m module arguments`."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv[1:], sys.orig_argv = arguments, [sys.executable, "-m", module, *arguments]
    if module == RANK:
        sys.argv[1] = str(os.getppid())  # A rank checks that its launcher is its parent.
        sys.modules["torch"].default_generator.seed()  # Ranks must not agree by sharing a seed.
    run_sitecustomize()
    if module == SERVER:
        FORKS.addresses = addresses
        pkgutil.resolve_name(local.__name__).start_process = FORKS.start_rank
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def run_sitecustomize():
    """A test's patch expects to run before the project is imported, so that is imported again."""
    found, own = PathFinder.find_spec("sitecustomize"), sys.modules.get("sitecustomize")
    if found and found.origin != getattr(own, "__file__", None):
        for name in list(sys.modules):
            if name.partition(".")[0] in SERVER_PACKAGES:
                del sys.modules[name]
        runpy.run_path(found.origin)


def main():
    module, descriptor = sys.argv[1:]
    gc.disable()
    for name in IMPORTS[module]:
        pkgutil.resolve_name(name)
    gc.freeze()  # A collection in a fork would otherwise copy every page that it walks.
    gc.enable()
    connection = accept_and_fork(socket.socket(fileno=int(descriptor)))
    request, streams, _, _ = socket.recv_fds(connection, LONGEST_MESSAGE, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    fork_and_watch(connection)
    become(**json.loads(request))


if __name__ == "__main__":
    main()
