"""One search's best records so far. Every scheme refines its candidates here, so all rank alike."""

import math
from dataclasses import dataclass

import numpy as np

from veilsearch.client import documents
from veilsearch.client.filters import Filter
from veilsearch.client.metrics import Batch, Matrix, Space
from veilsearch.client.store.records import Rows, Shelf, Stored

SORTED_WHOLE = 64  # so few distances are quicker to sort than to partition first
SOLVED_AT_ONCE = 8  # costly distances, between two looks at γ


@dataclass(frozen=True)
class Goal:
    k: int | None  # None for no limit
    radius: float = math.inf
    where: Filter | None = None
    excluded: str | None = None  # the id of the record that is the query


class Nearest:
    def __init__(self, space: Space, query: Batch, goal: Goal) -> None:
        """`query` is a batch of one."""
        self.space, self.query, self.goal = space, query, goal
        self.best: list[tuple[float, Stored]] = []
        self.offered = 0

    @property
    def full(self) -> bool:
        return len(self.best) == self.goal.k

    @property
    def bound(self) -> float:
        """The papers' γ, in the space's own metric: nothing strictly further away can be a hit."""
        bound = float(self.space.from_reported(np.array(self._reported_bound)))
        return bound * (1 + self.space.relative_slack) + self.space.absolute_slack

    def offer(self, shelf: Shelf) -> None:
        """Consider records that have not been offered before."""
        if not len(shelf):
            return
        self.offered += len(shelf)
        if self.space.lower_bounds is None:
            self.rank(shelf, np.arange(len(shelf)), self.space.distances(self.query, shelf.objects)[0])
            return
        bounds = self.space.lower_bounds(self.query, shelf.objects, self.bound)
        order = np.argsort(bounds)
        for start in range(0, len(order), SOLVED_AT_ONCE):
            rows = order[start : start + SOLVED_AT_ONCE]
            if not len(rows := rows[bounds[rows] <= self.bound]):
                break
            self.rank(shelf, rows, self.space.distances(self.query, shelf.objects[rows])[0])

    def rank(self, shelf: Shelf, positions: Rows, distances: Matrix) -> None:
        """Keep the best of the records at these positions, given their distances in the space's metric."""
        k, where, excluded = self.goal.k, self.goal.where, self.goal.excluded
        distances = self.space.to_reported(distances)
        limit = self._reported_bound
        if k is not None and where is None and len(distances) > max(k, SORTED_WHOLE):
            rank = k if excluded is not None else k - 1
            limit = min(limit, np.partition(distances, rank)[rank])
        [rows] = (distances <= limit).nonzero()
        rows = rows[distances[rows].argsort()]
        found: list[tuple[float, Stored]] = []
        for row, distance in zip(positions[rows].tolist(), distances[rows].tolist(), strict=True):
            if k is not None and len(found) >= k and distance > found[-1][0]:
                break  # only now, because a record that ties may have a smaller id
            record = shelf[row]
            if record.id != excluded and (where is None or where.matches(documents.decode(record.metadata))):
                found.append((distance, record))
        self.best = sorted(self.best + found, key=lambda hit: (hit[0], hit[1].id))[:k]

    @property
    def _reported_bound(self) -> float:
        return self.best[-1][0] if self.full else self.goal.radius
