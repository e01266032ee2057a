"""Storage in one folder: manifests, pages and rows in SQLite, and a file for each blob."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

from veilsearch.services.errors import CannotStore, Damaged
from veilsearch.services.storage import dumps, ledger
from veilsearch.services.storage.backend import Backend
from veilsearch.services.storage.base import BlobWriter, Commit, Piece, Retention, Usage
from veilsearch.services.storage.connections import SqliteConnection
from veilsearch.services.storage.databases import Databases, empty_log, storage_errors
from veilsearch.services.storage.folders import Locked, locked, remove_folder, stat_if_present
from veilsearch.v1.chain import address_of
from veilsearch.v1.disk import sync_folder

SMALL_PAGE_BYTES = 256 << 10  # larger ones are read one at a time, which bounds the memory that a read holds
SMALL_PAGES = f"address, CASE WHEN length(body) <= {SMALL_PAGE_BYTES} THEN body END"
BLOB_NAME = re.compile("[0-9a-f]{32}")
RESTORING = "restoring"  # the subfolder in which collections are loaded before they are moved into place


class EmbeddedStorage(Backend[Databases]):
    remote = False
    page_order = "rowid"

    def __init__(self, root: Path, retention: Retention | None = None, *, mapped: bool = False) -> None:
        super().__init__(Databases(root, mapped=mapped), retention)
        self._root, self._device = root, (found := stat_if_present(root)) and found.st_dev
        self._usages: dict[bytes, tuple[object, Usage]] = {}  # each with the state of its files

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
            _insert_pages(db, lease, pages)

    def create_blob(self, slot: bytes, lease: bytes, address: bytes) -> BlobWriter:
        with self.ledgers.transaction(slot, durable=False) as db:
            ledger.begin_blob(db, lease, address)
        with storage_errors():
            self._blob_folder(slot).mkdir(exist_ok=True)  # some tools that copy leave out empty folders
            return _BlobFile(self._blob_path(slot, address), partial(self._finish_blob, slot, lease, address))

    def put_blobs(self, slot: bytes, lease: bytes, blobs: Sequence[tuple[bytes, bytes]]) -> None:
        """Syncing only once all are written lets the file system commit them together."""
        with self.ledgers.transaction(slot, durable=False) as db:
            for address, _ in blobs:
                ledger.begin_blob(db, lease, address)
        folder = self._blob_folder(slot)
        with storage_errors():
            folder.mkdir(exist_ok=True)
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

    def load(self, slot: bytes, pieces: Iterable[Piece], *, replace: bool = False) -> None:
        """The dump goes into a storage of its own, and so never depends on the files that it replaces."""
        if not replace and self.head(slot):
            raise CannotStore(dumps.TAKEN)
        if not self.ledgers.exists(slot):
            self.ledgers.create(slot)
        with self._restoring(slot, wait=True) as aside:
            dumps.load(aside, slot, pieces)
            with aside.ledgers.writing(slot) as db:
                empty_log(db)
            aside.close()
            self.ledgers.replace(slot, aside.ledgers.folder(slot), overwrite=replace)
            with suppress(CannotStore):  # the restore has succeeded, and a sweep or a purge will do
                self._remove_stray_blobs(slot)

    def check(self) -> None:
        with storage_errors(), os.scandir(self._root):
            if self._device not in (None, self._root.stat().st_dev):
                raise CannotStore("the data folder's disk has been unmounted; mount it, and restart")

    def usage(self) -> Usage:
        each = [self._usage_of(slot) for slot in self.slots()]
        return Usage(sum(one.stored_bytes for one in each), sum(one.sweep_backlog for one in each))

    def _usage_of(self, slot: bytes) -> Usage:
        """Only a database that has changed is opened. Of a damaged one, only the size counts."""
        with storage_errors():
            file = self.ledgers.file(slot)
            stats = filter(None, map(stat_if_present, (file.path, file.log)))
            state = [(stat.st_size, stat.st_mtime_ns) for stat in stats if stat.st_size]
        known_state, usage = self._usages.get(slot, (None, Usage(0, 0)))
        if state != known_state:
            blob_bytes = backlog = 0
            with suppress(Damaged), self.ledgers.connect(slot) as db:
                query = "SELECT coalesce(sum(size), 0), (SELECT count(*) FROM retired) FROM blobs"
                [(blob_bytes, backlog)] = db.run(query)
            usage = Usage(blob_bytes + sum(size for size, _ in state), backlog)
            self._usages[slot] = state, usage
        return usage

    @contextmanager
    def _restoring(self, slot: bytes, *, wait: bool) -> Iterator["EmbeddedStorage"]:
        """A storage in which the slot is empty. Its lock proves that what was there belongs to nobody."""
        aside = EmbeddedStorage(self._root / RESTORING)
        with storage_errors(), locked(self.ledgers.folder(slot) / "restore.lock", wait=wait):
            remove_folder(aside.ledgers.folder(slot))
            try:
                yield aside
            finally:
                aside.close()
                remove_folder(aside.ledgers.folder(slot))

    def _has_restore_files(self, slot: bytes) -> bool:
        return Databases(self._root / RESTORING).exists(slot)

    def _select(self, slot: bytes, columns: str, table: str, addresses: Sequence[bytes]) -> list[Any]:
        """A list and not a cursor, which a slow client would keep open, holding up checkpoints."""
        with self.ledgers.connect(slot) as db:
            return ledger.select(db, columns, table, addresses)

    def _blob_folder(self, slot: bytes) -> Path:
        return self.ledgers.folder(slot) / "blobs"

    def _blob_path(self, slot: bytes, address: bytes) -> Path:
        return self._blob_folder(slot) / address.hex()

    def _apply(self, db: ledger.Database, commit: Commit) -> None:
        if commit.pages:
            _insert_pages(cast(SqliteConnection, db), commit.manifest.write_id, commit.pages)
        super()._apply(db, commit)

    def _collect(self, slot: bytes, *, purge: bool) -> None:
        with self.ledgers.transaction(slot, durable=False) as db:
            for address in ledger.collect(db, self._retention, purge=purge):
                self._blob_path(slot, address).unlink(missing_ok=True)

    def _reclaim(self, slot: bytes) -> None:
        self._remove_stray_blobs(slot)
        if self._has_restore_files(slot):
            with suppress(Locked), self._restoring(slot, wait=False):
                pass  # which removes what a killed restore left
        self._clear_log(slot)

    def _clear_log(self, slot: bytes) -> None:
        """SQLite overwrites what is deleted, but only in the log, which also keeps the older copies."""
        with suppress(Locked), self.ledgers.writing(slot) as db:
            empty_log(db, patient=False)

    def _remove_stray_blobs(self, slot: bytes) -> None:
        """Remove files whose rows are gone, as when a drop overtakes an upload."""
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
        self.ledgers.rewrite(slot)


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


def _insert_pages(db: SqliteConnection, lease: bytes, pages: Sequence[bytes]) -> None:
    lease_id = ledger.touch_lease(db, lease)
    rows = ((address_of(page), lease_id, page) for page in pages)
    db.executemany("INSERT OR IGNORE INTO pages VALUES (?, ?, ?)", rows)
