"""A SQLite database for each slot, in a folder of its own.

With a file each, writers to different collections never wait for one another, damage stays with one
collection, and `compact` rewrites only the collection that asked for it.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from veilsearch.services.errors import CannotStore, Damaged
from veilsearch.services.storage import folders
from veilsearch.services.storage.connections import FILE_NAME, DatabaseFile, SqliteConnection, database_in
from veilsearch.services.storage.dumps import TAKEN
from veilsearch.services.storage.ledger import NO_COLLECTION, head
from veilsearch.v1.chain import FORMAT, label_of
from veilsearch.v1.disk import sync_folder
from veilsearch.v1.limits import OWNER_BYTES

# ledger.py says what the tables mean.
SCHEMA = f"""
PRAGMA page_size = 8192;
CREATE TABLE head (
    only INTEGER PRIMARY KEY CHECK (only = 1),
    sequence INTEGER NOT NULL, digest BLOB NOT NULL, signed BLOB NOT NULL);
CREATE TABLE links (sequence INTEGER PRIMARY KEY, link BLOB NOT NULL);
CREATE TABLE leases (id INTEGER PRIMARY KEY AUTOINCREMENT, token BLOB NOT NULL UNIQUE, touched REAL NOT NULL);
CREATE TABLE pages (address BLOB NOT NULL UNIQUE, lease INTEGER NOT NULL, body BLOB NOT NULL);
CREATE INDEX pages_by_lease ON pages (lease);
CREATE TABLE blobs (
    address BLOB PRIMARY KEY, lease INTEGER NOT NULL, whole INTEGER NOT NULL, size INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX blobs_by_lease ON blobs (lease);
CREATE TABLE retired (address BLOB NOT NULL, at REAL NOT NULL);
CREATE INDEX retired_by_time ON retired (at);
CREATE TABLE rows (
    number INTEGER NOT NULL, address BLOB NOT NULL, key BLOB NOT NULL, tags BLOB NOT NULL,
    born INTEGER NOT NULL, retired INTEGER);
CREATE INDEX rows_by_address ON rows (address);
CREATE INDEX rows_by_birth ON rows (born);
CREATE INDEX rows_by_retirement ON rows (retired) WHERE retired IS NOT NULL;
CREATE TABLE horizon (sequence INTEGER NOT NULL);
INSERT INTO horizon VALUES (0);
CREATE TABLE purges (sequence INTEGER NOT NULL);
CREATE TABLE pins (token BLOB PRIMARY KEY, until REAL NOT NULL);
PRAGMA user_version = {FORMAT};
PRAGMA journal_mode = WAL;
"""
DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
READERS_WAIT_S = 0.2  # how long routine emptying of the log waits for readers, while writers wait for it


@contextmanager
def storage_errors(slot: bytes = b"") -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        if slot and getattr(error, "sqlite_errorcode", 0) & 0xFF in DAMAGED:
            raise Damaged(
                f"the collection labelled {label_of(slot)} is damaged ({error});"
                " restore it from a backup with --replace, or drop it"
            ) from error
        cause = error.strerror if isinstance(error, OSError) else error
        raise CannotStore(f"the storage failed: {cause}; check the data folder and its disk") from error


def empty_log(db: SqliteConnection, *, patient: bool = True) -> None:
    """Move the log into the database, and leave none of its bytes. The caller holds the lock."""
    db.execute(f"PRAGMA busy_timeout = {1000 * (folders.BUSY_TIMEOUT_S if patient else READERS_WAIT_S):.0f}")
    try:
        [(busy, _, _)] = db.run("PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        db.execute(f"PRAGMA busy_timeout = {1000 * folders.BUSY_TIMEOUT_S}")
    if busy:
        raise folders.Locked("another program is reading the database; close it")


class Databases:
    def __init__(self, root: Path, *, mapped: bool = False) -> None:
        """Mapped files are quicker to read, but a disk's read error then kills the process. That suits a
        service, which is restarted, and not a user's program."""
        self._root, self._mapped = root, mapped
        self._files: dict[bytes, DatabaseFile] = {}

    def folder(self, slot: bytes) -> Path:
        return self._root.joinpath(slot[:OWNER_BYTES].hex(), label_of(slot))

    def slots(self, owner: bytes | None = None) -> list[bytes]:
        owners = owner.hex() if owner else "[0-9a-f]" * 64
        with storage_errors():
            found = self._root.glob(f"{owners}/{'[0-9a-f]' * 32}/")
            return [bytes.fromhex(folder.parent.name + folder.name) for folder in found]

    def exists(self, slot: bytes) -> bool:
        with storage_errors():
            return self.folder(slot).exists()

    def create(self, slot: bytes) -> None:
        """The folder is built aside and moved in whole, so one that lacks its database is damaged."""
        folder = self.folder(slot)
        with storage_errors():
            new_folders = [folder, *(parent for parent in folder.parents if not parent.exists())]
            folder.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=folder.parent) as scratch:
                (new := Path(scratch, "new")).joinpath("blobs").mkdir(parents=True)
                with closing(SqliteConnection(new / FILE_NAME, "rwc")) as db:
                    db.executescript(SCHEMA)
                sync_folder(new)
                try:
                    new.rename(folder)
                except OSError:
                    if not folder.exists():
                        raise
            for changed in {self._root, *(made.parent for made in new_folders)}:
                sync_folder(changed)

    @contextmanager
    def connect(self, slot: bytes) -> Iterator[SqliteConnection]:
        with storage_errors(slot), self.file(slot).connection() as db:
            yield db

    @contextmanager
    def writing(self, slot: bytes) -> Iterator[SqliteConnection]:
        """The only connection that writes or checkpoints, until the block ends.

        SQLite lets a commit overlap the checkpoint that follows another, and before 3.51.3 that can
        corrupt the file: https://sqlite.org/wal.html#walresetbug
        """
        with (
            storage_errors(slot),
            (file := self.file(slot)).locked(),
            file.connection(holding_lock=True) as db,
        ):
            yield db

    @contextmanager
    def transaction(self, slot: bytes, *, durable: bool) -> Iterator[SqliteConnection]:
        """A durable transaction syncs the log, and with it every earlier transaction that did not."""
        with self.writing(slot) as db:
            db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            db.execute("BEGIN IMMEDIATE")
            yield db
            db.execute("COMMIT")

    def rewrite(self, slot: bytes) -> None:
        """Shrink the database, and leave no deleted byte in it or in its log.

        This is VACUUM in two steps, since VACUUM itself puts its copy in the system's temporary folder.
        """
        with self.writing(slot) as db:
            scratch = self._emptied_scratch(slot)
            scratch.mkdir()
            try:
                db.run("VACUUM INTO CAST(? AS TEXT)", os.fsencode(scratch.absolute() / FILE_NAME))
                with closing(SqliteConnection(scratch / FILE_NAME, "ro")) as copy:
                    copy.backup(db)
            finally:
                folders.remove_folder(scratch)
            empty_log(db)

    def replace(self, slot: bytes, source: Path, *, overwrite: bool) -> None:
        """Move in the blobs and the closed database of the folder `source`. The last rename decides."""
        with storage_errors(), (file := self.file(slot)).locked():
            with (
                suppress(Damaged) if overwrite else nullcontext(),
                storage_errors(slot),
                file.connection(holding_lock=True) as db,
            ):
                if not overwrite and head(db):
                    raise CannotStore(TAKEN)
                empty_log(db)
            (blobs := self.folder(slot) / "blobs").mkdir(exist_ok=True)
            with os.scandir(source / "blobs") as new_blobs:
                for blob in new_blobs:  # one that both versions list has the same bytes in both
                    Path(blob).replace(blobs / blob.name)
            sync_folder(blobs)
            self._emptied_scratch(slot)
            file.replace_with(source / FILE_NAME)

    def in_use(self) -> list[bytes]:
        return list(self._files)

    def file(self, slot: bytes) -> DatabaseFile:
        if not (file := self._files.get(slot)):
            if not self.exists(slot):
                raise CannotStore(NO_COLLECTION)
            if sqlite3.sqlite_version_info < (3, 35):  # which brought RETURNING
                raise CannotStore(
                    f"a data folder needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version};"
                    " use one with a newer SQLite"
                )
            file = self._files[slot] = database_in(self.folder(slot), self, mapped=self._mapped)
        return file

    def release(self) -> list[bytes]:
        """Let go of every database. Return the slots that no other client or service has open."""
        files, self._files = self._files, {}
        for file in files.values():
            file.users.discard(self)
        return [slot for slot, file in files.items() if not file.users and file.close()]

    def close(self) -> None:
        self.release()

    def _emptied_scratch(self, slot: bytes) -> Path:
        """Only the lock's holder uses this folder, so whatever is there was left by a crash."""
        folders.remove_folder(scratch := self.folder(slot) / "compacting")
        return scratch
