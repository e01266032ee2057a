"""Records that may not fit in memory. Past a size they go to a nameless file, sealed under a passing key.

They are dealt into buckets by a salted hash of their ids. So any run of buckets is a random sample, and two
spools can be merged run by run.
"""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from veilsearch.client.crypto.sealing import ChunkCipher
from veilsearch.client.errors import Unavailable
from veilsearch.client.metrics.forms import Form
from veilsearch.client.store.records import DecodedPages, Records, Rows, encode_pages

BUCKETS = 1024
MEMORY_BYTES, PART_BYTES = 32 << 20, 16 << 20
RECORD_BYTES = 100  # what a record costs in memory beyond its stored size

_SALT = os.urandom(16)


def runs(nbytes: int) -> list[range]:
    """The buckets, in runs that each fit in memory if the spools have this size between them."""
    count = 1 if nbytes <= MEMORY_BYTES else min(BUCKETS, -(-nbytes // PART_BYTES))
    return [range(BUCKETS * n // count, BUCKETS * (n + 1) // count) for n in range(count)]


class Spool:
    def __init__(self, form: Form, folder: Path) -> None:
        self.count = self.nbytes = 0
        self._form, self._folder = form, folder
        self._held: list[Records] = []
        self._held_bytes = 0
        self._file: IO[bytes] | None = None
        self._extents: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by bucket: offset and length
        self._cipher, self._lock = ChunkCipher(os.urandom(32), b"", b""), threading.Lock()

    def add(self, records: Records) -> None:
        if len(records):
            size = int(records.nbytes(self._form).sum()) + RECORD_BYTES * len(records)
            self._held.append(records)
            self.count, self.nbytes = self.count + len(records), self.nbytes + size
            if (held := self._held_bytes + size) > MEMORY_BYTES:
                self._spill()
            else:
                self._held_bytes = held

    def parts(self) -> Iterator[Records]:
        return filter(len, map(self.read, runs(self.nbytes)))

    def read(self, buckets: Collection[int]) -> Records:
        with self._lock, self._errors():
            if self._file is None and len(buckets) == BUCKETS:
                self._held = [Records.join(self._held)]
                return self._held[0]
            self._spill()
            pages = [self._page(*extent) for bucket in buckets for extent in self._extents[bucket]]
        return DecodedPages(self._form, pages).records()

    def find(self, ids: Collection[str]) -> Records:
        """Those of these records that it has."""
        wanted = set(_buckets(ids).tolist())
        groups = (wanted.intersection(run) if self._file else run for run in runs(self.nbytes))
        return Records.join(part[part.among(ids)] for part in map(self.read, groups))

    def _spill(self) -> None:
        records, self._held, self._held_bytes = Records.join(self._held), [], 0
        if not len(records):
            return
        buckets = _buckets(records.ids)
        filled, sizes = np.unique(buckets, return_counts=True)
        records = records[buckets.argsort(kind="stable")]
        with self._errors():
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = TemporaryFile(dir=self._folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            at = self._file.seek(0, os.SEEK_END)
            for bucket, page in zip(
                filled.tolist(), encode_pages(self._form, records, sizes.tolist()), strict=True
            ):
                length = self._file.write(self._cipher.seal(at, False, page))
                self._extents[bucket].append((at, length))
                at += length
            self._file.flush()

    def _page(self, at: int, length: int) -> bytes:
        assert self._file
        self._file.seek(at)
        return self._cipher.open(at, False, self._file.read(length))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(
                f"cannot keep a sealed copy of the records in {self._folder}: {error.strerror}, and nothing"
                " was changed; make room there, or choose another folder with VEILSEARCH_STATE_DIR"
            ) from None


def _buckets(ids: Iterable[str]) -> Rows:
    return np.fromiter((hash((_SALT, id)) for id in ids), np.intp) % BUCKETS
