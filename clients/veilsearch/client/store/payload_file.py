"""A stored payload as a seekable file, which holds a few checked chunks at a time."""

import io
import os
from collections.abc import Callable, Iterable, Iterator

from veilsearch.client.crypto import sealing
from veilsearch.client.errors import IntegrityError, InvalidInput
from veilsearch.client.store.payloads import CHUNK_BYTES, PayloadSource, Reference, chunk_cipher
from veilsearch.client.store.view import View
from veilsearch.v1.blobs_pb2 import GetRequest, Range
from veilsearch.v1.chain import address_of
from veilsearch.v1.limits import ADDRESS_BYTES, MAX_PAYLOAD_BYTES, MAX_RANGES

SEALED_CHUNK_BYTES = CHUNK_BYTES + sealing.TAG_BYTES
FIRST_READ_CHUNKS, MOST_READ_CHUNKS = 128, 256  # a file that is read in order takes the larger steps
ROUND_BYTES = 8 << 20


class PayloadFile(io.RawIOBase):
    def __init__(
        self,
        view: View,
        pinned: bytes,
        on_damage: Callable[[], None] | None = None,
        blob: bytes | None = None,
    ) -> None:
        """`pinned` is a record's reference, and `blob` all of the blob, if it has been fetched.

        `on_damage` runs before a mismatch is blamed on the server.
        """
        reference = Reference.decode(pinned)
        self._slot, self._reference, self._on_damage = view.slot, reference, on_damage or view.check_unexpired
        self._cipher = chunk_cipher(view.epoch.secrets, reference.address)
        self._position = 0
        run = range(reference.chunks if blob is not None else min(FIRST_READ_CHUNKS, reference.chunks))
        chunks_end = self._span(run).length
        if blob is None and len(run) == reference.chunks:
            blob = self._fetch(_whole(reference))
        elif blob is None:
            hashes_bytes = reference.blob_bytes - reference.hashes_at
            hashes = Range(address=reference.address, offset=reference.hashes_at, length=hashes_bytes)
            blob = self._fetch(self._span(run), hashes)
        self._hashes = blob[chunks_end:]
        self._require(self._hashes, reference.pin)
        self._open(run, blob[:chunks_end])

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._reference.size)[whence]
        if position < 0:
            raise InvalidInput("cannot seek to before the start of a payload")
        self._position = position
        return position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        piece = self._take(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(MAX_PAYLOAD_BYTES), b""))

    def check_whole(self) -> None:
        """Read and check every chunk, the padding included."""
        while self._run.stop < self._reference.chunks:
            self._load(self._run.stop)

    def _take(self, limit: int) -> memoryview:
        if (remaining := self._reference.size - self._position) <= 0:
            return memoryview(b"")
        if (chunk := self._position // CHUNK_BYTES) not in self._run:
            self._load(chunk)
        start = self._position - self._run.start * CHUNK_BYTES
        piece = self._window[start : start + min(limit, remaining)]
        self._position += len(piece)
        return piece

    def _load(self, first: int) -> None:
        step = MOST_READ_CHUNKS if first == self._run.stop else FIRST_READ_CHUNKS
        run = range(first, min(first + step, self._reference.chunks))
        self._open(run, self._fetch(self._span(run)))

    def _span(self, run: range) -> Range:
        start, end = run.start * SEALED_CHUNK_BYTES, run.stop * SEALED_CHUNK_BYTES
        length = min(end, self._reference.hashes_at) - start
        return Range(address=self._reference.address, offset=start, length=length)

    def _fetch(self, *ranges: Range) -> bytes:
        return self._slot.driver.get_blobs(GetRequest(slot=self._slot.address, ranges=ranges))

    def _open(self, run: range, data: bytes) -> None:
        """Check a run of sealed chunks, and make them the ones that are held."""
        chunks = []
        for at, number in enumerate(run):
            sealed = data[at * SEALED_CHUNK_BYTES : (at + 1) * SEALED_CHUNK_BYTES]
            self._require(sealed, self._hashes[number * ADDRESS_BYTES : (number + 1) * ADDRESS_BYTES])
            chunks.append(self._cipher.open(number, number == self._reference.chunks - 1, sealed))
        self._window, self._run = memoryview(b"".join(chunks)), run

    def _require(self, data: bytes, expected: bytes) -> None:
        if address_of(data) != expected:
            self._on_damage()
            raise IntegrityError("the server cut short or altered a payload; restore its data from a backup")


class StoredPayload(PayloadSource):
    """A payload to store again, which is streamed from the server only when its turn comes."""

    def __init__(self, view: View, pinned: bytes, on_damage: Callable[[], None] | None = None) -> None:
        self._view, self._pinned, self._on_damage = view, pinned, on_damage

    def chunks(self) -> Iterator[bytes]:
        with io.BufferedReader(PayloadFile(self._view, self._pinned, self._on_damage)) as file:
            while len(chunk := file.read(CHUNK_BYTES)) == CHUNK_BYTES:
                yield chunk
            yield chunk


def open_payloads(
    view: View, pinned: Iterable[bytes], round_bytes: int = ROUND_BYTES
) -> Iterator[tuple[bytes, PayloadFile]]:
    """Each reference with its payload. As many as fit in `round_bytes` share a round.

    They come in the order of their random addresses, so the order says nothing of ranks or of neighbours.
    """
    for group in _rounds(sorted(map(Reference.decode, pinned)), round_bytes):
        if len(group) == 1:
            yield group[0].encode(), PayloadFile(view, group[0].encode())
            continue
        chunk_cipher(view.epoch.secrets, group[0].address)  # a key that cannot open them fetches nothing
        request = GetRequest(slot=view.slot.address, ranges=map(_whole, group))
        blobs = io.BytesIO(view.slot.driver.get_blobs(request))
        for each in group:
            yield each.encode(), PayloadFile(view, each.encode(), blob=blobs.read(each.blob_bytes))


def _rounds(references: list[Reference], round_bytes: int) -> Iterator[list[Reference]]:
    start, size = 0, 0
    for end, reference in enumerate(references):
        if end > start and (size + reference.blob_bytes > round_bytes or end - start == MAX_RANGES):
            yield references[start:end]
            start, size = end, 0
        size += reference.blob_bytes
    if references:
        yield references[start:]


def _whole(reference: Reference) -> Range:
    return Range(address=reference.address, length=reference.blob_bytes)
