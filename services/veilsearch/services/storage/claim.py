"""Which database may delete from the bucket: the live one, and no copy or earlier state of it.

A copy inherits every row, so rows alone cannot tell. Two things that it does not inherit can:

Its place. The live database keeps its OID, and either its server has not restarted or the services reach it
at an address where they have reached it before. So restarts, failovers and new poolers need no operator.

The bucket's mark. It is a random value, replaced before every deletion and soon after every write. The
database commits each mark before the bucket gets it, so one that does not know the bucket's mark has missed
something.
"""

import logging
import secrets
import threading

from veilsearch.services.errors import CannotStore
from veilsearch.services.storage.bucket import Bucket, Missing
from veilsearch.services.storage.ledger import column
from veilsearch.services.storage.postgres import PgConnection, Tables

log = logging.getLogger(__name__)

FIRST_MARK = b"1\n"  # the format of the bucket's objects, with which every later mark begins
KEPT = 256  # marks, any of which a slow request may yet put in the bucket; and addresses
MARK_EVERY_S = 5.0  # while there are writes
THIS_DATABASE = "(SELECT oid::bigint FROM pg_database WHERE datname = current_database())"


class NotLive(CannotStore):
    """Another database, or a later state of this one, may need the bucket's objects."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"this database deletes nothing from the bucket, because it {cause};"
            " if no other database is to use these objects again, run `veilsearch adopt`"
        )


def bind(db: PgConnection, bucket: Bucket, store: str) -> None:
    """Tie the database to its first bucket, so that a replica with another cannot scatter or miss objects."""
    if db.run("UPDATE veilsearch.store SET bound = true WHERE NOT bound RETURNING 1"):
        bucket.put(_marker(store), FIRST_MARK)
    read_mark(bucket, store)


def read_mark(bucket: Bucket, store: str) -> bytes:
    try:
        return bucket.get(_marker(store))
    except Missing:
        raise CannotStore("this database keeps its objects in another bucket or prefix; name it") from None


def stake(db: PgConnection, address: str, *, dormant: bool) -> None:
    """Record the first claim. A dormant one waits for a write to show that the database is in use."""
    db.run(
        f"INSERT INTO veilsearch.claim VALUES (true, {THIS_DATABASE}, pg_postmaster_start_time(), ?, ?, ?)",
        *([address], [FIRST_MARK], dormant),
    )


class Claim:
    def __init__(self, tables: Tables, bucket: Bucket, store: str) -> None:
        self._tables, self._bucket, self._store = tables, bucket, store
        self._written, self._closed = threading.Event(), threading.Event()
        self._doubted = False  # whether the bucket's mark was unknown, when last read
        self._dormant = True  # until the database says otherwise
        try:
            self.confirm()
        except NotLive as error:
            log.warning("%s", error)
        self._thread = threading.Thread(target=self._mark_writes, name="bucket marker", daemon=True)
        self._thread.start()

    def confirm(self) -> bytes:
        """Return the bucket's mark, or raise NotLive."""
        mark = read_mark(self._bucket, self._store)
        self._require_place()
        self._doubted = not self._tables.read("SELECT 1 FROM veilsearch.claim WHERE ? = ANY(marks)", mark)
        if self._doubted:
            raise NotLive("is behind the bucket, which a later state or another copy of it has written to")
        return mark

    def may_sweep(self) -> bool:
        """Raise NotLive if that is known already. The live database asks the bucket nothing."""
        if self._doubted:
            self.confirm()
        self._require_place()
        return not self._dormant

    def renew(self) -> None:
        """Raise NotLive, or leave every copy of the database as it was until now behind the bucket."""
        current, new = self.confirm(), _new_mark()
        with self._tables.begin() as db:
            [marks] = column(db, "SELECT marks FROM veilsearch.claim FOR UPDATE")
            db.run("UPDATE veilsearch.claim SET marks = ?", [current, *marks[-KEPT:], new])
        self._bucket.put(_marker(self._store), new)

    def wake(self) -> None:
        """Record that a client writes here, so that an upgraded database is not just a trial copy."""
        if self._dormant:
            with self._tables.begin() as db:
                db.run("UPDATE veilsearch.claim SET dormant = false")
            self._dormant = False

    def note_write(self) -> None:
        """Have the mark renewed soon, without making the write wait for the bucket."""
        self._written.set()

    def adopt(self) -> None:
        """Make this database the live one, and every other a copy."""
        with self._tables.begin() as db:
            db.run("DELETE FROM veilsearch.claim")
            stake(db, self._tables.address, dormant=False)
            db.run("UPDATE veilsearch.claim SET marks = ?", [mark := _new_mark()])
        self._bucket.put(_marker(self._store), mark)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _require_place(self) -> None:
        address = self._tables.address
        [(same_database, same_run, addresses, self._dormant)] = self._tables.read(
            f"SELECT database = {THIS_DATABASE}, started = pg_postmaster_start_time(), addresses, dormant"
            " FROM veilsearch.claim"
        )
        if not (same_database and (same_run or address in addresses)):
            raise NotLive("is a copy, or has moved to another server and address")
        if not (same_run and address in addresses):
            with self._tables.begin() as db:
                db.run(
                    "UPDATE veilsearch.claim SET started = pg_postmaster_start_time(),"
                    f" addresses = (?::text || array_remove(addresses, ?))[:{KEPT}]",
                    *(address, address),
                )

    def _mark_writes(self) -> None:
        closing = False
        while not closing:
            closing = self._closed.wait(MARK_EVERY_S)
            if self._written.is_set():
                self._written.clear()
                try:
                    self.renew()
                except NotLive:  # the sweep reports it
                    continue
                except CannotStore:
                    self._written.set()


def _marker(store: str) -> str:
    return f"{store}/format"


def _new_mark() -> bytes:
    return FIRST_MARK + secrets.token_hex(16).encode()
