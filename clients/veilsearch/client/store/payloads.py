"""Payloads: sealed in chunks and streamed to BlobStore in constant memory.

A blob is its sealed chunks, then the hash of each. The record pins the hash of that list, so a chunk is
checked before it is released, even against a reader who holds the key and could forge its tag.
"""

import io
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import SystemRandom
from typing import BinaryIO, NamedTuple, Self

from veilsearch.client.crypto import sealing
from veilsearch.client.crypto.keys import Secrets
from veilsearch.client.errors import InvalidInput, PermissionDenied, Unavailable
from veilsearch.client.store.view import Transaction
from veilsearch.v1.blobs_pb2 import PutRequest
from veilsearch.v1.chain import address_of
from veilsearch.v1.limits import ADDRESS_BYTES, MAX_PAYLOAD_BYTES, PART_BYTES

Payload = bytes | bytearray | memoryview | BinaryIO | os.PathLike[str]

CHUNK_BYTES = 64 << 10
UNREADABLE = (OSError, ValueError, TypeError, EOFError, BufferError)
_REFERENCE = struct.Struct(f">{ADDRESS_BYTES}sQ{ADDRESS_BYTES}s")


class Reference(NamedTuple):
    address: bytes
    size: int
    pin: bytes  # the hash of the list of chunk hashes

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        return cls(*_REFERENCE.unpack(encoded))

    def encode(self) -> bytes:
        return _REFERENCE.pack(*self)

    @property
    def chunks(self) -> int:
        return -(-sealing.padme(self.size) // CHUNK_BYTES)

    @property
    def hashes_at(self) -> int:
        """Where in the blob the sealed chunks end."""
        return sealing.padme(self.size) + self.chunks * sealing.TAG_BYTES

    @property
    def blob_bytes(self) -> int:
        return self.hashes_at + self.chunks * ADDRESS_BYTES


class PayloadSource:
    """A user's payload, which may have to be read again if its upload is cut."""

    def __init__(self, payload: Payload, label: str) -> None:
        self._payload, self._label = payload, label
        self._start: int | None = None
        self._used = False
        try:
            if isinstance(payload, bytes | bytearray | memoryview):
                size = memoryview(payload).nbytes
            elif isinstance(payload, os.PathLike):
                size = os.stat(payload).st_size  # noqa: PTH116
            elif not hasattr(payload, "read") or isinstance(payload, io.TextIOBase):
                raise InvalidInput(f'the payload of {label} must be bytes, a Path or a file opened with "rb"')
            elif getattr(payload, "seekable", bool)():
                self._start = payload.tell()
                size = payload.seek(0, os.SEEK_END) - self._start
                payload.seek(self._start)
            else:
                size = 0
        except UNREADABLE as error:
            raise self._unreadable(error) from error
        self._check(size)

    @classmethod
    def of(cls, payload: "Payload | PayloadSource", label: str) -> "PayloadSource":
        return payload if isinstance(payload, PayloadSource) else cls(payload, label)

    def chunks(self) -> Iterator[bytes]:
        """Full chunks, then one that is shorter and may be empty."""
        try:
            if isinstance(self._payload, os.PathLike):
                with open(self._payload, "rb") as file:  # noqa: PTH123
                    yield from self._chunks_of(file)
            elif isinstance(self._payload, bytes | bytearray | memoryview):
                yield from self._chunks_of(io.BytesIO(self._payload))
            else:
                if self._start is not None:
                    self._payload.seek(self._start)
                elif self._used:
                    raise Unavailable(
                        f"the upload was cut, and the payload of {self._label} cannot be rewound"
                    )
                self._used = True
                yield from self._chunks_of(self._payload)
        except UNREADABLE as error:
            raise self._unreadable(error) from error

    def _chunks_of(self, file: BinaryIO) -> Iterator[bytes]:
        chunk, size = b"", 0
        while more := file.read(CHUNK_BYTES - len(chunk)):
            chunk, size = chunk + more, size + len(more)
            self._check(size)
            if len(chunk) == CHUNK_BYTES:
                yield chunk
                chunk = b""
        yield chunk

    def _check(self, size: int) -> None:
        if size > MAX_PAYLOAD_BYTES:
            raise InvalidInput(f"the payload of {self._label} is larger than {MAX_PAYLOAD_BYTES >> 30} GiB")

    def _unreadable(self, error: Exception) -> InvalidInput:
        return InvalidInput(f"cannot read the payload of {self._label}: {error}")


def upload(transaction: Transaction, sources: Sequence[PayloadSource]) -> list[Reference]:
    """Upload under the write's lease, in one call. The order is random, since the caller's shows classes."""
    slot, lease = transaction.slot, transaction.lease
    references: dict[int, Reference] = {}

    def requests() -> Iterator[PutRequest]:
        references.clear()
        request = partial(PutRequest, slot=slot.address, lease=lease, permit=slot.permit(lease))
        for row in SystemRandom().sample(range(len(sources)), len(sources)):
            address = os.urandom(ADDRESS_BYTES)  # new at each attempt, since it also keys the chunks
            data, done = bytearray(), partial(references.__setitem__, row)
            for piece in _sealed(sources[row], transaction.epoch.secrets, address, done):
                data += piece
                if len(data) >= PART_BYTES:
                    slot.driver.check_usable()  # one upload can outlast a cancellation by hours
                    yield request(address=address, data=bytes(data))
                    data.clear()
            yield request(address=address, data=bytes(data), last=True)
            transaction.draft.progress("uploading payloads", len(references), len(sources))

    if sources:
        _payload_secret(transaction.epoch.secrets)
        transaction.confirm_epoch()
        transaction.sent_payloads = True
        slot.driver.put_blobs(requests, transaction.meter)
    return [references[row] for row in range(len(sources))]


def _sealed(
    source: PayloadSource, secrets: Secrets, address: bytes, done: Callable[[Reference], None]
) -> Iterator[bytes]:
    size = 0

    def padded() -> Iterator[bytes]:
        nonlocal size
        for chunk in source.chunks():
            size += len(chunk)
            if len(chunk) == CHUNK_BYTES:
                yield chunk
        for start in range(size - len(chunk), total := sealing.padme(size), CHUNK_BYTES):
            yield chunk.ljust(min(CHUNK_BYTES, total - start), b"\0")
            chunk = b""

    cipher, hashes, chunks = chunk_cipher(secrets, address), bytearray(), padded()
    current: bytes | None = next(chunks)
    while current is not None:
        following = next(chunks, None)
        sealed = cipher.seal(len(hashes) // ADDRESS_BYTES, following is None, current)
        hashes += address_of(sealed)
        yield sealed
        current = following
    yield bytes(hashes)
    done(Reference(address, size, address_of(bytes(hashes))))


def chunk_cipher(secrets: Secrets, address: bytes) -> sealing.ChunkCipher:
    return sealing.ChunkCipher(_payload_secret(secrets), secrets.context, address)


def _payload_secret(secrets: Secrets) -> bytes:
    if secrets.payload is None:
        raise PermissionDenied(
            "this key cannot open payloads or store them; ask for one made with payloads=True"
        )
    return secrets.payload
