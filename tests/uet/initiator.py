"""An initiator with the habits of the UEC's reference implementation. It is one PDC."""

import struct
import time
from dataclasses import replace

from link import Role
from receiver import WINDOW, Receiver
from wire import (
    AR,
    CLEAR_REQUESTED,
    FATAL_REASONS,
    KEY,
    MTU,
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

# The atomic extension for a sum of unsigned 64-bit numbers.
SUM = bytes([0x02, 0x07, 0x02, 0x00])


def segment(whole):
    """The packets of a send, write or read."""
    packets = []
    for offset in range(0, max(whole.length, 1), MTU):
        ses = replace(whole, payload=whole.payload[offset : offset + MTU], som=offset == 0)
        ses.eom = offset + MTU >= whole.length and not (ses.opcode == Op.READ and ses.som)
        if offset:
            ses.immediate, ses.offset, ses.chunk = None, offset, min(MTU, whole.length - offset)
        packets.append(ses)
    return packets


class Message:
    def __init__(self, packets):
        self.packets = packets
        self.unanswered = len(packets)
        self.code = Code.OK
        self.pieces = {}

    @property
    def data(self):
        return b"".join(piece for _, piece in sorted(self.pieces.items()))

    @property
    def is_done(self):
        ses = self.packets[0]
        if self.unanswered:
            return False
        return ses.opcode != Op.READ or self.code != Code.OK or len(self.data) == ses.length

    def take(self, response):
        if response.code == Code.OK:
            assert response.length == self.packets[0].length, "not the whole message's length"
        elif response.code != Code.NULL and self.code == Code.OK:
            self.code = response.code
        if isinstance(response, Data):
            self.pieces[response.offset] = response.payload


class Initiator(Role):
    """Packets are numbered from 0, which has the start PSN. With no `timeout` none is overdue."""

    def __init__(self, link, ordered=False, pdcid=1, start=0x7FFFFFF0, timeout=0.05):
        super().__init__(link)
        self.ordered, self.pdcid, self.start, self.timeout = ordered, pdcid, start, timeout
        self.far_id = None
        self.messages = []
        self.is_closed = False
        # The message and SES header of each packet, and when the unanswered ones last left.
        self._packets, self._in_flight = [], {}
        self._next = 0
        self._to_clear = set()
        self._return_direction = None
        self._wants_close = False
        self._close_sent_at = None

    def post(self, *packets):
        """Queues a message. Its packets leave when the link runs."""
        message = Message([replace(it, message_id=len(self.messages)) for it in packets])
        self.messages.append(message)
        self._packets += [(message, it) for it in message.packets]
        return message

    def send(self, data, opcode=Op.SEND, **fields):
        return self.post(*segment(Standard(opcode, len(data), data, **fields)))

    def write(self, address, data, key=KEY, **fields):
        return self.send(data, Op.WRITE, address=address, key=key, **fields)

    def read(self, address, length, key=KEY, **fields):
        return self.post(*segment(Standard(Op.READ, length, address=address, key=key, **fields)))

    def fetch_add(self, address, amount, **fields):
        operand = SUM + struct.pack(">Q", amount)
        return self.post(Standard(Op.FETCH, 8, operand, address=address, key=KEY, **fields))

    def finish(self):
        """Runs the link until every message has its result, and returns their codes."""
        self.link.run_until(lambda: all(it.is_done for it in reversed(self.messages)))
        return [it.code for it in self.messages]

    def close(self):
        self._wants_close = True
        self.link.run_until(lambda: self.is_closed)

    @property
    def _cleared(self):
        return min(self._in_flight, default=self._next) - 1

    @property
    def _is_closing(self):
        return self._close_sent_at is not None

    def _is_overdue(self, sent_at):
        return self.timeout is not None and time.monotonic() > sent_at + self.timeout

    def resend_overdue(self):
        for number, sent_at in list(self._in_flight.items()):
            if self._is_overdue(sent_at):
                self.transmit(number)
        if self._is_closing and not self.is_closed and self._is_overdue(self._close_sent_at):
            self._send_close()

    def send_queued(self):
        while self._next < min(len(self._packets), self._cleared + 1 + WINDOW):
            self.transmit(self._next, retx=False)
            self._next += 1
        if due := {number for number in self._to_clear if number <= self._cleared}:
            self._to_clear -= due
            self._control(Cp.CLEAR, 0, payload=self.start + self._cleared)
        if self._wants_close and not self._is_closing and all(it.is_done for it in self.messages):
            self._send_close()

    def _send_close(self):
        self._close_sent_at = time.monotonic()
        self._control(Cp.CLOSE, self.start + self._next, flags=AR)

    def _control(self, kind, psn, **fields):
        self.link.send(Control(kind, psn, self.pdcid, self.far_id, **fields))

    def transmit(self, number, retx=True):
        message, ses = self._packets[number]
        self._in_flight[number] = time.monotonic()
        psns = self.start + number, self.start + self._cleared
        ar = retx or ses is message.packets[-1]
        self.link.send(Request(*psns, self.pdcid, self.far_id, ses, number, self.ordered, ar, retx))

    def handle(self, packet):
        if packet.dpdcid != self.pdcid or self.is_closed:
            return
        if isinstance(packet, Ack):
            self._on_ack(packet)
        elif isinstance(packet, Nack):
            self._on_nack(packet)
        elif packet.spdcid != self.far_id:
            # Only an ACK tells the target's id.
            self.link.reply(packet, Nack(Reason.MISMATCH, packet.psn, self.pdcid, packet.spdcid))
        elif isinstance(packet, Request):
            self._on_data(packet)
        else:
            self._on_control(packet)

    def _on_ack(self, ack):
        """The flag "close requested" is ignored, and so is the SACK bitmap."""
        assert ack.spdcid, "an ACK comes from a PDC"
        if self.far_id is None:
            self.far_id = ack.spdcid
            self._return_direction = Receiver(self.link, self.start, self.pdcid, self.far_id)
        assert ack.spdcid == self.far_id, "two PDCs answer for one"
        number, cack = distance(ack.psn, self.start), distance(ack.cack, self.start)
        if self._is_closing and number == self._next:
            self.is_closed = True
            return
        assert max(number, cack) < self._next, "it acknowledges what was never sent"

        if number in self._in_flight:
            assert ack.ses, "a request is complete only by an ACK with a response"
            self._complete(number).take(ack.ses)
        if ack.flags & CLEAR_REQUESTED:
            self._to_clear.add(number)
        for implied in [it for it in self._in_flight if it <= cack]:
            self._complete(implied)

    def _complete(self, number):
        del self._in_flight[number]
        message, _ = self._packets[number]
        message.unanswered -= 1
        return message

    def _on_nack(self, nack):
        number = distance(nack.psn, self.start)
        if self._is_closing and number == self._next:
            # The ACK of an earlier copy of the Close was lost.
            self.is_closed = True
        elif number not in self._in_flight:
            pass
        elif nack.reason == Reason.NEW_START:
            self.start = nack.payload & PSN_MASK
            for each in list(self._in_flight):
                self.transmit(each, retx=False)
        else:
            assert nack.reason not in FATAL_REASONS, nack
            # Only the packet named, also in ROD.
            self.transmit(number)

    def _on_data(self, request):
        receiver, data = self._return_direction, request.ses
        number = receiver.number(request.psn)
        if number > receiver.cack + WINDOW:
            self.link.reply(request, Nack(Reason.OUTSIDE_WINDOW, request.psn, *receiver.ids))
        elif number in receiver.arrived:
            receiver.answer_again(request, data.message_id)
        else:
            receiver.arrived.add(number)
            self.messages[data.message_id].take(data)
            receiver.answer(request, Response(Code.OK, data.message_id, data.length))

    def _on_control(self, packet):
        receiver = self._return_direction
        if packet.kind == Cp.CLOSE_REQUEST:
            receiver.acknowledge(packet)
            self._wants_close = True
        elif packet.kind != Cp.ACK_REQUEST:
            assert packet.kind == Cp.CLEAR, packet
        elif receiver.number(packet.psn) in receiver.arrived:
            receiver.answer_again(packet, packet.payload & 0xFFFF)
        else:
            self.link.reply(packet, Nack(Reason.NOT_RECEIVED, packet.psn, *receiver.ids))
