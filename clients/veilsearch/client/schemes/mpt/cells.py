"""The stored form of `mpt`: each bucket is cut by distance into cells, and each cell is a row of the table.

The cuts are secret quantiles, and the server knows a cell only by a keyed tag, so at rest it sees no order.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.crypto.sealing import Kind, keyed_tag
from veilsearch.client.metrics import Matrix
from veilsearch.client.schemes.anchor_scheme import AnchorRoot
from veilsearch.client.schemes.base import Places
from veilsearch.client.store.records import Records, Rows
from veilsearch.client.store.snapshot import Draft, Snapshot
from veilsearch.client.store.steps import Steps
from veilsearch.client.store.table import NewRow, RowTable

# `low` and `high` bound its records' distances to the bucket's anchor. A place with no records is free.
CELL = np.dtype(
    [("bucket", "<i4"), ("bin", "<u4"), ("count", "<u4"), ("bytes", "<u4"), ("low", "<f8"), ("high", "<f8")]
)
Cells = NDArray[Any]  # of CELL, by place

PAGE_CELLS = 510  # with its overhead, a full page just fits the 16 KiB size class
BINS = 16  # in a bucket, unless that takes its cells outside these sizes:
SMALLEST_CELL_BYTES, LARGEST_CELL_BYTES = 448, 32 << 10
NO_CELL = -1


class MptRoot(AnchorRoot):
    built_on: int
    gap: float
    salt: bytes  # of the tags, so that those of two builds cannot be matched
    cells: list[bytes]  # the pages of the directory


class Assignment(NamedTuple):
    """For each of some records, the bucket and the cell that it goes into."""

    buckets: Rows
    targets: Rows  # the place of its cell, or NO_CELL if its bucket has none yet
    distances: Matrix  # to its bucket's anchor


class CellDirectory:
    """The sealed list of cells, with each one's bucket and range of distances."""

    def __init__(self, snapshot: Snapshot, root: MptRoot) -> None:
        self.root, self.table, self._snapshot = root, RowTable(snapshot, root.table), snapshot
        self._secret = snapshot.secret("mpt")

    def cells(self) -> Steps[Cells]:
        pages = yield from self._snapshot.index_pages(self.root.cells, lambda page: np.frombuffer(page, "u1"))
        return np.concatenate([np.empty(0, "u1"), *pages]).view(CELL)

    def tags(self, cells: Cells) -> list[bytes]:
        return [
            keyed_tag(self._secret, self.root.salt + bucket.to_bytes(4, signed=True) + bin.to_bytes(4))
            for bucket, bin in zip(cells["bucket"].tolist(), cells["bin"].tolist(), strict=True)
        ]

    def write(
        self, draft: Draft, old: Cells, rewritten: Iterable[int], records: Records, assignment: Assignment
    ) -> Steps[Places]:
        """Replace the cells at some places, which include every target, and set the draft's index."""
        order = np.lexsort((assignment.distances, assignment.targets, assignment.buckets))
        records = records[order]
        assignment = Assignment(
            assignment.buckets[order], assignment.targets[order], assignment.distances[order]
        )
        new, kept_places = np.zeros(0, CELL), list[int | None]()
        if len(records):
            new, kept_places = _cut(old, records.nbytes(self._snapshot.space.form), assignment)
        rows = [
            NewRow(tags=tag, size=size, place=place)
            for tag, size, place in zip(self.tags(new), new["count"].tolist(), kept_places, strict=True)
        ]
        emptied = list(set(rewritten).difference(kept_places))
        self.root.table, places = yield from self.table.write(draft, records, rows, emptied)

        cells = np.zeros(max(len(old), max(places, default=0) + 1), CELL)
        cells[: len(old)] = old
        cells[emptied] = 0
        cells[places] = new
        for number in sorted({place // PAGE_CELLS for place in (*places, *emptied)}):
            page = cells[number * PAGE_CELLS : (number + 1) * PAGE_CELLS].tobytes()
            draft.retire(self.root.cells[number : number + 1])
            self.root.cells[number : number + 1] = [draft.put(Kind.INDEX, page)]
        draft.state.index = msgspec.msgpack.encode(self.root)
        return dict(zip(records.ids, np.repeat(places, new["count"]).tolist(), strict=True))


def _cut(old: Cells, sizes: NDArray[np.int64], assignment: Assignment) -> tuple[Cells, list[int | None]]:
    """Cells for sorted records of these sizes, and the old place that each keeps, if any."""
    buckets, targets, distances = assignment
    last_bin: dict[int, int] = defaultdict(int)
    stored_bytes: dict[int, int] = defaultdict(int)
    for bucket, bin, used in old[np.isin(old["bucket"], buckets)][["bucket", "bin", "bytes"]].tolist():
        last_bin[bucket] = max(last_bin[bucket], bin)
        stored_bytes[bucket] += used

    cells, places = [], []
    changes = np.flatnonzero((np.diff(buckets) != 0) | (np.diff(targets) != 0)) + 1
    for start, stop in pairwise([0, *changes.tolist(), len(sizes)]):
        bucket, old_place = int(buckets[start]), int(targets[start])
        cuts = start + _cuts(sizes[start:stop], stored_bytes[bucket], is_new=old_place == NO_CELL)
        for first, last in pairwise(cuts):
            if old_place != NO_CELL and first == start:
                bin, place = old["bin"][old_place], old_place
            else:
                last_bin[bucket] += 1
                bin, place = last_bin[bucket], None
            used = sizes[first:last].sum()
            cells.append((bucket, bin, last - first, used, distances[first], distances[last - 1]))
            places.append(place)
    return np.array(cells, CELL), places


def _cuts(sizes: NDArray[np.int64], bucket_bytes: int, *, is_new: bool) -> Rows:
    """The edges that part a run of records into cells of about equal bytes. An old cell must have doubled."""
    ends = np.cumsum(sizes)
    total = int(ends[-1])
    target = min(max(max(bucket_bytes, total) / BINS, SMALLEST_CELL_BYTES), LARGEST_CELL_BYTES)
    bins = math.ceil(total / target) if is_new or total > 2 * target else 1
    return np.unique([0, *np.searchsorted(ends, total * np.arange(1, bins) / bins), len(ends)])
