"""What every backend does alike. Each adds where the bytes of pages and blobs are kept."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import ClassVar, Generic, TypeVar

from veilsearch.services.errors import CannotStore, Damaged
from veilsearch.services.storage import dumps, ledger
from veilsearch.services.storage.base import (
    Commit,
    Piece,
    Retention,
    RowChanges,
    Storage,
    StoredHead,
    Unreachable,
)

log = logging.getLogger(__name__)

L = TypeVar("L", bound=ledger.Ledgers)

# Commits without a grace period make garbage too fast to leave it to the sweep. A prime, so that they
# cannot fall into a rhythm with other commits that always misses it.
RECLAIM_EVERY = 31


class Backend(Storage, ABC, Generic[L]):
    page_order: ClassVar[str]  # the columns that sort pages as they are stored

    def __init__(self, ledgers: L, retention: Retention | None) -> None:
        self.ledgers, self._retention = ledgers, retention or Retention()

    def slots(self, owner: bytes | None = None) -> list[bytes]:
        return self.ledgers.slots(owner)

    def head(self, slot: bytes) -> StoredHead | None:
        if not self.ledgers.exists(slot):
            return None
        with self.ledgers.connect(slot) as db:
            return ledger.head(db)

    def links(self, slot: bytes, after: int, last: int) -> list[bytes]:
        if not self.ledgers.exists(slot):
            return []
        with self.ledgers.connect(slot) as db:
            return ledger.links(db, after, last)

    def rows(self, slot: bytes, before: int, after: int) -> RowChanges | None:
        with self.ledgers.connect(slot) as db:
            return ledger.row_changes(db, before, after)

    def commit(self, commit: Commit) -> StoredHead | None:
        manifest, slot = commit.manifest, commit.manifest.slot
        if not self.ledgers.exists(slot):
            if manifest.sequence > 1:
                return None
            self.ledgers.create(slot)
        with self.ledgers.transaction(slot, durable=True) as db:
            if commit.follows(head := ledger.head(db)):
                self._apply(db, commit)
                head = commit.head
        if head != commit.head:
            return head
        if manifest.purge or manifest.dropped:
            # This also runs when a commit is repeated, in case a crash cut its purge short.
            self._purge_after_write(slot, manifest.sequence)
        elif commit.retired or manifest.rebuilt or manifest.sequence % RECLAIM_EVERY == 0:
            with suppress(CannotStore):  # the write has succeeded, and a later sweep will do
                self._collect(slot, purge=False)
                if manifest.immediate and manifest.sequence % RECLAIM_EVERY == 0:
                    self._reclaim(slot)
        return head

    def abandon(self, slot: bytes, lease: bytes) -> None:
        if self.ledgers.exists(slot):
            with self.ledgers.transaction(slot, durable=False) as db:
                db.run("UPDATE leases SET touched = 0 WHERE token = ?", lease)
            self._collect(slot, purge=False)

    def sweep(self) -> None:
        failure = None
        for slot in self._slots_to_sweep():
            try:
                self._sweep_slot(slot)
            except Unreachable:  # every other slot would wait for the same failure
                raise
            except Damaged as error:
                log.warning("%s", error)
            except CannotStore as error:  # one failing collection must not let the others grow
                failure = failure or error
        if failure:
            raise failure

    def purge(self, slot: bytes, sequence: int) -> None:
        """Erase all that is retired, as the commits up to `sequence` asked."""
        self._collect(slot, purge=True)
        self._erase(slot)
        with self.ledgers.transaction(slot, durable=False) as db:
            db.run("DELETE FROM purges WHERE sequence <= ?", sequence)

    def dump(self, slot: bytes) -> Generator[Piece, None, None]:
        return dumps.dump(self, slot)

    def close(self) -> None:
        self.ledgers.close()

    def pages(self, slot: bytes, addresses: Sequence[bytes]) -> Iterator[bytes]:
        return self.stored_pages(slot, addresses)

    @abstractmethod
    def stored_pages(self, slot: bytes, addresses: Sequence[bytes]) -> Iterator[bytes]:
        """Like `pages`, but past any cache."""

    @abstractmethod
    def _collect(self, slot: bytes, *, purge: bool) -> None:
        """Run `ledger.collect`. Most commits do, so it must be quick."""

    @abstractmethod
    def _reclaim(self, slot: bytes) -> None:
        """Free the space of what the ledger has forgotten."""

    @abstractmethod
    def _erase(self, slot: bytes) -> None:
        """Leave no byte of what the ledger has forgotten."""

    def _apply(self, db: ledger.Database, commit: Commit) -> None:
        ledger.apply(db, commit)

    def _slots_to_sweep(self) -> list[bytes]:
        return self.slots()

    def _sweep_slot(self, slot: bytes) -> None:
        with self.ledgers.connect(slot) as db:
            [unfinished] = ledger.column(db, "SELECT max(sequence) FROM purges")
        if unfinished:
            self.purge(slot, unfinished)
        else:
            self._collect(slot, purge=False)
            self._reclaim(slot)

    def _purge_after_write(self, slot: bytes, sequence: int) -> None:
        try:
            self.purge(slot, sequence)
        except Damaged:
            raise  # so that a drop replaces the files
        except CannotStore as error:
            raise CannotStore(f"the change is stored, but old data is not yet erased: {error}") from error

    def _finish_blob(self, slot: bytes, lease: bytes, address: bytes, size: int) -> None:
        with self.ledgers.transaction(slot, durable=False) as db:
            ledger.finish_blob(db, lease, address, size)
