"""Has LPSolverService work out a search's distances, and ranks them here."""

import numpy as np

from veilsearch.client import documents
from veilsearch.client.metrics import emd
from veilsearch.client.metrics.disguises import Disguise
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import Shelf
from veilsearch.client.store.steps import Steps, solve

PROBLEMS_PER_ROUND = 1024  # of one search


def offer_outsourced(nearest: Nearest, shelf: Shelf, disguise: type[Disguise]) -> Steps[None]:
    """One round for the records that the filter leaves. Of very many, the likeliest go first, and set γ."""
    if not len(shelf):
        return
    nearest.offered += len(shelf)
    where, excluded = nearest.goal.where, nearest.goal.excluded
    bounds = emd.lower_bounds(nearest.query, shelf.objects, nearest.bound)
    passing = [
        record.id != excluded and (where is None or where.matches(documents.decode(record.metadata)))
        for record in shelf.records().rows()
    ]
    order = np.flatnonzero(passing)
    order = order[np.argsort(bounds[order])]
    while len(order := order[bounds[order] <= nearest.bound]):
        rows, order = np.split(order, [PROBLEMS_PER_ROUND])
        disguised = list(map(disguise, emd.problems(nearest.query, shelf.objects[rows])))
        solutions = yield from solve([one.problem for one in disguised])
        distances = [one.reveal(solution) for one, solution in zip(disguised, solutions, strict=True)]
        nearest.rank(shelf, rows, np.array(distances))
