"""The hash: each bit says whether d(x, a) − d(x, b) is above a threshold, for anchors a and b."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.metrics import Batch, Matrix, Space
from veilsearch.client.schemes import anchors

BIT = np.dtype([("first", "<i4"), ("second", "<i4"), ("threshold", "<f8")])
NO_SECOND = -1  # which makes the bit a ball round its first anchor

CHOICES = 10  # a build keeps the most balanced of this many times the bits that it needs
BALANCED = 0.4  # pairs within this of 50/50 count as equally good, and the closest of them wins
JUDGED_OBJECTS = 512
TIE = 1e-6  # values that are relatively this close count as equal, so that rounding decides no bit

Bitmaps = NDArray[np.uint8]  # packed, a row for each object


class AnchorHash:
    def __init__(self, space: Space, chosen: Batch, bits: NDArray[Any]) -> None:
        self._space, self.anchors, self.bits = space, chosen, bits

    @classmethod
    def of_pairs(cls, space: Space, objects: Batch, count: int) -> Self:
        """A bit for each anchor: whether an object is nearer to a partner among the nearest other anchors.

        Such bits cut where the data is dense, and tell close objects apart better than a median does.
        """
        chosen = anchors.draw(space, objects, count)
        between = space.distances(chosen, chosen)
        judged = space.distances(objects[anchors.sample(len(objects), JUDGED_OBJECTS)], chosen).T.copy()
        bits, taken = np.zeros(len(chosen), BIT), np.eye(len(chosen), dtype=bool)
        for first in range(len(chosen)):
            partners = np.argsort(np.where(taken[first], np.inf, between[first]))[:CHOICES]
            thresholds = TIE * between[first, partners]
            ones = (judged[first] - judged[partners] > thresholds[:, None]).mean(axis=1)
            best = (np.maximum(np.abs(ones - 0.5), BALANCED) + taken[first, partners]).argmin()
            bits[first] = first, partners[best], thresholds[best]
            taken[partners[best], first] = True
        return cls(space, chosen, bits)

    @classmethod
    def of_balls(cls, space: Space, objects: Batch, count: int) -> Self:
        """The paper's bits: whether an object is outside the ball that holds half of them."""
        pool = anchors.draw(space, objects, CHOICES * count)
        judged = objects[anchors.sample(len(objects), JUDGED_OBJECTS)]
        halved = [_halve(block) for _, block in anchors.in_blocks(space, pool, judged)]
        radii, imbalance = np.concatenate(halved, axis=1)
        best = np.argsort(imbalance, kind="stable")[:count]
        bits = np.zeros(len(best), BIT)
        bits["first"], bits["second"], bits["threshold"] = np.arange(len(best)), NO_SECOND, radii[best]
        return cls(space, pool[best], bits)

    def bitmaps(self, objects: Batch) -> Bitmaps:
        first, second = self.bits["first"], self.bits["second"]
        packed = np.empty((len(objects), -(-len(self.bits) // 8)), np.uint8)
        for rows, block in anchors.in_blocks(self._space, objects, self.anchors):
            values = block.take(first, axis=1) - block.take(second, axis=1) * (second != NO_SECOND)
            packed[rows] = np.packbits(values > self.bits["threshold"], axis=1)
        return packed


def _halve(distances: Matrix) -> Matrix:
    """For each row, the cut between two unequal values that is nearest to 50/50, and how far off it is."""
    ordered = np.sort(distances)
    following = np.hstack([ordered[:, 1:], 2 * ordered[:, -1:] + 1])
    size = ordered.shape[1]
    imbalance = np.where(following > ordered * (1 + TIE), np.abs(np.arange(1, size + 1) / size - 0.5), 1)
    rows, cuts = np.arange(len(ordered)), imbalance.argmin(axis=1)
    return np.array([(ordered[rows, cuts] + following[rows, cuts]) / 2, imbalance[rows, cuts]])
