"""Running tests where they can reach nothing but loopback, and cannot leave a process behind."""

import fcntl
import socket
import struct
import subprocess
import sys

import psutil

NAMESPACES = ["--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def run_isolated(cases):
    """Run the tests of the file `cases`, which must call `raise_loopback` before all else."""
    init = ["sh", "-c", '"$@"', "init"]
    command = ["unshare", *NAMESPACES, *init, sys.executable, "-m", "pytest", "-x", cases]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def raise_loopback():
    is_isolated = not any(link.isup for link in psutil.net_if_stats().values())
    assert is_isolated, "this file must be run through run_isolated"
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
