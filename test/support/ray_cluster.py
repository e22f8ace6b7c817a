"""Starting Ray inside the namespaces that `test_ray.py` makes, with a home of its own."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

START = ["ray", "start", "--node-ip-address=127.0.0.1", "--object-store-memory=80000000"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def run(*command, check=True, **variables):
    arguments, environment = [str(part) for part in command], os.environ | variables
    result = subprocess.run(arguments, capture_output=True, text=True, env=environment, cwd="/")
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


@contextmanager
def isolated_home():
    assert not any(link.isup for link in psutil.net_if_stats().values()), "run test_ray.py instead"
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        os.environ.update(HOME=home, PATH=path, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0")
        os.environ["RAY_AUTH_MODE"] = "token"
        run("ray", "get-auth-token", "--generate")
        yield
