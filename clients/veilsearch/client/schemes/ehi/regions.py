"""Cuts more records than memory holds into regions of neighbours, each small enough to build leaves from.

A sample is partitioned as leaves are. Each record then goes, on disk, to the group whose mean is nearest.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
from scipy.cluster.vq import vq

from veilsearch.client.metrics import Batch, Matrix, Space
from veilsearch.client.metrics.forms import Form
from veilsearch.client.schemes.ehi.partition import LANDMARKS, partition
from veilsearch.client.store.records import DecodedPages, Records, Rows, encode_pages
from veilsearch.client.store.scratch import ScratchFile
from veilsearch.client.store.spool import RECORD_BYTES
from veilsearch.v1.batches import by_size

REGION_BYTES = 32 << 20  # in memory, at most; a cut aims at half of it
FEWEST_REGIONS, MOST_REGIONS, SAMPLED_PER_REGION = 4, 256, 32  # of one cut; a region may be cut again
INSEPARABLE = 7 / 8  # a region that a cut leaves with this share of the records is of copies of one object


@dataclass(frozen=True)
class Measured:
    records: Records
    rows: Rows  # in the source
    coordinates: Matrix  # the distances to the pivots

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        records, rows, coordinates = zip(*((p.records, p.rows, p.coordinates) for p in parts), strict=True)
        return cls(Records.join(records), np.concatenate(rows), np.concatenate(coordinates))

    def __len__(self) -> int:
        return len(self.rows)

    def nbytes(self, form: Form) -> int:
        return int(self.records.nbytes(form).sum()) + RECORD_BYTES * len(self) + self.coordinates.nbytes

    def encode(self, form: Form, chosen: Rows) -> bytes:
        [page] = encode_pages(form, self.records[chosen], [len(chosen)])
        return msgspec.msgpack.encode((page, self.rows[chosen].tobytes(), self.coordinates[chosen].tobytes()))

    @classmethod
    def decode(cls, form: Form, piece: bytes) -> Self:
        page, rows, coordinates = msgspec.msgpack.decode(piece)
        records = DecodedPages(form, [page]).records()
        return cls(
            records, np.frombuffer(rows, np.intp), np.frombuffer(coordinates).reshape(len(records), -1)
        )


def regions(space: Space, batches: Iterator[Measured], count: int, scratch: Path) -> Iterator[Measured]:
    """The batches have `count` records between them, and each is a random sample."""
    form, first = space.form, next(batches)
    nbytes = first.nbytes(form) * count // len(first)
    if nbytes <= REGION_BYTES or len(first) == count:
        yield Measured.join([first, *batches])
        return
    wanted = max(
        FEWEST_REGIONS, min(2 * nbytes // REGION_BYTES, len(first) // SAMPLED_PER_REGION, MOST_REGIONS)
    )
    region_of, file, sizes = _cut(space, first, wanted), ScratchFile(scratch), Counter[int]()
    for batch in chain([first], batches):
        found = region_of(batch)
        for region in np.unique(found).tolist():
            file.add(region, batch.encode(form, chosen := np.flatnonzero(found == region)))
            sizes[region] += len(chosen)
    del first, batch
    for region, size in sizes.items():
        runs = by_size(file.read(region), len, REGION_BYTES // 4)
        parts = (Measured.join(Measured.decode(form, piece) for piece in run) for run in runs)
        yield from parts if size > INSEPARABLE * count else regions(space, parts, size, scratch)


def _cut(space: Space, sample: Measured, wanted: int) -> Callable[[Measured], Rows]:
    """What gives each record's region, out of about `wanted` that share the sample evenly."""
    landmarks: Batch = sample.records.objects[:LANDMARKS].copy()

    def points(batch: Measured) -> Matrix:
        return (
            batch.coordinates if batch.coordinates.size else space.distances(batch.records.objects, landmarks)
        )

    sampled = points(sample)
    groups = partition(sampled, np.full(len(sample), min(wanted / len(sample), 1)))
    origin = np.median(sampled, axis=0)  # which keeps rounding small, however far off the pivots are
    means = np.array([sampled[group].mean(axis=0) for group in groups]) - origin
    return lambda batch: vq(points(batch) - origin, means, check_finite=False)[0]
