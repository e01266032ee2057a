"""One version of a slot as a stream of pieces, out of any backend and into any other, in bounded memory."""

import itertools
import os
import struct
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from operator import itemgetter
from tempfile import TemporaryFile
from typing import IO, ClassVar, Protocol

from veilsearch.services.errors import CannotStore
from veilsearch.services.storage import ledger
from veilsearch.services.storage.base import Part, Piece, Storage, StoredHead, Vanished
from veilsearch.v1 import chain
from veilsearch.v1.index_pb2 import Row
from veilsearch.v1.limits import ADDRESS_BYTES, LEASE_BYTES
from veilsearch.v1.manifest_pb2 import Manifest, SignedManifest

PIN_S = 600.0  # how long a dump that has died holds up the sweep
PIECE_BYTES = 4 << 20
BATCH_BLOBS = 256
TAKEN = "a collection is already stored there, and was left as it is"
LISTED_BLOB = struct.Struct(f">{ADDRESS_BYTES}sQ")
LIVE = (
    "LEFT JOIN retired ON retired.address = item.address"
    " WHERE retired.address IS NULL AND lease > 0 AND lease NOT IN (SELECT id FROM leases)"
)


class Items(Storage, Protocol):
    """What dumping and loading need of a backend, beyond what every storage has."""

    page_order: ClassVar[str]

    @property
    def ledgers(self) -> ledger.Ledgers: ...

    def stored_pages(self, slot: bytes, addresses: Sequence[bytes]) -> Iterator[bytes]: ...


def dump(backend: Items, slot: bytes) -> Generator[Piece, None, None]:
    if not backend.ledgers.exists(slot):
        return
    with closing(_Pin(backend.ledgers, slot)) as pin, TemporaryFile() as pages, TemporaryFile() as blobs:
        pin.renew()
        # Writers wait while the live items are listed, but not while they are read.
        with backend.ledgers.transaction(slot, durable=False) as db:
            if (head := ledger.head(db)) is None:
                return
            links = ledger.links(db, 0, head.version.sequence)
            query = f"SELECT item.address FROM pages AS item {LIVE} ORDER BY item.{backend.page_order}"
            pages.writelines(address for (address,) in db.stream(query))
            query = f"SELECT item.address, size FROM blobs AS item {LIVE}"
            blobs.writelines(LISTED_BLOB.pack(*blob) for blob in db.stream(query))
        yield Part.HEAD, head.signed
        yield from ((Part.LINK, link) for link in links)
        for pieces in (_pages(backend, slot, pages), _blobs(backend, slot, blobs)):
            for piece in pieces:
                pin.renew()
                yield piece


def _pages(backend: Items, slot: bytes, listed: IO[bytes]) -> Iterator[Piece]:
    listed.seek(0)
    while batch := chain.split_addresses(listed.read(ledger.ADDRESSES_PER_SELECT * ADDRESS_BYTES)):
        # A row goes only with its page, so if the pages are there afterwards, no row was missing.
        with backend.ledgers.connect(slot) as db:
            rows = ledger.select(db, "number, address, key, tags", "rows", batch)
        missing = set(batch)
        for page in backend.stored_pages(slot, batch):
            missing.discard(chain.address_of(page))
            yield Part.PAGE, page
        if missing:
            raise Vanished("a page is missing or damaged")
        for number, address, key, tags in rows:
            yield Part.ROW, Row(number=number, address=address, key=key, tags=tags).SerializeToString()


def _blobs(backend: Items, slot: bytes, listed: IO[bytes]) -> Iterator[Piece]:
    listed.seek(0)
    while blob := listed.read(LISTED_BLOB.size):
        address, size = LISTED_BLOB.unpack(blob)
        yield Part.BLOB, address
        for offset in range(0, size, PIECE_BYTES):
            length = min(PIECE_BYTES, size - offset)
            if len(data := backend.read_blob(slot, address, offset, length)) < length:
                raise Vanished("a payload is missing or cut short")
            yield Part.DATA, data


class _Pin:
    """Keeps retired items past their grace period. A dump notices a loss, so it may go on without one.

    That lets a backup run on a full disk.
    """

    def __init__(self, ledgers: ledger.Ledgers, slot: bytes) -> None:
        self._ledgers, self._slot, self._token, self._due = ledgers, slot, os.urandom(16), 0.0

    def renew(self) -> None:
        if (now := time.time()) >= self._due:
            self._due = now + PIN_S / 10
            self._hold(now + PIN_S)

    def close(self) -> None:
        self._hold(0.0)

    def _hold(self, until: float) -> None:
        query = "INSERT INTO pins VALUES (?, ?) ON CONFLICT (token) DO UPDATE SET until = excluded.until"
        with suppress(CannotStore), self._ledgers.transaction(self._slot, durable=False) as db:
            db.run(query, self._token, until)


def load(backend: Items, slot: bytes, pieces: Iterable[Piece]) -> None:
    """Store a dump in a backend that has no such slot."""
    with TemporaryFile() as rows:
        backend.ledgers.create(slot)
        upload = Upload(backend, slot, rows)
        upload.take(pieces)
        with backend.ledgers.transaction(slot, durable=True) as db:
            upload.install(db)


class Upload:
    """A dump on its way in: its items are under a lease, and its rows wait in a file."""

    def __init__(self, backend: Items, slot: bytes, rows: IO[bytes]) -> None:
        self._backend, self._slot, self._rows = backend, slot, rows
        self._lease, self._signed, self._items = os.urandom(LEASE_BYTES), b"", 0
        self._links: list[bytes] = []

    def take(self, pieces: Iterable[Piece]) -> None:
        """Store the pages and blobs, and keep the rest for `install`."""
        pages: list[bytes] = []
        blobs: list[tuple[bytes, bytes]] = []
        size = 0

        def flush() -> None:
            if pages:
                self._backend.stage(self._slot, self._lease, pages)
            if blobs:
                self._backend.put_blobs(self._slot, self._lease, blobs)

        for part, run in itertools.groupby(pieces, itemgetter(0)):
            bodies = (body for _, body in run)
            for body in bodies:
                if part is not Part.DATA and (size >= PIECE_BYTES or len(blobs) >= BATCH_BLOBS):
                    flush()
                    pages, blobs, size = [], [], 0
                self._items += part in (Part.PAGE, Part.BLOB)
                match part:
                    case Part.HEAD:
                        self._signed = body
                    case Part.LINK:
                        self._links.append(body)
                    case Part.PAGE:
                        pages.append(body)
                        size += len(body)
                    case Part.ROW:
                        self._rows.write(len(body).to_bytes(4) + body)
                    case Part.BLOB:
                        blobs.append((body, b""))
                    case Part.DATA if blobs:
                        address, _ = blobs.pop()
                        if (second := next(bodies, None)) is None:
                            blobs.append((address, body))
                            size += len(body)
                        else:
                            self._stream(address, itertools.chain([body, second], bodies))
        flush()

    def install(self, db: ledger.Database) -> chain.Version:
        """Commit what was taken, in a transaction on tables that hold its items and no head."""
        signed = SignedManifest.FromString(self._signed)
        version = chain.version_of(signed, Manifest.FromString(signed.manifest))
        lease_id = ledger.touch_lease(db, self._lease)
        [pages] = ledger.column(db, "SELECT count(*) FROM pages WHERE lease = ?", lease_id)
        [blobs] = ledger.column(db, "SELECT count(*) FROM blobs WHERE lease = ? AND whole = 1", lease_id)
        if ledger.head(db) or pages + blobs != self._items:
            raise CannotStore("the collection was written to while it was being restored; restore it again")
        db.insert("rows", self._stored_rows(version.sequence))
        db.run("UPDATE horizon SET sequence = ?", version.sequence)
        db.insert("links", enumerate(self._links, version.sequence - len(self._links) + 1))
        db.run("DELETE FROM leases WHERE id = ?", lease_id)
        ledger.set_head(db, StoredHead(version, self._signed))
        return version

    def _stream(self, address: bytes, pieces: Iterable[bytes]) -> None:
        with closing(self._backend.create_blob(self._slot, self._lease, address)) as blob:
            for data in pieces:
                blob.write(data)
            blob.finish()

    def _stored_rows(self, born: int) -> Iterator[tuple[object, ...]]:
        self._rows.seek(0)
        while length := self._rows.read(4):
            row = Row.FromString(self._rows.read(int.from_bytes(length)))
            yield row.number, row.address, row.key, row.tags, born, None
