"""Storage in one folder: manifests, pages and rows in SQLite, and a file for each blob."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from veilsearch.services.errors import CannotStore
from veilsearch.services.storage import ledger
from veilsearch.services.storage.backend import Backend
from veilsearch.services.storage.base import BlobWriter, Retention, Usage
from veilsearch.services.storage.databases import Databases, storage_errors, sync_folder
from veilsearch.v1.chain import address_of

SMALL_PAGE_BYTES = 256 << 10  # larger ones are read one at a time, which bounds the memory that a read holds
SMALL_PAGES = f"address, CASE WHEN length(body) <= {SMALL_PAGE_BYTES} THEN body END"
BLOB_NAME = re.compile("[0-9a-f]{32}")


class EmbeddedStorage(Backend[Databases]):
    remote = False
    page_order = "rowid"

    def __init__(self, root: Path, retention: Retention | None = None, *, mapped: bool = False) -> None:
        super().__init__(Databases(root, mapped=mapped), retention)
        self._root = root

    def stored_pages(self, slot: bytes, addresses: Sequence[bytes]) -> Iterator[bytes]:
        if not self.ledgers.exists(slot):
            return
        for batch in ledger.batches(addresses):
            for address, page in self._select(slot, SMALL_PAGES, "pages", batch):
                if page is not None:
                    yield page
                else:
                    yield from (large for (large,) in self._select(slot, "body", "pages", [address]))

    def stage(self, slot: bytes, lease: bytes, pages: Sequence[bytes]) -> None:
        with self.ledgers.transaction(slot, durable=False) as db:
            lease_id = ledger.touch_lease(db, lease)
            rows = ((address_of(page), lease_id, page) for page in pages)
            db.executemany("INSERT OR IGNORE INTO pages VALUES (?, ?, ?)", rows)

    def create_blob(self, slot: bytes, lease: bytes, address: bytes) -> BlobWriter:
        with self.ledgers.transaction(slot, durable=False) as db:
            ledger.begin_blob(db, lease, address)
        with storage_errors():
            return _BlobFile(self._blob_path(slot, address), partial(self._finish_blob, slot, lease, address))

    def put_blobs(self, slot: bytes, lease: bytes, blobs: Sequence[tuple[bytes, bytes]]) -> None:
        """Syncing only once all are written lets the file system commit them together."""
        with self.ledgers.transaction(slot, durable=False) as db:
            for address, _ in blobs:
                ledger.begin_blob(db, lease, address)
        folder = self._blob_folder(slot)
        with storage_errors():
            for address, data in blobs:
                with (folder / address.hex()).open("xb") as file:
                    file.write(data)
            for address, _ in blobs:
                with (folder / address.hex()).open("r+b", buffering=0) as written:
                    os.fsync(written.fileno())
            sync_folder(folder)
        with self.ledgers.transaction(slot, durable=False) as db:
            for address, data in blobs:
                ledger.finish_blob(db, lease, address, len(data))

    def read_blob(self, slot: bytes, address: bytes, offset: int, length: int) -> bytes:
        with storage_errors():
            try:
                with self._blob_path(slot, address).open("rb") as file:
                    file.seek(offset)
                    return file.read(length)
            except FileNotFoundError:
                return b""

    def check(self) -> None:
        with storage_errors(), os.scandir(self._root):
            pass

    def usage(self) -> Usage:
        stored_bytes = backlog = 0
        for slot in self.slots():
            with suppress(CannotStore), self.ledgers.connect(slot) as db:  # a damaged one is left out
                [(database_bytes, blob_bytes, retired)] = db.run(
                    "SELECT page_count * page_size, (SELECT coalesce(sum(size), 0) FROM blobs),"
                    " (SELECT count(*) FROM retired) FROM pragma_page_count, pragma_page_size"
                )
                stored_bytes += database_bytes + blob_bytes
                backlog += retired
        return Usage(stored_bytes, backlog)

    def _select(self, slot: bytes, columns: str, table: str, addresses: Sequence[bytes]) -> list[Any]:
        """A list and not a cursor, which a slow client would keep open, holding up checkpoints."""
        with self.ledgers.connect(slot) as db:
            return ledger.select(db, columns, table, addresses)

    def _blob_folder(self, slot: bytes) -> Path:
        return self.ledgers.folder(slot) / "blobs"

    def _blob_path(self, slot: bytes, address: bytes) -> Path:
        return self._blob_folder(slot) / address.hex()

    def _collect(self, slot: bytes, *, purge: bool) -> None:
        with self.ledgers.transaction(slot, durable=False) as db:
            for address in ledger.collect(db, self._retention, purge=purge):
                self._blob_path(slot, address).unlink(missing_ok=True)

    def _reclaim(self, slot: bytes) -> None:
        """Remove files whose rows are gone, as when a drop overtakes an upload. SQLite reuses its own."""
        with storage_errors(), suppress(FileNotFoundError), os.scandir(self._blob_folder(slot)) as files:
            addresses = (bytes.fromhex(file.name) for file in files if BLOB_NAME.fullmatch(file.name))
            while batch := list(islice(addresses, ledger.ADDRESSES_PER_SELECT)):
                if len(self._select(slot, "address", "blobs", batch)) < len(batch):
                    self._remove_unlisted(slot, batch)

    def _remove_unlisted(self, slot: bytes, addresses: list[bytes]) -> None:
        """In a transaction, because a restore may be about to list one of them again."""
        with self.ledgers.transaction(slot, durable=False) as db:
            listed = {address for (address,) in ledger.select(db, "address", "blobs", addresses)}
            for address in set(addresses) - listed:
                self._blob_path(slot, address).unlink(missing_ok=True)

    def _erase(self, slot: bytes) -> None:
        self._reclaim(slot)
        with self.ledgers.writing(slot) as db:
            # Deleted bytes linger in free pages and in the log until both are rewritten.
            db.execute("VACUUM")
            [(busy, _, _)] = db.run("PRAGMA wal_checkpoint(TRUNCATE)")
        if busy:
            raise CannotStore("another program is reading the database; close it")


class _BlobFile:
    def __init__(self, path: Path, on_whole: Callable[[int], None]) -> None:
        self._path, self._on_whole = path, on_whole
        self._file = path.open("xb")

    def write(self, data: bytes) -> None:
        with storage_errors():
            self._file.write(data)

    def finish(self) -> None:
        with storage_errors():
            self._file.flush()
            os.fsync(self._file.fileno())
            sync_folder(self._path.parent)
        self._on_whole(self._file.tell())

    def close(self) -> None:
        with storage_errors():
            self._file.close()
