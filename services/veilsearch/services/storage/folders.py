"""The locks and folders of a data folder."""

import os
import shutil
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from veilsearch.services.errors import CannotStore
from veilsearch.v1 import disk

BUSY_TIMEOUT_S = 600


class Locked(CannotStore):
    """Another thread or process holds a lock."""


def locked(path: Path, *, wait: bool = True) -> AbstractContextManager[None]:
    busy = partial(Locked, "another program keeps the collection's database locked; close it")
    return disk.locked(path, BUSY_TIMEOUT_S if wait else 0, busy)


def remove_folder(folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


def stat_if_present(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None
