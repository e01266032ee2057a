"""How many candidates a query needs, measured at each build by searching for stored objects' neighbours."""

import math

import msgspec
import numpy as np

from veilsearch.client.metrics import Batch, Space
from veilsearch.client.schemes import anchors
from veilsearch.client.schemes.fdh.bits import AnchorHash, Bitmaps

PROBES, NEIGHBOURS = 400, 32
PERCENT = 96  # of the probes, which leaves room for their sampling error above the 90% that is promised
FEWEST_CANDIDATES = 24
SLOWEST_GROWTH = 0.5  # θ grows at least as this power of k


class Calibration(msgspec.Struct, frozen=True, array_like=True):
    for_one: int = FEWEST_CANDIDATES
    for_ten: int = FEWEST_CANDIDATES

    def candidates(self, k: int) -> int:
        """θ for k hits: a power law through the two measured points."""
        growth = min(max(math.log10(self.for_ten / self.for_one), SLOWEST_GROWTH), 1)
        return max(math.ceil(self.for_one * k**growth), 3 * k)


def calibrate(space: Space, objects: Batch, hash: AnchorHash, stored: Bitmaps) -> Calibration:
    if len(objects) <= NEIGHBOURS:
        return Calibration(NEIGHBOURS, NEIGHBOURS)
    probes = anchors.sample(len(objects), PROBES)
    neighbours, distances = anchors.neighbours(space, objects, probes, NEIGHBOURS)
    words, queries = _words(stored).T.copy(), _words(hash.bitmaps(objects[probes]))
    first, ten = [], []
    for probe, query, near, far in zip(probes, queries, neighbours, distances, strict=True):
        differing = np.zeros(len(objects), np.uint16)
        for column, word in zip(words, query, strict=True):
            differing += np.bitwise_count(column ^ word)
        level = np.bincount(differing)
        level[differing[probe]] -= 1
        ahead, at = np.cumsum(level) - level, differing[near]
        # The server breaks ties at random, and any of several equally near objects will do.
        tied = ((at == at[:, None]) & (far == far[:, None])).sum(axis=1)
        ranks = ahead[at] + (level[at] + 1) / (tied + 1)
        first.append(ranks[far == far[0]].min())
        ten.append(np.sort(ranks[far <= far[9]])[:10])
    return Calibration(*(max(math.ceil(np.percentile(r, PERCENT)), FEWEST_CANDIDATES) for r in (first, ten)))


def _words(bitmaps: Bitmaps) -> Batch:
    return np.pad(bitmaps, ((0, 0), (0, -bitmaps.shape[1] % 8))).view(np.uint64)
