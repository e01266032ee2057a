"""Storage that any number of replicas share: the ledgers in PostgreSQL, and the bytes in an S3 bucket."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from tempfile import TemporaryFile
from uuid import UUID

from veilsearch.services.errors import CannotStore
from veilsearch.services.storage import dumps, ledger, migration
from veilsearch.services.storage.backend import Backend
from veilsearch.services.storage.base import (
    BlobWriter,
    Commit,
    Piece,
    Retention,
    StoredHead,
    Usage,
)
from veilsearch.services.storage.bucket import Bucket
from veilsearch.services.storage.claim import Claim, read_mark
from veilsearch.services.storage.packs import Packs, mark_untidy
from veilsearch.services.storage.page_cache import PageCache
from veilsearch.services.storage.parts import Blobs
from veilsearch.services.storage.postgres import WRITING, PgConnection, Tables
from veilsearch.services.storage.schema import scope_of
from veilsearch.services.storage.tidying import Tidier

# The tables that an upload writes to, each with the condition that opens its index over a whole slot.
UPLOADED = {"pages": "lease > 0", "blobs": "lease > 0", "leases": "true", "packs": "size >= 0"}


class ScaledStorage(Backend[Tables]):
    remote = True
    page_order = "pack, start"

    def __init__(
        self,
        database: str,
        objects: str,
        retention: Retention | None,
        cache_bytes: int,
        on_purge: Callable[[bytes], None] | None = None,
    ) -> None:
        self._bucket = bucket = Bucket(objects)
        with ExitStack() as stack:
            tables = stack.enter_context(closing(Tables(database)))
            super().__init__(tables, retention)
            self._store = store = migration.open_store(tables, bucket)
            self._claim = stack.enter_context(closing(Claim(tables, bucket, store)))
            self.cache = stack.enter_context(closing(PageCache(tables, cache_bytes, on_purge)))
            self._packs = stack.enter_context(closing(Packs(tables, bucket, store)))
            self._blobs = stack.enter_context(closing(Blobs(tables, self._packs)))
            self._tidier = Tidier(tables, bucket, self._packs, self._claim, self._retention)
            self._opened = stack.pop_all()

    def head(self, slot: bytes) -> StoredHead | None:
        return self.ledgers.head(slot)

    def pages(self, slot: bytes, addresses: Sequence[bytes]) -> Iterator[bytes]:
        if self.ledgers.exists(slot):
            yield from self.cache.pages(slot, addresses, self._packs.read_pages)

    def stored_pages(self, slot: bytes, addresses: Sequence[bytes]) -> Iterator[bytes]:
        return (page for found in self._packs.read_pages(slot, addresses) for page in found.values())

    def stage(self, slot: bytes, lease: bytes, pages: Sequence[bytes]) -> None:
        self._packs.write_pages(slot, lease, pages)

    def commit(self, commit: Commit) -> StoredHead | None:
        if commit.pages:
            if not commit.follows(head := self.head(slot := commit.manifest.slot)):
                return head
            self.stage(slot, commit.manifest.write_id, commit.pages)
        self._claim.wake()
        try:
            return super().commit(commit)
        finally:
            self._claim.note_write()

    def create_blob(self, slot: bytes, lease: bytes, address: bytes) -> BlobWriter:
        return self._blobs.create(slot, lease, address, partial(self._finish_blob, slot, lease, address))

    def put_blobs(self, slot: bytes, lease: bytes, blobs: Sequence[tuple[bytes, bytes]]) -> None:
        self._blobs.put(slot, lease, blobs)

    def read_blob(self, slot: bytes, address: bytes, offset: int, length: int) -> bytes:
        return self._blobs.read(slot, address, offset, length) if self.ledgers.exists(slot) else b""

    def load(self, slot: bytes, pieces: Iterable[Piece], *, replace: bool = False) -> None:
        """The dump is uploaded beside the slot, and one transaction puts it in the place of what is there."""
        if not replace and self.head(slot):
            raise CannotStore(dumps.TAKEN)
        self._claim.wake()
        self.ledgers.create(slot)
        self.ledgers.create(_beside(slot))
        self._abandon_load(slot)
        with TemporaryFile() as rows:
            upload = dumps.Upload(self, _beside(slot), rows)
            try:
                upload.take(pieces)
                with self.ledgers.locked(slot) as db:
                    if ledger.head(db) and not replace:
                        raise CannotStore(dumps.TAKEN)
                    replaced = _clear(db, slot)
                    _take_upload(db, slot)
                    sequence = upload.install(db).sequence
                    if replaced:
                        db.run("INSERT INTO purges VALUES (?)", sequence)
            except BaseException:
                with suppress(CannotStore):  # otherwise its lease runs out
                    self._abandon_load(slot)
                raise
        self._claim.note_write()
        if replaced:
            self._purge_after_write(slot, sequence)

    def adopt(self) -> None:
        """Make this database the one that may delete from the bucket, whatever others still name there."""
        self._claim.adopt()

    def check(self) -> None:
        self.ledgers.read("SELECT 1 FROM veilsearch.store")
        read_mark(self._bucket, self._store)

    def usage(self) -> Usage:
        [(stored_bytes, backlog)] = self.ledgers.read(
            "SELECT (SELECT coalesce(sum(size), 0) FROM veilsearch.packs),"
            " (SELECT count(*) FROM veilsearch.retired) + (SELECT count(*) FROM veilsearch.packs WHERE dead)"
        )
        return Usage(int(stored_bytes), backlog)

    def close(self) -> None:
        self._opened.close()

    def _slots_to_sweep(self) -> list[bytes]:
        return self._tidier.due() if self._claim.may_sweep() else []

    def _abandon_load(self, slot: bytes) -> None:
        with self.ledgers.locked(slot) as db:
            _discard_upload(db, slot)

    def _collect(self, slot: bytes, *, purge: bool) -> None:
        with self.ledgers.transaction(slot) as db:
            # Only once for each purge, so that replicas which finish it together spare each other's repacks.
            if purge and db.run("UPDATE purges SET begun = true WHERE NOT begun RETURNING 1"):
                db.run("UPDATE packs SET dead = true WHERE uploading_since IS NOT NULL")
                _discard_upload(db, slot)
            ledger.collect(db, self._retention, purge=purge)
            # A transaction gets its id with its first change.
            if db.run("SELECT 1 WHERE pg_current_xact_id_if_assigned() IS NOT NULL"):
                mark_untidy(db)

    def _reclaim(self, slot: bytes) -> None:
        self._tidier.tidy(slot, purge=False)

    def _erase(self, slot: bytes) -> None:
        with self.cache.purging(slot):
            self._tidier.tidy(slot, purge=True)
            self.ledgers.rewrite(slot)


def _beside(slot: bytes) -> bytes:
    """The hidden slot that holds a restore until it is whole."""
    return slot + b"restoring"


def _clear(db: PgConnection, slot: bytes) -> bool:
    """Empty the chosen slot without reading what it holds, and say whether it held anything."""
    held = bool(db.run("DELETE FROM head RETURNING 1"))
    held |= bool(db.run("UPDATE packs SET dead = true WHERE size >= 0 RETURNING 1"))
    for rows in ("pages WHERE lease > 0", "blobs WHERE lease > 0", "rows WHERE born > 0"):
        db.run(f"DELETE FROM {rows}")
    for view in ("links", "leases", "retired", "purges"):
        db.run(f"DELETE FROM {view}")
    return migration.forget_damage(db, slot) or held


def _take_upload(db: PgConnection, slot: bytes) -> None:
    """Give the chosen slot all that was uploaded beside it."""
    beside = _lock_beside(db, slot)
    for table, whole in UPLOADED.items():
        query = f"UPDATE veilsearch.{table} SET collection = ? WHERE collection = ? AND {whole}"
        db.run(query, db.scope.id, beside)


def _discard_upload(db: PgConnection, slot: bytes) -> None:
    """Forget what was uploaded beside the chosen slot, whose sweep or purge then deletes the packs."""
    beside = _lock_beside(db, slot)
    for table, whole in UPLOADED.items():
        mine = f"WHERE collection = ? AND {whole}"
        if table == "packs":
            db.run(f"UPDATE veilsearch.packs SET dead = true, collection = ? {mine}", db.scope.id, beside)
        else:
            db.run(f"DELETE FROM veilsearch.{table} {mine}", beside)


def _lock_beside(db: PgConnection, slot: bytes) -> UUID:
    """Lock the slot beside the chosen one, and return its id."""
    scope = scope_of(_beside(slot))
    db.run("SELECT pg_advisory_xact_lock(?, ?)", WRITING, scope.lock)
    return scope.id
