"""One query: a first round for a bound γ, then every cell that can hold something within it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from veilsearch.client.metrics import Batch, Matrix
from veilsearch.client.schemes.mpt.cells import CellDirectory, Cells
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import Rows
from veilsearch.client.store.steps import Steps

FIRST_CANDIDATES, CANDIDATES_PER_HIT = 64, 8  # by default θ = FIRST_CANDIDATES + CANDIDATES_PER_HIT × k
WIDENING = 4


@dataclass
class Searcher:
    directory: CellDirectory
    anchors: Batch
    cells: Cells
    by_nearest_anchor: bool  # no object is nearer to another anchor than to its own
    candidates: int | None

    def search(self, nearest: Nearest) -> Steps[None]:
        bounds, estimates = self._bounds(nearest)
        k, unread = nearest.spec.k, self._live  # shared, but copied before it is reordered
        if k is not None:
            wanted = max(self.candidates or FIRST_CANDIDATES + CANDIDATES_PER_HIT * k, k + 1)
            # Only records that were read bound γ: an anchor may be deleted, or fail the filter.
            while not nearest.full and len(unread := unread[bounds[unread] <= nearest.bound]):
                if len(unread) > wanted:
                    unread = unread[np.argpartition(estimates[unread], wanted)]
                unread[:wanted] = best = unread[:wanted][np.argsort(estimates[unread[:wanted]])]
                taken = int(np.searchsorted(np.cumsum(self.cells["count"][best]), wanted)) + 1
                yield from self._read(nearest, unread[:taken])
                unread, wanted = unread[taken:], wanted * WIDENING
        yield from self._read(nearest, unread[bounds[unread] <= nearest.bound])

    @cached_property
    def _live(self) -> Rows:
        return np.flatnonzero(self.cells["count"])

    def _bounds(self, nearest: Nearest) -> tuple[Matrix, Matrix]:
        """For each cell, a distance that none of its records is within, and a guess at its nearest."""
        space, low, high = nearest.space, self.cells["low"], self.cells["high"]
        to_anchors = space.distances(nearest.query, self.anchors)[0]
        # The appended 0 is for the bucket NO_ANCHOR. Its cells span [0, 0], so every query reads them.
        to_own = np.append(to_anchors, 0.0)[self.cells["bucket"]]
        bounds = np.maximum(low - to_own, to_own - high)
        if self.by_nearest_anchor:
            least = to_anchors.min()
            bounds = np.maximum(bounds, np.maximum((to_own - least) / 2, low - least))
        bounds = np.maximum(bounds - (to_own + high) * space.relative_slack - space.absolute_slack, 0)
        return bounds, bounds + to_own

    def _read(self, nearest: Nearest, places: Rows) -> Steps[None]:
        if len(places):
            table = self.directory.table
            found = yield from table.in_cells(self.directory.tags(self.cells[places]))
            nearest.offer((yield from table.read([place for cell in found.values() for place in cell])))
