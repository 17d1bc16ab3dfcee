"""Ferrule takes B's place in each capture that is not encrypted."""

import struct
from dataclasses import replace

import pytest

from captures import Replay, Result, captured_pattern, read_data, sides
from link import NATIVE, NATIVE6, UDP
from program import BLANK, IMMEDIATE, received, written
from wire import IDEMPOTENT, KEY, Ack, Code, Op, Rudi, Standard

# What A sends, and what B's region holds before a read.
SENT, OTHER_SENT = captured_pattern(8192, 0x1F), captured_pattern(4, 0x3E)
REGION = captured_pattern(4096, 0x17)
RECEIVED = 0x10000


def test_rud_basic(link, qp):
    replay = Replay(link, "rud-basic")
    qp.receive(1, RECEIVED, 4096)
    replay.play_alike(3)
    assert qp.completions(1) == [received(1, 2100, IMMEDIATE)]
    assert qp.load(RECEIVED, 2101) == SENT[:2100] + BLANK
    replay.play_alike(3)
    assert qp.completions(1) == [written(2100, IMMEDIATE)]
    assert qp.load(2, 2102) == BLANK + SENT[:2100] + BLANK
    qp.store(0, REGION)
    replay.play_alike(4)
    assert read_data(link.received) == read_data(replay.answers)
    replay.finish()


@pytest.mark.parametrize("name", ["ack-cc", "ack-ccx"])
def test_the_short_exchange(link, qp, name):
    replay = Replay(link, name)
    qp.receive(1, RECEIVED, 4096)
    replay.play_alike(2)
    assert qp.completions(1) == [received(1, 4, IMMEDIATE)]
    assert (qp.load(RECEIVED, 4), qp.load(3, 8)) == (SENT[:4], SENT[:8])
    qp.store(0, REGION)
    replay.play_alike(1)
    replay.finish()


def test_rod_no_buffer(link, qp):
    replay = Replay(link, "rod-no-buffer")
    replay.play_alike(1)
    assert qp.load(3, 8) == SENT[:8]
    # The capture has "no match", which is not meant for ROD.
    assert replay.play(1) == [Result(Code.DISABLED)]
    qp.receive(1, RECEIVED, 4)
    qp.receive(2, RECEIVED + 4, 4)
    replay.play_alike(3)
    assert qp.completions(2) == [received(1, 4), received(2, 4)]
    assert qp.load(RECEIVED, 8) == SENT[:4] + OTHER_SENT
    replay.finish()


def test_close(link, program, qp):
    replay = Replay(link, "close")
    for n in (1, 2):
        qp.receive(n, 4 * n, 4)
        replay.play_alike(1)
        assert qp.completions(1) == [received(n, 4)]
        assert qp.load(4 * n, 4) == SENT[:4]
        program.await_count("pdcs_closed", n)
    replay.finish()


def test_atomics(link, qp):
    replay = Replay(link, "atomics")
    qp.store(0x40, bytes(16))
    for value in [5, 2**33 + 5, 2**33 + 5, 77]:
        replay.play_alike(1)
        assert qp.load(0x40, 8) == struct.pack("=Q", value)
    # The capture has "bad address".
    assert replay.play(1) == [Result(Code.UNALIGNED)]
    assert qp.load(0x40, 16) == struct.pack("=QQ", 77, 0)
    replay.finish()


def test_tagged(link, qp):
    replay = Replay(link, "tagged")
    qp.receive(1, 0, 4)
    assert replay.play(3) == [Result(Code.UNSUPPORTED)] * 3
    assert (qp.poll(), qp.load(0, 4)) == (None, BLANK * 4)
    replay.finish()


def test_deferrable(link, qp):
    replay = Replay(link, "deferrable")
    replay.play_alike(1)
    # B deferred this attempt.
    assert replay.play(8) == [Result(Code.NO_MATCH)] * 8
    qp.receive(1, RECEIVED, 8192)
    replay.play_alike(8)
    assert qp.completions(1) == [received(1, 8192)]
    assert qp.load(RECEIVED, 8192) == SENT
    replay.finish()


def test_deferrable_tagged(link, qp):
    replay = Replay(link, "deferrable-tagged")
    qp.receive(1, RECEIVED, 8192)
    qp.receive(2, 0x20000, 8192)
    replay.play_alike(9)
    assert replay.play(16) == [Result(Code.UNSUPPORTED)] * 16
    assert qp.completions(1) == [received(1, 8192)]
    assert (qp.load(RECEIVED, 8192), qp.load(0x20000, 8192)) == (SENT, BLANK * 8192)
    replay.finish()


def exchange(link, request):
    """Sends a RUDI request, and gives its response."""
    before = len(link.received)
    link.send(request)
    (response,) = link.run_until(lambda: link.received[before:])
    return response


@pytest.mark.parametrize("framing", [NATIVE, NATIVE6, UDP], ids=str)
def test_rudi(link, program, qp):
    requests, responses = sides("rudi")
    qp.register(IDEMPOTENT | KEY)
    assert [exchange(link, it) for it in requests[:3]] == responses[:3]
    assert qp.load(2, 2102) == BLANK + SENT[:2100] + BLANK
    qp.store(0, REGION)
    assert [exchange(link, it) for it in requests[3:]] == responses[3:]
    assert qp.load(0, 4096) == REGION
    # A resend is executed again.
    assert exchange(link, requests[3]) == responses[3]
    assert qp.poll() is None
    assert program.counters()["pdcs_opened"] == 0


def test_rudi_needs_an_idempotent_key(link, qp):
    requests, _ = sides("rudi")
    for request in requests[0], requests[3]:
        response = exchange(link, Rudi(request.packet_id, replace(request.ses, key=KEY)))
        assert (response.ses.code, response.ses.payload) == (Code.VIOLATION, b"")
    assert qp.load(0, 2048) == BLANK * 2048


def test_rudi_has_no_immediates(link, program, qp):
    qp.register(IDEMPOTENT | KEY)
    write = Standard(Op.WRITE, 4, b"data", key=IDEMPOTENT | KEY, immediate=IMMEDIATE)
    assert exchange(link, Rudi(1, write)).ses.code == Code.UNSUPPORTED
    assert (qp.poll(), qp.load(0, 4)) == (None, BLANK * 4)
    (line,) = link.run_until(program.lines)
    assert "RUDI" in line


@pytest.mark.parametrize("opcode", [Op.SEND, Op.DATAGRAM], ids=["send", "datagram"])
@pytest.mark.parametrize("framing", [NATIVE, UDP], ids=str)
def test_uud(link, program, qp, initiator, opcode):
    (unwanted, wanted), _ = sides("uud")
    unwanted.ses.opcode = wanted.ses.opcode = opcode
    link.send(unwanted)
    program.await_count("no_receive_drops", 1)
    qp.receive(1, 0, 64)
    link.send(wanted)
    assert qp.completions(1) == [received(1, 4, IMMEDIATE)]
    assert qp.load(0, 5) == SENT[:4] + BLANK

    # An answer to either would come before this ACK.
    initiator.write(0, b"last")
    initiator.finish()
    assert link.received == link.seen(Ack, dpdcid=initiator.pdcid)
