"""Single measurements: each starts its programs on loopback or a veth pair and returns a number.

Latencies are in microseconds, bandwidths in GB/s and rates in millions of messages per second.
"""

import json
import os
import re
import secrets
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory

TIME_LIMIT = 60
PORT = 18515
MIB = 1 << 20
MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
    " --mca pml ucx --mca btl self --mca osc ucx"
    " --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any"
)


class Failed(Exception):
    """A program did not produce its figure."""


@dataclass(frozen=True)
class End:
    """Where one program of a pair runs."""

    address: str
    netdev: str
    enter: tuple[str, ...] = ()


Network = tuple[End, End]
LOOPBACK = (End("127.0.0.1", "lo"), End("127.0.0.1", "lo"))


@contextmanager
def started(command: Sequence[str]) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process: "subprocess.Popen[str]") -> str:
    try:
        output, _ = process.communicate(timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired as error:
        raise Failed(f"{process.args!r} ran for {TIME_LIMIT} s") from error
    if process.returncode:
        raise Failed(f"{process.args!r} ended with {process.returncode}:\n{output}")
    return output


def run(command: Sequence[str]) -> str:
    with started(command) as process:
        return output_of(process)


def on_two_cores(command: Sequence[str]) -> list[str]:
    """Its threads and processes share the cores, and none is pinned to one."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    return ["taskset", "-c", ",".join(map(str, cores)), *command]


def wait_for_listener(process: "subprocess.Popen[str]", port: int) -> None:
    listening = re.compile(rf":{port:04X} 0+:0000 0A")
    for _ in range(1000):
        if process.poll() is not None:
            raise Failed(f"{process.args!r} did not listen:\n{output_of(process)}")
        tables = [Path(f"/proc/{process.pid}/net/{name}") for name in ("tcp", "tcp6")]
        if any(listening.search(table.read_text()) for table in tables if table.exists()):
            return
        time.sleep(0.01)
    raise Failed(f"{process.args!r} did not listen on port {port}")


def converse(server: Sequence[str], client: Sequence[str], pins: bool = True) -> tuple[str, str]:
    """Returns the output of both. Each gets a core, as in the floors, or else they share two."""
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    if pins:
        server = ["taskset", "-c", cores[1 % len(cores)], *server]
        client = ["taskset", "-c", cores[0], *client]
    else:
        server, client = on_two_cores(server), on_two_cores(client)
    with started(server) as serving:
        wait_for_listener(serving, PORT)
        output = run(client)
        return output_of(serving), output


@contextmanager
def veth() -> Iterator[Network]:
    """Joins this namespace to a new one with a 1500-byte link."""
    with started(["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"]) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()
        enter = ("nsenter", f"--target={holder.pid}", "--net")
        ends = (End("198.18.0.1", "near"), End("198.18.0.2", "far", enter))
        run(f"ip link add near type veth peer name far netns {holder.pid}".split())
        run([*enter, "ip", "link", "set", "lo", "up"])
        for end in ends:
            run([*end.enter, "ip", "address", "add", f"{end.address}/24", "dev", end.netdev])
            run([*end.enter, "ip", "link", "set", end.netdev, "up"])
        yield ends


def last_row(output: str, separator: str | None = None) -> list[float]:
    """The last line that has only numbers."""
    for line in reversed(output.splitlines()):
        try:
            if row := [float(cell) for cell in line.split(separator)]:
                return row
        except ValueError:
            continue
    raise Failed(f"no figures in:\n{output}")


def in_unit(size: int, million_per_second: float) -> float:
    """Small messages are judged by their rate, large ones by bandwidth."""
    return million_per_second if size < 1024 else million_per_second * size / 1e3


@dataclass(frozen=True)
class Tools:
    ferrule: Path
    # Has the programs of this folder, and UCX.
    folder: Path
    # Whether each program of a pair has a core of its own.
    pins: bool = True

    def launcher(self, end: End, link: str, options: str) -> list[str]:
        """The link "rxe" stands for no Ferrule at all."""
        if link == "rxe":
            return []
        settings = ["--netdev", end.netdev, "--link", link, *options.split()]
        return [*end.enter, str(self.ferrule), "run", *settings, "--"]

    def perftest(
        self,
        link: str,
        test: str,
        size: int,
        count: int,
        arguments: str = "",
        options: str = "",
        network: Network = LOOPBACK,
    ) -> float:
        command = f"ib_{test} -F -s {size} -n {count} {arguments}".split()
        if test.endswith("bw"):
            command.append("--noPeak")
        server, client = (self.launcher(end, link, options) + command for end in network)
        output = converse(server, [*client, network[0].address], self.pins)[1]
        figure = last_row(output)[4]
        if not 0 < figure < inf:
            raise Failed(f"perftest measured nothing:\n{output}")
        return figure if test.endswith("lat") else in_unit(size, figure)

    def key_file(self) -> Path:
        """A new key for --uet-key."""
        path = self.folder / "uet-key"
        path.touch(mode=0o600)
        path.write_text(secrets.token_hex(32))
        return path

    def ru(self, link: str, test: str, size: int, count: int, options: str = "") -> float:
        arguments = f"perf {test} --json -s {size} -n {count} {options}"
        command = [str(self.ferrule), *arguments.split(), "--netdev", "lo", "--link", link]
        output = converse(command, [*command, "127.0.0.1"], self.pins)[0]
        result = json.loads(output[output.index("{") :])["results"][0]
        return in_unit(size, result["million_messages_per_s"])

    def many_to_one(
        self, link: str, options: str, senders: int, qps: int, count: int, is_fresh: bool = False
    ) -> float:
        command = [str(self.folder / "incast"), str(senders), str(qps), str(count)]
        command += ["fresh"] * is_fresh
        return last_row(run(self.launcher(LOOPBACK[0], link, options) + command))[0]

    def instructions(self, kind: str) -> float:
        """For each send, in all threads."""
        sends = 50000
        with TemporaryDirectory() as folder:
            tool = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={folder}/report"]
            tool += ["--zero-before=timed_sends", "--dump-after=timed_sends"]
            program = [str(self.folder / "crowd"), kind, "1", str(sends)]
            run(self.launcher(LOOPBACK[0], "auto", "") + tool + program)
            return int(Path(folder, "report.1").read_text().rpartition("totals:")[2]) / sends

    def in_crowd(self, link: str, kind: str, count: int) -> float:
        command = [str(self.folder / "crowd"), kind, str(count), "200000"]
        return last_row(run(self.launcher(LOOPBACK[0], link, "") + command))[0]

    def pair(self, link: str, kind: str, test: str, count: int, options: str = "") -> float:
        command = [str(self.folder / "pair"), kind, test, str(count)]
        return last_row(run(self.launcher(LOOPBACK[0], link, options) + command))[0]

    def unpinned(self, link: str, program: str, argument: int) -> float:
        command = on_two_cores([str(self.folder / program), str(argument)])
        return last_row(run(self.launcher(LOOPBACK[0], link, "") + command))[0]

    def mpi(self, settings: str, collective: str, ranks: int, count: int) -> list[str]:
        program = [str(self.folder / "collectives"), collective, str(count)]
        return on_two_cores(["env", *f"{settings} {MPIRUN} -np {ranks}".split(), *program])

    def mpi_over_tcp(self, collective: str, ranks: int, count: int) -> float:
        command = self.mpi("UCX_TLS=tcp,self UCX_NET_DEVICES=lo", collective, ranks, count)
        return last_row(run(command))[0]

    def mpi_over_verbs(
        self, link: str, collective: str, ranks: int, count: int, options: str = ""
    ) -> float:
        """Fails unless the link carries the traffic of a short run. Counting would slow this one."""
        command = partial(self.mpi, "UCX_TLS=rc_verbs,ud_verbs,self", collective, ranks)
        counter, few = f"{'shm' if link == 'auto' else link}_tx_packets", min(count, 100)
        with TemporaryDirectory() as stats:
            output = run(self.launcher(LOOPBACK[0], link, f"--stats-dir {stats}") + command(few))
            sent = sum(json.loads(file.read_text())[counter] for file in Path(stats).glob("*.json"))
        if sent < ranks * few:
            raise Failed(f"{counter} is only {sent} after {command(few)!r}:\n{output}")
        launcher = self.launcher(LOOPBACK[0], link, f"--require-traffic {options}")
        return last_row(run(launcher + command(count)))[0]

    def allocations(self, regions: str | None) -> float:
        """In nanoseconds. `None` stands for no Ferrule at all."""
        launcher = self.launcher(LOOPBACK[0], "auto", "") if regions else []
        return last_row(run([*launcher, str(self.folder / "allocations"), regions or "none"]))[0]

    def ucx(self, transports: str, test: str, size: int, count: int) -> float:
        settings = [f"UCX_TLS={transports}", "UCX_NET_DEVICES=lo", "UCX_WARN_UNUSED_ENV_VARS=n"]
        command = ["env", *settings, str(self.folder / "ucx/bin/ucx_perftest"), "-p", str(PORT)]
        arguments = f"127.0.0.1 -t {test} -s {size} -n {count} -w {count // 10} -f -v".split()
        row = last_row(converse(command, command + arguments, self.pins)[1], ",")
        return row[1] if test.endswith("lat") else in_unit(size, row[-1] / 1e6)

    def libfabric(self, provider: str, size: int, count: int) -> float:
        command = ["fi_pingpong", "-p", provider, *f"-e rdm -S {size} -I {count}".split()]
        server, client = [*command, "-B", str(PORT)], [*command, "-P", str(PORT), "127.0.0.1"]
        microseconds = float(converse(server, client, self.pins)[1].split()[-2])
        return microseconds if size < 1024 else size / microseconds / 1e3

    def floor(self, name: str, program: str = "floors") -> float:
        _, value, unit = run([str(self.folder / program), name]).split()
        return float(value) / 1e3 if unit == "MB/s" else float(value)

    def bare(self, name: str) -> float:
        return self.floor(name, "bare")

    def fixed_costs(self) -> dict[str, str]:
        launcher = self.launcher(LOOPBACK[0], "auto", "")
        lines = run([*launcher, str(self.folder / "costs")]).splitlines()
        costs = dict(line.split(maxsplit=1) for line in lines)

        def start_up(preload: str) -> float:
            start = time.perf_counter()
            subprocess.run(["/bin/true"], env={"LD_PRELOAD": preload}, check=True)
            return time.perf_counter() - start

        library = str(self.ferrule.parents[1] / "lib/libferrule.so")
        added = sorted(start_up(library) - start_up("") for _ in range(201))
        return costs | {"preload": f"{added[100] * 1e3:.2f} ms"}
