"""A process's connections to SQLite files, which stay safe when its POSIX locks are gone.

SQLite tells by those locks whether other processes use a database. If it sees none, it resets the log's
index on opening, and deletes the log on closing. But a process loses the locks when any of its code closes
one of the files, as a copy does, and a forked child wrongly believes that it has them:
https://sqlite.org/howtocorrupt.html#_file_locking_problems. Hence these rules.

- Writing, opening and deleting the log all happen under the folder's own lock, which cannot be lost.
- A process that seems to be alone unlinks the log's index before it touches anything else.
- Each use of a connection begins and ends by checking that the files are still the ones it opened.
- Closing connections changes no file, so it is harmless to close outdated ones.
- No connection is open during a fork.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote
from weakref import WeakSet, WeakValueDictionary

from veilsearch.services.storage.base import Unreachable
from veilsearch.services.storage.folders import BUSY_TIMEOUT_S, Locked, locked, stat_if_present
from veilsearch.services.storage.ledger import require_format
from veilsearch.services.storage.process import process
from veilsearch.v1.disk import sync_folder

FILE_NAME = "index.sqlite"
LOCK_NAME = "lock"
OPEN_FILES = 24  # each takes five descriptors or more, and macOS allows a process 256
IDLE_CONNECTIONS = 8  # for each file


class NoDatabase(sqlite3.DatabaseError):
    """Damage that SQLite would take for a new database."""

    sqlite_errorcode = sqlite3.SQLITE_NOTADB


class SqliteConnection(sqlite3.Connection):
    def __init__(self, path: Path, mode: str, timeout_s: float = BUSY_TIMEOUT_S) -> None:
        uri = f"file:{quote(os.fsencode(path), safe='')}?mode={mode}"
        super().__init__(uri, timeout_s, isolation_level=None, check_same_thread=False, uri=True)
        self.execute("PRAGMA fullfsync = ON")  # on macOS, a plain sync leaves data in the drive's cache

    def run(self, sql: str, *values: object) -> list[Any]:
        return self.execute(sql, values).fetchall()

    def stream(self, sql: str) -> Iterator[Any]:
        return self.execute(sql)

    def insert(self, table: str, rows: Iterable[Sequence[object]]) -> None:
        rows = iter(rows)
        if first := next(rows, None):
            self.executemany(
                f"INSERT INTO {table} VALUES ({','.join('?' * len(first))})", chain([first], rows)
            )


class DatabaseFile:
    """One database, for the whole process, since SQLite shares a file's state among its connections."""

    def __init__(self, folder: Path, mapped: bool) -> None:
        self.path, self.log, self._log_index = (folder / f"{FILE_NAME}{end}" for end in ("", "-wal", "-shm"))
        self.users: WeakSet[object] = WeakSet()  # the storages of this process that have not closed
        self._lock, self._mapped = folder / LOCK_NAME, mapped
        # Only the last connection to close deletes the log, and a read-only one cannot. This one closes last.
        self._guard: SqliteConnection | None = None
        self._idle: list[SqliteConnection] = []
        self._lent = 0  # how many connections are in use
        self._lending = False  # while closed, and while waiting for those to come back
        self._inodes: list[int | None] = []  # of the three files, as they were opened
        self._size_bytes = 0

    @contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        with process.no_fork(), locked(self._lock, wait=wait):
            yield

    @contextmanager
    def connection(self, *, holding_lock: bool = False) -> Iterator[SqliteConnection]:
        """Only the holder of the lock may write with it."""
        with process.no_fork():
            while not (db := self._borrow()):
                with nullcontext() if holding_lock else self.locked():
                    self._open()
            try:
                yield db
            except sqlite3.Error:
                self._require_same_files()
                raise
            else:
                self._require_same_files()
            finally:
                self._give_back(db)

    def replace_with(self, other: Path) -> None:
        """The caller holds the lock, and has emptied the log if the old database is of any worth."""
        self._disconnect_when_idle()
        self._log_index.unlink(missing_ok=True)
        self.log.unlink(missing_ok=True)
        sync_folder(self.path.parent)  # the old log must never be applied to the new file
        other.replace(self.path)
        sync_folder(self.path.parent)

    def close(self) -> bool:
        """Return whether no process has the database open any more. It is then one file, with no log."""
        if self.disconnect():
            with suppress(Locked, OSError, sqlite3.Error), self.locked(wait=False):
                return self._remove_log_if_alone()
        return False

    def disconnect(self) -> bool:
        """Close all connections, unless one is in use."""
        with process.changed:
            if self._lent:
                return False
            connections = [*self._idle, self._guard]
            self._idle, self._guard, self._lending = [], None, False
            process.open_files.pop(self, None)
            for db in filter(None, connections):
                db.close()
            return True

    def _disconnect_when_idle(self) -> None:
        with process.changed:
            self._lending = False
            process.changed.wait_for(self.disconnect)

    def _open(self) -> None:
        """Under the lock, so another thread may have done it meanwhile."""
        if self._is_current():
            return
        self._disconnect_when_idle()
        if not self.path.exists():
            raise NoDatabase("its database is missing")
        self._remove_log_if_alone()
        guard = SqliteConnection(self.path, "ro")
        try:
            if not (found := guard.run("PRAGMA user_version")[0][0]):
                raise NoDatabase("its database is empty")
            require_format(found)
            inodes, size_bytes = self._look()
        except BaseException:
            guard.close()
            raise
        with process.changed:
            self._guard, self._inodes, self._size_bytes = guard, inodes, size_bytes
            self._lending, process.open_files[self] = True, None
            surplus = list(process.open_files)[:-OPEN_FILES]
        for file in surplus:
            file.close()

    def _remove_log_if_alone(self) -> bool:
        if not self._log_index.exists():
            return True
        with closing(SqliteConnection(self.path, "rw", timeout_s=0)) as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")  # which keeps the log's index in memory
            try:
                db.run("PRAGMA user_version")
            except sqlite3.OperationalError as error:
                # The second is for a user who may only read the files, and so can harm none.
                if error.sqlite_errorcode in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR_LOCK):
                    return False
                raise
            self._log_index.unlink()
        return True  # closing has moved the log into the database

    def _borrow(self) -> SqliteConnection | None:
        """None if the files must be opened first."""
        if not self._is_current():
            return None
        with process.changed:
            if not self._lending:
                return None
            self._lent += 1
            process.open_files[self] = process.open_files.pop(self, None)
            if self._idle:
                return self._idle.pop()
        db = None
        try:
            db = SqliteConnection(self.path, "rw")
            db.executescript(
                f"PRAGMA cache_size = -16384; PRAGMA journal_size_limit = {64 << 20};"
                f"PRAGMA mmap_size = {1 << 40 if self._mapped else 0};"  # SQLite lowers it to its limit
                "PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;"  # no stray copy of any data
            )
        except BaseException:
            self._give_back(db, reusable=False)
            raise
        return db

    def _give_back(self, db: SqliteConnection | None, *, reusable: bool = True) -> None:
        with process.changed:
            try:
                if db and reusable and not db.in_transaction and len(self._idle) < IDLE_CONNECTIONS:
                    self._idle.append(db)
                elif db:
                    db.close()  # which rolls back whatever was under way
            finally:
                self._lent -= 1
                process.changed.notify_all()

    def _look(self) -> tuple[list[int | None], int]:
        """The files' inodes, which cannot be used again while they are open, and the database's size."""
        found = [stat_if_present(path) for path in (self.path, self.log, self._log_index)]
        return [stat and stat.st_ino for stat in found], found[0].st_size if found[0] else 0

    def _is_current(self) -> bool:
        """A file that has shrunk is opened again, since reading past the end of a mapping kills a process."""
        known_bytes = self._size_bytes
        inodes, size_bytes = self._look()
        self._size_bytes = max(size_bytes, self._size_bytes)
        return self._lending and inodes == self._inodes and size_bytes >= known_bytes

    def _require_same_files(self) -> None:
        if self._look()[0] != self._inodes:
            raise Unreachable("another program replaced the collection's files meanwhile; try again")


def database_in(folder: Path, user: object, *, mapped: bool) -> DatabaseFile:
    """The process's one object for the database in a folder, with `user` added to its users."""
    with process.changed:
        file = _files.setdefault(folder := folder.resolve(), DatabaseFile(folder, mapped))
        file.users.add(user)
        return file


_files: WeakValueDictionary[Path, DatabaseFile] = WeakValueDictionary()
