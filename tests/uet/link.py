"""The peer's sockets, the faults that a test puts on them, and the loop that runs its roles."""

import select
import socket
import struct
import time
from dataclasses import dataclass

import wire

PROTOCOL, PORT = 253, 4793
ENTROPY = 0xF25A

# The addresses of the captures: the peer is A, and Ferrule is B.
ADDRESSES = {
    socket.AF_INET: ("192.0.2.1", "192.0.2.2"),
    socket.AF_INET6: ("2001:db8::1", "2001:db8::2"),
}

# It only turns a hang into a failure.
PATIENCE = 20


@dataclass(frozen=True)
class Framing:
    ipv6: bool = False
    udp: bool = False

    def __str__(self):
        return f"{'udp' if self.udp else 'ip'}{6 if self.ipv6 else 4}"


NATIVE, NATIVE6 = Framing(), Framing(ipv6=True)
UDP, UDP6 = Framing(udp=True), Framing(ipv6=True, udp=True)


def first(count, matches):
    """A predicate that holds for the first `count` packets that match."""
    left = iter(range(count))
    return lambda packet: matches(packet) and next(left, None) is not None


class Role:
    """An end of PDCs, which the link runs."""

    def __init__(self, link):
        self.link = link
        link.roles.append(self)

    def handle(self, packet):
        raise NotImplementedError

    def send_queued(self):
        pass

    def resend_overdue(self):
        pass


class Link:
    def __init__(self, framing):
        self.framing = framing
        self.family = socket.AF_INET6 if framing.ipv6 else socket.AF_INET
        self.address, self.far_address = ADDRESSES[self.family]
        self._near, self._far = (socket.inet_pton(self.family, it) for it in ADDRESSES[self.family])
        self._sockets = {}
        self._listener = self._socket(PORT)

        self.protection = wire.Crc()
        self.roles = []
        # Predicates on packets.
        self.lose_sent = self.repeat_sent = self.lose_received = lambda packet: False
        # Lost packets are in these too.
        self.sent, self.received, self.transcript = [], [], []
        # The arguments of each call of `transmit`.
        self.recording = []

    def close(self):
        for each in self._sockets.values():
            each.close()

    def _socket(self, port):
        """Over UDP the entropy is the source port, so each value has a socket."""
        port = port if self.framing.udp else 0
        if port not in self._sockets:
            kind = (socket.SOCK_DGRAM, 0) if self.framing.udp else (socket.SOCK_RAW, PROTOCOL)
            self._sockets[port] = new = socket.socket(self.family, *kind)
            # Even at the usual `rmem_max`, it then holds a window of packets.
            new.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
            new.bind((self.address, port))
        return self._sockets[port]

    def _outer(self, entropy, length):
        if self.framing.udp:
            return struct.pack(">HHHH", entropy, PORT, 8 + length, 0)
        return struct.pack(">HH", entropy, 0)

    def seal(self, packet, protection=None, entropy=ENTROPY):
        """The bytes that follow the entropy or UDP header."""
        raw, protection = packet.encode(), protection or self.protection
        outer = self._outer(entropy, len(raw) + protection.overhead)
        return protection.seal(self._near, self._far, outer, raw)

    def transmit(self, sealed, entropy=ENTROPY):
        self.recording.append((sealed, entropy))
        if self.framing.udp:
            self._socket(entropy).sendto(sealed, (self.far_address, PORT))
        else:
            self._listener.sendto(self._outer(entropy, 0) + sealed, (self.far_address, 0))

    def send(self, packet, entropy=ENTROPY):
        self.sent.append(packet)
        copies = 0 if self.lose_sent(packet) else 1 + self.repeat_sent(packet)
        self.transcript.append((["-> lost", "->", "-> twice"][copies], packet))
        for _ in range(copies):
            self.transmit(self.seal(packet, entropy=entropy), entropy)

    def reply(self, cause, packet):
        self.send(packet, cause.entropy)

    def _receive(self):
        raw, (_, entropy, *_) = self._listener.recvfrom(65536)
        if self.framing.udp:
            outer = self._outer(entropy, len(raw))
        else:
            # Only an IPv4 socket shows the IP header, which must have no options.
            raw = raw if self.framing.ipv6 else raw[20:]
            outer, raw, entropy = raw[:4], raw[4:], int.from_bytes(raw[:2], "big")
        packet = wire.decode(self.protection.open(self._far, self._near, outer, raw))
        packet.entropy = entropy
        return packet

    def step(self, timeout=0):
        """Hands one packet to the roles, and tells whether there was one."""
        if not select.select([self._listener], [], [], timeout)[0]:
            return False
        packet = self._receive()
        self.received.append(packet)
        is_lost = self.lose_received(packet)
        self.transcript.append(("<- lost" if is_lost else "<-", packet))
        if not is_lost:
            for role in self.roles:
                role.handle(packet)
        return True

    def drain(self):
        """Handles the packets that have already arrived."""
        self.run_until(lambda: not self.step())

    def run_until(self, condition, patience=PATIENCE):
        """Plays the roles until `condition` gives something true, and returns that."""
        start = last_packet = time.monotonic()
        while not (result := condition()):
            now = time.monotonic()
            assert now < start + patience, "waited in vain"
            for role in self.roles:
                role.send_queued()
            if self.step(min(0.001 + (now - last_packet) / 8, 0.1)):
                last_packet = now
                continue
            # Only now, or a slow peer would resend faster than it reads the answers.
            for role in self.roles:
                role.resend_overdue()
        return result

    def seen(self, cls, **fields):
        """Ferrule's packets of a class that have these values."""
        packets = (it for it in self.received if isinstance(it, cls))
        return [it for it in packets if all(getattr(it, k) == v for k, v in fields.items())]
