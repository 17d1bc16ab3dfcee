"""Each test that asks for `cluster` runs in both kinds, and with `faults` by both interfaces."""

import ctypes
import os
from pathlib import Path

import pytest

import ferrule

pytest_plugins = ["pytester"]

ALL_QPS, NEXT_QP = -1, -2
LOSE_REQUEST, FAIL_QP = -1, -2


class Calls:
    """The C API, behind the methods of the Python module."""

    def __init__(self, target):
        self.library = ctypes.CDLL(Path(ferrule.find_command()).parents[1] / "lib/libferrule.so")
        self.name = target.name

    def call(self, name, *arguments):
        words = (it.encode() if isinstance(it, str) else it for it in arguments)
        errno = getattr(self.library, f"ferrule_fault_{name}")(*words)
        if errno:
            raise OSError(errno, os.strerror(errno))

    def on_qp(self, name, qp, *arguments):
        number = {"all": ALL_QPS, "next": NEXT_QP}.get(qp, qp)
        self.call(name, self.name, None, ctypes.c_int64(number), *arguments)

    def port_down(self, device=None):
        self.call("port_down", self.name, device)

    def port_up(self):
        self.call("port_up", self.name, None)

    def set_packet_faults(self, qp="all", **faults):
        self.on_qp("packets", qp, ",".join(f"{name}={value}" for name, value in faults.items()))

    def fail_qp(self, qp, request=None):
        return self.fail_request(qp, request, FAIL_QP) if request else self.on_qp("qp", qp)

    def fail_request(self, qp, request, status):
        self.on_qp("request", qp, ctypes.c_uint64(request), status)

    def lose_request(self, qp, request):
        self.fail_request(qp, request, LOSE_REQUEST)

    def clear_faults(self):
        self.call("clear", self.name, None)

    def kill(self):
        self.call("kill", self.name)

    def partition(self, a, b, rdma_only=False):
        self.call("partition", a.name, b.name, rdma_only)

    def heal(self, a=None, b=None):
        self.call("heal", a and a.name, b and b.name)


@pytest.fixture(params=["isolated", "loopback"])
def kind(request):
    return request.param


@pytest.fixture
def cluster(kind, ferrule_cluster_factory):
    cluster = ferrule_cluster_factory(3, loopback=kind == "loopback")
    assert cluster[0].address.startswith("127.") == (kind == "loopback")
    return cluster


@pytest.fixture(params=["module", "c"])
def faults(request, cluster, monkeypatch):
    """Turns a process, a host or the cluster into what injects its faults."""
    if request.param == "module":
        return lambda target: target
    monkeypatch.setenv("FERRULE_CLUSTER", cluster.folder)
    return Calls
