"""Records that may not fit in memory. Past a size they go to a scratch file.

They are dealt into buckets by a salted hash of their ids. So any run of buckets is a random sample, and two
spools can be merged run by run.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.metrics.forms import Form
from veilsearch.client.store.records import DecodedPages, Records, Rows, encode_pages
from veilsearch.client.store.scratch import ScratchFile
from veilsearch.client.store.snapshot import Draft
from veilsearch.client.store.steps import Steps

BUCKETS = 1024
MEMORY_BYTES, PART_BYTES = 32 << 20, 8 << 20
RECORD_BYTES = 100  # what a record costs in memory beyond its stored size

_SALT = os.urandom(16)
_decode_pages = msgspec.msgpack.Decoder(list[tuple[bytes, bytes, bytes]]).decode


def runs(nbytes: int) -> list[range]:
    """The buckets, in runs that each fit in memory if the spools have this size between them."""
    count = 1 if nbytes <= MEMORY_BYTES else min(BUCKETS, -(-nbytes // PART_BYTES))
    return [range(BUCKETS * n // count, BUCKETS * (n + 1) // count) for n in range(count)]


class Spool:
    def __init__(self, form: Form, folder: Path) -> None:
        self.count = self.nbytes = 0
        self._form, self._file, self._lock = form, ScratchFile(folder), threading.Lock()
        self._held: list[Records] = []
        self._held_bytes = 0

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
        with self._lock:
            if not self._file and len(buckets) == BUCKETS:
                self._held = [Records.join(self._held)]
                return self._held[0]
            self._spill()
        pages = (page for bucket in buckets for page in self._file.read(bucket))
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
        for bucket, rows in zip(
            filled.tolist(), np.split(buckets.argsort(kind="stable"), sizes.cumsum()[:-1]), strict=True
        ):
            [page] = encode_pages(self._form, records[rows], [len(rows)])
            self._file.add(bucket, page)


class PageSpool:
    """Holds back a draft's pages, for a build that has to make neighbours one after another.

    They are uploaded at the end, in the order of their random addresses. The build must not yield until then.
    """

    def __init__(self, draft: Draft) -> None:
        self._draft, self._file = draft, ScratchFile(draft.scratch)

    def hold(self) -> None:
        """Move the pages made so far to the disk, if there are many."""
        if self._draft.unsent_bytes > PART_BYTES:
            self._spill()

    def release(self) -> Steps[None]:
        if not self._file:
            return
        self._spill()
        for bucket in range(256):
            for piece in self._file.read(bucket):
                for kind, address, page in _decode_pages(piece):
                    self._draft.unsent[Kind(kind)][address] = page
                    self._draft.unsent_bytes += len(page)
            yield from self._draft.flush()

    def _spill(self) -> None:
        by_first_byte = defaultdict(list)
        for kind, pages in self._draft.unsent.items():
            while pages:
                address, page = pages.popitem()
                by_first_byte[address[0]].append((kind.value, address, page))
        self._draft.unsent_bytes = 0
        for bucket, held in by_first_byte.items():
            self._file.add(bucket, msgspec.msgpack.encode(held))


def _buckets(ids: Iterable[str]) -> Rows:
    return np.fromiter((hash((_SALT, id)) for id in ids), np.intp) % BUCKETS
