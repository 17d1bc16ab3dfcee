"""UET's encryption, TSS, on the AES-GCM and CMAC of Python's `cryptography`."""

import functools
import struct
from dataclasses import dataclass

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.ciphers.algorithms import AES
from cryptography.hazmat.primitives.cmac import CMAC

from wire import TSS

# The reference implementation's public test key, which the captures use.
TEST_KEY = bytes.fromhex("07e9724958d9e1f710f594e18e11fd8d4a3582c256ccfecfc5eb1902e556bed4")
HAS_SSI = 1 << 26


@functools.cache
def derive(domain_key, label, context):
    """The AES key and the IV mask, by NIST SP 800-108 in counter mode."""
    output = b""
    for block in (1, 2, 3):
        mac = CMAC(AES(domain_key))
        mac.update(bytes([block]) + label + b"\0" + context + struct.pack(">H", 352))
        output += mac.finalize()
    return output[:32], output[32:44]


@dataclass
class Header:
    ssi: int | None
    epoch: int
    counter: int
    sdi: int = 1
    an: int = 0

    @property
    def sequence(self):
        return struct.pack(">Q", self.epoch << 48 | self.counter)

    def encode(self):
        word = TSS << 27 | self.an << 24 | self.sdi
        words = [word] if self.ssi is None else [word | HAS_SSI, self.ssi]
        return struct.pack(f">{len(words)}I", *words) + self.sequence

    @classmethod
    def decode(cls, raw):
        word, ssi = struct.unpack_from(">II", raw)
        assert word >> 27 == TSS, f"not encrypted: {raw.hex()}"
        (sequence,) = struct.unpack_from(">Q", raw, 8 if word & HAS_SSI else 4)
        ssi = ssi if word & HAS_SSI else None
        return cls(ssi, sequence >> 48, sequence & 2**48 - 1, word & 0xFFFFFF, word >> 24 & 1)


@dataclass
class Tss:
    """One end of a secure domain. `mode` is direct, cluster, server or client."""

    mode: str = "cluster"
    ssi: int | None = None
    rekey_mask: int = 0xFFFFFF00
    key: bytes = TEST_KEY
    epoch: int = 0
    counter: int = 0

    def __post_init__(self):
        # The header, key and IV of each packet that was opened.
        self.opened = []

    @property
    def overhead(self):
        return (12 if self.ssi is None else 16) + 16

    def seal(self, source, destination, outer, packet):
        header = Header(self.ssi, self.epoch, self.counter)
        self.counter += 1
        key, iv = self._key_and_iv(header, source, destination if self.mode == "server" else source)
        clear = header.encode()
        return clear + AESGCM(key).encrypt(iv, packet, source + destination + outer + clear)

    def open(self, source, destination, outer, sealed):
        header = Header.decode(sealed)
        key, iv = self._key_and_iv(header, source, destination if self.mode == "client" else source)
        self.opened.append((header, key, iv))
        size = len(header.encode())
        return AESGCM(key).decrypt(iv, sealed[size:], source + destination + outer + sealed[:size])

    def _key_and_iv(self, header, source, owner):
        """The key is derived for `owner`: the client's address, or else the sender's."""
        ssi = None if header.ssi is None else struct.pack(">I", header.ssi)
        is_ipv4 = len(source) == 4
        iv = (ssi or (source if is_ipv4 else struct.pack(">I", header.sdi))) + header.sequence
        if self.mode == "direct":
            return self.key, iv

        label, rekey = b"U2", 0
        if self.mode == "cluster":
            lowest_bit = self.rekey_mask & -self.rekey_mask
            label, rekey = b"U1", (header.counter & self.rekey_mask) // lowest_bit
        context = struct.pack(">HI", header.epoch, rekey)
        context = context + (ssi or owner) if is_ipv4 else bytes(4) + context + owner
        key, mask = derive(self.key, label, context)
        return key, bytes(a ^ b for a, b in zip(iv, mask, strict=True))
