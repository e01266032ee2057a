"""The methods by name: an order of the rows, and a way to propose groups from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from veilsearch.anonymize.blocks import deferring_blocks, merging_blocks
from veilsearch.anonymize.grouping import Proposer, form_groups
from veilsearch.anonymize.neighbours import KdTree, MinHashTables, SpillTree
from veilsearch.anonymize.orders import band_ranks, gray_ranks, length_gray_ranks, unranked
from veilsearch.anonymize.seeded import cahd, nearest_neighbours
from veilsearch.anonymize.transactions import Matrix, Rows, Transactions
from veilsearch.client.errors import InvalidInput


@dataclass(frozen=True)
class Method:
    rank: Callable[[Matrix], Rows]
    propose: Proposer

    def group(self, data: Transactions, p: int, rng: np.random.Generator) -> tuple[Rows, Rows]:
        """Every row's group and its rank. Equal ranks fall in random order, never in the input's."""
        ranks = self.rank(data.public)
        order = np.lexsort((rng.permutation(len(data)), ranks))
        return form_groups(data, p, order, self.propose, rng), ranks


DEFAULT_METHOD = "length-blocks"
METHODS = {
    DEFAULT_METHOD: Method(length_gray_ranks, merging_blocks),
    "length-blocks-deferred": Method(length_gray_ranks, deferring_blocks),
    "gray-blocks": Method(gray_ranks, deferring_blocks),
    "gray-cahd": Method(gray_ranks, cahd),
    "band-cahd": Method(band_ranks, cahd),
    "lsh": Method(unranked, partial(nearest_neighbours, MinHashTables)),
    "kd-tree": Method(unranked, partial(nearest_neighbours, KdTree)),
    "kd-tree-approx": Method(unranked, partial(nearest_neighbours, partial(KdTree, eps=2.0))),
    "spill-tree": Method(unranked, partial(nearest_neighbours, SpillTree)),
    "random": Method(unranked, deferring_blocks),
}


def find_method(name: str) -> Method:
    if not isinstance(name, str) or name not in METHODS:
        raise InvalidInput(f"there is no method {name!r}; choose from {', '.join(METHODS)}")
    return METHODS[name]
