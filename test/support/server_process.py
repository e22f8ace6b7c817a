"""`python -m runtime.launch_server` as a process, forked if the test allows it."""

import json
import re
import signal
import socket
import tempfile
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
from forks import FORKS, Fork
from oracle import greedy, within_seconds

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Client:
    key = None

    def __init__(self, url, key=None):
        self.url, self.key = url, key

    def open(self, path, body=None, headers=(), method=None):
        """A POST if there is a body. Bytes go as they are."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            key = {"Authorization": f"Bearer {self.key}"} if self.key else {}
            headers = {"Content-Type": "application/json"} | key | dict(headers)
            request = urllib.request.Request(self.url + path, data, headers, method=method)
            return urllib.request.urlopen(request, timeout=300)
        except urllib.error.HTTPError as response:
            return response

    def call(self, path, body=None):
        with self.open(path, body) as response:
            assert response.status == 200, response.read()
            return json.load(response)

    def generate(self, **fields):
        return self.call("/generate", fields)

    def health(self):
        with self.open("/health") as response:
            return response.status, response.read().decode()


class Server(Client):
    def __init__(self, model, *flags, **popen):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        arguments = [str(argument) for argument in ("--model-path", model, "--port", 0, *flags)]
        with self._log.open("w") as log:
            self.process = FORKS.start_server(arguments, log, **popen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        self.process.send_signal(signal.SIGCONT)
        self.process.wait()
        print(self.log)
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def ranks(self):
        if isinstance(self.process, Fork):  # Its ranks are not its children.
            return [psutil.Process(rank["pid"]) for rank in self.call("/server_info")["ranks"]]
        ranks = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):  # A short-lived child that is no rank.
                if "launch.rank_process" in (command := child.cmdline()):
                    ranks.append((int(command[-1]), child))
        return [child for _, child in sorted(ranks)]

    def ready(self):
        within_seconds(500, lambda: " at http://" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = re.search(r" at (http://\S+)", self.log)[1]
        return self

    def listening(self):
        """Before it is ready, or on a node that only answers probes."""
        within_seconds(60, lambda: "answered on port" in self.log)
        self.url = "http://127.0.0.1:" + re.search(r"answered on port (\d+)", self.log)[1]
        return self

    def failure(self):
        """The last line of a server that must exit with status 1."""
        assert self.process.wait(120) == 1
        return self.log.splitlines()[-1]


def events(response):
    """The JSON events of a stream, which must end with [DONE]."""
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.strip():
            yield json.loads(line.removeprefix(b"data: "))
    raise AssertionError("the stream ended without [DONE]")


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def endless_stream(server):
    """A stream that has begun, with far more work behind it than any test waits for."""
    body = {"input_ids": [[1]] * 4000, "sampling_params": greedy(250), "stream": True}
    stream = events(server.open("/generate", body))
    next(stream)
    return stream
