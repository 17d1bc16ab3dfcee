"""Ferrule as the initiator, against the scripted target."""

import time

import pytest

from link import NATIVE, NATIVE6, UDP, UDP6, first
from program import IMMEDIATE, REM_ACCESS_ERR, REM_INV_REQ_ERR, SUCCESS, pattern
from receiver import WINDOW
from target import Arrival
from wire import KEY, MTU, Ack, Code, Control, Cp, Op, Reason, Request, distance

each_order = pytest.mark.parametrize("ordered", [False, True], ids=["rud", "rod"])

LONG = 3 * WINDOW * MTU
FEW_NACKS = 16


def carries(opcode):
    return lambda packet: isinstance(packet, Request) and packet.ses.opcode == opcode


def is_clear(packet):
    return isinstance(packet, Control) and packet.kind == Cp.CLEAR


def lose_acks_until_it_resends(link):
    """Ferrule then has as many packets in flight as it dares. Its no-op is still answered."""
    before = len(link.received)

    def has_resent():
        return any(
            isinstance(it, Request) and it.retx and not it.syn for it in link.received[before:]
        )

    link.lose_sent = lambda it: (
        isinstance(it, Ack) and it.ses.code != Code.UNSUPPORTED and not has_resent()
    )


def statuses(qp, count):
    return {it.wr_id: it.status for it in qp.completions(count)}


@each_order
@pytest.mark.parametrize("framing", [NATIVE, NATIVE6, UDP, UDP6], ids=str)
def test_each_operation(link, program, target, ordered):
    qp, data = program.open(ordered=ordered), pattern(2100)
    qp.store(0, data)
    target.receives = [4096, 4096]
    assert qp.complete("send", 2100, immediate=IMMEDIATE) == SUCCESS
    assert qp.complete("send", 0) == SUCCESS
    assert qp.complete("write", 2100, address=3, immediate=7) == SUCCESS
    assert target.memory[:2104] == bytes(3) + data + bytes(1)
    assert target.arrivals == [
        Arrival(Op.SEND, data, IMMEDIATE),
        Arrival(Op.SEND, b""),
        Arrival(Op.WRITE, data, 7),
    ]
    for offset, length in [(4096, 8), (8192, 2098)]:
        assert qp.complete("read", length, offset=offset, address=5) == SUCCESS
        assert qp.load(offset, length) == data[2:][:length]

    assert {it.ses.opcode for it in link.seen(Request, syn=True)} == {Op.NOOP}
    assert {it.ordered for it in link.seen(Request)} == {ordered}
    assert program.counters()["pdcs_opened"] == 1
    assert program.lines() == []


@each_order
def test_a_long_write(program, target, ordered):
    qp, data = program.open(ordered=ordered), pattern(LONG)
    qp.store(0, data)
    assert qp.complete("write", LONG) == SUCCESS
    assert target.memory[:LONG] == data
    assert Reason.OUTSIDE_WINDOW not in target.nacks


@each_order
@pytest.mark.parametrize("lost", ["head", "tail", "acks"])
def test_a_run_of_lost_packets(link, program, target, ordered, lost):
    """The target sends no SACK and no NACK. A time-out for each packet would take too long."""
    qp, data = program.open(ordered=ordered), pattern(WINDOW * MTU)
    qp.store(0, data)
    assert qp.complete("write", 8) == SUCCESS
    if lost == "acks":
        lose_acks_until_it_resends(link)
    else:
        run = range(len(data) - 8 * MTU) if lost == "head" else range(8 * MTU, len(data))
        link.lose_received = lambda it: (
            carries(Op.WRITE)(it) and it.ses.offset in run and not it.retx
        )
    assert qp.complete("write", len(data)) == SUCCESS
    assert target.memory[: len(data)] == data
    assert program.counters()["retransmits"] > 0


@pytest.mark.parametrize("lost_clears", [0, 2])
def test_a_window_that_is_full_behind_a_guaranteed_response(link, qp, target, lost_clears):
    data = pattern(LONG)
    qp.store(0, data)
    link.lose_sent = lambda it: isinstance(it, Ack) and it.ses.code == Code.BAD_KEY
    qp.post("write", 8, wr_id=1, key=KEY + 1)
    qp.post("write", LONG, wr_id=2)
    (pdc,) = link.run_until(target.pdcs.values)
    link.run_until(lambda: len(pdc.arrived) == 1 + WINDOW)
    # It asks for the lost response again, by which time any packet beyond the window would be here.
    asked = len(link.received)
    link.run_until(lambda: any(pdc.number(it.psn) == 1 for it in link.received[asked:]))
    assert (pdc.cack, target.nacks) == (0, [])

    link.lose_sent = lambda it: False
    link.lose_received = first(lost_clears, is_clear)
    asked = len(link.received)
    assert statuses(qp, 2) == {1: REM_ACCESS_ERR, 2: SUCCESS}
    assert target.memory[:LONG] == data
    assert sum(map(is_clear, link.received[asked:])) > lost_clears
    assert len(target.nacks) <= FEW_NACKS


@each_order
@pytest.mark.parametrize("is_late", [False, True], ids=["at_once", "late"])
@pytest.mark.parametrize(
    "operation, status", [("write", REM_ACCESS_ERR), ("send", REM_INV_REQ_ERR)]
)
def test_a_long_refused_message(link, program, target, ordered, is_late, operation, status):
    qp = program.open(ordered=ordered)
    target.receives = [MTU]
    if is_late:
        lose_acks_until_it_resends(link)
    assert qp.complete(operation, LONG, key=KEY + 1) == status
    assert qp.complete("write", 8) == SUCCESS
    assert target.memory[:9] == qp.load(0, 8) + bytes(1)
    assert target.nacks.count(Reason.OUTSIDE_WINDOW) <= FEW_NACKS
    assert program.counters()["pdcs_opened"] == 1


def test_a_long_send_that_finds_no_receive_at_first(link, qp, target):
    data = pattern(LONG)
    qp.store(0, data)
    qp.post("send", LONG)
    # The no-op and two attempts.
    link.run_until(lambda: sum(it.ses.som for it in link.seen(Request, retx=False)) >= 3)
    target.receives = [LONG]
    assert qp.completion().status == SUCCESS
    assert target.arrivals == [Arrival(Op.SEND, data)]
    assert target.nacks.count(Reason.OUTSIDE_WINDOW) <= FEW_NACKS


@each_order
@pytest.mark.parametrize("reason", [Reason.NO_BUFFER, Reason.OUTSIDE_WINDOW], ids=hex)
def test_resends_after_nacks_are_paced(link, program, target, ordered, reason):
    """A crowded machine can only lower the count. Without pacing it is over a thousand."""
    qp = program.open(ordered=ordered)
    assert qp.complete("write", 4) == SUCCESS
    end = time.monotonic() + 0.2
    target.refuse = lambda it: reason if not target.nacks or time.monotonic() < end else None
    assert qp.complete("write", 8) == SUCCESS
    assert target.memory[:8] == qp.load(0, 8)
    assert 1 <= len(target.nacks) <= 60


@pytest.mark.parametrize("lost_acks", [0, 1])
def test_rod_does_not_trust_a_cack_over_buffered_packets(link, program, target, lost_acks):
    qp = program.open(ordered=True)
    target.memory[64:72] = b"contents"
    assert qp.complete("write", 8) == SUCCESS
    (pdc,) = target.pdcs.values()

    link.lose_received = lambda it: (
        carries(Op.WRITE)(it) and it.ses.key == KEY and len(pdc.early) < 2
    )
    link.lose_sent = first(2 * lost_acks, lambda it: isinstance(it, Ack) and it.flags)
    qp.post("write", 8, wr_id=1)
    qp.post("write", 8, wr_id=2, key=KEY + 1)
    qp.post("read", 8, wr_id=3, offset=100, address=64)
    assert statuses(qp, 3) == {1: SUCCESS, 2: REM_ACCESS_ERR, 3: SUCCESS}
    assert qp.load(100, 8) == b"contents"
    assert any(distance(it.cack, it.psn) == 2 for it in link.sent if isinstance(it, Ack))


def test_rod_asks_for_an_ack_of_every_packet(link, program, target):
    assert program.open(ordered=True).complete("write", 40 * MTU) == SUCCESS
    assert len(link.seen(Request)) > 40
    assert link.seen(Request, ar=False) == []


@each_order
@pytest.mark.parametrize("opcode", [Op.SEND, Op.WRITE], ids=["send", "write"])
def test_an_immediate_survives_the_loss_of_its_packet(link, program, target, ordered, opcode):
    qp, data = program.open(ordered=ordered), pattern(5000)
    qp.store(0, data)
    target.receives = [5000]
    link.lose_received = first(1, carries(opcode))
    assert qp.complete(opcode.name.lower(), 5000, immediate=IMMEDIATE) == SUCCESS
    assert target.arrivals == [Arrival(opcode, data, IMMEDIATE)]
    assert program.counters()["retransmits"] > 0


@pytest.mark.parametrize("operation", ["write", "read"])
def test_beyond_the_region(qp, target, operation):
    assert qp.complete(operation, 2100, address=len(target.memory) - 2099) == REM_ACCESS_ERR
    assert qp.complete(operation, 2100, address=len(target.memory) - 2100) == SUCCESS


@pytest.mark.parametrize("operation", ["write", "send"])
def test_another_payload_mtu(link, program, target, operation):
    target.receives = [10000]
    assert program.open(mtu=4096).complete(operation, 10000) != SUCCESS
    (line,) = link.run_until(program.lines)
    assert "MTU" in line
    assert target.arrivals == []


def test_it_closes_with_its_last_qp(link, program, qp, target):
    assert qp.complete("write", 8) == SUCCESS
    qp.destroy()
    link.run_until(lambda: target.closed)
    # Otherwise a NACK would end the PDC, if the ACK had not.
    link.roles.remove(target)
    link.drain()
    closes = len(link.seen(Control, kind=Cp.CLOSE))
    program.await_count("pdcs_closed", 1)
    link.drain()
    assert len(link.seen(Control, kind=Cp.CLOSE)) <= closes + 1
    assert program.lines() == []
