"""Ferrule's side: `c-tests/uet/driver.c` under `ferrule run`."""

import json
import os
import random
import subprocess
from dataclasses import dataclass

from wire import INDEX, INITIATOR, JOB, KEY, MTU

SUCCESS, REM_INV_REQ_ERR, REM_ACCESS_ERR = 0, 9, 10
RECV, RECV_RDMA_WITH_IMM = 128, 129

# What a QP's memory holds at first.
BLANK = b"\xee"
IMMEDIATE = 0x1122334455667788


def pattern(length, seed=0):
    return random.Random(seed).randbytes(length)


@dataclass
class Completion:
    """All but the first two fields are set only for what has arrived. No immediate is 0."""

    wr_id: int
    status: int = SUCCESS
    opcode: int | None = None
    length: int = 0
    immediate: int = 0
    source: int = INITIATOR
    job: int = JOB


def received(wr_id, length, immediate=0):
    return Completion(wr_id, SUCCESS, RECV, length, immediate)


def written(length, immediate):
    return Completion(0, SUCCESS, RECV_RDMA_WITH_IMM, length, immediate)


class Program:
    def __init__(self, link, folder, options, job_fd):
        self.link, self._folder = link, folder
        self._qps = 0
        folder.mkdir()
        gid = link.address if link.framing.ipv6 else f"::ffff:{link.address}"
        command = ["ferrule", "run", "--netdev", link.far_address, "--stats-dir", folder, *options]
        command += ["--", os.environ["RU_DRIVER"], "udp" if link.framing.udp else "ip", gid]
        with open(folder / "stderr", "w") as stderr:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                pass_fds=[job_fd] if job_fd else [],
                env=os.environ | ({"UET_JOB_FD": str(job_fd)} if job_fd else {}),
            )

    def ask(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"the program has ended: {self.lines()}"
        return answer.strip()

    def open(self, pid=0, mtu=MTU, ordered=False):
        """A new PD and QP, whose memory peers reach with KEY."""
        qp = Qp(self, self._qps)
        self._qps += 1
        qp.ask("open", INDEX << 12 | pid, mtu, int(ordered))
        qp.register(KEY)
        return qp

    def kill(self):
        with self._process:
            self._process.kill()

    def lines(self):
        """What it has written to stderr."""
        return (self._folder / "stderr").read_text().splitlines()

    def counters(self):
        (file,) = self._folder.glob("*.json")
        return json.loads(file.read_text())

    def await_count(self, name, count):
        self.link.run_until(lambda: self.counters()[name] >= count)
        assert self.counters()[name] == count


class Qp:
    def __init__(self, program, index):
        self.program, self._index = program, index

    def ask(self, command, *arguments):
        return self.program.ask(command, self._index, *arguments)

    def register(self, key):
        self.ask("register", key)

    def destroy(self):
        self.ask("destroy")

    def store(self, offset, data):
        self.ask("store", offset, len(data), data.hex())

    def load(self, offset, length):
        return bytes.fromhex(self.ask("load", offset, length))

    def receive(self, wr_id, offset, length):
        self.ask("receive", wr_id, offset, length)

    def post(self, operation, length, wr_id=0, offset=0, key=KEY, address=0, immediate=0):
        """Posts a send, write or read to the peer. `offset` is ours, and `address` the peer's."""
        self.ask("post", INDEX << 12, wr_id, offset, length, operation, key, address, immediate)

    def poll(self):
        answer = self.ask("poll")
        return Completion(*map(int, answer.split())) if answer else None

    def completion(self):
        """Runs the link until there is one."""
        return self.program.link.run_until(self.poll)

    def completions(self, count):
        """The next `count`, after which there must be none."""
        completions = [self.completion() for _ in range(count)]
        assert self.poll() is None
        return completions

    def complete(self, operation, length, **arguments):
        """Posts a request, and gives its status."""
        self.post(operation, length, **arguments)
        return self.completion().status
