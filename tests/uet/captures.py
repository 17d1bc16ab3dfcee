"""Reads the reference implementation's captures, and plays A's side of one to Ferrule."""

import struct
from dataclasses import dataclass, replace
from pathlib import Path

import wire
from wire import Ack, Code, Control, Cp, Nack, Request, Standard

FOLDER = Path(__file__).parent.parent / "captures/uet"


@dataclass
class Frame:
    source: bytes
    destination: bytes
    outer: bytes
    sealed: bytes

    @property
    def is_from_a(self):
        return self.source[-1] == 1

    def open(self, protection):
        return protection.open(self.source, self.destination, self.outer, self.sealed)


def frames(name):
    rest = (FOLDER / f"{name}.pcap").read_bytes()[24:]
    while rest:
        (size,) = struct.unpack_from("<I", rest, 8)
        ip, rest = rest[16 + 14 : 16 + size], rest[16 + size :]
        if ip[0] >> 4 == 4:
            yield Frame(ip[12:16], ip[16:20], ip[20:24], ip[24 : int.from_bytes(ip[2:4], "big")])
        else:
            yield Frame(ip[8:24], ip[24:40], ip[40:44], ip[44:])


def sides(name):
    """The packets of A and those of B, in a capture that is not encrypted."""
    a, b = [], []
    for frame in frames(name):
        (a if frame.is_from_a else b).append(wire.decode(frame.open(wire.Crc())))
    return a, b


def captured_pattern(length, first_byte):
    """The bytes that the captured programs filled their memory with."""
    return bytes(first_byte + 7 * i + (i >> 8) & 0xFF for i in range(length))


@dataclass
class Result:
    code: int
    length: int = 0
    data: bytes = b""
    generation: int = 0


def result_of(request, answers):
    """What a target's packets say of a request, if anything. CACK implies success."""
    acks = [it for it in answers if isinstance(it, Ack) and it.dpdcid == request.spdcid]
    for ack in acks:
        if ack.psn == request.psn and (ses := ack.ses):
            assert ses.message_id == request.ses.message_id
            generation = ses.generation if ses.code == Code.WRONG_GENERATION else 0
            return Result(ses.code, ses.length, ses.payload, generation)
    if any(ack.cack >= request.psn for ack in acks):
        return Result(Code.OK, request.ses.length)
    return None


def read_data(packets):
    """The return direction, by PSN."""
    requests = (it for it in packets if isinstance(it, Request))
    return {it.psn: it.ses for it in requests if not isinstance(it.ses, Standard)}


class Replay:
    """Sends A's packets as they are, but for the target's PDC id, each once A could have."""

    def __init__(self, link, name):
        self.link = link
        self._script, self.answers = sides(name)
        self._requests = []

    def play(self, count):
        """Plays the next `count` requests and what follows them, and gives Ferrule's results."""
        before = len(self._requests)
        while self._script:
            if isinstance(self._script[0], Request) and len(self._requests) == before + count:
                break
            self._send(self._script.pop(0))
        self._latest = self._requests[before:]
        assert len(self._latest) == count
        return [self._await_result(it) for it in self._latest]

    def play_alike(self, count):
        """The same, where the results must be the captured ones."""
        assert self.play(count) == [result_of(it, self.answers) for it in self._latest]

    def finish(self):
        assert not self._script
        assert not self.link.seen(Nack)

    def _await_result(self, request):
        return self.link.run_until(lambda: result_of(request, self.link.received))

    def _await_cleared(self, packet, psn):
        for request in self._requests:
            if request.spdcid == packet.spdcid and request.psn <= psn:
                self._await_result(request)

    def _send(self, packet):
        if isinstance(packet, Ack):
            if packet.psn not in read_data(self.answers):
                # It answers a ready-to-restart, which Ferrule does not send.
                return
            self.link.run_until(lambda: packet.psn in read_data(self.link.received))
        elif isinstance(packet, Request):
            self._await_cleared(packet, packet.clear)
            self._requests.append(packet)
        else:
            self._await_cleared(packet, packet.payload if packet.kind == Cp.CLEAR else packet.psn)

        if packet.dpdcid is not None:
            acks = self.link.run_until(lambda: self.link.seen(Ack, dpdcid=packet.spdcid))
            packet = replace(packet, dpdcid=acks[0].spdcid)
        self.link.send(packet)
        if isinstance(packet, Control) and packet.kind == Cp.CLOSE:
            self.link.run_until(lambda: self.link.seen(Ack, psn=packet.psn, ses=None))
