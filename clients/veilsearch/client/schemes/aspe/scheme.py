"""`aspe` as a scheme: each record is a row of the server table, in its LSH cells and with z as the key."""

import math
from collections.abc import Sequence

import numpy as np

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.metrics import Batch, Matrix
from veilsearch.client.metrics.distances import unit
from veilsearch.client.schemes import lsh
from veilsearch.client.schemes.aspe.calibration import plan_cells
from veilsearch.client.schemes.aspe.transform import Transform
from veilsearch.client.schemes.base import Options, Places
from veilsearch.client.schemes.copies import orphaned, search_for
from veilsearch.client.schemes.lsh_scheme import LshRoot, LshScheme, Recall, Tables
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import Records
from veilsearch.client.store.snapshot import Draft
from veilsearch.client.store.steps import Steps, together
from veilsearch.client.store.table import NewRow

MAX_DIMENSIONS = 2048  # the matrix R has this many rows and columns, and takes 34 MB
PAGE_BYTES = 255 << 10  # of a matrix; a full page just fits the 256 KiB size class
ROWS_PER_BLOCK = 4096
SPARE, WIDENING = 2, 4
# If the query's cells are less likely than this to hold a record as far as the k-th hit, all rows are ranked.
LEAST_CHANCE = 0.2
PROBES = 32  # of an edit's new vectors, which are searched for to see whether the cells still suit them
MOST_RECALL_LOST = 0.015  # on average over the collection, before the cells are planned again


class AspeOptions(Options, frozen=True):
    recall: Recall = 0.925
    tables: Tables | None = None


class _Planned(LshRoot):
    for_records: list[bytes]  # the pages of each side of the transform; a reader loads only the second
    for_queries: list[bytes]


class AspeRoot(_Planned, kw_only=True):
    # The recall that queries at the vectors added since the build would lack, summed. It follows the table.
    shortfall: float = 0.0


class Aspe(LshScheme[AspeRoot]):
    leaky = True
    server_learns = "all pairwise distances up to scale, those of queries included"
    options_type = AspeOptions
    options: AspeOptions
    root_type = AspeRoot

    @classmethod
    def check_metric(cls, metric: str, options: Options) -> None:
        if metric not in ("l2", "cosine"):
            raise InvalidInput(f'aspe ranks vectors under the metric "l2" or "cosine", not {metric}')

    def forget(self, old: Records, new: Records) -> Steps[bool]:
        """The transform's centre is a median, which can be one of the records."""
        [page] = yield from self.snapshot.index_pages(self.root.for_queries[:1], _decode)
        central = (self._vectors(old.objects) == page[: old.objects.shape[1]]).all(axis=1)
        return not len((yield from orphaned(self, old.objects[central], old, new)))

    def has_drifted(self, gone: Batch, come: Batch) -> Steps[bool]:
        """New vectors may lie further from their neighbours than those that the cells were planned for."""
        if (yield from super().has_drifted(gone, come)):
            return True
        if len(come):
            probes = come[np.random.default_rng().permutation(len(come))[:PROBES]]
            searches = yield from search_for(self, probes, QuerySpec(lsh.NEIGHBOURS))
            recall = float(np.mean(list(map(self._expected_recall, searches))))
            self.root.shortfall += (self.options.recall - recall) * len(come)
        return self.root.shortfall > MOST_RECALL_LOST * (self.snapshot.state.count + len(come))

    def build(self, draft: Draft, records: Records) -> Steps[Places]:
        if (width := records.objects.shape[1]) > MAX_DIMENSIONS:
            raise InvalidInput(
                f'aspe takes up to {MAX_DIMENSIONS:,} dimensions, not {width:,}; use scheme="sketch"'
            )
        vectors = self._vectors(records.objects)
        side, inverse = Transform.pair_for(vectors)
        plan = plan_cells(vectors, side.centre, self.options.recall, self.options.tables)
        self.root = AspeRoot(plan, len(records), _put(draft, side), _put(draft, inverse))
        return (yield from self.write_rows(draft, {}, records, self._rows(vectors, side)))

    def edit(self, draft: Draft, removed: Places, added: Records) -> Steps[Places]:
        rows = []
        if len(added):
            rows = self._rows(self._vectors(added.objects), (yield from self._side(self.root.for_records)))
        return (yield from self.write_rows(draft, removed, added, rows))

    def search(self, searches: Sequence[Nearest]) -> Steps[None]:
        spec, side = searches[0].spec, (yield from self._side(self.root.for_queries))
        vectors = self._vectors(np.concatenate([search.query for search in searches]))
        # A filter, a radius or a large k reaches beyond the neighbours that the cells were planned for.
        plain = spec.where is None and spec.radius == math.inf and (spec.k or math.inf) <= 2 * lsh.NEIGHBOURS
        cells = self.lsh.tags(vectors) if plain else [b""] * len(searches)
        yield from together(map(self._search, searches, vectors, cells, [side] * len(searches)))

    def warm(self) -> Steps[None]:
        loads: list[Steps[object]] = [self._side(self.root.for_queries), self.table.warm()]
        yield from together(loads)

    def audit(self) -> Steps[None]:
        yield from self._side(self.root.for_records)
        yield from self.table.audit()

    def _search(self, nearest: Nearest, vector: Matrix, tags: bytes, side: Transform) -> Steps[None]:
        """Have the server rank the tagged rows, or all if there are no tags, until no hit can be missing."""
        table, trapdoor, blur = self.table, side.trapdoor(vector), side.blur(vector)
        limit = (nearest.spec.k or lsh.NEIGHBOURS) * (WIDENING if nearest.spec.where else 1) + SPARE
        seen: set[int] = set()
        while True:
            places, ranked = yield from table.by_product(trapdoor, limit, tags)
            decoded = yield from table.read(places)
            distances = nearest.space.distances(nearest.query, decoded.objects)[0] if places else np.empty(0)
            new = np.flatnonzero([place not in seen for place in places])
            nearest.rank(decoded, new, distances[new])
            nearest.offered = ranked
            seen.update(places)
            if len(seen) == len(table):
                return
            if len(places) == limit and _may_hide_hits(nearest, float(distances.max()), blur):
                limit *= WIDENING
            elif tags and self._chance(nearest.bound) < LEAST_CHANCE:
                tags = b""
            else:
                return

    def _expected_recall(self, nearest: Nearest) -> float:
        if self._chance(nearest.bound) < LEAST_CHANCE:
            return 1.0  # every row was ranked
        return self._chance(nearest.space.from_reported(np.array([distance for distance, _ in nearest.best])))

    def _chance(self, distances: float | Matrix) -> float:
        """That a record so far from a query shares a cell with it, on average."""
        plan = self.root.plan
        return float(lsh.chance_of_meeting(np.array(distances), plan.width, plan.hashes, plan.tables).mean())

    def _vectors(self, objects: Batch) -> Matrix:
        """Rows whose Euclidean distances are those of the space."""
        return unit(objects) if self.snapshot.state.metric == "cosine" else objects

    def _side(self, addresses: list[bytes]) -> Steps[Transform]:
        pages = yield from self.snapshot.index_pages(addresses, _decode)
        return Transform.of_rows(np.concatenate(pages).reshape(-1, (self.snapshot.space.form.width or 0) + 1))

    def _rows(self, vectors: Matrix, side: Transform) -> list[NewRow]:
        blocks = (vectors[start : start + ROWS_PER_BLOCK] for start in range(0, len(vectors), ROWS_PER_BLOCK))
        keys = [key for block in blocks for key in side.keys(block)]
        return list(map(NewRow, keys, self.lsh.tags(vectors)))


def _may_hide_hits(nearest: Nearest, furthest: float, blur: float) -> bool:
    """Whether a ranking that was cut short after a record this far away may have left out a hit."""
    square = nearest.bound * nearest.bound
    if nearest.full and (square > blur or nearest.best[-1][0] == 0):
        return False  # the server's order is sharp enough, and it alone chooses among ties
    return furthest * furthest <= square + blur


def _decode(page: bytes) -> Matrix:
    return np.frombuffer(page, "<f8")


def _put(draft: Draft, side: Transform) -> list[bytes]:
    data = side.rows().tobytes()
    return [draft.put(Kind.INDEX, data[at : at + PAGE_BYTES]) for at in range(0, len(data), PAGE_BYTES)]
