"""Ferrule as the target, against the scripted initiator."""

import re
import struct

import pytest

from initiator import SUM, Initiator
from link import NATIVE, NATIVE6, UDP, UDP6, first
from program import BLANK, IMMEDIATE, pattern, received, written
from wire import (
    KEY,
    MTU,
    Ack,
    Code,
    Control,
    Cp,
    Medium,
    Nack,
    Op,
    Reason,
    Request,
    Small,
    Standard,
    distance,
)

each_order = pytest.mark.parametrize("ordered", [False, True], ids=["rud", "rod"])


@each_order
@pytest.mark.parametrize("framing", [NATIVE, NATIVE6, UDP, UDP6], ids=str)
def test_each_operation(link, program, qp, ordered):
    initiator, data = Initiator(link, ordered, start=0xFFFFFFFE), pattern(2100)
    qp.receive(1, 8192, 4096)
    initiator.send(data, immediate=IMMEDIATE)
    initiator.finish()
    initiator.write(3, data, immediate=7)
    initiator.finish()
    assert qp.completions(2) == [received(1, 2100, IMMEDIATE), written(2100, 7)]
    assert qp.load(8192, 2101) == data + BLANK
    assert qp.load(2, 2102) == BLANK + data + BLANK

    qp.store(4096, struct.pack("=Q", 5))
    short, long, add = initiator.read(5, 8), initiator.read(5, 2098), initiator.fetch_add(4096, 2)
    assert initiator.finish() == [Code.OK] * 5
    assert (short.data, long.data, add.data) == (data[2:10], data[2:], struct.pack(">Q", 5))
    assert qp.load(4096, 8) == struct.pack("=Q", 7)
    initiator.close()
    program.await_count("pdcs_closed", 1)
    assert program.lines() == []


@each_order
def test_a_syn_is_acknowledged_before_its_read_data(link, qp, ordered):
    data = pattern(5000)
    qp.store(0, data)
    initiator = Initiator(link, ordered)
    read = initiator.read(0, 5000)
    assert initiator.finish() == [Code.OK]
    assert read.data == data
    assert isinstance(link.received[0], Ack)


@each_order
def test_read_data_that_comes_before_the_pdc_id(link, program, qp, ordered):
    def is_rejected():
        return any(isinstance(it, Nack) and it.reason == Reason.MISMATCH for it in link.sent)

    data = pattern(5000)
    qp.store(0, data)
    link.lose_received = lambda it: isinstance(it, Ack) and not is_rejected()
    initiator = Initiator(link, ordered)
    read = initiator.read(0, 5000)
    assert initiator.finish() == [Code.OK]
    assert read.data == data
    assert is_rejected()
    assert program.counters()["pdcs_closed"] == 0


@pytest.mark.parametrize("length", [17, MTU, 5000])
def test_the_last_packet_of_read_data_asks_for_an_ack(link, qp, initiator, length):
    initiator.read(0, length)
    assert initiator.finish() == [Code.OK]
    *_, last = link.seen(Request, retx=False)
    assert last.ses.offset + len(last.ses.payload) == length
    assert last.ar


def test_a_read_that_is_longer_than_the_window(link, qp, initiator):
    data = pattern(400 * MTU)
    qp.store(0, data)
    read = initiator.read(0, len(data))
    assert initiator.finish() == [Code.OK]
    assert read.data == data
    assert not any(isinstance(it, Nack) for it in link.sent)


@pytest.mark.parametrize("gaps", [[3], [3, 4], [3, 9]], ids=str)
def test_rod_keeps_early_packets_and_nacks_each_gap_once(link, qp, gaps):
    """The initiator resends the PSN that a NACK names. Its timer is off: the test fills gaps."""
    initiator = Initiator(link, ordered=True, timeout=None)
    initiator.write(0, b"open")
    initiator.finish()
    link.lose_sent = lambda it: distance(it.psn, initiator.start) in gaps and not it.retx
    data = [pattern(4, n) for n in range(12 + 2 * len(gaps))]
    for n in range(len(data)):
        qp.receive(n, 4 * n, 4)
    unsent = iter(data)
    for _ in range(12):
        initiator.send(next(unsent))
    for count, gap in enumerate(gaps, 1):
        link.run_until(lambda gap=gap: initiator.messages[gap - 1].is_done)
        # Only an early packet can draw a NACK.
        initiator.send(next(unsent))
        initiator.send(next(unsent))
        link.run_until(lambda count=count: len(link.seen(Nack)) >= count)
        initiator.transmit(gap)
    assert set(initiator.finish()) == {Code.OK}
    assert qp.completions(len(data)) == [received(n, 4) for n in range(len(data))]
    assert qp.load(0, 4 * len(data)) == b"".join(data)
    nacks = [(it.reason, distance(it.payload, initiator.start)) for it in link.seen(Nack)]
    assert nacks == [(Reason.OUT_OF_ORDER, it) for it in gaps]


@each_order
def test_a_whole_window_that_is_resent_every_5_ms(link, program, qp, ordered):
    initiator, count = Initiator(link, ordered, timeout=0.005), 100
    qp.store(0, bytes(8))
    # One receive is left over for a send that is executed twice.
    for n in range(count + 1):
        qp.receive(n, 8 + 4 * n, 4)
    adds = []
    for n in range(count):
        adds.append(initiator.fetch_add(0, 1))
        initiator.send(struct.pack(">I", n))
    # However quick Ferrule is, the first window leaves three times.
    link.lose_received = lambda it: len(link.sent) < 3 * 128
    assert initiator.finish() == [Code.OK] * 2 * count
    initiator.close()

    assert sorted(it.data for it in adds) == [struct.pack(">Q", n) for n in range(count)]
    assert qp.load(0, 8) == struct.pack("=Q", count)
    assert sorted(it.wr_id for it in qp.completions(count)) == list(range(count))
    assert sorted(struct.unpack(f">{count}I", qp.load(8, 4 * count))) == list(range(count))
    assert program.counters()["duplicate_packets"] > 0


@pytest.mark.parametrize("lost_requests", [0, 1])
def test_it_asks_for_a_close_when_its_last_qp_is_destroyed(link, program, qp, lost_requests):
    initiator = Initiator(link)
    initiator.write(0, b"first")
    assert initiator.finish() == [Code.OK]
    link.lose_received = first(lost_requests, lambda it: isinstance(it, Control))
    qp.destroy()
    link.run_until(lambda: initiator.is_closed)
    assert link.seen(Control, kind=Cp.CLOSE_REQUEST)

    qp, initiator = program.open(pid=1), Initiator(link, pdcid=2)
    initiator.write(0, b"second", pid=1)
    assert initiator.finish() == [Code.OK]
    assert qp.load(0, 6) == b"second"


# Its eager length, the address to read from, and the offset and key there.
RENDEZVOUS = struct.pack(">IIQQ", 4, 15, 0, KEY) + b"data"
OPERAND = SUM + struct.pack(">Q", 1)

UNSUPPORTED = [
    ("tagged send", Standard(Op.TAGGED, 4, b"data", key=0x77)),
    ("tagged send", Standard(Op.DEFERRABLE_TAGGED, 4, b"data", key=0x77)),
    ("rendezvous", Standard(Op.RENDEZVOUS, 9000, RENDEZVOUS)),
    ("rendezvous", Standard(Op.RENDEZVOUS_TAGGED, 9000, RENDEZVOUS, key=0x77)),
    ("tagged.* atomic", Standard(Op.TAGGED_ATOMIC, 8, OPERAND, key=KEY)),
    ("tagged.* atomic", Standard(Op.TAGGED_FETCH, 8, OPERAND, key=KEY)),
    ("ready.to.restart", Standard(Op.READY_TO_RESTART, key=1)),
    ("small", Small(Op.SEND, 4, b"data")),
    ("medium", Medium(Op.SEND, 4, b"data")),
]


@pytest.mark.parametrize(
    "name, request_",
    UNSUPPORTED,
    ids=[f"{type(it).__name__}-{it.opcode.name}" for _, it in UNSUPPORTED],
)
def test_what_the_verbs_cannot_receive(link, program, qp, name, request_):
    qp.receive(1, 0, 9000)
    qp.receive(2, 0, 9000)
    # It opens a PDC of each kind, and a plain send follows it there.
    for wr_id, ordered in [(1, False), (2, True)]:
        initiator = Initiator(link, ordered, pdcid=wr_id)
        initiator.post(request_)
        assert initiator.finish() == [Code.UNSUPPORTED]
        assert qp.poll() is None
        assert qp.load(0, 8) == BLANK * 8
        if not ordered:
            (line,) = link.run_until(program.lines)
            assert re.search(name, line)

        initiator.send(b"plain")
        assert initiator.finish() == [Code.UNSUPPORTED, Code.OK]
        assert qp.completions(1) == [received(wr_id, 5)]
        qp.store(0, BLANK * 8)


def test_a_deferrable_send_is_a_plain_one(qp, initiator):
    data = pattern(8192)
    qp.receive(1, 0, 8192)
    # The sender's token is in the offset field.
    initiator.send(data, Op.DEFERRABLE, address=5 << 32)
    assert initiator.finish() == [Code.OK]
    assert qp.completions(1) == [received(1, 8192)]
    assert qp.load(0, 8192) == data
