"""One PDC of the scripted initiator reaches several PDs and processes."""

import random
import struct

import pytest

from initiator import Initiator
from link import NATIVE, UDP
from program import BLANK, RECV, pattern, received, written
from wire import IDEMPOTENT, KEY, Ack, Code, Control, Cp, Nack, Op, Reason, Rudi, Standard, Uud

each_order = pytest.mark.parametrize("ordered", [False, True], ids=["rud", "rod"])
plain_and_encrypted = pytest.mark.parametrize("is_encrypted", [False, True], ids=["crc", "tss"])

ROUNDS, LENGTH = 5, 2100
# Places in each QP's memory.
COUNTER, READABLE, RECEIVED, WRITTEN, FORBIDDEN = 0, 0x1000, 0x10000, 0x20000, 0x30000


@pytest.fixture
def is_encrypted():
    """Tests override it with a parameter."""
    return False


@pytest.fixture
def qps(request, is_encrypted, job_fd):
    """By PIDonFEP. The first two are in one process."""
    start = request.getfixturevalue("start_with_key" if is_encrypted else "start")
    one, two, three = (start(job_fd=job_fd) for _ in range(3))
    return {1: one.open(1), 2: one.open(2), 3: two.open(3), 4: three.open(4)}


class Workload:
    """Every kind of request for one QP, with bytes that no other QP gets."""

    def __init__(self, initiator, pid, qp):
        self.initiator, self.pid, self.qp = initiator, pid, qp
        self.readable = pattern(LENGTH, pid)
        self.data = [pattern(LENGTH, 100 * pid + n) for n in range(ROUNDS)]
        self.successes, self.reads, self.adds, self.refusals = [], [], [], []
        qp.store(COUNTER, bytes(8))
        qp.store(READABLE, self.readable)
        # One is left over for a send that is executed twice.
        for n in range(ROUNDS + 1):
            qp.receive(n, RECEIVED + n * LENGTH, LENGTH)

    def post(self, n):
        initiator, pid, data = self.initiator, self.pid, self.data[n]
        self.adds.append(initiator.fetch_add(COUNTER, 1, pid=pid))
        self.successes.append(initiator.send(data, immediate=n + 1, pid=pid))
        self.refusals.append(initiator.write(FORBIDDEN, data, key=KEY + 1, pid=pid))
        self.successes.append(initiator.write(WRITTEN + n * LENGTH, data, immediate=n + 1, pid=pid))
        self.reads += [initiator.read(READABLE, length, pid=pid) for length in (8, LENGTH)]

    def check(self):
        qp, in_order = self.qp, list if self.initiator.ordered else sorted
        assert {it.code for it in self.successes + self.reads + self.adds} == {Code.OK}
        assert {it.code for it in self.refusals} == {Code.BAD_KEY}
        assert [it.data for it in self.reads] == [self.readable[:8], self.readable] * ROUNDS
        assert in_order(it.data for it in self.adds) == [
            struct.pack(">Q", n) for n in range(ROUNDS)
        ]
        assert qp.load(COUNTER, 8) == struct.pack("=Q", ROUNDS)
        assert qp.load(WRITTEN, ROUNDS * LENGTH) == b"".join(self.data)
        assert qp.load(FORBIDDEN, LENGTH) == BLANK * LENGTH

        completions = qp.completions(2 * ROUNDS)
        assert in_order(it.immediate for it in completions) == sorted(2 * [*range(1, ROUNDS + 1)])
        sends = [it for it in completions if it.opcode == RECV]
        assert sorted(it.wr_id for it in sends) == list(range(ROUNDS))
        for send in sends:
            assert send == received(send.wr_id, LENGTH, send.immediate)
            assert qp.load(RECEIVED + send.wr_id * LENGTH, LENGTH) == self.data[send.immediate - 1]
        assert all(it == written(LENGTH, it.immediate) for it in completions if it not in sends)


@each_order
@pytest.mark.parametrize(
    "framing, faults, is_encrypted",
    [(NATIVE, 0, False), (NATIVE, 0.1, False), (UDP, 0.1, False), (NATIVE, 0.1, True)],
    ids=["ip", "ip-faults", "udp-faults", "encrypted-faults"],
)
def test_every_operation(link, qps, ordered, faults):
    initiator, chance = Initiator(link, ordered, timeout=0.02), random.Random(1)
    link.lose_sent = link.repeat_sent = link.lose_received = lambda _: chance.random() < faults
    workloads = [Workload(initiator, pid, qp) for pid, qp in qps.items()]
    for n in range(ROUNDS):
        for workload in workloads:
            workload.post(n)
    initiator.finish()
    initiator.close()
    for workload in workloads:
        workload.check()


@each_order
@plain_and_encrypted
def test_syn_packets_for_different_processes_open_one_pdc(link, qps, ordered):
    pids = [1, 3, 4, 2]
    for qp in qps.values():
        qp.store(0, bytes(8))
    for pdcid in range(1, 13):
        initiator = Initiator(link, ordered, pdcid, start=pdcid << 20, timeout=0.02)
        pids = pids[1:] + pids[:1]
        adds = [initiator.fetch_add(0, 1, pid=pid) for pid in pids]
        assert initiator.finish() == [Code.OK] * 4
        assert [it.data for it in adds] == [struct.pack(">Q", pdcid - 1)] * 4
        initiator.close()
    assert [it.load(0, 8) for it in qps.values()] == [struct.pack("=Q", 12)] * 4


@each_order
@pytest.mark.parametrize("pids", [[9, 1, 3], [1, 9, 3], [1, 4, 3]], ids=str)
def test_an_unknown_pid_does_not_harm_the_pdc(link, qps, ordered, pids):
    """Nobody has PIDonFEP 9, and a PD without a QP has 4."""
    initiator, data = Initiator(link, ordered), pattern(LENGTH)
    qps.pop(4).destroy()
    for pid in pids:
        message = initiator.write(0, data, pid=pid)
        initiator.finish()
        assert message.code == (Code.OK if pid in qps else Code.BAD_PID)
    assert qps[1].load(0, LENGTH) == qps[3].load(0, LENGTH) == data
    assert link.seen(Control, kind=Cp.CLOSE_REQUEST) == []


@each_order
def test_a_process_without_a_qp_leaves_the_pdc_to_another(link, qps, ordered):
    initiator = Initiator(link, ordered)
    qps[4].destroy()
    initiator.write(0, b"first", pid=4)
    (nack,) = link.run_until(lambda: link.received)
    assert nack == Nack(Reason.NO_PDC, initiator.start, 0, initiator.pdcid)
    initiator.write(0, b"second", pid=1)
    assert initiator.finish() == [Code.BAD_PID, Code.OK]
    assert qps[1].load(0, 6) == b"second"


def test_the_next_pdc_reaches_the_processes_that_stay(link, qps):
    initiator = Initiator(link)
    for pid in (3, 4):
        initiator.write(0, b"first", pid=pid)
        assert set(initiator.finish()) == {Code.OK}
    qps[3].destroy()
    link.run_until(lambda: initiator.is_closed)

    initiator = Initiator(link, pdcid=2)
    for pid in (4, 3, 1):
        initiator.write(0, b"second", pid=pid)
    ok, gone, also_ok = initiator.finish()
    assert ok == also_ok == Code.OK != gone
    assert [qps[pid].load(0, 6) for pid in (4, 3, 1)] == [b"second", b"first" + BLANK, b"second"]


@each_order
def test_a_killed_process_does_not_harm_the_pdc(link, qps, ordered):
    initiator = Initiator(link, ordered)
    for pid in (1, 3):
        initiator.write(0, b"first", pid=pid)
        assert set(initiator.finish()) == {Code.OK}
    qps[3].program.kill()
    for pid in (3, 4):
        initiator.write(0, b"second", pid=pid)
    assert initiator.finish()[2:] == [Code.BAD_PID, Code.OK]
    assert qps[4].load(0, 6) == b"second"


def test_a_successor_is_reached_by_the_next_pdc(link, qps, start, job_fd):
    initiator = Initiator(link)
    for pid in (1, 3):
        initiator.write(0, b"first", pid=pid)
        assert set(initiator.finish()) == {Code.OK}
    qps[3].program.kill()
    successor = start(job_fd=job_fd).open(3)
    initiator.write(0, b"second", pid=3)
    assert initiator.finish()[-1] == Code.UNDELIVERABLE
    link.run_until(lambda: initiator.is_closed)
    assert successor.load(0, 6) == BLANK * 6

    initiator = Initiator(link, pdcid=2)
    for pid in (1, 3):
        initiator.write(0, b"third", pid=pid)
        assert set(initiator.finish()) == {Code.OK}
    assert successor.load(0, 5) == b"third"


@pytest.mark.parametrize("is_killed", [False, True], ids=["destroyed", "killed"])
def test_a_forwarded_syn_is_executed_once_though_its_forwarder_leaves(link, qps, is_killed):
    initiator = Initiator(link, timeout=None)
    qps[3].store(COUNTER, bytes(8))
    link.lose_received = lambda _: True
    initiator.write(0, b"first", pid=4)
    link.run_until(lambda: link.received)
    initiator.fetch_add(COUNTER, 1, pid=3)
    link.run_until(
        lambda: any(
            it.cack == initiator.start + 1 or it.psn == initiator.start + 1 for it in link.seen(Ack)
        )
    )
    if is_killed:
        qps[4].program.kill()
    else:
        qps[4].destroy()
    link.roles.clear()
    link.drain()
    answers = len(link.seen(Ack) + link.seen(Nack))
    initiator.transmit(1)
    link.run_until(lambda: len(link.seen(Ack) + link.seen(Nack)) > answers)
    assert qps[3].load(COUNTER, 8) == struct.pack("=Q", 1)


def test_a_first_forwarded_request_reaches_one_holder(link, start, job_fd):
    """Whatever the first holder sends is lost."""
    owner, mute = start(job_fd=job_fd).open(1), start("--drop", "100%", job_fd=job_fd).open(3)
    initiator = Initiator(link, timeout=None)
    initiator.write(0, b"first", pid=1)
    initiator.finish()
    mute.receive(1, 0, 8)
    message = initiator.send(b"once", pid=3)
    mute.program.await_count("injected_drops", 1)
    assert mute.poll() is None
    mute.program.kill()
    successor = start(job_fd=job_fd).open(3)
    successor.receive(1, 0, 8)
    initiator.transmit(1)
    link.run_until(lambda: message.is_done)
    assert successor.completions(1) == [received(1, 4)]
    assert owner.load(0, 5) == b"first"


def test_pdcs_that_have_closed_make_room_for_more(link, qps):
    for number in range(1100):
        link.roles.clear()
        initiator = Initiator(link, pdcid=1 + number % 60, start=number << 16)
        for pid in (1, 3):
            initiator.write(0, b"x", pid=pid)
            assert set(initiator.finish()) == {Code.OK}
        initiator.close()


def test_a_send_that_finds_no_receive_in_another_process(link, qps):
    initiator, data = Initiator(link), pattern(LENGTH)
    initiator.write(0, b"first", pid=1)
    initiator.finish()
    initiator.send(data, pid=3)
    assert initiator.finish() == [Code.OK, Code.NO_MATCH]
    qps[3].receive(1, 0, LENGTH)
    initiator.send(data, pid=3)
    assert initiator.finish() == [Code.OK, Code.NO_MATCH, Code.OK]
    assert qps[3].completions(1) == [received(1, LENGTH)]
    assert qps[3].load(0, LENGTH) == data


@plain_and_encrypted
def test_rudi_and_uud_find_their_process(link, qps):
    for pid, qp in qps.items():
        data = pattern(8, pid)
        qp.register(IDEMPOTENT | KEY)
        qp.receive(1, 8, 8)
        link.send(Rudi(pid, Standard(Op.WRITE, 8, data, pid=pid, key=IDEMPOTENT | KEY)))
        link.send(Uud(Standard(Op.SEND, 8, data, pid=pid)))
        assert qp.completions(1) == [received(1, 8)]
        (response,) = link.run_until(lambda pid=pid: link.seen(Rudi, packet_id=pid))
        assert response.ses.code == Code.OK
        assert qp.load(0, 16) == 2 * data
