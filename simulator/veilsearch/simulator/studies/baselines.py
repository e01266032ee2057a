"""ANONY and DBH, the paper's rivals. They are built once, in memory, and count what they would send."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from veilsearch.client.crypto.sealing import PAGE_OVERHEAD, size_class
from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.metrics import Batch, Matrix, Space
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import DecodedPages, Records, Rows, encode_pages

NORMS = ("l1", "l2", "linf")  # under these, a box's nearest and furthest points are found axis by axis
MEDOID_CANDIDATES = 64


class Answer(NamedTuple):
    hits: list[tuple[float, str]]  # distance and id; a record's id is its row
    objects: int  # how many records and bucket summaries crossed the link
    sealed_bytes: int  # their size as a scheme's pages, padding included


class _Buckets:
    """What the server stores: a sealed page for each bucket."""

    def __init__(self, space: Space, objects: Batch) -> None:
        blank = boxed([b""] * len(objects))
        self.space, self._records = (
            space,
            Records(boxed(map(str, range(len(objects)))), objects, blank, blank),
        )

    def search(self, query: Batch, k: int, buckets: Sequence[Rows]) -> Answer:
        if not buckets:
            return Answer([], 0, 0)
        sizes, nearest = [len(rows) for rows in buckets], Nearest(self.space, query, QuerySpec(k))
        pages = list(encode_pages(self.space.form, self._records[np.concatenate(buckets)], sizes))
        nearest.offer(DecodedPages(self.space.form, pages))
        hits = [(distance, record.id) for distance, record in nearest.best]
        return Answer(hits, sum(sizes), sum(size_class(len(page) + PAGE_OVERHEAD) for page in pages))


class Anony:
    """Buckets of at least `anonymity` records, each summarised in the clear by a box or a sphere.

    A query downloads every summary, then the buckets that could hold a neighbour. It is exact.
    """

    def __init__(
        self, metric: str, space: Space, objects: Batch, anonymity: int, rng: np.random.Generator
    ) -> None:
        self._space, self._stored, self._boxes = space, _Buckets(space, objects), metric in NORMS

        def widest_axis(rows: Rows) -> Matrix:  # Mondrian
            values = objects[rows].astype(float)
            return values[:, np.ptp(values, axis=0).argmax()]

        def between_far_pair(rows: Rows) -> Matrix:
            members = objects[rows]
            to_start = space.distances(members[[rng.integers(len(rows))]], members)[0]
            to_one = space.distances(members[[to_start.argmax()]], members)[0]
            sides: Matrix = to_one - space.distances(members[[to_one.argmax()]], members)[0]
            return sides

        self.buckets = _halve(len(objects), anonymity, widest_axis if self._boxes else between_far_pair)
        self._counts = np.array([len(rows) for rows in self.buckets])
        if self._boxes:
            self._low = np.array([objects[rows].min(axis=0) for rows in self.buckets], float)
            self._high = np.array([objects[rows].max(axis=0) for rows in self.buckets], float)
            summaries = np.concatenate([self._low, self._high])
        else:
            extents = [
                space.distances(objects[rows[:MEDOID_CANDIDATES]], objects[rows]).max(axis=1)
                for rows in self.buckets
            ]
            centres = [rows[extent.argmin()] for rows, extent in zip(self.buckets, extents, strict=True)]
            summaries = self._centres = objects[centres]
            self._radii = np.array([extent.min() for extent in extents])
        self._summaries = len(summaries), len(space.form.pack(summaries, [len(summaries)])[0])

    def search(self, query: Batch, k: int) -> Answer:
        least, greatest = self._to_boxes(query) if self._boxes else self._to_spheres(query)
        # γ is the first greatest distance by which the buckets hold k records.
        order = np.argsort(greatest)
        enough = min(int(np.searchsorted(np.cumsum(self._counts[order]), k)), len(order) - 1)
        bound = greatest[order[enough]] * (1 + 4 * self._space.relative_slack) + self._space.absolute_slack
        found = self._stored.search(query, k, [self.buckets[i] for i in np.flatnonzero(least <= bound)])
        return Answer(found.hits, found.objects + self._summaries[0], found.sealed_bytes + self._summaries[1])

    def _to_boxes(self, query: Batch) -> tuple[Matrix, Matrix]:
        point, low, high = query.astype(float), self._low, self._high
        nearest, furthest = point.clip(low, high), np.where(point - low > high - point, low, high)
        return self._space.distances(point, nearest)[0], self._space.distances(point, furthest)[0]

    def _to_spheres(self, query: Batch) -> tuple[Matrix, Matrix]:
        to_centres = self._space.distances(query, self._centres)[0]
        return to_centres * (1 - self._space.relative_slack) - self._radii, to_centres + self._radii


def _halve(size: int, least: int, coordinate: Callable[[Rows], Matrix]) -> list[Rows]:
    """Split at the median of a coordinate for as long as both halves keep `least` rows."""
    buckets, pending = [], [np.arange(size)]
    while pending:
        if len(rows := pending.pop()) < 2 * least:
            buckets.append(rows)
        else:
            pending += np.array_split(rows[np.argsort(coordinate(rows), kind="stable")], 2)
    return buckets


class Dbh:
    """One hash table. A bit tells on which side of its median an object projects onto a line of two anchors.

    A query gets the bucket with exactly its bits, which may be empty.
    """

    def __init__(self, space: Space, objects: Batch, bits: int, rng: np.random.Generator) -> None:
        self._space, self._stored = space, _Buckets(space, objects)
        ends: list[int] = []
        medians, columns = [], []
        for first in rng.integers(len(objects), size=bits):
            to_first = space.distances(objects[[first]], objects)[0]
            apart = np.flatnonzero(to_first > 0)  # two equal anchors make no line
            second = rng.choice(apart) if len(apart) else first
            projections = _projection(to_first, space.distances(objects[[second]], objects)[0])
            ends += [first, second]
            medians.append(np.median(projections))
            columns.append(projections > medians[-1])
        self._ends, self._medians = objects[ends], np.array(medians)
        self._table: dict[bytes, list[int]] = {}
        for row, bitmap in enumerate(np.packbits(columns, axis=0).T):
            self._table.setdefault(bitmap.tobytes(), []).append(row)

    def search(self, query: Batch, k: int) -> Answer:
        to_ends = self._space.distances(query, self._ends)[0]
        bitmap = np.packbits(_projection(to_ends[::2], to_ends[1::2]) > self._medians)
        rows = self._table.get(bitmap.tobytes())
        return self._stored.search(query, k, [np.array(rows)] if rows else [])


def _projection(to_first: Matrix, to_second: Matrix) -> Matrix:
    """The position along the line, without the shift and the scale that leave its median's sides alone."""
    return to_first**2 - to_second**2
