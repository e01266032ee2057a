"""Has LPSolverService work out a search's distances, and ranks them here."""

import numpy as np

from veilsearch.client.inputs import json_values
from veilsearch.client.metrics import emd
from veilsearch.client.metrics.disguises import Disguise
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import DecodedPages
from veilsearch.client.store.steps import Steps, solve

PROBLEMS_PER_ROUND = 1024  # of one search


def offer_outsourced(nearest: Nearest, decoded: DecodedPages, disguise: type[Disguise]) -> Steps[None]:
    """Solve for the records that pass the filter, nearest lower bound first, until none can be a hit."""
    if not len(decoded):
        return
    nearest.offered += len(decoded)
    where, excluded = nearest.spec.where, nearest.spec.excluded
    bounds = emd.lower_bounds(nearest.query, decoded.objects, nearest.bound)
    passing = [
        record.id != excluded and (where is None or where.matches(json_values.decode(record.metadata)))
        for record in decoded.records().rows()
    ]
    order = np.flatnonzero(passing)
    order = order[np.argsort(bounds[order])]
    while len(order := order[bounds[order] <= nearest.bound]):
        rows, order = np.split(order, [PROBLEMS_PER_ROUND])
        disguised = list(map(disguise, emd.problems(nearest.query, decoded.objects[rows])))
        solutions = yield from solve([one.problem for one in disguised])
        distances = [one.reveal(solution) for one, solution in zip(disguised, solutions, strict=True)]
        nearest.rank(decoded, rows, np.array(distances))
