"""Ferrule with `--uet-key`, against the peer's own encryption."""

import re
from dataclasses import replace

import pytest

import captures
from initiator import Initiator
from link import ENTROPY, NATIVE, NATIVE6, UDP, UDP6
from program import BLANK, IMMEDIATE, SUCCESS, pattern, received
from target import Arrival
from tss import TEST_KEY, Tss
from wire import (
    IDEMPOTENT,
    KEY,
    MTU,
    Ack,
    Code,
    Crc,
    Nack,
    Op,
    Reason,
    Request,
    Response,
    Rudi,
    Standard,
    Uud,
)

OTHER_END = {"direct": "direct", "cluster": "cluster", "server": "client", "client": "server"}
COUNTERS = ["tss_cleartext_drops", "tss_auth_failures", "tss_replays"]


@pytest.fixture
def program(start_with_key):
    return start_with_key()


def drops(program):
    counters = program.counters()
    return {name: counters[name] for name in COUNTERS if counters[name]}


def both_roles(link, program, target, length):
    """Moves `length` bytes each way, and a little by every other operation."""
    qp, initiator, data = program.open(), Initiator(link), pattern(length)
    qp.receive(1, length, 4)
    initiator.write(0, data)
    initiator.send(b"ping", immediate=IMMEDIATE)
    initiator.finish()
    read = initiator.read(0, 2100)
    assert initiator.finish() == [Code.OK] * 3
    assert read.data == data[:2100]
    assert qp.completions(1) == [received(1, 4, IMMEDIATE)]

    target.receives, target.lowest_start = [4], 0
    assert qp.complete("write", length) == SUCCESS
    assert qp.complete("send", 4, offset=length, immediate=IMMEDIATE) == SUCCESS
    assert qp.complete("read", 2100, offset=length) == SUCCESS
    assert target.memory[:length] == data
    assert target.arrivals == [Arrival(Op.SEND, b"ping", IMMEDIATE)]
    assert qp.load(length, 2100) == data[:2100]

    headers, keys, ivs = zip(*link.protection.opened, strict=True)
    assert all((it.sdi, it.an) == (1, 0) and it.epoch < 0x8000 for it in headers)
    assert None not in {it.ssi for it in headers}
    assert len(set(zip(keys, ivs, strict=True))) == len(headers)
    assert (drops(program), program.lines()) == ({}, [])
    return set(keys)


@pytest.mark.parametrize("mode", OTHER_END)
@pytest.mark.parametrize(
    "framing, ssi",
    [(NATIVE, None), (NATIVE, 1001), (NATIVE6, None), (NATIVE6, 1001), (UDP, 1001), (UDP6, None)],
    ids=str,
)
def test_both_roles(link, start_with_key, target, mode, ssi):
    link.protection = Tss(OTHER_END[mode], ssi)
    both_roles(link, start_with_key("--uet-key-mode", mode), target, 3000)


@pytest.mark.parametrize(
    "framing, mask", [(NATIVE, None), (NATIVE, 0xFF00), (NATIVE6, 0xFF00), (UDP, 0x3C0)], ids=str
)
def test_the_keys_rotate(link, start_with_key, target, mask):
    # The counter passes a multiple of 65536, where the masks disagree.
    link.protection = Tss(rekey_mask=mask or 0xFFFFFF00, counter=0x2FFF0)
    program = start_with_key(*(["--uet-rekey-mask", hex(mask)] if mask else []))
    assert len(both_roles(link, program, target, 260 * MTU)) >= 2


@pytest.mark.parametrize(
    "name, framing",
    [
        (it.stem, NATIVE6 if "ipv6" in it.stem else NATIVE)
        for it in sorted(captures.FOLDER.glob("tss-*"))
    ],
    ids=str,
)
def test_a_captured_syn_gets_a_new_start(link, start_with_key, name):
    mode = next((it for it in ("cluster", "server") if it in name), "direct")
    link.protection = Tss(OTHER_END[mode], rekey_mask=0xFF00)
    rotation = ["--uet-rekey-mask", "0xff00"] if mode == "cluster" else []
    qp = start_with_key("--uet-key-mode", mode, *rotation).open()
    qp.receive(1, 0, 4)
    frame = next(captures.frames(name))
    link.transmit(frame.sealed, int.from_bytes(frame.outer[:2], "big"))
    (nack,) = link.run_until(lambda: link.received)
    assert nack == Nack(Reason.NEW_START, 0x52F640D1, 0, 1, nack.payload)
    assert qp.poll() is None


def test_as_initiator_it_obeys_a_new_start(link, qp, target):
    # It chooses a PSN below this one, so its first SYN is refused.
    target.lowest_start = 2**31
    assert qp.complete("write", 8) == SUCCESS
    assert target.memory[:8] == BLANK * 8
    assert link.received[0].psn < 2**31
    assert Reason.NEW_START in target.nacks
    assert [it.start for it in target.pdcs.values()] == [2**31]


def test_as_initiator_it_takes_the_next_start_from_a_close(link, program, target):
    """Ferrule waits only briefly for the ACK of that Close, so there are several rounds."""
    target.lowest_start = 0
    for pid in range(8):
        qp, before, told = program.open(pid), len(link.seen(Request)), target.lowest_start
        assert qp.complete("write", 8) == SUCCESS
        if pid and link.seen(Request)[before].psn == told:
            return
        qp.destroy()
        program.await_count("pdcs_closed", pid + 1)
        link.run_until(lambda: not target.pdcs)
    pytest.fail("no PDC started at the PSN that the last Close's ACK gave")


def datagram(data=b"data"):
    return Uud(Standard(Op.SEND, len(data), data))


def first_packets():
    """A request of each kind that needs no earlier packet."""
    write = Standard(Op.WRITE, 4, b"junk", key=IDEMPOTENT | KEY)
    return [datagram(b"junk"), Rudi(1, write), Request(5, 4, 7, None, write, ar=True)]


def check_dropped(link, program, sealed, counter, words):
    """`sealed` are packets with their entropy. Each must be counted, and have no other effect."""
    qp = program.open()
    qp.register(IDEMPOTENT | KEY)
    qp.receive(1, 4, 4)
    for each in sealed:
        link.transmit(*each)
    program.await_count(counter, len(sealed))
    assert (qp.poll(), qp.load(0, 8)) == (None, BLANK * 8)

    link.send(datagram())
    assert qp.completions(1) == [received(1, 4)]
    assert qp.load(0, 8) == BLANK * 4 + b"data"
    assert drops(program) == {counter: len(sealed)}
    assert program.counters()["tx_packets"] == 0
    (line,) = program.lines()
    assert re.search(words, line) and link.address in line
    assert TEST_KEY.hex() not in line


def sealed_by(link, protection):
    return [(link.seal(it, protection), ENTROPY) for it in first_packets()]


def with_a_changed_bit(sealed, at):
    return sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :]


each_framing = pytest.mark.parametrize("framing", [NATIVE, UDP], ids=str)


@each_framing
def test_cleartext(link, program):
    check_dropped(link, program, sealed_by(link, Crc()), "tss_cleartext_drops", "encrypted")


@each_framing
def test_a_wrong_key(link, program):
    wrong = replace(link.protection, key=bytes(32))
    check_dropped(link, program, sealed_by(link, wrong), "tss_auth_failures", "key")


@each_framing
def test_no_key(link, start):
    check_dropped(link, start(), sealed_by(link, Tss()), "tss_auth_failures", "key")


@each_framing
def test_a_changed_bit(link, program):
    # The genuine packet that follows has the same counter, which the forgeries must not use up.
    sealed = link.seal(datagram(b"junk"), replace(link.protection))
    changed = [(with_a_changed_bit(sealed, at), ENTROPY) for at in range(4, len(sealed))]
    changed.append((sealed, ENTROPY ^ 1))
    check_dropped(link, program, changed, "tss_auth_failures", "key")


def test_another_domain_or_key_number(link, program):
    sealed = link.seal(datagram(b"junk"))
    changed = [(with_a_changed_bit(sealed, at), ENTROPY) for at in range(4)]
    check_dropped(link, program, changed, "tss_auth_failures", "domain")


def test_an_old_epoch(link, program):
    link.protection.epoch = 0x10000 - 16
    old = replace(link.protection, epoch=0x10000 - 17)
    check_dropped(link, program, sealed_by(link, old), "tss_replays", "epoch")


def test_answers_in_clear_are_not_taken(link, program, qp, target):
    link.lose_received = lambda it: True
    qp.post("write", 8)
    syn, *_ = link.run_until(lambda: link.received)
    for answer in [
        Nack(Reason.NEW_START, syn.psn, 0, syn.spdcid, 12345),
        Ack(syn.psn, syn.psn, 9, syn.spdcid, Response(Code.OK, syn.ses.message_id)),
    ]:
        link.transmit(link.seal(answer, Crc()))
    program.await_count("tss_cleartext_drops", 2)
    link.lose_received = lambda it: False
    assert qp.completion().status == SUCCESS
    assert [it.start for it in target.pdcs.values()] == [syn.psn]
    assert target.nacks == []


def record_a_pdc(link, qp):
    """Has a send, a write and a fetch-add executed, and gives the packets."""
    initiator = Initiator(link, timeout=None)
    qp.receive(1, 8, 4)
    initiator.send(b"once")
    initiator.finish()
    initiator.write(12, b"once")
    initiator.fetch_add(0, 1)
    assert initiator.finish() == [Code.OK] * 3
    initiator.close()
    assert qp.completions(1) == [received(1, 4)]
    link.roles.remove(initiator)
    return list(link.recording)


@each_framing
@pytest.mark.parametrize("ssi", [None, 1001])
def test_a_replay(link, program, qp, ssi):
    link.protection.ssi = ssi
    qp.register(IDEMPOTENT | KEY)
    qp.receive(0, 16, 4)
    link.send(datagram())
    assert qp.completions(1) == [received(0, 4)]
    link.send(Rudi(1, Standard(Op.WRITE, 4, b"once", address=20, key=IDEMPOTENT | KEY)))
    link.run_until(lambda: link.seen(Rudi))
    recording = record_a_pdc(link, qp)

    qp.store(0, BLANK * 24)
    qp.receive(2, 0, 4)
    for each in recording:
        link.transmit(*each)
    program.await_count("tss_replays", len(recording))
    assert (qp.poll(), qp.load(0, 24)) == (None, BLANK * 24)
    (line,) = link.run_until(program.lines)
    assert "replay" in line and link.address in line


def test_a_pdc_that_is_replayed_to_a_restarted_process(link, start_with_key, program, qp):
    recording = record_a_pdc(link, qp)
    program.kill()
    link.drain()
    before = len(link.received)

    program = start_with_key()
    qp = program.open()
    qp.receive(1, 8, 4)
    for each in recording:
        link.transmit(*each)
    program.await_count("rx_packets", len(recording))
    # Both SYNs, the one that was refused and the one that opened the PDC.
    link.run_until(lambda: len(link.seen(Nack, reason=Reason.NEW_START)) == 1 + 2)
    assert all(isinstance(it, Nack) for it in link.received[before:])
    assert (qp.poll(), qp.load(0, 16)) == (None, BLANK * 16)
    # The successor has used no key and IV of its predecessor's.
    assert len({it[1:] for it in link.protection.opened}) == len(link.received)
