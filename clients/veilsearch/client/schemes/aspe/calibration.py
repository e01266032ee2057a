"""Plans the LSH from how far records lie from their nearest neighbours."""

import numpy as np

from veilsearch.client.metrics import Matrix
from veilsearch.client.schemes import lsh

QUERIES = 512
ROWS_PER_BLOCK = 8192
SMALL_COLLECTION = 4096


def plan_cells(vectors: Matrix, centre: Matrix, recall: float, tables: int | None) -> lsh.LshPlan:
    """A small collection examines the largest share, and can afford twice the tables where they help."""
    near = _neighbour_distances(vectors, centre)
    plan = lsh.plan(vectors, near, recall, tables)
    if tables is None and plan.tables == max(lsh.TABLES) and len(vectors) <= SMALL_COLLECTION:
        return lsh.plan(vectors, near, recall, 2 * plan.tables)
    return plan


def _neighbour_distances(vectors: Matrix, centre: Matrix) -> Matrix:
    """From each of a sample of the vectors to the ten nearest others."""
    own = np.random.default_rng().permutation(len(vectors))[:QUERIES]
    queries, kept = vectors[own] - centre, min(lsh.NEIGHBOURS + 1, len(vectors))
    squares = np.empty((len(own), 0))
    for start in range(0, len(vectors), ROWS_PER_BLOCK):
        block = vectors[start : start + ROWS_PER_BLOCK] - centre
        squares = np.hstack([squares, np.square(block).sum(axis=1) - 2 * queries @ block.T])
        squares = np.partition(squares, kept - 1, axis=1)[:, :kept]
    squares.sort(axis=1)
    # The first is the query itself. Taking that away also cancels the rounding between duplicates.
    return np.sqrt(squares[:, 1:] - squares[:, :1]).ravel()
