"""A target with the habits of the UEC's reference implementation."""

import struct
from dataclasses import dataclass, field

from link import Role
from receiver import WINDOW, Receiver
from wire import (
    INDEX,
    JOB,
    KEY,
    MTU,
    NEXT_START,
    PSN_MASK,
    Ack,
    Code,
    Control,
    Cp,
    Data,
    Nack,
    Op,
    Reason,
    Request,
    Response,
    Standard,
    distance,
)

MAX_DATA_IN_ACK = 16


@dataclass
class Arrival:
    """A send, or a write with an immediate."""

    opcode: int
    data: bytes = field(repr=False)
    immediate: int | None = None


@dataclass
class Message:
    code: int
    immediate: int | None
    data: bytearray
    missing: int


class Pdc(Receiver):
    def __init__(self, link, syn, local_id):
        super().__init__(link, syn.psn - syn.syn_offset & PSN_MASK, local_id, syn.spdcid)
        self.ordered = syn.ordered
        self.early = {}
        self.executed = 0
        self.messages = {}
        self.data_sent = 0


class Target(Role):
    def __init__(self, link):
        super().__init__(link)
        self.memory = bytearray(1 << 20)
        # The sizes of the posted receives.
        self.receives = []
        self.arrivals = []
        self.pdcs, self.closed = {}, []
        # Gives the reason to NACK a new request for, or None.
        self.refuse = lambda request: None
        # With TSS, a PDC may not start before this PSN.
        self.lowest_start = None
        self.nacks = []

    def handle(self, packet):
        if isinstance(packet, Request) and isinstance(packet.ses, Standard):
            if pdc := self._open(packet) if packet.syn else self._find(packet):
                self._on_request(pdc, packet)
        elif isinstance(packet, Control) and packet.kind != Cp.CLOSE_REQUEST:
            if pdc := self._find(packet):
                self._on_control(pdc, packet)
        elif isinstance(packet, Ack) and packet.dpdcid in self.pdcs:
            assert packet.ses, "read data is complete only by an ACK with a response"

    def _nack(self, packet, reason, pdc=None, payload=0):
        self.nacks.append(reason)
        local_id = pdc.ids[0] if pdc else 0
        self.link.reply(packet, Nack(reason, packet.psn, local_id, packet.spdcid, payload))

    def _open(self, syn):
        for pdc in self.pdcs.values():
            if pdc.ids[1] == syn.spdcid:
                return pdc
        pdc = Pdc(self.link, syn, local_id=0x100 + len(self.pdcs) + len(self.closed))
        if self.lowest_start is not None and distance(pdc.start, self.lowest_start) < 0:
            return self._nack(syn, Reason.NEW_START, payload=self.lowest_start)
        self.pdcs[pdc.ids[0]] = pdc
        return pdc

    def _find(self, packet):
        pdc = self.pdcs.get(packet.dpdcid)
        if pdc and pdc.ids[1] == packet.spdcid:
            return pdc
        return self._nack(packet, Reason.MISMATCH if pdc else Reason.UNKNOWN_PDC)

    def _on_request(self, pdc, request):
        number = pdc.number(request.psn)
        # The window comes first, whatever the request would clear.
        if number > pdc.cack + WINDOW:
            self._nack(request, Reason.OUTSIDE_WINDOW, pdc)
        elif number in pdc.arrived:
            if number not in pdc.early:
                pdc.answer_again(request, request.ses.message_id)
        elif reason := self.refuse(request):
            self._nack(request, reason, pdc)
        elif pdc.ordered:
            pdc.arrived.add(number)
            pdc.early[number] = request
            while pdc.executed in pdc.early:
                self._execute(pdc, pdc.early.pop(pdc.executed))
                pdc.executed += 1
        else:
            pdc.arrived.add(number)
            self._execute(pdc, request)

    def _on_control(self, pdc, packet):
        if packet.kind == Cp.CLEAR:
            pdc.clear(packet.payload)
        elif packet.kind == Cp.CLOSE:
            self._close(pdc, packet)
        elif packet.kind != Cp.ACK_REQUEST:
            self._nack(packet, Reason.UNEXPECTED, pdc)
        elif pdc.number(packet.psn) not in pdc.arrived:
            self._nack(packet, Reason.NOT_RECEIVED, pdc)
        elif pdc.number(packet.psn) not in pdc.early:
            pdc.answer_again(packet, packet.payload & 0xFFFF)

    def _close(self, pdc, close):
        self.closed.append(self.pdcs.pop(close.dpdcid))
        ack = Ack(close.psn, close.psn - 1, *pdc.ids)
        if self.lowest_start is not None:
            self.lowest_start = pdc.start + 1 & PSN_MASK
            ack.flags, ack.extension = NEXT_START, struct.pack(">I", self.lowest_start)
        self.link.reply(close, ack)

    def _execute(self, pdc, request):
        ses = request.ses
        assert (ses.job, ses.index, ses.relative) == (JOB, INDEX, True)
        if ses.message_id not in pdc.messages:
            # The immediate is kept only if its packet is the first to arrive.
            message = Message(self._admit(ses), ses.immediate, bytearray(ses.length), ses.length)
            pdc.messages[ses.message_id] = message
        message = pdc.messages[ses.message_id]
        size = len(ses.payload)
        if ses.opcode == Op.READ:
            size = min(ses.length, MTU) if ses.som else ses.chunk
        elif ses.opcode == Op.ABORT:
            size = ses.length - ses.offset
        message.missing -= size
        if not message.missing:
            del pdc.messages[ses.message_id]

        if message.code != Code.OK:
            pdc.answer(request, Response(message.code, ses.message_id, kind=1), is_guaranteed=True)
        elif ses.opcode == Op.READ:
            self._read(pdc, request, size)
        else:
            self._store(message, ses)
            pdc.answer(request, Response(Code.OK, ses.message_id, ses.length))
        pdc.clear(request.clear)

    def _admit(self, ses):
        """The result of a message, by the first of its packets to arrive."""
        if ses.opcode not in (Op.SEND, Op.WRITE, Op.READ):
            return Code.UNSUPPORTED
        if ses.opcode != Op.READ and not ses.eom and len(ses.payload) != MTU:
            return Code.VIOLATION
        if ses.opcode == Op.SEND:
            if not self.receives:
                return Code.NO_MATCH
            return Code.OK if ses.length <= self.receives.pop(0) else Code.UNSUPPORTED_SIZE
        if ses.key != KEY:
            return Code.BAD_KEY
        if ses.address + ses.length > len(self.memory):
            return Code.BAD_ADDRESS if ses.opcode == Op.READ else Code.UNSUPPORTED_SIZE
        return Code.OK

    def _store(self, message, ses):
        message.data[ses.offset : ses.offset + len(ses.payload)] = ses.payload
        if ses.opcode == Op.WRITE:
            start = ses.address + ses.offset
            self.memory[start : start + len(ses.payload)] = ses.payload
        if not message.missing and (ses.opcode == Op.SEND or message.immediate is not None):
            self.arrivals.append(Arrival(ses.opcode, bytes(message.data), message.immediate))

    def _read(self, pdc, request, size):
        """Read data leaves before the ACK of its request, and is never sent again."""
        ses = request.ses
        payload = bytes(self.memory[ses.address + ses.offset :][:size])
        data = Data(ses.message_id, ses.message_id, ses.length, ses.offset, payload)
        if ses.length <= MAX_DATA_IN_ACK:
            pdc.answer(request, data, is_guaranteed=True)
            return
        psn = pdc.start + pdc.data_sent
        pdc.data_sent += 1
        self.link.send(Request(psn, pdc.start - 1, *pdc.ids, data, ordered=pdc.ordered, ar=True))
        pdc.answer(request, Response(Code.OK, ses.message_id, ses.length))
