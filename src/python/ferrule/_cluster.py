"""A cluster and its hosts."""

from __future__ import annotations

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence, TypeVar, Union, final

from ._command import CommandFailed, UsageError, call, fail, find_command, options
from ._faults import Process, Target

T = TypeVar("T")
Command = Union[str, "os.PathLike[str]", Sequence[object]]
Hosts = Union["Host", int, str, Iterable[Union["Host", int, str]]]

TCP_LISTEN = "0A"
# A variable that marks the processes which a `Cluster` has started, and their descendants.
OWNER = "PYTHON_FERRULE_OWNER"


class Exec(subprocess.Popen):  # type: ignore[type-arg]
    """A `ferrule exec`, which stands for its command."""

    def send_signal(self, sig: int) -> None:
        # It could not pass SIGSTOP on.
        super().send_signal(signal.SIGTSTP if sig == signal.SIGSTOP else sig)


def words_of(command: Command) -> list[str]:
    if isinstance(command, str):
        return shlex.split(command)
    words = [command] if isinstance(command, os.PathLike) else command
    return [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in words]


class Host(Target):
    """One host. Its faults also hold for the processes that start on it later."""

    def __init__(self, cluster: Cluster, rank: int, address: str) -> None:
        super().__init__(f"host{rank}", cluster.folder)
        self.cluster = cluster
        self.rank = rank
        self.address = address

    def start(
        self, command: Command, *, settings: dict[str, object] | None = None, **popen: Any
    ) -> subprocess.Popen[Any]:
        """Starts a command, which ends with the cluster at the latest.

        A string is split as a shell would, but no shell runs it. `settings` are those of
        `ferrule run`, and other arguments go to `subprocess.Popen`.
        """
        if popen.get("shell"):
            raise UsageError('no shell runs a command; give ["sh", "-c", text]')
        given = options({"cluster": self.cluster.folder, **(settings or {})})
        if settings:
            # Afterwards a refusal could not be told from the command's own status 2.
            call("exec", *given, self.name, "--", "true")
        popen.setdefault("stdin", subprocess.DEVNULL)
        if popen.setdefault("text", True):
            popen.setdefault("errors", "replace")
        env = os.environ if popen.get("env") is None else popen["env"]
        popen["env"] = {**env, OWNER: f"{env.get(OWNER, '')}{self.cluster._mark}"}
        process = Exec(
            [find_command(), "exec", *given, self.name, "--", *words_of(command)], **popen
        )
        self.cluster._started.append(process)
        return process

    def run(
        self,
        command: Command,
        *,
        check: bool = True,
        timeout: float | None = None,
        input: str | bytes | None = None,
        **start: Any,
    ) -> subprocess.CompletedProcess[Any]:
        """Runs a command to its end, with its output captured. If it fails, `check` raises."""
        pipes = ["stdout", "stderr"] + ([] if input is None else ["stdin"])
        defaults: dict[str, Any] = dict.fromkeys(pipes, subprocess.PIPE)
        defaults["text"] = not isinstance(input, bytes)
        with self.start(command, **{**defaults, **start}) as process:
            try:
                stdout, stderr = process.communicate(input, timeout)
            finally:
                process.kill()
        if check and process.returncode != 0:
            raise CommandFailed(process.returncode, process.args, stdout, stderr)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def kill(self) -> None:
        """Kills all its processes. New ones can be started."""
        self._fault("kill")

    def stats(self) -> list[dict[str, Any]]:
        """Its processes that have a device open, as `ferrule stats --json` gives them."""
        given = options({"cluster": self.cluster.folder, "host": self.name})
        processes: list[dict[str, Any]] = json.loads(call("stats", "--json", *given))
        return processes

    def counter(self, name: str) -> int:
        """The sum of a counter over its live processes."""
        return sum(process["counters"][name] for process in self.stats() if "counters" in process)

    def wait_until_listening(self, port: int, timeout: float = 30) -> None:
        """Waits for a listener on a TCP or rdma_cm port, without connecting to it."""

        # As /proc/net/tcp has it. On loopback, that shows the other hosts' sockets too.
        others = tuple(
            f"{int.from_bytes(socket.inet_aton(host.address), sys.byteorder):08X}:{port:04X}"
            for host in self.cluster
            if host is not self
        )

        def has_listener() -> bool:
            tables = self.run("cat /proc/net/tcp /proc/net/tcp6", check=False).stdout
            sockets = (line.split() for line in tables.splitlines())
            listeners = (row[1] for row in sockets if row[3] == TCP_LISTEN)
            return any(
                local.endswith(f":{port:04X}") and not local.endswith(others) for local in listeners
            ) or any(
                cm_id["state"] == "LISTEN" and cm_id["local"].endswith(f":{port}")
                for _, cm_id in self._objects("cm_ids")
            )

        wait_for(has_listener, f"a listener on port {port} of {self.name}", timeout)

    def wait_for_qp(self, timeout: float = 30) -> tuple[Process, int]:
        """Waits for a QP in RTS, and returns its process and its number."""

        def find() -> tuple[int, int] | None:
            ready = (
                (pid, qp["number"]) for pid, qp in self._objects("qps") if qp["state"] == "RTS"
            )
            return next(ready, None)

        pid, number = wait_for(find, f"a QP in RTS on {self.name}", timeout)
        return Process(pid, cluster=self.cluster.folder), number

    def _objects(self, kind: str) -> Iterator[tuple[int, dict[str, Any]]]:
        for process in self.stats():
            for device in process.get("devices", []):
                yield from ((process["pid"], item) for item in device[kind])


@final
class Cluster(Target):
    """Hosts that last until `close`, or until this process ends. It is a sequence of them.

    Other keywords are options of `ferrule cluster`, such as `nics=2`, `job=42` or `drop="1%"`.
    With `require_traffic`, `close` raises if no message has gone through Ferrule, or if
    it is a number of bytes, no process has had as many.
    """

    def __init__(
        self,
        size: int = 2,
        *,
        loopback: bool = False,
        require_traffic: bool | int | str = False,
        **settings: object,
    ) -> None:
        flags = {"--loopback": loopback, "--require-traffic": require_traffic is True}
        if not isinstance(require_traffic, bool):
            settings["require_traffic"] = require_traffic
        words = [*options({"hosts": size, **settings}), *(flag for flag in flags if flags[flag])]
        with ExitStack() as stack:
            self._attach(stack.enter_context(hold(words)), stack.pop_all())

    @classmethod
    def current(cls) -> Cluster | None:
        """The cluster that this process runs in. Closing it only ends its commands and faults."""
        if not os.environ.get("FERRULE_CLUSTER"):
            return None
        cluster, stack = cls.__new__(cls), ExitStack()
        stack.callback(cluster.clear_faults)
        stack.callback(cluster.heal)
        stack.callback(cluster._kill_descendants)
        cluster._attach(os.environ, stack)
        return cluster

    def _attach(self, variables: Mapping[str, str], cleanup: ExitStack) -> None:
        self.folder = variables["FERRULE_CLUSTER"]
        super().__init__("all", self.folder)
        addresses = variables["FERRULE_HOSTS"].split(",")
        self.hosts = [Host(self, rank, address) for rank, address in enumerate(addresses)]
        self._started: list[subprocess.Popen[Any]] = []
        self._cleanup = cleanup
        self._mark = uuid.uuid4().hex

    def _kill_descendants(self) -> None:
        """For a cluster that goes on. Returns when they have gone, and their ports with them."""
        killed: set[Path] = set()

        def have_gone() -> bool:
            for process in Path("/proc").glob("[0-9]*"):
                with suppress(OSError):
                    if self._mark.encode() in (process / "environ").read_bytes():
                        os.kill(int(process.name), signal.SIGKILL)
                        killed.add(process)
            return not any(process.exists() for process in killed)

        wait_for(have_gone, "the end of the commands")

    def __len__(self) -> int:
        return len(self.hosts)

    def __getitem__(self, rank: int) -> Host:
        return self.hosts[rank]

    def __iter__(self) -> Iterator[Host]:
        return iter(self.hosts)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the commands that were started, and then the cluster."""
        with self._cleanup:
            while self._started:
                with self._started.pop() as process:
                    process.kill()

    def partition(self, a: Hosts, b: Hosts, *, rdma_only: bool = False) -> None:
        """Loses all packets between two hosts, or between two groups of them."""
        self._between("partition", ["--rdma-only"] if rdma_only else [], a, b)

    def heal(self, a: Hosts | None = None, b: Hosts | None = None) -> None:
        """Undoes a partition or, with no argument, all of them."""
        self._between("heal", [], *(side for side in (a, b) if side is not None))

    def _between(self, fault: str, flags: list[str], *sides: Hosts) -> None:
        def name(hosts: Hosts) -> str:
            if isinstance(hosts, Host):
                if hosts.cluster.folder != self.folder:
                    raise UsageError(f"{hosts.name} is of another cluster")
                return hosts.name
            return str(hosts) if isinstance(hosts, (int, str)) else ",".join(map(name, hosts))

        call("fault", fault, f"--cluster={self.folder}", *flags, "--", *map(name, sides))


@contextmanager
def hold(words: list[str]) -> Iterator[dict[str, str]]:
    """Runs a cluster and gives its variables. However this process ends, so does its input."""
    command = [find_command(), "cluster", "--hold", *words]
    with tempfile.TemporaryFile("a+", errors="replace") as log:

        def take_log() -> str:
            log.seek(0)
            text = log.read()
            log.truncate(0)
            return text

        pipe = subprocess.PIPE
        # Ctrl-C is for this process, which may well go on.
        launcher = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True
        )
        with launcher:
            assert launcher.stdout is not None
            lines = [os.fsdecode(line)[:-1] for line in islice(launcher.stdout, 2)]
            if lines:
                sys.stderr.write(take_log())
                try:
                    yield dict(line.split("=", 1) for line in lines)
                finally:
                    # A child that this process has forked may keep its input open.
                    launcher.terminate()
        if launcher.returncode != 0:
            fail(launcher.returncode, take_log())
        sys.stderr.write(take_log())


def wait_for(look: Callable[[], T | None], what: str, timeout: float = 30) -> T:
    """Calls `look` until it returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while True:
        found = look()
        if found:
            return found
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s in vain for {what}")
        time.sleep(0.01)
