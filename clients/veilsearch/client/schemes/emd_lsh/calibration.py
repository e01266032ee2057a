"""Measures how far true neighbours and their centroids lie apart, which the LSH is planned for."""

import numpy as np

from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.metrics import Matrix, Space, emd
from veilsearch.client.metrics.distances import l2
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.schemes.lsh import NEIGHBOURS
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import Records, Unpaged

FEWEST_QUERIES, MOST_QUERIES = 16, 512
POINTS_SQUARED = MOST_QUERIES * 16**2  # large signatures are slow to compare, so fewer are sampled
BLOCKS = (128, 512, 2048, 8192)  # of records, by their centroids' distance; further ones are not tried
REACHED = 0.95  # the share of the queries whose tenth neighbour is within the cells' reach


def measure_neighbours(space: Space, records: Records, centroids: Matrix) -> tuple[Matrix, float]:
    """The gaps between neighbours' centroids, and the distance within which nearly all neighbours lie."""
    size = float(np.mean(list(map(len, records.objects))))
    queries = int(np.clip(POINTS_SQUARED / size**2, FEWEST_QUERIES, MOST_QUERIES))
    gaps, furthest = [np.empty(0)], []
    for row in np.random.default_rng().permutation(len(records))[:queries]:
        own = centroids[row : row + 1]
        bounds = l2(own, centroids)[0]
        tried = np.argpartition(bounds, min(BLOCKS[-1], len(bounds) - 1))[: BLOCKS[-1]]
        nearest = Nearest(
            space, records.objects[row : row + 1], QuerySpec(NEIGHBOURS, excluded=records.ids[row])
        )
        for block in np.split(tried[np.argsort(bounds[tried])], BLOCKS[:-1]):
            nearest.offer(Unpaged(records[block[bounds[block] <= nearest.bound]]))
        if nearest.best:
            gaps.append(l2(own, emd.centroids(boxed(hit.object for _, hit in nearest.best)))[0])
            furthest.append(nearest.best[-1][0])
    return np.concatenate(gaps), float(np.quantile(furthest or [0], REACHED))
