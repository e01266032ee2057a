"""Locking, syncing and removing files, on any operating system."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

from veilsearch.services.errors import CannotStore

BUSY_TIMEOUT_S = 600
LOCK_POLL_S = 0.002


class Locked(CannotStore):
    """Another thread or process holds a lock."""


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Keep out every other thread and process that asks for this file.

    The lock is flock's, or LockFileEx's on Windows. Unlike SQLite's POSIX locks, it belongs to one
    descriptor, and so survives the closing of any other.
    """
    give_up = time.monotonic() + (BUSY_TIMEOUT_S if wait else 0)
    # For reading, so that it serves even if an administrator's command made the file.
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        while not lock_descriptor(descriptor, blocking=False):
            if time.monotonic() >= give_up:
                raise Locked("another program keeps the collection's database locked; close it")
            time.sleep(LOCK_POLL_S)
        try:
            yield
        finally:
            unlock_descriptor(descriptor)  # closing is not enough if a fork has copied the descriptor
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable. Windows cannot open a folder, and NTFS journals names itself."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_folder(folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


def stat_if_present(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None
