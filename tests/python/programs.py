"""Stock programs between two hosts."""

import itertools
from subprocess import PIPE, STDOUT

from ferrule import wait_for

PORTS = itertools.count(20000)
ENDLESS = 2**31 - 1
CAPTURED = {"stdout": PIPE, "stderr": STDOUT}
RETRIES_RAN_OUT = "transport retry counter exceeded"


def pingpong(client, server, iterations=ENDLESS):
    """Starts ibv_rc_pingpong at both ends, and returns the client's process and the server's."""
    port = next(PORTS)
    line = f"ibv_rc_pingpong -g 0 --chk --events --port {port} --iters {iterations}"
    serving = server.start(line, **CAPTURED)
    server.wait_until_listening(port)
    return client.start(f"{line} {server.address}", **CAPTURED), serving


def rping(client, server, **settings):
    """The same for an endless rping, which uses rdma_cm and compares its data."""
    port = next(PORTS)
    line = f"rping -V -a {server.address} -p {port}"
    serving = server.start(f"{line} -s", settings=settings, **CAPTURED)
    server.wait_until_listening(port)
    return client.start(f"{line} -c", settings=settings, **CAPTURED), serving


def output(process):
    return process.communicate(timeout=60)[0]


def assert_pings(client, server):
    for process in pingpong(client, server, 20):
        text = output(process)
        assert process.returncode == 0 and "20 iters" in text and "invalid data" not in text


def wait_for_growth(host, counter, by=1):
    least = host.counter(counter) + by
    wait_for(lambda: host.counter(counter) >= least, f"more {counter} on {host.name}")


def idle(host):
    """A process that has a device open and a QP in INIT, and waits for a client."""
    port = next(PORTS)
    host.start(f"ibv_rc_pingpong -g 0 --port {port}", **CAPTURED)
    host.wait_until_listening(port)
    return max(process["pid"] for process in host.stats())
