"""Starts ranks and servers as forks of processes that have already made their imports.

Importing torch takes most of the time of a test on a tiny model. A fork runs the same module with
the same arguments, environment and streams as the command would. But it is not its launcher's
child, and forks share a hash seed, so tests of starting and supervision are marked `no_forks`.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from launch.local import start_process
from launch.threads import start_thread

RANK, SERVER = "launch.rank_process", "runtime.launch_server"
LONGEST_MESSAGE = 2**17
# Libraries read these variables when they are imported, which is too early for a fork.
READ_AT_IMPORT = ("HF_", "HOME", "XDG_", "OMP_", "MKL_", "TRITON_INTERPRET", "TRANSFORMERS_")


class Fork:
    """A forked process, with the part of `Popen`'s interface that launchers and tests use."""

    def __init__(self, address, request, output):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.connect(address)
        reader, writer = os.pipe()
        socket.send_fds(connection, [json.dumps(request).encode()], [reader, *output])
        os.close(reader)
        self.stdin = os.fdopen(writer, "wb")
        self.pid = int(connection.recv(LONGEST_MESSAGE))

        def exit_code():
            with connection, self.stdin:
                return int(connection.recv(LONGEST_MESSAGE))

        self._exit_code = start_thread(exit_code)

    def poll(self):
        return self._exit_code.result() if self._exit_code.done() else None

    returncode = property(poll)

    def wait(self, timeout=None):
        try:
            return self._exit_code.result(timeout)
        except TimeoutError:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout) from None

    def communicate(self, data):
        with suppress(BrokenPipeError, ValueError), self.stdin:  # It may have ended already.
            self.stdin.write(data)
        self.wait()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Forks:
    """The two fork servers, which start when they are first needed."""

    def __init__(self):
        self.allowed = True
        self.addresses = {}
        self._resources = ExitStack()
        self.environment = dict(os.environ)  # What the fork servers start with.

    def start_rank(self, command, environment):
        """Stands in for `launch.local.start_process`."""
        if not self._can_fork(environment):
            return start_process(command, environment)
        return self._fork(RANK, command[command.index(RANK) + 1 :], environment, [1, 2])

    def start_server(self, arguments, log, env=None, **popen):
        environment = dict(os.environ if env is None else env)
        if popen or not self._can_fork(environment):
            command = [sys.executable, "-m", SERVER, *arguments]
            return subprocess.Popen(command, stdout=log, stderr=log, env=env, **popen)
        self._address(RANK)  # For the server's own ranks.
        return self._fork(SERVER, arguments, environment, [log.fileno()] * 2)

    def start_module(self, module, arguments, environment, output):
        """Any module that imports torch, as a fork of the process that ranks are forked from."""
        return self._fork(module, arguments, environment, output, parent=RANK)

    def close(self):
        self._resources.close()

    def _can_fork(self, environment):
        changed = environment.items() ^ self.environment.items()
        return self.allowed and not any(name.startswith(READ_AT_IMPORT) for name, _ in changed)

    def _fork(self, module, arguments, environment, output, parent=None):
        address = self._address(parent or module)
        request = {"module": module, "arguments": arguments, "environment": environment}
        request |= {"folder": str(Path.cwd()), "addresses": self.addresses}
        return Fork(address, request, output)

    def _address(self, module):
        if module not in self.addresses:
            folder = self._resources.enter_context(tempfile.TemporaryDirectory())
            self.addresses[module] = f"{folder}/forks"
            support = Path(__file__).parent
            paths = [support.parents[1], self.environment.get("PYTHONPATH")]
            import_path = os.pathsep.join(str(path) for path in paths if path)
            # The socket listens already, so requests wait in it while the fork server imports.
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(self.addresses[module])
                listener.listen()
                process = subprocess.Popen(
                    [sys.executable, support / "fork_server.py", module, str(listener.fileno())],
                    stdin=subprocess.PIPE,
                    env=self.environment | {"PYTHONPATH": import_path},
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
            self._resources.enter_context(process)
        return self.addresses[module]


FORKS = Forks()
