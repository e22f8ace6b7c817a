"""`python -m runtime.launch_server` as a child process."""

import json
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import psutil
from oracle import within_seconds

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Server:
    def __init__(self, model, *flags, **popen):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = [
            sys.executable,
            "-m",
            "runtime.launch_server",
            "--model-path",
            model,
            "--port",
            0,
        ]
        with self._log.open("w") as log:
            arguments = [str(argument) for argument in (*command, *flags)]
            self.process = subprocess.Popen(arguments, stdout=log, stderr=log, **popen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        print(self.log)
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def ranks(self):
        children = psutil.Process(self.process.pid).children()
        return sorted(children, key=lambda child: child.cmdline()[-1:])  # Empty during exec.

    def ready(self):
        within_seconds(500, lambda: " at http://" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = re.search(r" at (http://\S+)", self.log)[1]
        return self

    def open(self, path, body=None):
        """A POST if there is a body. Bytes go as they are."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            return urllib.request.urlopen(self.url + path, data, timeout=300)
        except urllib.error.HTTPError as response:
            return response

    def call(self, path, body=None):
        with self.open(path, body) as response:
            assert response.status == 200, response.read()
            return json.load(response)

    def generate(self, **fields):
        return self.call("/generate", fields)


def events(response):
    """The JSON events of a stream, which must end with [DONE]."""
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.strip():
            yield json.loads(line.removeprefix(b"data: "))
    raise AssertionError("the stream ended without [DONE]")
