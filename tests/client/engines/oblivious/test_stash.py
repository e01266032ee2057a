"""The stash under the product's own eviction. OBLIVIOUS_OPERATIONS=100000 runs the long form."""

import os

import numpy as np
import pytest

from veilsearch.client.engines.oblivious.tree import BUCKET_SLOTS, STASH_SLOTS, STASHED, Tree


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("capacity", "candidates"), [(98_304, 16), (98_304, 72), (1536, 512)])
def test_the_stash_of_a_full_tree_stays_within_its_bound(capacity, candidates):
    """Records are read in turn, the order that keeps the most of them near the roots."""
    tree, operations = Tree.holding(capacity), int(os.environ.get("OBLIVIOUS_OPERATIONS", 1000))
    assert (tree.roots, tree.leaves * 3) == (128, capacity)  # no tree is fuller, or has more roots
    leaves, stored = tree.random_leaves(capacity), np.full((tree.buckets, BUCKET_SLOTS), -1)

    def evict(blocks, buckets):
        slots, filled = tree.place(leaves[blocks], buckets), np.full(len(buckets) * BUCKET_SLOTS, -1)
        filled[slots[slots != STASHED]] = blocks[slots != STASHED]
        stored[buckets] = filled.reshape(-1, BUCKET_SLOTS)
        return blocks[slots == STASHED]

    stash, sizes = evict(np.arange(capacity), np.arange(tree.buckets)), []
    for operation in range(operations):
        wanted = (operation * candidates + np.arange(candidates)) % capacity
        buckets = tree.paths(leaves[wanted])
        blocks = np.concatenate([stash, stored[buckets][stored[buckets] >= 0]])
        assert np.isin(wanted, blocks).all()
        leaves[wanted] = tree.random_leaves(candidates)
        sizes.append(len(stash := evict(blocks, buckets)))
    print(f"{capacity=} {candidates=}: mean {np.mean(sizes):.0f}, sd {np.std(sizes):.0f}, most {max(sizes)}")
    assert max(sizes) <= STASH_SLOTS
    assert np.array_equal(np.sort([*stash, *stored[stored >= 0]]), np.arange(capacity))
