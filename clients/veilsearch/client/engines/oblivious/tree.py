"""The geometry of the Path ORAM: which buckets lie on a path, and where blocks go when paths are rewritten.

The top seven levels stay with the client, as part of the stash. What the server holds is therefore a row of
subtrees, and taking between 65 and 128 of them lets the leaves match any capacity.
"""

import os
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

BUCKET_SLOTS = 4
MOST_ROOTS = 128
RECORDS_PER_LEAF = 3  # so a full collection uses three slots in eight
STASH_SLOTS = 576  # the 508 of the top seven levels, and 68 more
STASHED = -1


class Tree(msgspec.Struct, frozen=True, array_like=True):
    """Buckets are numbered level by level, from the roots."""

    roots: int
    levels: int

    @classmethod
    def holding(cls, capacity: int) -> Self:
        if capacity <= STASH_SLOTS:
            return cls(1, 0)
        leaves = -(-capacity // RECORDS_PER_LEAF)
        depth = ((leaves - 1) // MOST_ROOTS).bit_length()
        return cls(-(-leaves >> depth), depth + 1)

    @property
    def leaves(self) -> int:
        return self.roots << max(self.levels - 1, 0)

    @property
    def buckets(self) -> int:
        return self.roots * ((1 << self.levels) - 1)

    def random_leaves(self, count: int) -> Integers:
        """Leaves from the system's generator, so that the server cannot predict one from those it saw."""
        return (np.frombuffer(os.urandom(8 * count), np.uint64) % self.leaves).astype(np.int64)

    def bucket(self, leaves: Integers, level: int | Integers) -> Integers:
        return self.roots * ((1 << level) - 1) + (leaves.astype(np.int64) >> self.levels - 1 - level)

    def paths(self, leaves: Integers) -> Integers:
        """The buckets on the way to any of these leaves, in order."""
        return np.unique(self.bucket(leaves[:, None], np.arange(self.levels)))

    def place(self, leaves: Integers, buckets: Integers) -> Integers:
        """For blocks with these leaves, a slot among those of `buckets`, as deep as can be, or STASHED."""
        slots = np.full(len(leaves), STASHED)
        waiting = leaves.argsort()  # in leaf order, the blocks of one bucket are adjacent on every level
        for level in reversed(range(self.levels)):
            wanted = self.bucket(leaves[waiting], level)
            position = buckets.searchsorted(wanted).clip(max=len(buckets) - 1)
            turn = np.arange(len(wanted)) - wanted.searchsorted(wanted)
            fits = (buckets[position] == wanted) & (turn < BUCKET_SLOTS)
            slots[waiting[fits]] = (position * BUCKET_SLOTS + turn)[fits]
            waiting = waiting[~fits]
        return slots
