"""Each test has a network namespace of its own, with the peer's and Ferrule's addresses on lo."""

import ctypes
import functools
import os
import socket
import subprocess
import sys

import pytest

pytest.register_assert_rewrite("captures", "initiator", "program", "target")

from initiator import Initiator
from link import ADDRESSES, NATIVE, Link
from program import Program
from target import Target
from tss import TEST_KEY, Tss
from wire import JOB

CLONE_NEWNET = 0x40000000


@pytest.fixture
def framing():
    """Tests override it with a parameter."""
    return NATIVE


@pytest.fixture
def link(framing):
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
    script = ["link set lo up"]
    script += [f"address add {it} dev lo" for it in ADDRESSES[socket.AF_INET]]
    script += [f"address add {it} dev lo nodad" for it in ADDRESSES[socket.AF_INET6]]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(script), text=True, check=True)

    link = Link(framing)
    yield link
    link.close()
    # pytest shows this after a failure.
    for direction, packet in link.transcript[-int(os.environ.get("TRANSCRIPT", "60")) :]:
        print(direction, packet)


@pytest.fixture
def start(link, tmp_path):
    """Starts a program with options for `ferrule run`."""
    programs = []

    def start(*options, job_fd=None):
        programs.append(Program(link, tmp_path / str(len(programs)), options, job_fd))
        return programs[-1]

    yield start
    try:
        # A packet is counted only after it has been handled.
        link.roles.clear()
        counter = "udp_rx_packets" if link.framing.udp else "raw_rx_packets"
        link.run_until(lambda: any(it.counters()[counter] for it in programs))
    finally:
        for program in programs:
            program.kill()
            print(*program.lines(), {k: v for k, v in program.counters().items() if v}, sep="\n")
    for program in programs:
        assert program.counters()["crc_errors"] == program.counters()["malformed_packets"] == 0


@pytest.fixture
def start_with_key(start, link, tmp_path):
    """Starts a program that has the key. The peer has it too."""
    file = tmp_path / "key"
    file.touch(0o600)
    file.write_text(TEST_KEY.hex())
    link.protection = Tss(ssi=1001)
    return functools.partial(start, "--uet-key", file)


@pytest.fixture
def job_fd(link):
    """A descriptor by which several programs share the job, as `ferrule job` gives it."""
    script = """
import os, socket
socket.send_fds(socket.socket(fileno=1), [b"job"], [int(os.environ["UET_JOB_FD"])])
"""
    command = ["ferrule", "job", "--id", str(JOB), "--netdev", link.far_address]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        subprocess.run([*command, "--", sys.executable, "-c", script], stdout=theirs, check=True)
        _, (fd,), _, _ = socket.recv_fds(ours, 16, 1)
    yield fd
    os.close(fd)


@pytest.fixture
def program(start):
    return start()


@pytest.fixture
def qp(program):
    return program.open()


@pytest.fixture
def initiator(link):
    return Initiator(link)


@pytest.fixture
def target(link):
    return Target(link)
