"""Commands on hosts, and what the fixtures leave behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ferrule
from programs import assert_pings

PYTEST = [sys.executable, "-m", "pytest", "-p", "ferrule.pytest_plugin", "-qs"]


def has_ended(pid):
    try:
        return "(zombie)" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


@pytest.mark.ferrule_cluster(3, max_sge=2)
def test_commands_get_their_host_settings_and_streams(ferrule_cluster, tmp_path):
    assert [host.run("printenv FERRULE_RANK").stdout for host in ferrule_cluster] == [
        "0\n",
        "1\n",
        "2\n",
    ]
    host = ferrule_cluster[-1]
    assert host.run("printenv FERRULE_MAX_SGE").stdout == "2\n"
    assert host.run("printenv FERRULE_OFFLOAD", settings={"offload": False}).stdout == "off\n"
    assert host.run("cat", input="$HOME").stdout == "$HOME"
    assert host.run(["echo", "a  b;", 1]).stdout == "a  b; 1\n"
    assert host.run([b"printf", b"\xff"]).stdout == "\ufffd"
    assert host.run(Path("/bin/cat"), input=b"\xff").stdout == b"\xff"
    for wrong in [{"shell": True}, {"settings": {"dorp": 1}}]:
        with pytest.raises(ferrule.UsageError):
            host.run("true", check=False, **wrong)
    assert host.run("pwd", cwd=tmp_path).stdout == f"{tmp_path}\n"
    assert host.run("sh -c 'exit 3'", check=False).returncode == 3
    with pytest.raises(subprocess.CalledProcessError, match="status 3.\nwhy$"):
        host.run("sh -c 'echo wh\\y >&2; exit 3'")
    with pytest.raises(subprocess.TimeoutExpired):
        host.run("sleep 1000", timeout=0.1)


@pytest.mark.ferrule_cluster(2, job=42, entries=8)
def test_commands_get_the_job(ferrule_cluster):
    host = ferrule_cluster[1]
    host.start([ferrule.find_command(), "perf", "send_bw"])
    host.wait_for_qp()
    [job] = host.stats()[0]["devices"][0]["jobs"]
    assert (job["id"], job["max_entries"]) == (42, 8)


def test_a_command_can_be_stopped(ferrule_cluster):
    command = ferrule_cluster[1].start("sh -c 'echo $$; exec sleep 1000'", stdout=subprocess.PIPE)
    status = Path(f"/proc/{int(command.stdout.readline())}/status")
    for sent, state in [(signal.SIGSTOP, "(stopped)"), (signal.SIGCONT, "(sleeping)")]:
        command.send_signal(sent)
        assert ferrule.wait_for(lambda state=state: state in status.read_text(), state)


def test_a_listener_is_waited_for_on_its_own_host(cluster):
    cluster[0].start([sys.executable, "-m", "http.server", "-b", cluster[0].address, 8123])
    cluster[0].wait_until_listening(8123)
    with pytest.raises(TimeoutError):
        cluster[1].wait_until_listening(8123, timeout=0)


def test_a_bad_cluster_is_refused():
    with pytest.raises(ferrule.UsageError, match="accepted: auto, raw, udp"):
        ferrule.Cluster(2, link="tcp")
    with pytest.raises(ferrule.UsageError):
        ferrule.Cluster(0)


def test_traffic_can_be_required():
    with ferrule.Cluster(require_traffic=True) as cluster:
        assert_pings(*cluster)
    with (
        pytest.raises(ferrule.Error, match="no message"),
        ferrule.Cluster(require_traffic=True) as cluster,
    ):
        cluster[0].run("ibv_devinfo")
    with (
        pytest.raises(ferrule.Error, match="no process had"),
        ferrule.Cluster(require_traffic="1G") as cluster,
    ):
        assert_pings(*cluster)


@pytest.mark.parametrize("end", ["pass", "assert False", "os.kill(os.getpid(), 9)"])
def test_nothing_is_left_however_pytest_ends(pytester, kind, end):
    pytester.makepyfile(
        f"""
        import os, pathlib, pytest

        @pytest.mark.ferrule_cluster(2, loopback={kind == "loopback"})
        def test(ferrule_cluster):
            daemon = "sh -c 'setsid sleep 1000 >/dev/null 2>&1 & echo $!'"
            pids = [ferrule_cluster[1].run(daemon).stdout, ferrule_cluster[0].start("sleep 1000").pid]
            pathlib.Path("left").write_text("{{}} {{}} {{}}".format(ferrule_cluster.folder, *pids))
            {end}
        """
    )
    assert (subprocess.run(PYTEST, check=False).returncode == 0) == (end == "pass")
    folder, *pids = Path("left").read_text().split()

    def is_clean():
        return not Path(folder).exists() and all(map(has_ended, pids))

    assert ferrule.wait_for(is_clean, "the cluster's end") if "kill" in end else is_clean()


@pytest.mark.ferrule_cluster(2, max_sge=2, require_traffic=True)
def test_a_pytest_on_the_head_uses_the_cluster_around_it(pytester, ferrule_cluster):
    pytester.makepyfile(
        """
        import os, pytest

        def test_breaks_it(ferrule_cluster):
            assert ferrule_cluster.folder == os.environ["FERRULE_CLUSTER"]
            ferrule_cluster.partition(0, 1)
            ferrule_cluster[1].port_down()
            ferrule_cluster[1].start("rping -s -p 7000")
            ferrule_cluster[1].run("sh -c 'setsid rping -s -p 7001 >/dev/null 2>&1 &'")
            ferrule_cluster[1].wait_until_listening(7000)
            ferrule_cluster[1].wait_until_listening(7001)

        def test_finds_it_empty(ferrule_cluster):
            assert ferrule_cluster.hosts[1].stats() == []

        @pytest.mark.ferrule_cluster(3, max_sge=3, require_traffic=True)
        def test_gets_another(ferrule_cluster):
            from programs import assert_pings
            assert_pings(*ferrule_cluster[:2])
            assert ferrule_cluster[2].run("printenv FERRULE_MAX_SGE").stdout == "3\\n"
            assert ferrule_cluster[2].run("printenv FERRULE_SIZE").stdout == "3\\n"
            assert "PORT_ACTIVE" in ferrule_cluster[1].run("ibv_devinfo").stdout
        """
    )
    a, b = ferrule_cluster
    pytester.makepyfile(programs=Path(__file__).with_name("programs.py").read_text())
    assert "3 passed" in a.run(PYTEST).stdout
    assert b.stats() == []
    assert_pings(a, b)


def test_a_cluster_can_check():
    with ferrule.Cluster(check=True) as cluster:
        assert_pings(*cluster)
    with (
        pytest.raises(ferrule.Error, match="check: buffer-modified"),
        ferrule.Cluster(1, check=True) as cluster,
    ):
        cluster[0].run([Path(os.environ["C_PROGRAMS"], "check-tests"), "buffers"])
