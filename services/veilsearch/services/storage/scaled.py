"""Storage that any number of replicas share: the ledgers in PostgreSQL, and the bytes in an S3 bucket."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from uuid import UUID

from veilsearch.services.errors import CannotStore
from veilsearch.services.storage import ledger
from veilsearch.services.storage.backend import Backend
from veilsearch.services.storage.base import BlobWriter, Retention, Usage
from veilsearch.services.storage.bucket import Bucket, Missing
from veilsearch.services.storage.packs import Packs
from veilsearch.services.storage.page_cache import PageCache
from veilsearch.services.storage.postgres import Connection, Schemas
from veilsearch.v1.chain import FORMAT

# A blob is stored in parts of this size, each an object. S3's own multipart upload would hide the parts of
# an interrupted one from every listing, where no sweep or purge could find them.
BLOB_PART_BYTES = 8 << 20
# A rewrite keeps only live rows, whereas VACUUM FULL keeps those that any open transaction might see.
REWRITES = (
    "ALTER TABLE rows ALTER key TYPE bytea USING key || ''",
    "ALTER TABLE head ALTER signed TYPE bytea USING signed || ''",
)


class ScaledStorage(Backend[Schemas]):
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
        self._bucket = Bucket(objects)
        super().__init__(Schemas(database), retention)
        with ExitStack() as undo:
            undo.callback(self.ledgers.close)
            self._bind()
            self.cache = PageCache(self.ledgers, cache_bytes, on_purge)
            undo.pop_all()
        self._packs = Packs(self.ledgers, self._bucket)

    def pages(self, slot: bytes, addresses: Sequence[bytes]) -> Iterator[bytes]:
        if self.ledgers.exists(slot):
            yield from self.cache.pages(slot, addresses, self._packs.read)

    def stored_pages(self, slot: bytes, addresses: Sequence[bytes]) -> Iterator[bytes]:
        return (page for found in self._packs.read(slot, addresses) for page in found.values())

    def stage(self, slot: bytes, lease: bytes, pages: Sequence[bytes]) -> None:
        self._packs.write(slot, lease, pages)

    def create_blob(self, slot: bytes, lease: bytes, address: bytes) -> BlobWriter:
        with self.ledgers.transaction(slot, durable=True) as db:
            name = self._blob_name(slot, address, ledger.begin_blob(db, lease, address))
        return _BlobParts(self._bucket, name, partial(self._finish_blob, slot, lease, address))

    def read_blob(self, slot: bytes, address: bytes, offset: int, length: int) -> bytes:
        if not (found := self._find_blob(slot, address)):
            return b""
        (name, size), data = found, []
        end = min(offset + length, size)
        while offset < end:
            part, start = divmod(offset, BLOB_PART_BYTES)
            wanted = min(end - offset, BLOB_PART_BYTES - start)
            try:
                data += self._bucket.get(f"{name}.{part}", [(start, wanted)])
            except CannotStore:
                if self._find_blob(slot, address) == found:
                    raise
                return b""  # it was swept meanwhile
            offset += wanted
        return b"".join(data)

    def check(self) -> None:
        with self.ledgers.catalogue() as db:
            db.run("SELECT 1 FROM veilsearch.store")
        self._bucket.get(f"{self.ledgers.name}/format", [(0, 1)])

    def usage(self) -> Usage:
        stored_bytes = backlog = 0
        for slot in self.slots():
            with self.ledgers.connect(slot) as db:
                [(pack_bytes, blob_bytes, retired)] = db.run(
                    "SELECT (SELECT sum(size) FROM packs), (SELECT sum(size) FROM blobs),"
                    " (SELECT count(*) FROM retired)"
                )
            stored_bytes += int(pack_bytes or 0) + int(blob_bytes or 0)
            backlog += retired
        return Usage(stored_bytes, backlog)

    def close(self) -> None:
        self.cache.close()
        self._packs.close()
        super().close()

    def _bind(self) -> None:
        """Tie the database to this bucket, so that a replica with another cannot scatter or miss objects."""
        marker = f"{self.ledgers.name}/format"
        with self.ledgers.catalogue() as db, db.transaction():
            if db.run("UPDATE veilsearch.store SET bound = true WHERE NOT bound RETURNING 1"):
                self._bucket.put(marker, b"%d\n" % FORMAT)
        try:
            self._bucket.get(marker, [(0, 1)])
        except Missing:
            raise CannotStore(
                "this database keeps its objects in another bucket or prefix; name it"
            ) from None

    def _blob_folder(self, slot: bytes) -> str:
        return f"{self.ledgers.name}/{slot.hex()}/blobs"

    def _blob_name(self, slot: bytes, address: bytes, lease_id: int) -> str:
        """An address comes again when a backup is restored, but a lease's id never does."""
        return f"{self._blob_folder(slot)}/{address.hex()}-{lease_id}"

    def _find_blob(self, slot: bytes, address: bytes) -> tuple[str, int] | None:
        if not self.ledgers.exists(slot):
            return None
        with self.ledgers.connect(slot) as db:
            found = db.run("SELECT lease, size FROM blobs WHERE address = ?", address)
        return (self._blob_name(slot, address, found[0][0]), found[0][1]) if found else None

    def _collect(self, slot: bytes, *, purge: bool) -> None:
        with self.ledgers.transaction(slot, durable=True) as db:
            ledger.collect(db, self._retention, purge=purge)

    def _reclaim(self, slot: bytes) -> None:
        with self.ledgers.connect(slot) as db, db.tidying(wait=False) as alone:
            if alone:
                self._tidy(db, slot, purge=False)

    def _erase(self, slot: bytes) -> None:
        with self.cache.purging(slot), self.ledgers.connect(slot) as db, db.tidying(wait=True):
            self._tidy(db, slot, purge=True)
            for rewrite in REWRITES:
                with db.transaction():
                    db.execute(f"SET LOCAL lock_timeout = '20s'; {rewrite}")  # readers queue behind it

    def _tidy(self, db: Connection, slot: bytes, *, purge: bool) -> None:
        try:
            self._packs.repack(db, slot, self._retention.lease_s, purge=purge)
        finally:  # a full bucket fails the repack, and needs this all the more
            self._delete_orphans(db, slot)

    def _delete_orphans(self, db: Connection, slot: bytes) -> None:
        for names in self._bucket.names(self._packs.folder(slot), "[0-9a-f]{32}"):
            packs = {UUID(name[-32:]): name for name in names}
            known = set(ledger.column(db, "SELECT name FROM packs WHERE name = ANY(?)", list(packs)))
            self._bucket.delete([name for pack, name in packs.items() if pack not in known])
        for names in self._bucket.names(self._blob_folder(slot), r"[0-9a-f]{32}-\d+\.\d+"):
            addresses = [bytes.fromhex(name.rpartition("/")[2][:32]) for name in names]
            rows = ledger.select(db, "address, lease", "blobs", addresses)
            blobs = {self._blob_name(slot, *row) for row in rows}
            self._bucket.delete([name for name in names if name.rpartition(".")[0] not in blobs])


class _BlobParts:
    def __init__(self, bucket: Bucket, name: str, on_whole: Callable[[int], None]) -> None:
        self._bucket, self._name, self._on_whole = bucket, name, on_whole
        self._unsent, self._sent_bytes = bytearray(), 0

    def write(self, data: bytes) -> None:
        self._unsent += data
        while len(self._unsent) >= BLOB_PART_BYTES:
            self._send()

    def finish(self) -> None:
        if self._unsent:
            self._send()
        self._on_whole(self._sent_bytes)

    def close(self) -> None:
        self._unsent.clear()

    def _send(self) -> None:
        part = self._unsent[:BLOB_PART_BYTES]
        self._bucket.put(f"{self._name}.{self._sent_bytes // BLOB_PART_BYTES}", part)
        del self._unsent[:BLOB_PART_BYTES]
        self._sent_bytes += len(part)
