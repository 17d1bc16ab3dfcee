"""The peer itself: its codec, CRC and encryption must reproduce the captures, byte for byte."""

import pytest

import captures
import wire
from tss import Header, Tss, derive

NAMES = sorted(it.stem for it in captures.FOLDER.glob("*.pcap"))


def test_every_capture_is_there():
    assert len(NAMES) == 21


@pytest.mark.parametrize("name", NAMES)
def test_a_capture_is_rebuilt(name):
    mode = next((it for it in ("cluster", "server") if it in name), "direct")
    for frame in captures.frames(name):
        sender = receiver = wire.Crc()
        if frame.sealed[0] >> 3 == wire.TSS:
            header = Header.decode(frame.sealed)
            roles = ["client", "server"] if mode == "server" else [mode, mode]
            ours, theirs = roles if frame.is_from_a else reversed(roles)
            sender = Tss(ours, header.ssi, rekey_mask=0xFF00, counter=header.counter)
            receiver = Tss(theirs, rekey_mask=0xFF00)
        rebuilt = wire.decode(frame.open(receiver)).encode()
        assert sender.seal(frame.source, frame.destination, frame.outer, rebuilt) == frame.sealed


def test_the_key_derivation_gives_the_uecs_vector():
    domain_key = bytes.fromhex("34448a064292601b11a0978f56a2d34cf3fc35ede1a6bc04f8db3e5243a2b0ca")
    key, _ = derive(domain_key, b"U1", bytes.fromhex("1dc0000074e5c0a82a01"))
    assert key.hex() == "151b4ddb30112971ddeff3213000ee74d8f18aac2135601f1e5215e505fed449"
