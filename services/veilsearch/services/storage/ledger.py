"""The bookkeeping of one slot, in SQL that SQLite and PostgreSQL both run.

head, links   the newest manifest, and the history that leads to it
pages, blobs  an item is committed once its lease's row is gone, so a lease's id is never used again
retired       items that go when their grace period ends
rows          live from the sequence of their birth until just before that of their retirement
horizon       the oldest sequence whose rows are all still stored
purges        commits whose purge has not finished
pins          backups under way, for whose sake retired items stay

A statement over all of a slot's pages, blobs or rows says `lease > 0` or `born > 0`. That is always true,
and lets PostgreSQL use an index to pass over other slots.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from veilsearch.services.errors import BadRequest, CannotStore
from veilsearch.services.storage.base import Commit, Retention, RowChanges, StoredHead
from veilsearch.v1.chain import FORMAT, Version
from veilsearch.v1.limits import HISTORY_LINKS

NO_COLLECTION = "no collection is stored there; create it first"
BLOB_EXISTS = "a blob with that address is already stored"
ADDRESSES_PER_SELECT = 128


class Database(Protocol):
    """A connection to one slot's tables. Values are marked `?`."""

    def run(self, sql: str, *values: object) -> list[Any]: ...

    def stream(self, sql: str) -> Iterator[Any]: ...

    def insert(self, table: str, rows: Iterable[Sequence[object]]) -> None: ...


class Ledgers(Protocol):
    """The tables of every slot. Once made, a slot's are never removed."""

    def slots(self, owner: bytes | None = None) -> list[bytes]: ...

    def exists(self, slot: bytes) -> bool: ...

    def create(self, slot: bytes) -> None: ...

    def connect(self, slot: bytes) -> AbstractContextManager[Database]: ...

    def transaction(self, slot: bytes, *, durable: bool) -> AbstractContextManager[Database]:
        """One at a time in each slot."""

    def close(self) -> None: ...


def require_format(found: object, known: int = FORMAT) -> None:
    if found != known:
        raise CannotStore(f"the stored data has format {found}, and this version reads {known}; upgrade")


def column(db: Database, sql: str, *values: object) -> list[Any]:
    return [value for (value,) in db.run(sql, *values)]


def select(db: Database, columns: str, table: str, addresses: Sequence[bytes]) -> list[Any]:
    marks = ",".join("?" * len(addresses))
    return db.run(f"SELECT {columns} FROM {table} WHERE address IN ({marks})", *addresses)


def batches(addresses: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    for start in range(0, len(addresses), ADDRESSES_PER_SELECT):
        yield addresses[start : start + ADDRESSES_PER_SELECT]


def head(db: Database) -> StoredHead | None:
    found = db.run("SELECT sequence, digest, signed FROM head")
    return StoredHead(Version(*found[0][:2]), found[0][2]) if found else None


def set_head(db: Database, stored: StoredHead) -> None:
    db.run("DELETE FROM head")
    db.run("INSERT INTO head VALUES (1, ?, ?, ?)", *stored.version, stored.signed)


def links(db: Database, after: int, last: int) -> list[bytes]:
    query = "SELECT link FROM links WHERE sequence > ? AND sequence <= ? ORDER BY sequence"
    return column(db, query, after, last)


def row_changes(db: Database, before: int, after: int) -> RowChanges | None:
    query = "SELECT number FROM rows WHERE retired > ? AND retired <= ? AND +born <= ?"
    retired = column(db, query, before, after, before)
    query = (
        "SELECT number, address, key, tags FROM rows"
        " WHERE born > ? AND born <= ? AND (retired IS NULL OR retired > ?)"
    )
    born = db.run(query, before, after, after)
    # Read last, so that it covers a sweep that ran meanwhile.
    [horizon] = column(db, "SELECT sequence FROM horizon")
    return RowChanges(retired, born) if (before or after) >= horizon else None


def touch_lease(db: Database, token: bytes) -> int:
    """Renew or begin a lease, and return its id. Call it in a transaction."""
    values = time.time(), token
    [lease_id] = column(db, "UPDATE leases SET touched = ? WHERE token = ? RETURNING id", *values) or column(
        db, "INSERT INTO leases (touched, token) VALUES (?, ?) RETURNING id", *values
    )
    return int(lease_id)


def begin_blob(db: Database, lease: bytes, address: bytes) -> int:
    """The row is written before the bytes, so the sweep finds whatever a crash leaves behind."""
    lease_id = touch_lease(db, lease)
    query = "INSERT INTO blobs VALUES (?, ?, 0, 0) ON CONFLICT DO NOTHING RETURNING lease"
    if not db.run(query, address, lease_id):
        raise BadRequest(BLOB_EXISTS)
    return lease_id


def finish_blob(db: Database, lease: bytes, address: bytes, size: int) -> None:
    lease_id = touch_lease(db, lease)
    db.run("UPDATE blobs SET whole = 1, size = ? WHERE address = ? AND +lease = ?", size, address, lease_id)


def apply(db: Database, commit: Commit) -> None:
    manifest, now = commit.manifest, time.time()
    lease_id = touch_lease(db, manifest.write_id)
    pages = set(column(db, "SELECT address FROM pages WHERE lease = ?", lease_id))
    blobs = dict(db.run("SELECT address, whole FROM blobs WHERE lease = ?", lease_id))
    if not all(address in pages or blobs.get(address) for address in commit.added):
        raise CannotStore("an upload is missing or has expired, so nothing was changed; repeat the write")

    retire_rows = "UPDATE rows SET retired = ? WHERE retired IS NULL"
    if manifest.rebuilt or manifest.dropped:
        db.run(f"{retire_rows} AND born > 0", manifest.sequence)
    db.insert("rows", ((*row, manifest.sequence, None) for row in commit.rows))
    roster = manifest.roster.address  # which outlives a rebuild, and which no writer may take away
    db.insert("retired", ((address, now) for address in commit.retired if address != roster))
    db.run(f"{retire_rows} AND address IN (SELECT address FROM retired WHERE at = ?)", manifest.sequence, now)
    if manifest.immediate:
        db.run("UPDATE retired SET at = 0 WHERE at = ?", now)

    # What the lease holds beyond the commit's list is left over from attempts that lost a race.
    db.insert(
        "retired", ((address, 0) for address in (pages | blobs.keys()).difference(commit.added, [roster]))
    )
    if manifest.rebuilt or manifest.dropped:
        # Pages under other leases go too: they were made for an older head, so they can never be committed.
        older = "SELECT address, ? FROM pages WHERE lease != ? AND address != ?"
        db.run(f"INSERT INTO retired {older}", now, lease_id, roster)
    if manifest.dropped:
        db.run("INSERT INTO retired SELECT address, ? FROM blobs WHERE lease > 0", now)
    if manifest.purge or manifest.dropped:
        db.run("INSERT INTO purges VALUES (?)", manifest.sequence)

    db.run("DELETE FROM leases WHERE id = ?", lease_id)
    set_head(db, commit.head)
    db.run("INSERT INTO links VALUES (?, ?)", manifest.sequence, commit.link)
    db.run("DELETE FROM links WHERE sequence <= ?", manifest.sequence - HISTORY_LINKS)


def collect(db: Database, retention: Retention, *, purge: bool) -> list[bytes]:
    """Forget what has outlived its grace period or its lease, and return the blobs among it."""
    now, blobs = time.time(), []
    db.run("DELETE FROM pins WHERE until <= ?", now)
    garbage = [("lease", "id", "leases WHERE touched <= ?", now - retention.lease_s)]
    if purge or not db.run("SELECT 1 FROM pins"):
        cutoff = math.inf if purge else now - retention.grace_s
        garbage.append(("address", "address", "retired WHERE at <= ?", cutoff))
    for key, their_key, expired, cutoff in garbage:
        if not db.run(f"SELECT 1 FROM {expired} LIMIT 1", cutoff):
            continue
        doomed = f"{key} IN (SELECT {their_key} FROM {expired})"
        blobs += column(db, f"DELETE FROM blobs WHERE {doomed} RETURNING address", cutoff)
        db.run(f"DELETE FROM pages WHERE {doomed}", cutoff)
        if key == "address":
            [last] = column(db, f"SELECT max(retired) FROM rows WHERE {doomed}", cutoff)
            if last:
                db.run("UPDATE horizon SET sequence = ? WHERE sequence < ?", last, last)
                db.run(f"DELETE FROM rows WHERE {doomed}", cutoff)
        db.run(f"DELETE FROM {expired}", cutoff)
    return blobs
