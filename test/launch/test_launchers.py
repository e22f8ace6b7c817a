"""Launchers with stand-in ranks, which import no torch."""

import asyncio
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
import uvloop
from oracle import within_seconds
from server_process import all_gone, free_port

from distributed.errors import StartupError
from distributed.network import Contact, Network
from distributed.transport import Inbox, Outbox
from launch.cluster import Cluster
from launch.head_node import HeadLauncher
from launch.launcher import RankLocation
from launch.local import LocalLauncher, RankProcesses
from launch.worker_node import WorkerNode

pytestmark = pytest.mark.no_forks

RANKS = """
import ctypes, os, shutil
from distributed.network import Network
from distributed.transport import Inbox, Outbox

def hang_with_the_gil(rank, contact):
    print(os.getpid(), contact.address, flush=True)
    while True:
        ctypes.PyDLL(None).pause()

def echo(rank, contact):
    inbox, outbox = Inbox(Network.of(contact), str), Outbox(None, contact.address)
    outbox.send(inbox.address)
    while True:
        outbox.send(inbox.receive())

def report_ninja(rank, contact):
    from runtime.rank import main
    def report(_):
        raise SystemExit(print(shutil.which("ninja")))
    main.Network.of = report
    main.main(rank, contact)
"""
LAUNCHER = """
import asyncio, sys
from distributed.network import Contact
from launch.launcher import RankLocation
from launch.local import LocalLauncher

async def main():
    ended = asyncio.Queue()
    launcher = LocalLauncher([RankLocation(0, 0)], ended.put_nowait)
    network, _ = await launcher.place()
    launcher.start(sys.argv[1], Contact(network.new_address()))
    await ended.get()
    launcher.wait()
asyncio.run(main())
"""


@pytest.fixture
def ranks_module(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(RANKS)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def start_launcher(folder, function, **variables):
    command = [sys.executable, "-c", LAUNCHER, f"stand_in:{function}"]
    environment = os.environ | variables
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def test_a_rank_that_hangs_with_the_gil_ends_with_its_launcher_and_leaves_no_folder(ranks_module):
    with start_launcher(ranks_module, "hang_with_the_gil") as launcher:
        pid, address = launcher.stdout.readline().split()
        rank, folder = psutil.Process(int(pid)), Path(address.removeprefix("ipc://")).parent
        within_seconds(60, lambda: rank.status() == psutil.STATUS_SLEEPING)
        assert folder.exists()
        launcher.kill()
    try:
        within_seconds(30, lambda: all_gone([rank]) and not folder.exists())
    finally:
        if not all_gone([rank]):
            rank.kill()


def test_a_rank_outlives_the_thread_that_asked_for_it(ranks_module):
    inbox, started = Inbox(Network(folder=str(ranks_module)), str), []

    async def start():
        started.append(processes := RankProcesses(print))
        processes.start("stand_in:echo", Contact(inbox.address), [0])
        started.append(Outbox(None, inbox.receive()))

    thread = threading.Thread(target=uvloop.run, args=[start()])
    thread.start()
    thread.join()
    processes, outbox = started
    outbox.send("still here")
    assert inbox.socket.poll(60_000) and inbox.receive() == "still here"
    processes.kill()


def test_a_rank_finds_pips_ninja_with_none_on_path(ranks_module):
    program = ranks_module / "bin/ninja"
    program.parent.mkdir()
    program.touch(0o755)
    (ranks_module / "ninja.py").write_text(f"BIN_DIR = {str(program.parent)!r}")
    with start_launcher(ranks_module, "report_ninja", PATH="/nowhere") as launcher:
        assert launcher.stdout.read() == f"{program}\n"


@pytest.mark.parametrize("has_cached_folder", [False, True])
def test_no_usable_temporary_folder_is_one_line(monkeypatch, has_cached_folder):
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder" if has_cached_folder else None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: ["/no/such/folder"])

    async def place():
        await LocalLauncher([], print).place()

    with pytest.raises(StartupError, match=r"^cannot make a temporary folder .*; set TMPDIR .*$"):
        uvloop.run(place())


def cluster(host, port, timeout=60, kind=Cluster):
    locations = [RankLocation(0, 0), RankLocation(1, 0)]
    return kind(host, port, "0123456789abcdef-for-tests", timeout, locations, {})


def test_a_head_whose_own_name_resolves_to_loopback_can_be_reached_at_another_address():
    class OnDebian(Cluster):
        async def resolve_host(self):
            return "127.0.1.1"

    async def run():
        port = free_port()
        head = HeadLauncher(cluster("head", port, kind=OnDebian), pytest.fail, pytest.fail)
        worker = asyncio.ensure_future(WorkerNode(cluster("127.0.0.1", port), 1).run())
        network, _ = await head.place()
        head.stop(None)
        assert await worker is None
        head.wait()
        return network.host

    assert uvloop.run(run()) == "127.0.0.1"


def test_a_head_on_localhost_stays_there_and_says_that_others_cannot_reach_it():
    async def run():
        head = HeadLauncher(cluster("localhost", free_port(), timeout=0.1), print, print)
        with pytest.raises(StartupError, match=r"at tcp://127\.0\.0\.1:.* is on loopback, which"):
            await head.place()
        head.stop(None)

    uvloop.run(run())
