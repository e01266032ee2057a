"""One search's best records so far. Every scheme refines its candidates here, so all rank alike."""

import numpy as np

from veilsearch.client.inputs import json_values
from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.metrics import Batch, Matrix, Space
from veilsearch.client.store.log import Log
from veilsearch.client.store.records import Candidates, Rows, Stored, Unpaged

SORTED_WHOLE = 64  # so few distances are quicker to sort than to partition first
SOLVED_AT_ONCE = 8  # costly distances, between two looks at γ

NO_LOG = Log()


class Nearest:
    def __init__(self, space: Space, query: Batch, spec: QuerySpec, log: Log = NO_LOG) -> None:
        """`query` is a batch of one. The records that the log has replaced or deleted are passed over."""
        self.space, self.query, self.spec, self.log = space, query, spec, log
        self.best: list[tuple[float, Stored]] = []
        self.offered = 0

    @property
    def full(self) -> bool:
        return len(self.best) == self.spec.k

    @property
    def bound(self) -> float:
        """The papers' γ, in the space's own metric: nothing strictly further away can be a hit."""
        bound = float(self.space.from_reported(np.array(self._reported_bound)))
        return bound * (1 + self.space.relative_slack) + self.space.absolute_slack

    def offer_log(self) -> None:
        """Consider the log's own records. They come last, so that no scheme stops early for their sake."""
        log, self.log = self.log, NO_LOG
        self.offer(Unpaged(log.records))

    def offer(self, decoded: Candidates) -> None:
        """Consider records that have not been offered before."""
        if not len(decoded):
            return
        self.offered += len(decoded)
        if self.space.lower_bounds is None:
            self.rank(decoded, np.arange(len(decoded)), self.space.distances(self.query, decoded.objects)[0])
            return
        bounds = self.space.lower_bounds(self.query, decoded.objects, self.bound)
        order = np.argsort(bounds)
        for start in range(0, len(order), SOLVED_AT_ONCE):
            rows = order[start : start + SOLVED_AT_ONCE]
            if not len(rows := rows[bounds[rows] <= self.bound]):
                break
            self.rank(decoded, rows, self.space.distances(self.query, decoded.objects[rows])[0])

    def rank(self, decoded: Candidates, positions: Rows, distances: Matrix) -> None:
        """Keep the best of the records at these positions, given their distances in the space's metric."""
        k, where, excluded = self.spec.k, self.spec.where, self.spec.excluded
        distances = self.space.to_reported(distances)
        limit, shadowed = self._reported_bound, self.log.shadowed
        rank = (k or 0) - (excluded is None) + len(shadowed)
        if k is not None and where is None and len(distances) > max(rank, SORTED_WHOLE):
            limit = min(limit, np.partition(distances, rank)[rank])
        [rows] = (distances <= limit).nonzero()
        rows = rows[distances[rows].argsort()]
        found: list[tuple[float, Stored]] = []
        for row, distance in zip(positions[rows].tolist(), distances[rows].tolist(), strict=True):
            if k is not None and len(found) >= k and distance > found[-1][0]:
                break  # only now, because a record that ties may have a smaller id
            record = decoded[row]
            if record.id == excluded or record.id in shadowed:
                continue
            if where is None or where.matches(json_values.decode(record.metadata)):
                found.append((distance, record))
        self.best = sorted(self.best + found, key=lambda hit: (hit[0], hit[1].id))[:k]

    @property
    def _reported_bound(self) -> float:
        return self.best[-1][0] if self.full else self.spec.radius
