"""The PDS and SES headers of UET as values, and the CRC. This shares no code with Ferrule."""

import struct
from dataclasses import dataclass, field
from enum import IntEnum

PSN_MASK = 0xFFFFFFFF

# The identity of both ends in the captures.
JOB, INDEX, INITIATOR = 1, 15, 16
MTU = 1024
KEY = 0x0001000000000000
IDEMPOTENT = 1 << 63

# PDS types, and the flags of their prologue.
TSS, RUD, ROD, RUDI_REQUEST, RUDI_RESPONSE, UUD, ACK, ACK_CC, ACK_CCX, NACK, CONTROL = range(1, 12)
RETX, AR, SYN = 0x10, 0x08, 0x04
CLEAR_REQUESTED, NEXT_START = 0x02, 0x40

# The flags of an SES request.
REL, HD, EOM, SOM = 0x08, 0x04, 0x02, 0x01


class Op(IntEnum):
    NOOP = 0x00
    WRITE = 0x01
    READ = 0x02
    ATOMIC = 0x03
    FETCH = 0x04
    SEND = 0x05
    RENDEZVOUS = 0x06
    DATAGRAM = 0x07
    DEFERRABLE = 0x08
    TAGGED = 0x09
    RENDEZVOUS_TAGGED = 0x0A
    DEFERRABLE_TAGGED = 0x0B
    READY_TO_RESTART = 0x0C
    TAGGED_ATOMIC = 0x0D
    TAGGED_FETCH = 0x0E
    ABORT = 0x0F


class Code(IntEnum):
    NULL = 0x00
    OK = 0x01
    WRONG_GENERATION = 0x02
    DISABLED = 0x04
    NO_MATCH = 0x05
    UNSUPPORTED = 0x06
    UNSUPPORTED_SIZE = 0x07
    UNALIGNED = 0x12
    VIOLATION = 0x18
    BAD_PID = 0x1A
    BAD_KEY = 0x1C
    BAD_ADDRESS = 0x1D
    UNDELIVERABLE = 0x1F


class Reason(IntEnum):
    """The code of a NACK."""

    NO_PDC = 0x04
    NO_BUFFER = 0x07
    OUTSIDE_WINDOW = 0x0B
    OUT_OF_ORDER = 0x0D
    UNKNOWN_PDC = 0x0E
    MISMATCH = 0x0F
    NOT_RECEIVED = 0x12
    NEW_START = 0x17
    UNEXPECTED = 0x19


FATAL_REASONS = {0x0E, 0x0F, 0x10, 0x11, 0x13, 0x15, 0x16, 0x19, 0xFF}


class Cp(IntEnum):
    ACK_REQUEST = 1
    CLEAR = 2
    CLOSE = 4
    CLOSE_REQUEST = 5


def distance(psn, base):
    """How far `psn` is ahead of `base`."""
    return (psn - base + 2**31 & PSN_MASK) - 2**31


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data):
    value = 0xFFFFFFFF
    for byte in data:
        value = _CRC_TABLE[value & 0xFF ^ byte] ^ value >> 8
    return (value ^ 0xFFFFFFFF).to_bytes(4, "big")


class Crc:
    """Protection by the CRC trailer. `tss.Tss` is the other kind."""

    overhead = 4

    def seal(self, source, destination, outer, packet):
        """`outer` is the entropy or UDP header, which the result does not include."""
        return packet + crc32c(source + destination + outer + packet)

    def open(self, source, destination, outer, sealed):
        packet = sealed[:-4]
        assert self.seal(source, destination, outer, packet) == sealed, f"bad CRC: {sealed.hex()}"
        return packet


# SES headers


@dataclass
class Standard:
    """The standard request. `payload` includes any extension."""

    opcode: int
    length: int = 0
    payload: bytes = field(default=b"", repr=False)
    message_id: int = 0
    pid: int = 0
    address: int = 0
    key: int = 0
    immediate: int | None = None
    som: bool = True
    eom: bool = True
    offset: int = 0
    chunk: int = 0
    generation: int = 0
    job: int = JOB
    index: int = INDEX
    initiator: int = INITIATOR
    relative: bool = True

    next_header = 3
    LAYOUT = struct.Struct(">BBHIHHQIQQI")

    def encode(self):
        flags = REL * self.relative | HD * (self.immediate is not None)
        flags |= EOM * self.eom | SOM * self.som
        data = (self.immediate or 0) if self.som else self.chunk << 32 | self.offset
        start = self.opcode, flags, self.message_id, self.generation << 24 | self.job
        rest = self.pid, self.index, self.address, self.initiator, self.key, data, self.length
        return self.LAYOUT.pack(*start, *rest) + self.payload

    @classmethod
    def decode(cls, raw):
        opcode, flags, message_id, job, *rest = cls.LAYOUT.unpack_from(raw)
        ses = cls(opcode, message_id=message_id, generation=job >> 24, job=job & 0xFFFFFF)
        ses.pid, ses.index, ses.address, ses.initiator, ses.key, data, ses.length = rest
        ses.relative, ses.som, ses.eom = bool(flags & REL), bool(flags & SOM), bool(flags & EOM)
        ses.payload = raw[cls.LAYOUT.size :]
        if not ses.som:
            ses.chunk, ses.offset = data >> 32, data & 0xFFFFFFFF
        elif flags & HD:
            ses.immediate = data
        return ses


class Small(Standard):
    """The first bytes of a standard request, with the length in place of the message id."""

    next_header, size = 1, 20

    def encode(self):
        full = super().encode()
        return full[:2] + struct.pack(">H", self.length) + full[4 : self.size] + self.payload


class Medium(Small):
    next_header, size = 2, 32


@dataclass
class Response:
    """`kind` is the list and the opcode: 0 for a default response, and 1 for any other."""

    code: int
    message_id: int
    length: int = 0
    kind: int = 0
    generation: int = 0
    job: int = JOB

    next_header = 4
    payload = b""
    LAYOUT = struct.Struct(">BBHII")

    def encode(self):
        job = self.generation << 24 | self.job
        return self.LAYOUT.pack(self.kind, self.code, self.message_id, job, self.length)

    @classmethod
    def decode(cls, raw):
        kind, code, message_id, job, length = cls.LAYOUT.unpack(raw)
        return cls(code, message_id, length, kind, job >> 24, job & 0xFFFFFF)


@dataclass
class Data:
    """A response with data."""

    message_id: int
    read_id: int
    length: int
    offset: int
    payload: bytes = field(repr=False)
    code: int = Code.OK
    job: int = JOB

    next_header = 5
    LAYOUT = struct.Struct(">BBHIHHII")

    def encode(self):
        start = 2, self.code, self.message_id, self.job, self.read_id, len(self.payload)
        return self.LAYOUT.pack(*start, self.length, self.offset) + self.payload

    @classmethod
    def decode(cls, raw):
        kind, code, message_id, job, read_id, size, length, offset = cls.LAYOUT.unpack_from(raw)
        payload = raw[cls.LAYOUT.size :]
        assert (kind, size) == (2, len(payload)), raw.hex()
        return cls(message_id, read_id, length, offset, payload, code, job)


def _ses(next_header, raw):
    if next_header == 0:
        assert not raw, raw.hex()
        return None
    return {3: Standard, 4: Response, 5: Data}[next_header].decode(raw)


# PDS headers. A PSN may have any size here: only its low 32 bits travel.


def _header(pds_type, ses, flags, layout, *fields):
    prologue = pds_type << 11 | (ses.next_header if ses else 0) << 7 | flags
    return struct.pack(">H" + layout, prologue, *fields) + (ses.encode() if ses else b"")


@dataclass
class Request:
    """A RUD or ROD request. With SYN it has `syn_offset` and no `dpdcid`."""

    psn: int
    clear: int
    spdcid: int
    dpdcid: int | None
    ses: Standard | Data
    syn_offset: int = 0
    ordered: bool = False
    ar: bool = False
    retx: bool = False

    @property
    def syn(self):
        return self.dpdcid is None

    def encode(self):
        flags = RETX * self.retx | AR * self.ar | SYN * self.syn
        psns = distance(self.clear, self.psn), self.psn & PSN_MASK
        ids = self.spdcid, self.syn_offset if self.syn else self.dpdcid
        return _header(ROD if self.ordered else RUD, self.ses, flags, "hIHH", *psns, *ids)

    @classmethod
    def decode(cls, pds_type, next_header, flags, raw):
        clear, psn, spdcid, word = struct.unpack_from(">hIHH", raw, 2)
        dpdcid, syn_offset = (None, word) if flags & SYN else (word, 0)
        marks = pds_type == ROD, bool(flags & AR), bool(flags & RETX)
        ses = _ses(next_header, raw[12:])
        return cls(psn, psn + clear & PSN_MASK, spdcid, dpdcid, ses, syn_offset, *marks)


@dataclass
class Ack:
    """`extension` is the state of ACK_CC or ACK_CCX, or the next start PSN."""

    psn: int
    cack: int
    spdcid: int
    dpdcid: int
    ses: Response | Data | None = None
    flags: int = 0
    pds_type: int = ACK
    extension: bytes = field(default=b"", repr=False)

    def encode(self):
        psns = distance(self.psn, self.cack), self.cack & PSN_MASK
        rest = self.spdcid, self.dpdcid, self.extension
        layout = f"hIHH{len(self.extension)}s"
        return _header(self.pds_type, self.ses, self.flags, layout, *psns, *rest)

    @classmethod
    def decode(cls, pds_type, next_header, flags, raw):
        offset, cack, spdcid, dpdcid = struct.unpack_from(">hIHH", raw, 2)
        end = {ACK: 12, ACK_CC: 32, ACK_CCX: 40}[pds_type] + (4 if flags & NEXT_START else 0)
        ses = _ses(next_header, raw[end:])
        return cls(
            cack + offset & PSN_MASK, cack, spdcid, dpdcid, ses, flags, pds_type, raw[12:end]
        )


@dataclass
class Nack:
    reason: int
    psn: int
    spdcid: int
    dpdcid: int
    payload: int = 0

    def encode(self):
        fields = self.reason, self.psn & PSN_MASK, self.spdcid, self.dpdcid, self.payload
        return _header(NACK, None, 0, "BxIHHI", *fields)

    @classmethod
    def decode(cls, _pds_type, _next_header, _flags, raw):
        return cls(*struct.unpack(">2xBxIHHI", raw))


@dataclass
class Control:
    kind: int
    psn: int
    spdcid: int
    dpdcid: int
    payload: int = 0
    flags: int = 0

    def encode(self):
        prologue = CONTROL << 11 | self.kind << 7 | self.flags
        fields = self.psn & PSN_MASK, self.spdcid, self.dpdcid, self.payload & PSN_MASK
        return struct.pack(">H2xIHHI", prologue, *fields)

    @classmethod
    def decode(cls, _pds_type, kind, flags, raw):
        return cls(kind, *struct.unpack(">4xIHHI", raw), flags)


@dataclass
class Rudi:
    packet_id: int
    ses: Standard | Response | Data
    pds_type: int = RUDI_REQUEST

    dpdcid = None

    def encode(self):
        return _header(self.pds_type, self.ses, 0, "2xI", self.packet_id)

    @classmethod
    def decode(cls, pds_type, next_header, _flags, raw):
        return cls(*struct.unpack_from(">I", raw, 4), _ses(next_header, raw[8:]), pds_type)


@dataclass
class Uud:
    ses: Standard

    dpdcid = None

    def encode(self):
        return _header(UUD, self.ses, 0, "2x")

    @classmethod
    def decode(cls, _pds_type, next_header, _flags, raw):
        return cls(_ses(next_header, raw[4:]))


_CLASSES = {
    RUD: Request,
    ROD: Request,
    RUDI_REQUEST: Rudi,
    RUDI_RESPONSE: Rudi,
    UUD: Uud,
    ACK: Ack,
    ACK_CC: Ack,
    ACK_CCX: Ack,
    NACK: Nack,
    CONTROL: Control,
}


def decode(raw):
    """Fails on what the reference implementation would drop."""
    (prologue,) = struct.unpack_from(">H", raw)
    pds_type = prologue >> 11
    return _CLASSES[pds_type].decode(pds_type, prologue >> 7 & 0xF, prologue & 0x7F, raw)
