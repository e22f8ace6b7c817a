"""A process that broadcasts weights over plain torch.distributed, and can be killed meanwhile."""

import json
import os
import sys
import urllib.error
from pathlib import Path

import torch
import torch.distributed as dist
from forks import FORKS
from safetensors.torch import load_file

EXAMPLES = Path(__file__).parents[2] / "examples"
# NCCL takes two processes on one GPU only if they seem to be on different hosts.
SHARED_GPU = {"NCCL_HOSTID": "trainer", "NCCL_IB_DISABLE": "1"}


class Trainer:
    def __init__(self, url, backend="gloo", key=""):
        environment = os.environ | SHARED_GPU | {"PYTHONPATH": str(EXAMPLES), "ADMIN_API_KEY": key}
        reader, writer = os.pipe()
        self.process = FORKS.start_module("trainer", [url, backend], environment, [writer, 2])
        os.close(writer)
        self._replies = os.fdopen(reader)
        self._answer()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._replies.close()

    def send(self, file, stop_after=None, **fields):
        """The server's reply. With `stop_after` that many broadcasts, it announces nothing."""
        self.process.stdin.write(json.dumps([str(file), stop_after, fields]).encode() + b"\n")
        self.process.stdin.flush()
        return self._answer()

    def _answer(self):
        return json.loads(next(line for line in self._replies if line.startswith("{")))


def main(url, backend):
    from rl_loop import announce, form_group

    group = form_group(url, backend)
    print("{}", flush=True)
    for file, stop_after, fields in map(json.loads, sys.stdin):
        tensors = load_file(file, "cpu" if backend == "gloo" else "cuda")
        parts = [tensors[name] for name in sorted(tensors)]
        if fields.get("load_format") == "flattened_bucket":
            parts = [torch.cat([one.flatten().view(torch.uint8) for one in parts])]
        reply = stop_after is None and announce(url, dict(sorted(tensors.items())), **fields)
        for part in parts[:stop_after]:
            dist.broadcast(part, 0, group=group)
        if backend == "nccl":
            torch.cuda.synchronize()
        try:
            print(json.dumps(reply.result() if reply else {}), flush=True)
        except urllib.error.HTTPError as refusal:
            print(refusal.read().decode(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
