"""One direction of a PDC at the end that receives it, as the reference implementation keeps it."""

from wire import CLEAR_REQUESTED, Ack, Code, Response, distance

WINDOW = 128
ACK_BYTES = 16384


class Receiver:
    """Packets are numbered from 0, which has the start PSN."""

    def __init__(self, link, start, local_id, remote_id):
        self.link, self.start, self.ids = link, start, (local_id, remote_id)
        self.arrived = set()
        self.guaranteed = {}
        self._first_missing = 0
        self._unacknowledged_bytes = 0

    def number(self, psn):
        return distance(psn, self.start)

    @property
    def cack(self):
        """It covers what has arrived, whether or not that has been executed."""
        while self._first_missing in self.arrived:
            self._first_missing += 1
        return min([self._first_missing, *self.guaranteed]) - 1

    def clear(self, psn):
        cleared = self.number(psn)
        self.guaranteed = {n: it for n, it in self.guaranteed.items() if n > cleared}

    def answer(self, request, response, is_guaranteed=False):
        """ACKs are coalesced, and there is no timer for the one that is owed."""
        if is_guaranteed:
            self.guaranteed[self.number(request.psn)] = response
        self._unacknowledged_bytes += max(len(request.ses.payload), 1024)
        is_urgent = is_guaranteed or request.ar or request.retx or request.syn
        if is_urgent or self._unacknowledged_bytes >= ACK_BYTES:
            self._unacknowledged_bytes = 0
            self.acknowledge(request, response)

    def answer_again(self, packet, message_id):
        default = Response(Code.NULL, message_id, job=0)
        self.acknowledge(packet, self.guaranteed.get(self.number(packet.psn), default))

    def acknowledge(self, packet, response=None):
        flags = CLEAR_REQUESTED * (self.number(packet.psn) in self.guaranteed)
        self.link.reply(packet, Ack(packet.psn, self.start + self.cack, *self.ids, response, flags))
