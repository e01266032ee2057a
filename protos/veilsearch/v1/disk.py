"""Locking and syncing files on any operating system, for the client and the services alike."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkstemp

from filelock import lock_descriptor, unlock_descriptor

SECTOR_BYTES = 512
LOCK_POLL_S = 0.001


def create(path: Path, content: bytes) -> None:
    """Write a new file that only its owner can read. Raise FileExistsError if there is one."""
    _fill(
        os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600), path, content
    )
    sync_folder(path.parent)


def replace(path: Path, content: bytes) -> None:
    """After a crash, the file has its old content or its new."""
    descriptor, scratch = mkstemp(dir=path.parent, prefix=".")
    _fill(descriptor, Path(scratch), content)
    Path(scratch).replace(path)
    sync_folder(path.parent)


def update(path: Path, content: bytes) -> None:
    """Like `replace`, but in place if only the file's first sector changes, since disks write one whole.

    Readers must hold the lock that the writer does.
    """
    with suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
        if len(old := file.read()) == len(content) and old[SECTOR_BYTES:] == content[SECTOR_BYTES:]:
            file.seek(0)
            file.write(content)
            getattr(os, "fdatasync", os.fsync)(file.fileno())
            return
    make_folder(path.parent)
    replace(path, content)


@contextmanager
def locked(path: Path, timeout_s: float, busy: Callable[[], Exception]) -> Iterator[None]:
    """Keep out every other thread and process that asks for this file, or raise `busy()` after the timeout.

    The lock is flock's, or LockFileEx's on Windows. Unlike SQLite's POSIX locks, it belongs to one
    descriptor, and so survives the closing of any other.
    """
    give_up = time.monotonic() + timeout_s
    # For reading, so that it serves even if an administrator's command made the file.
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        while not lock_descriptor(descriptor, blocking=False):
            if time.monotonic() >= give_up:
                raise busy()
            time.sleep(LOCK_POLL_S)
        try:
            yield
        finally:
            unlock_descriptor(descriptor)  # closing is not enough if a fork has copied the descriptor
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def _fill(descriptor: int, path: Path, content: bytes) -> None:
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        path.unlink()
        raise


def sync_folder(folder: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder, and journals its names
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
