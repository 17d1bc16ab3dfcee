"""Each fault, in the hosts of a cluster."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ferrule
from programs import (
    CAPTURED,
    PORTS,
    RETRIES_RAN_OUT,
    assert_pings,
    idle,
    output,
    pingpong,
    rping,
    wait_for_growth,
)

INJECTED = ["drops", "duplicates", "reorders", "corruptions", "ecn_marks", "delays"]


def ports(host):
    return [device["port"] for process in host.stats() for device in process["devices"]]


def stop(host):
    host.wait_until_listening(18515)
    (pid,) = (process["pid"] for process in host.stats())
    os.kill(pid, signal.SIGSTOP)
    threads = list(Path(f"/proc/{pid}/task").glob("*/status"))
    ferrule.wait_for(lambda: all("(stopped)" in it.read_text() for it in threads), "it to stop")
    return pid


def test_a_partition_ends_traffic_and_healing_lets_it_pass(cluster, faults):
    a, b, c = cluster
    ends = pingpong(a, b)
    wait_for_growth(b, "rx_packets", 10)
    faults(cluster).partition(b, a)
    # The end whose turn it was.
    failed = ferrule.wait_for(lambda: [end for end in ends if end.poll() is not None], "a failure")
    assert RETRIES_RAN_OUT in output(failed[0])
    assert_pings(a, c)
    assert_pings(c, b)
    faults(cluster).heal(a, b)
    assert_pings(a, b)


def test_a_partition_cuts_tcp_where_it_can(cluster, kind):
    a, b, c = cluster
    port = next(PORTS)
    listen = (
        f"import socket, signal; s = socket.create_server(('{c.address}', {port})); signal.pause()"
    )
    c.start([sys.executable, "-Sc", listen])
    c.wait_until_listening(port)

    def connects(host, seconds=30):
        connect = f"import socket; socket.create_connection(('{c.address}', {port}), {seconds})"
        return host.run([sys.executable, "-Sc", connect], check=False).returncode == 0

    cluster.partition([a, b], c)
    assert connects(a) if kind == "loopback" else not connects(a, 0.2)
    cluster.heal(0, c.address)
    assert connects(a)
    assert connects(b) if kind == "loopback" else not connects(b, 0.2)
    cluster.partition(b, c, rdma_only=True)
    assert connects(b)


def test_a_connection_that_is_made_across_a_partition_waits_for_its_healing(cluster):
    a, b, _ = cluster
    cluster.partition(a, b)
    ends = rping(a, b)
    wait_for_growth(a, "partition_drops")
    assert b.counter("rx_packets") == 0
    cluster.heal()
    wait_for_growth(b, "rx_packets", 100)
    assert [end.poll() for end in ends] == [None, None]


def test_ultra_ethernet_waits_for_the_healing_too(cluster):
    a, b, _ = cluster
    cluster.partition(a, b, rdma_only=True)
    line = f"ferrule perf write_bw --check --iters 20 --port {(port := next(PORTS))}"
    server = b.start(line, **CAPTURED)
    b.wait_until_listening(port)
    client = a.start(f"{line} {b.address}", **CAPTURED)
    wait_for_growth(a, "partition_drops")
    assert b.counter("rx_packets") == 0
    cluster.heal()
    for end in client, server:
        assert "65536" in output(end) and end.returncode == 0


def test_multicast_keeps_to_its_side(cluster):
    a, b, c = cluster
    cluster.partition(a, b, rdma_only=True)

    def member(host, options=""):
        return f"mckey -m 239.1.2.3 -b {host.address} -C 5 {options}"

    receivers = [host.start(f"stdbuf -oL {member(host)}", **CAPTURED) for host in (b, c)]
    for receiver in receivers:
        assert any("receiving data" in line for line in receiver.stdout)
    a.run(member(a, "-s"))
    assert "return status 0" in output(receivers[1])
    ferrule.wait_for(lambda: b.counter("partition_drops") == 5, "the lost datagrams")
    assert receivers[0].poll() is None


def test_packet_faults_come_and_go(cluster, faults):
    a, b, _ = cluster
    ends = rping(a, b)
    wait_for_growth(b, "rx_packets", 10)
    rates = dict.fromkeys(["drop", "duplicate", "reorder", "corrupt", "ecn"], "3%")
    faults(a).set_packet_faults(**rates, delay="10us-100us")
    for name in INJECTED:
        wait_for_growth(a, f"injected_{name}")
    assert b.counter("crc_errors") > 0 and b.counter("injected_delays") == 0

    faults(cluster).set_packet_faults(ecn=1)
    wait_for_growth(b, "injected_ecn_marks")
    faults(cluster).clear_faults()

    def injected():
        return [n for name, n in a.stats()[0]["counters"].items() if name.startswith("injected")]

    before = injected()
    wait_for_growth(a, "tx_packets", 100)
    assert injected() == before

    process, qp = b.wait_for_qp()
    faults(process).set_packet_faults(qp=qp, duplicate=1)
    wait_for_growth(a, "duplicate_packets", 10)
    faults(b).lose_request(qp, 5)
    ferrule.wait_for(lambda: b.counter("injected_drops") == 1, "the lost request")
    wait_for_growth(a, "tx_packets", 100)
    assert [end.poll() for end in ends] == [None, None]


def test_queue_pairs_and_requests_fail(cluster, faults):
    a, b, _ = cluster
    faults(a).fail_request("next", 7, 10)
    assert "remote access error (10)" in output(pingpong(a, b)[0])
    faults(a).clear_faults()
    assert_pings(a, b)

    faults(cluster).fail_qp("all", request=3)
    assert "Work Request Flushed" in output(pingpong(a, b)[0])
    faults(cluster).clear_faults()

    client, _ = pingpong(a, b)
    _, qp = a.wait_for_qp()
    faults(a).fail_qp(qp)
    assert f"QP {qp:#x} fails" in output(client)


def test_a_hosts_port_is_down_for_later_processes_too(cluster, faults):
    a, b, _ = cluster
    first = idle(a)
    idle(b)
    faults(a).port_down()
    idle(a)
    assert (ports(a), ports(b)) == (["down", "down"], ["active"])
    faults(ferrule.Process(first, cluster=cluster.folder)).port_up()
    # Another fault of the host does not bring back the first.
    faults(cluster).partition(a, b)
    assert sorted(ports(a)) == ["active", "down"]
    faults(cluster).port_up()
    assert ports(a) == ["active", "active"]


@pytest.mark.parametrize("like, device", [(None, "ferrule1"), ("connectx-6", "mlx5_1")])
def test_one_rail_goes_down(ferrule_cluster_factory, kind, like, device):
    (host,) = ferrule_cluster_factory(1, nics=2, like=like, loopback=kind == "loopback")
    with pytest.raises(ferrule.UsageError, match=f"no device 'eth1'; accepted: .*, {device}"):
        host.port_down(device="eth1")
    host.port_down(device=device)
    states = [
        line.split()[1] for line in host.run("ibv_devinfo").stdout.splitlines() if "state:" in line
    ]
    assert states == ["PORT_ACTIVE", "PORT_DOWN"]


def test_a_host_is_killed_and_starts_again(cluster, faults):
    a, b, c = cluster
    _, server = pingpong(b, a)
    bystander = idle(c)
    wait_for_growth(a, "rx_packets", 10)
    faults(a).kill()
    assert server.wait(60) == -signal.SIGKILL
    assert a.stats() == [] and c.stats()[0]["pid"] == bystander
    assert_pings(c, a)


def test_a_stopped_process_takes_its_hosts_faults_when_it_goes_on(ferrule_cluster, capfd):
    servers = [host.start("ibv_rc_pingpong -g 0", **CAPTURED) for host in ferrule_cluster]
    pids = [stop(host) for host in ferrule_cluster]
    a, b = ferrule_cluster
    with ThreadPoolExecutor() as pool:
        for fault in [pool.submit(a.port_down), pool.submit(b.fail_qp, "all")]:
            fault.result()
    warnings = capfd.readouterr().err
    # Nobody asks them again.
    for pid, server, effect in zip(pids, servers, ["the port goes down", " fails, "]):
        assert f"process {pid} does not answer" in warnings
        os.kill(pid, signal.SIGCONT)
        assert effect in server.stdout.readline()


@pytest.mark.ferrule_cluster(2, seed=5)
def test_a_hosts_faults_take_the_clusters_seed(ferrule_cluster):
    a, b = ferrule_cluster
    a.set_packet_faults(drop=0.1, delay=0.001)
    b.set_packet_faults(drop=0.1, seed=6)
    assert "--seed 5\n" in a.run("ibv_devinfo").stderr
    assert "--seed 6\n" in b.run("ibv_devinfo").stderr


def test_a_cluster_without_a_seed_has_one_for_all_its_faults(ferrule_cluster):
    for host in ferrule_cluster:
        host.set_packet_faults(drop=0.1)
    runs = [host.run("ibv_devinfo") for host in ferrule_cluster]
    first, second = (re.findall(r"--seed \d+", run.stderr) for run in runs)
    assert first == second != []


def test_a_fault_that_would_do_nothing_is_refused(ferrule_cluster_factory):
    [host] = ferrule_cluster_factory(1, nics=2, netdev="eth1")
    with pytest.raises(ferrule.Error, match="accepted: ferrule0$"):
        host.port_down(device="ferrule1")
    host.start("env -u FERRULE_CLUSTER rping -s -p 7000")
    host.wait_until_listening(7000)
    with pytest.raises(ferrule.Error, match="lacks FERRULE_CLUSTER"):
        host.port_down()


def test_bad_arguments_are_refused(ferrule_cluster):
    cluster, (a, b) = ferrule_cluster, ferrule_cluster
    for message, attempt in {
        "there is no host '2'": lambda: cluster.partition(a, 2),
        "there is no host ''": lambda: cluster.partition(a, []),
        "host0 is on both sides": lambda: cluster.partition(a, [b, a]),
        "required arguments": lambda: cluster.heal(a),
        "cannot be '5'; accepted: a share": lambda: a.set_packet_faults(drop=5),
        "a time of up to 60s": lambda: a.set_packet_faults(delay=-1),
        "accepted: LOC_LEN_ERR": lambda: a.fail_request("all", 1, "SUCCESS"),
        "counted from 1": lambda: a.lose_request("next", 0),
        "a QP is a number": lambda: a.fail_qp("first"),
        "the next QP can only fail at": lambda: a.fail_qp("next"),
        "0 is no process": ferrule.Process(0).port_down,
        "no cluster runs in": ferrule.Process(cluster="/nonexistent").port_down,
    }.items():
        with pytest.raises(ferrule.UsageError, match=message):
            attempt()
    with pytest.raises(ferrule.Error, match="process 1 has no .* the host is host1"):
        ferrule.Process(1, cluster=cluster.folder).port_down()
    idle(a)
    with pytest.raises(ferrule.Error, match="has no QP 0x2") as refusal:
        a.fail_qp(2)
    assert not isinstance(refusal.value, ferrule.UsageError)
    assert_pings(a, b)
