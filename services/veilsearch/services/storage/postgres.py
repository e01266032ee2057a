"""The ledgers in PostgreSQL, through a pool of connections.

Nothing here outlives a transaction: no setting, lock, cursor or prepared statement. A pooler may therefore
give each transaction another connection.
"""

import re
import select
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import TupleRow
from psycopg_pool import ConnectionPool

from veilsearch.services.errors import CannotStore, Damaged
from veilsearch.services.settings import is_loopback
from veilsearch.services.storage import schema
from veilsearch.services.storage.base import StoredHead, Unreachable
from veilsearch.services.storage.ledger import NO_COLLECTION, column
from veilsearch.v1.chain import Version, label_of
from veilsearch.v1.limits import OWNER_BYTES, SLOT_BYTES

SETTINGS = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;  -- a statement must see what came before its lock
SET LOCAL plan_cache_mode = force_custom_plan;  -- a foreign key's plan must not outlive a bulk load
SET LOCAL jit = off;
-- A replica that hangs or vanishes must not keep its locks.
SET LOCAL idle_in_transaction_session_timeout = '2min';
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 5; SET LOCAL tcp_keepalives_count = 3;
"""
DEFAULTS = {
    "application_name": "veilsearch",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 20_000,
}
MAX_CONNECTIONS = 16
WAIT_S = 5.0  # for a connection from the pool
REWRITE_S = 15.0  # how long a purge waits for the transactions that can still see what it deleted
SETUP, WRITING = range(0x7665_696C, 0x7665_696C + 2)  # the first keys of advisory locks


def damaged(slot: bytes, cause: str) -> Damaged:
    return Damaged(
        f"the collection labelled {label_of(slot[:SLOT_BYTES])} is damaged: {cause};"
        " restore it from a backup with --replace, or drop it"
    )


@contextmanager
def _errors() -> Iterator[None]:
    """Only the server's own words are passed on: libpq's can quote a mistyped URL, password and all."""
    try:
        yield
    except psycopg.Error as error:
        if error.sqlstate and not error.sqlstate.startswith(("08", "57P")):
            cause = error.diag.message_primary
            raise CannotStore(f"the database failed: {cause}; check PostgreSQL and its disk") from None
        if not isinstance(error, psycopg.OperationalError):
            raise CannotStore(f"the database failed: {type(error).__name__}; check PostgreSQL") from None
        said = re.search("FATAL: +(.*)", str(error))
        cause = f"refused the connection ({said[1]})" if said else "did not answer"
        raise Unreachable(f"the database {cause}; check that PostgreSQL is running, and its URL") from None


class PgConnection(psycopg.Connection[TupleRow]):
    scope: schema.Scope  # of the slot that the transaction has chosen

    def run(self, sql: str, *values: object) -> list[Any]:
        cursor = self.execute(sql.replace("?", "%s"), values, binary=True)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def stream(self, sql: str) -> Iterator[Any]:
        self.execute("SET LOCAL enable_nestloop = off")  # the planner may take a large slot for a tiny one
        with self.cursor("listing", binary=True) as cursor:
            cursor.itersize = 10_000
            yield from cursor.execute(sql)

    def insert(self, table: str, rows: Iterable[Sequence[object]]) -> None:
        rows = iter(rows)
        if first := next(rows, None):
            target = f"{schema.table(table, self.scope.shard)} ({schema.COLUMNS[table]})"
            with self.cursor().copy(f"COPY {target} FROM STDIN") as copy:
                for row in chain([first], rows):
                    copy.write_row(row)

    def register(self, slot: bytes) -> None:
        """List the chosen slot, unless it is listed. A longer name than a slot's has no owner to see it."""
        owner = slot[:OWNER_BYTES] if len(slot) == SLOT_BYTES else None
        query = "INSERT INTO veilsearch.collections VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        self.run(query, self.scope.id, slot, owner)
        self.run("INSERT INTO horizon VALUES (0) ON CONFLICT DO NOTHING")


class Tables:
    def __init__(self, url: str) -> None:
        try:
            options: dict[str, Any] = DEFAULTS | conninfo_to_dict(url)
        except (psycopg.Error, ValueError):
            raise CannotStore("the database's URL is malformed; use postgresql://USER@HOST/NAME") from None
        options |= {"autocommit": True, "prepare_threshold": None}
        with _errors(), PgConnection.connect(**options) as db:  # the pool would hide why it cannot connect
            self.address = _address(db, options)
        self._known: set[bytes] = set()
        self._pool = ConnectionPool(
            connection_class=PgConnection,
            kwargs=options,
            min_size=1,
            max_size=MAX_CONNECTIONS,
            open=True,
            check=self._check,
            timeout=WAIT_S,
            reconnect_timeout=1.0,  # then the next request tries, so a long outage ends in no long backoff
        )

    def slots(self, owner: bytes | None = None) -> list[bytes]:
        condition, values = ("IS NOT NULL", ()) if owner is None else ("= ?", (owner,))
        found = self.read(f"SELECT slot FROM veilsearch.collections WHERE owner {condition}", *values)
        return [slot for (slot,) in found]

    def exists(self, slot: bytes) -> bool:
        if slot not in self._known:
            found = self.read(
                "SELECT damaged FROM veilsearch.collections WHERE id = ?", schema.scope_of(slot).id
            )
            if not found:
                return False
            if found[0][0]:
                raise damaged(slot, "its tables could not be read when the store was upgraded")
            self._known.add(slot)
        return True

    def head(self, slot: bytes) -> StoredHead | None:
        """Every read asks, so this takes one round trip and no transaction."""
        if not self.exists(slot):
            return None
        scope = schema.scope_of(slot)
        query = (
            f"SELECT sequence, digest, signed FROM {schema.table('head', scope.shard)} WHERE collection = ?"
        )
        found = self.read(query, scope.id)
        return StoredHead(Version(*found[0][:2]), found[0][2]) if found else None

    def create(self, slot: bytes) -> None:
        with self.locked(slot) as db:
            db.register(slot)

    def read(self, sql: str, *values: object) -> list[Any]:
        """Run one query on the tables themselves, by their full names."""
        with self._connection() as db:
            return db.run(sql, *values)

    @contextmanager
    def begin(self, first: str = "") -> Iterator[PgConnection]:
        """A durable transaction, whose first statements share a round trip with its settings."""
        with self._connection() as db, db.transaction():
            db.execute(SETTINGS + first)
            yield db

    @contextmanager
    def connect(self, slot: bytes) -> Iterator[PgConnection]:
        self._require(slot)
        with self._choose(slot, lock=False) as db:
            yield db

    @contextmanager
    def transaction(self, slot: bytes, *, durable: bool = True) -> Iterator[PgConnection]:
        """Every one is durable: objects are deleted on the strength of what the tables say."""
        self._require(slot)
        with self.locked(slot) as db:
            yield db

    @contextmanager
    def locked(self, slot: bytes) -> Iterator[PgConnection]:
        """Like `transaction`, but on a slot that may be damaged or not yet listed."""
        with self._choose(slot, lock=True) as db:
            yield db

    def rewrite(self, slot: bytes) -> None:
        """Leave no byte of the slot's deleted manifests and rows in the tables' files."""
        with self.connect(slot) as db:
            [(now, lost_rows)] = db.run("SELECT pg_current_xact_id()::xid::text, sequence > 0 FROM horizon")
        give_up, pause_s = time.monotonic() + REWRITE_S, 0.1
        for view in schema.SHARDED if lost_rows else ["head"]:
            while not self._cluster(schema.table(view, schema.scope_of(slot).shard), now):
                if time.monotonic() + pause_s > give_up:
                    raise CannotStore(
                        "a long transaction in PostgreSQL, such as pg_dump's, can still see it;"
                        " the first sweep after that ends will erase it"
                    )
                time.sleep(pause_s)
                pause_s *= 2

    def close(self) -> None:
        self._pool.close()

    def _cluster(self, table: str, transaction_id: str) -> bool:
        """Copy a table to new files, and say whether that left behind all rows deleted before a transaction.

        ALTER TABLE would always leave them, but a pg_dump that had just begun would find the table empty.
        CLUSTER keeps what any snapshot can see, and records the oldest one in `relfrozenxid`.
        """
        with self._connection() as db, suppress(psycopg.errors.LockNotAvailable), db.transaction():
            index = f"{table.partition('.')[2]}_pkey"
            # Other slots' readers queue behind the lock, so it must not wait long.
            db.execute(f"{SETTINGS} SET LOCAL lock_timeout = '250ms'; CLUSTER {table} USING {index}")
            query = "SELECT age(relfrozenxid) <= age(?::xid) FROM pg_class WHERE oid = ?::regclass"
            return bool(column(db, query, transaction_id, table)[0])
        return False

    def _require(self, slot: bytes) -> None:
        if not self.exists(slot):
            raise CannotStore(NO_COLLECTION)

    @contextmanager
    def _choose(self, slot: bytes, *, lock: bool) -> Iterator[PgConnection]:
        scope = schema.scope_of(slot)
        choice = (
            f"SET LOCAL search_path = {schema.views(scope.shard)};"
            f" SET LOCAL veilsearch.collection = '{scope.id}';"
        )
        if lock:
            choice += f" SELECT pg_advisory_xact_lock({WRITING}, {scope.lock})"
        with self.begin(choice) as db:
            db.scope = scope
            yield db

    @contextmanager
    def _connection(self) -> Iterator[PgConnection]:
        with _errors():
            db = self._pool.getconn()
            try:
                yield db
            finally:
                self._pool.putconn(db)

    def _check(self, db: PgConnection) -> None:
        """An idle connection has something to read only if the server has closed it, which costs no trip."""
        waiting = select.poll()
        waiting.register(db.fileno(), select.POLLIN)
        if waiting.poll(0):
            self._pool.check()  # so that its idle fellows do not fail one by one
            db.execute("")


def _address(db: PgConnection, options: dict[str, Any]) -> str:
    """Where the operator said that the database is. A local address means another server on each machine."""
    host, port = options.get("host") or db.info.host, options.get("port") or db.info.port
    if is_loopback(host) or host.startswith(("/", "@")):
        host = socket.gethostname()
    return f"{host}:{port}/{db.info.dbname}"
