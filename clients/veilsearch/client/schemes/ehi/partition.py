"""Cuts points into compact groups that each fit a page, by splitting them in two again and again.

The points are objects' distances to the pivots. Clustering those makes rings tight, and calls the metric,
which may be costly, no further.
"""

import numpy as np

from veilsearch.client.metrics import Matrix
from veilsearch.client.store.records import Rows

REFINEMENTS = 2
LANDMARKS = 16  # objects that stand in for the pivots in a tree that has none


def partition(points: Matrix, weights: Matrix) -> list[Rows]:
    """Groups of rows whose weights add up to at most 1. Neighbouring groups come together."""
    groups, pending = [], [np.arange(len(points))]
    while pending:
        rows = pending.pop()
        size, load = len(rows), float(weights[rows].sum())
        if load <= 1 + 1e-9:
            groups.append(rows)
            continue
        sides = _two_means(points[rows])
        cut = int(np.count_nonzero(sides < 0)) or size // 2
        # Uneven cuts set outliers apart. The floor keeps the depth logarithmic and pages a third full.
        least = max(1, size // 8, int(size / load / 3))
        cut = min(max(cut, least), size - least)
        rows = rows[np.argpartition(sides, cut)]
        pending += [rows[cut:], rows[:cut]]
    return groups


def _two_means(points: Matrix) -> Matrix:
    """For each point, a number whose sign says which of two means is nearer. It overwrites the points."""
    size = len(points)
    points -= np.full(size, 1 / size) @ points
    norms: Matrix = np.einsum("ij,ij->i", points, points)
    furthest = norms.argmax()
    if not norms[furthest]:
        return norms
    # One step of the power method, from the furthest point, starts near the main axis.
    sides: Matrix = points @ ((points @ (points[furthest] / norms[furthest])) @ points)
    for _ in range(REFINEMENTS):
        left = sides < 0
        if not 0 < (on_left := np.count_nonzero(left)) < size:
            break
        # The points sum to zero, so both means lie along the sum of one side.
        total = left @ points
        sides = (total @ total) * (1 / on_left - 1 / (size - on_left)) / 2 - points @ total
    return sides
