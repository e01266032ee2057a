"""The earth mover's distance between signatures, under Euclidean ground distance, and its lower bounds."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from veilsearch.client.errors import Unavailable
from veilsearch.client.metrics.distances import l2
from veilsearch.client.metrics.forms import Batch, spans
from veilsearch.client.metrics.space import Matrix
from veilsearch.client.support.extras import needs_extra
from veilsearch.v1.limits import MAX_SIMPLEX_PIVOTS

OPTIMAL = 1  # POT's result code
COSTS_AT_ONCE = 1 << 20
ROUNDING = 1e-12  # of a sum of weighted costs, as a share of the largest term


class TransportProblem(NamedTuple):
    """Move the supplies to the demands at least cost. Both are positive and sum to 1."""

    supplies: Matrix
    demands: Matrix
    costs: Matrix


class _FlatSignatures:
    """The points of a batch, one signature after another, with weights that are normalised and not 0."""

    def __init__(self, batch: Batch) -> None:
        rows = np.concatenate(batch.tolist())
        owners = np.repeat(np.arange(len(batch)), list(map(len, batch)))
        weights = rows[:, 0] / np.bincount(owners, rows[:, 0])[owners]
        kept = weights > 0
        self.points, self.weights = rows[kept, 1:], weights[kept]
        self.sizes = np.bincount(owners[kept])
        self.starts = np.cumsum(self.sizes) - self.sizes

    def means(self, values: Matrix) -> Matrix:
        """For each signature, the weighted mean of the values at its points, which are on the last axis."""
        return np.add.reduceat(values * self.weights, self.starts, axis=-1)


def _flattened(batch: Batch, cells_per_point: int) -> Iterator[_FlatSignatures]:
    step = max(1, COSTS_AT_ONCE // (cells_per_point * max(map(len, batch), default=1)))
    return (_FlatSignatures(batch[start : start + step]) for start in range(0, len(batch), step))


def centroids(batch: Batch) -> Matrix:
    """The distance between two of these is a lower bound on the EMD."""
    return np.concatenate([stack.means(stack.points.T).T for stack in _flattened(batch, batch[0].shape[1])])


def problems(one: Batch, others: Batch) -> Iterator[TransportProblem]:
    """The transport problem between a batch of one signature and each of `others`."""
    query = _FlatSignatures(one)
    for stack in _flattened(others, len(query.points)):
        costs = l2(stack.points, query.points)
        for start, stop in spans(stack.sizes.tolist()):
            yield TransportProblem(stack.weights[start:stop], query.weights, costs[start:stop])


def solve(problem: TransportProblem) -> float:
    # The simplex's tolerances are absolute, so it is given costs of at most 1.
    if not (unit := float(problem.costs.max())):
        return 0.0
    _, cost, _, _, status = _simplex()(
        problem.supplies, problem.demands, problem.costs / unit, MAX_SIMPLEX_PIVOTS, 1
    )
    if status != OPTIMAL:
        raise Unavailable("an earth mover's distance could not be solved; use signatures of fewer points")
    return float(cost) * unit


def distances(a: Batch, b: Batch) -> Matrix:
    rows = [list(map(solve, problems(a[row : row + 1], b))) for row in range(len(a))]
    return np.array(rows, np.float64).reshape(len(a), len(b))


def lower_bounds(one: Batch, others: Batch, limit: float) -> Matrix:
    """The centroid bound and, where that is within the limit, the tighter bound from feasible duals."""
    query, there = _FlatSignatures(one), centroids(others)
    reach = np.abs(query.points).max() * len(there[0]) + np.abs(there).sum(axis=1)
    bounds: Matrix = l2(centroids(one), there)[0] - ROUNDING * reach
    if len(rows := np.flatnonzero(bounds <= limit)):
        duals = [_dual_bounds(query, stack) for stack in _flattened(others[rows], len(query.points))]
        bounds[rows] = np.maximum(bounds[rows], np.concatenate(duals))
    return bounds


def _dual_bounds(query: _FlatSignatures, stack: _FlatSignatures) -> Matrix:
    """Each point of one side pays for its cheapest move, and each of the other for what then remains."""
    costs = l2(query.points, stack.points)
    ours = np.minimum.reduceat(costs, stack.starts, axis=1)
    ours_first = query.weights @ ours + stack.means((costs - ours.repeat(stack.sizes, axis=1)).min(axis=0))
    theirs = costs.min(axis=0)
    theirs_first = stack.means(theirs) + query.weights @ np.minimum.reduceat(costs - theirs, stack.starts, 1)
    bounds: Matrix = np.maximum(ours_first, theirs_first) - ROUNDING * costs.max()
    return bounds


@cache
def _simplex() -> Any:
    """POT's compiled solver. `ot.emd2` adds checks that take several times as long as a small solve."""
    with needs_extra("emd", "the earth mover's distance"):
        from ot.lp.emd_wrap import emd_c
    return emd_c
