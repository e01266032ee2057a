"""Small files that must be whole, and on the disk, once they are written."""

import os
from pathlib import Path
from tempfile import mkstemp


def create(path: Path, content: bytes) -> None:
    """Write a new file that only its owner can read. Raise FileExistsError if there is one."""
    _fill(
        os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600), path, content
    )
    _sync_names(path.parent)


def replace(path: Path, content: bytes) -> None:
    """After a crash, the file has its old content or its new."""
    descriptor, scratch = mkstemp(dir=path.parent, prefix=".")
    _fill(descriptor, Path(scratch), content)
    Path(scratch).replace(path)
    _sync_names(path.parent)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_names(folder.parent)


def _fill(descriptor: int, path: Path, content: bytes) -> None:
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        path.unlink()
        raise


def _sync_names(folder: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder, and journals its names
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
