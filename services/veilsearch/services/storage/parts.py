"""Blobs in packs. Short ones share a pack, and a long one is cut in parts, each a pack of its own.

S3's multipart upload would hide the parts of an interrupted one from every listing, beyond a purge's reach.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from veilsearch.services.errors import BadRequest
from veilsearch.services.storage import ledger
from veilsearch.services.storage.base import BlobWriter
from veilsearch.services.storage.packs import NEW_ITEMS, PLACE, Packs, Place, layout
from veilsearch.services.storage.postgres import PgConnection, Tables
from veilsearch.services.storage.schema import scope_of

PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 2  # for each blob: while one waits for its reply, the next keeps the link busy
UPLOADERS = 16


class Blobs:
    def __init__(self, tables: Tables, packs: Packs) -> None:
        self._tables, self._packs = tables, packs
        self._uploaders = ThreadPoolExecutor(UPLOADERS, "uploader")

    def put(self, slot: bytes, lease: bytes, blobs: Sequence[tuple[bytes, bytes]]) -> None:
        addresses, contents = [address for address, _ in blobs], [data for _, data in blobs]
        items = addresses, *layout(contents)

        def record(db: PgConnection, pack: str) -> int:
            query = f"INSERT INTO blobs SELECT address, ?, 1, size FROM {NEW_ITEMS} ON CONFLICT DO NOTHING"
            sizes = ledger.column(db, f"{query} RETURNING size", ledger.touch_lease(db, lease), *items)
            if len(sizes) < len(blobs):
                raise BadRequest(ledger.BLOB_EXISTS)
            db.run(f"INSERT INTO parts SELECT address, 0, ?, start, size FROM {NEW_ITEMS}", pack, *items)
            return sum(sizes)

        if blobs:
            self._packs.upload(slot, lambda: b"".join(contents), record)

    def create(
        self, slot: bytes, lease: bytes, address: bytes, on_whole: Callable[[int], None]
    ) -> BlobWriter:
        with self._tables.transaction(slot) as db:
            lease_id = ledger.begin_blob(db, lease, address)

        def upload(position: int, part: bytes) -> None:
            def record(db: PgConnection, pack: str) -> int:
                query = (
                    "INSERT INTO parts SELECT address, ?, ?, 0, ? FROM blobs WHERE address = ? AND +lease = ?"
                )
                values = position, pack, len(part), address, lease_id  # a drop may have removed the blob
                return sum(ledger.column(db, f"{query} RETURNING size", *values))

            self._packs.upload(slot, lambda: part, record)

        return _PartWriter(lambda position, part: self._uploaders.submit(upload, position, part), on_whole)

    def read(self, slot: bytes, address: bytes, offset: int, length: int) -> bytes:
        """One query, and one request for each part that the range touches."""
        end = offset + length

        def locate(_: object = None) -> list[Place]:
            places = []
            for *place, position in self._tables.read(
                f"SELECT {PLACE}, position FROM veilsearch.parts"
                " WHERE collection = ? AND address = ? AND position < ? AND position + size > ?"
                " ORDER BY position",
                *(scope_of(slot).id, address, end, offset),
            ):
                part, skipped = Place(*place), max(offset - position, 0)
                size = min(part.size, end - position) - skipped
                places.append(part._replace(start=part.start + skipped, size=size))
            return places

        return b"".join(self._packs.fetch(slot, locate(), locate).values())

    def close(self) -> None:
        self._uploaders.shutdown()


class _PartWriter:
    def __init__(self, upload: Callable[[int, bytes], Future[None]], on_whole: Callable[[int], None]) -> None:
        self._upload, self._on_whole = upload, on_whole
        self._unsent, self._sent_bytes = bytearray(), 0
        self._in_flight: deque[Future[None]] = deque()

    def write(self, data: bytes) -> None:
        self._unsent += data
        while len(self._unsent) >= PART_BYTES:
            self._send()

    def finish(self) -> None:
        if self._unsent:
            self._send()
        self._settle(0)
        self._on_whole(self._sent_bytes)

    def close(self) -> None:
        self._unsent.clear()
        wait(self._in_flight)

    def _send(self) -> None:
        self._settle(PARTS_IN_FLIGHT - 1)
        part = bytes(memoryview(self._unsent)[:PART_BYTES])
        del self._unsent[:PART_BYTES]
        self._in_flight.append(self._upload(self._sent_bytes, part))
        self._sent_bytes += len(part)

    def _settle(self, most: int) -> None:
        """A part that failed stays first in line, so the blob can never be finished without it."""
        while len(self._in_flight) > most:
            self._in_flight[0].result()
            self._in_flight.popleft()
