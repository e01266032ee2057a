"""Where a long write keeps what does not fit in memory: a nameless file, sealed under a passing key."""

import os
import threading
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from veilsearch.client.crypto.sealing import ChunkCipher
from veilsearch.client.errors import Unavailable


class ScratchFile:
    """Pieces of data in numbered buckets. It is false, and there is no file, until the first is added."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._size = folder, 0
        # By bucket: each piece's offset and then its length.
        self._extents: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self._cipher, self._lock = ChunkCipher(os.urandom(32), b"", b""), threading.Lock()

    def __bool__(self) -> bool:
        return self._size > 0

    def add(self, bucket: int, piece: bytes) -> None:
        with self._locked() as file:
            file.seek(self._size)
            length = file.write(self._cipher.seal(self._size, False, piece))
            file.flush()
            self._extents[bucket].extend((self._size, length))
            self._size += length

    def read(self, bucket: int) -> Iterator[bytes]:
        """Its pieces, in the order in which they were added."""
        extents = self._extents[bucket]
        for at, length in zip(extents[::2], extents[1::2], strict=True):
            with self._locked() as file:
                file.seek(at)
                sealed = file.read(length)
            yield self._cipher.open(at, False, sealed)

    @cached_property
    def _file(self) -> IO[bytes]:
        self._folder.mkdir(parents=True, exist_ok=True)
        file = TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    @contextmanager
    def _locked(self) -> Iterator[IO[bytes]]:
        try:
            with self._lock:
                yield self._file
        except OSError as error:
            raise Unavailable(
                f"cannot keep a sealed copy of the records in {self._folder}: {error.strerror}, and nothing"
                " was changed; make room there, or choose another folder with VEILSEARCH_STATE_DIR"
            ) from None
