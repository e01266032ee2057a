"""Trains a sketch, and measures how much of it a query must scan and fetch to reach each recall.

Records that the model was not trained on stand in for queries, and brute force finds their true neighbours.
"""

import math
from collections.abc import Iterator, Sequence
from mmap import mmap
from typing import NamedTuple

import faiss
import numpy as np

from veilsearch.client.metrics import Batch
from veilsearch.client.schemes.sketch.model import Coded, Codes, Floats, Integers, Model, one_thread, train
from veilsearch.client.schemes.sketch.ranking import NONE, Ranker, by_cell
from veilsearch.client.store.records import RecordSource

FEWEST_RECORDS = 512
K = 10
QUERIES = 500
NEIGHBOURS = 32  # more than K, because any of those that tie with the K-th will do
LONGEST_SHORTLIST = 2048
LEAST_SCANNED = 256
RECORDS_PER_GROUP = 200_000  # the queries are ranked in one group for each so many records
SCANNED_PER_FETCHED = 1500  # scanning this many codes costs about as much as fetching one record
STANDARD_ERRORS = 4  # both the sample and a user's own few hundred queries scatter round the true recall


class Plan(NamedTuple):
    recall: float  # at K: what the sample reached, less a margin for its size
    scanned: int  # codes
    shortlist: int  # records

    def scaled(self, k: int, growth: float) -> "Plan":
        """For another k, in a collection that has grown by this factor since it was measured."""
        more, growth = max(k / K, 1), max(growth, 1)
        shortlist = math.ceil(self.shortlist * more * math.sqrt(growth))
        return Plan(
            self.recall, max(math.ceil(self.scanned * math.sqrt(more) * growth), 4 * shortlist), shortlist
        )


def cheapest(plans: Sequence[Plan], recall: float) -> Plan | None:
    """None if no shortlist was seen to reach this recall, so that every record must be read."""
    return next((plan for plan in plans if plan.recall >= recall), None)


class Training:
    """Learns a model from the first parts of a source of at least FEWEST_RECORDS vectors.

    Each part must then be given in turn to `code`, and to `compare`, which may run on another thread.
    """

    def __init__(self, metric: str, source: RecordSource) -> None:
        rng, held_out = np.random.default_rng(), min(QUERIES, source.count // 3)
        seed = int(rng.integers(2**63))
        self._rows, self._queries = map(np.concatenate, zip(*_drawn(source, seed, 0, held_out), strict=True))

        def others(size: int) -> Iterator[Batch]:
            return (objects for _, objects in _drawn(source, seed, held_out, held_out + size))

        model = train(metric, source.count, self._queries.shape[1], others, rng)
        self.model = model.knowing(model.code(self._queries).errors)
        self.cells = np.empty(source.count, np.min_scalar_type(len(model.centroids)))
        # Mapped, so that the memory goes back to the system when the build ends, and not to the heap.
        memory = mmap(-1, source.count * model.code_bytes)
        self.codes = np.frombuffer(memory, np.uint8).reshape(source.count, -1)
        self._largest_first = model.frame.faiss_metric == faiss.METRIC_INNER_PRODUCT
        self._nearest = faiss.ResultHeap(held_out, NEIGHBOURS, self._largest_first)
        self._coded = self._compared = 0

    def code(self, objects: Batch) -> Coded:
        coded, rows = self.model.code(objects), slice(self._coded, self._coded + len(objects))
        self.cells[rows], self.codes[rows], self._coded = coded.cells, coded.codes, rows.stop
        return coded

    def compare(self, objects: Batch) -> None:
        """Look among these for the true neighbours of the held-out records. It uses one core."""
        frame = self.model.frame
        queries = frame.queries(self._queries)
        for rows, chunk in frame.chunks(objects):
            with one_thread():
                scores, nearest = faiss.knn(queries, chunk, min(NEIGHBOURS, len(chunk)), frame.faiss_metric)
                self._nearest.add_result(scores, nearest + self._compared + rows.start)
        self._compared += len(objects)

    def plans(self) -> list[Plan]:
        """From the cheapest, each with a higher recall than the last. It uses one core."""
        heap = self._nearest
        heap.finalize()
        distances = np.where(
            self._rows[:, None] == heap.I, np.inf, -heap.D if self._largest_first else heap.D
        )
        true = np.where(distances <= np.sort(distances, axis=1)[:, K - 1 : K], heap.I, NONE)
        return _plans(self.model, self.cells, self.codes, self._rows, self.model.points(self._queries), true)


def _drawn(source: RecordSource, seed: int, start: int, stop: int) -> Iterator[tuple[Integers, Batch]]:
    """A stretch of the random order that the seed gives to the source: its rows there, and their objects."""
    done = 0
    for part in source.parts():
        rows = np.random.default_rng([seed, done]).permutation(len(part))[max(start - done, 0) : stop - done]
        yield done + rows, part.objects[rows]
        if (done := done + len(part)) >= stop:
            return


def _plans(
    model: Model, cells: Integers, codes: Codes, queries: Integers, points: Floats, true: Integers
) -> list[Plan]:
    """`true` has each query's K nearest other rows and those that tie with the last, among NONEs."""
    count, each = len(cells), np.arange(len(queries))[:, None]
    sizes = np.bincount(cells, minlength=len(model.centroids))
    tied = (true != NONE).sum(axis=1) >= NEIGHBOURS - 1  # among many copies, of which any are as good

    # How many codes each query has scanned when it comes to each cell.
    order = Ranker(model).probes(points, np.ones_like(sizes), len(sizes)).cells
    before = np.empty(order.shape, np.int32)
    before[each, order] = sizes[order].cumsum(axis=1) - sizes[order]
    widest = int(np.quantile(before[each, cells[true]][true != NONE], 0.9995)) + LEAST_SCANNED

    # One wide scan is enough: a narrower one would rank alike those of its candidates that it came to.
    ranked = np.concatenate(list(_rankings(model, by_cell(cells), codes, points, sizes, widest)))
    reached_at = np.where((ranked == NONE) | (ranked == queries[:, None]), count, before[each, cells[ranked]])
    is_true = np.array([np.isin(*pair) for pair in zip(ranked, true, strict=True)])
    shortlists, plans = _steps(K, ranked.shape[1], 1.1), []
    for scanned in _steps(LEAST_SCANNED, widest, 1.3).tolist():
        reached = reached_at < min(scanned, count)
        query, column = np.nonzero(reached & is_true)
        found = np.zeros((len(queries), len(shortlists)))
        np.add.at(
            found, (query, shortlists.searchsorted(reached.cumsum(axis=1, dtype=np.int16)[query, column])), 1
        )
        recalls = np.where(tied[:, None], 1, found.cumsum(axis=1).clip(max=K) / K)
        margin = STANDARD_ERRORS * recalls.std(axis=0) / math.sqrt(len(queries)) + 1 / (K * len(queries))
        sure = (recalls.mean(axis=0) - margin).tolist()
        plans += [Plan(recall, scanned, size) for recall, size in zip(sure, shortlists.tolist(), strict=True)]

    best: list[Plan] = []
    for plan in sorted(plans, key=lambda plan: plan.shortlist + plan.scanned / SCANNED_PER_FETCHED):
        if not best or plan.recall > best[-1].recall:
            best.append(plan)
    return best


def _rankings(
    model: Model, rows_of: dict[int, Integers], codes: Codes, points: Floats, sizes: Integers, scanned: int
) -> Iterator[Integers]:
    """Rank for a few queries at a time, so that only the cells which they probe are held a second time."""
    for group in np.array_split(points, min(-(-len(codes) // RECORDS_PER_GROUP), len(points))):
        probes = (ranker := Ranker(model)).probes(group, sizes, scanned)
        for cell in rows_of.keys() & probes.cells.ravel().tolist():
            ranker.fill(cell, rows_of[cell], codes[rows_of[cell]])
        yield ranker.rank(group, probes, min(LONGEST_SHORTLIST, len(codes))).astype(np.int32)


def _steps(first: int, last: int, ratio: float) -> Integers:
    steps = math.ceil(math.log(last / first, ratio)) + 1
    return np.unique(np.geomspace(first, last, steps).round().astype(np.int64))
