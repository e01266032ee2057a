"""Anchors: copies of a few stored objects, by whose distances `mpt` and `fdh` describe all the others."""

from collections.abc import Iterator

import numpy as np

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.metrics import Batch, Matrix, Space
from veilsearch.client.store.records import Rows
from veilsearch.client.store.snapshot import Draft, Snapshot
from veilsearch.client.store.steps import Steps

ANCHOR_BYTES = 8 << 20  # in all, so large objects get fewer anchors than were asked for
DISTANCES_PER_BLOCK = 1 << 19


def sample(population: int, size: int) -> Rows:
    """From the system's random source, since the choice of anchors is a secret."""
    return np.random.default_rng().choice(population, min(size, population), replace=False)


def draw(space: Space, objects: Batch, count: int) -> Batch:
    """Up to `count` different objects, at random."""
    drawn = objects[sample(len(objects), count)]
    for pool in (drawn, objects[sample(len(objects), 8 * count)]):
        fitting = int(np.searchsorted(np.cumsum(space.form.nbytes(pool)), 8 * ANCHOR_BYTES))
        rows = {packed: row for row, packed in enumerate(space.form.pack(pool[:fitting], [1] * fitting))}
        drawn = pool[list(rows.values())[:count]]
        if len(drawn) == count:
            break
    return drawn[np.cumsum(space.form.nbytes(drawn)) <= ANCHOR_BYTES]


def write(draft: Draft, anchors: Batch) -> bytes:
    return draft.put(Kind.INDEX, draft.snapshot.space.form.pack(anchors, [len(anchors)])[0])


def load(snapshot: Snapshot, address: bytes) -> Steps[Batch]:
    [anchors] = yield from snapshot.index_pages([address], lambda page: snapshot.space.form.unpack([page]))
    return anchors


def in_blocks(space: Space, objects: Batch, anchors: Batch) -> Iterator[tuple[slice, Matrix]]:
    """The distances from each object to each anchor, some rows at a time, which bounds the memory."""
    step = max(1, DISTANCES_PER_BLOCK // len(anchors))
    for start in range(0, len(objects), step):
        rows = slice(start, start + step)
        yield rows, space.distances(objects[rows], anchors)


def neighbours(space: Space, objects: Batch, probes: Rows, count: int) -> tuple[Rows, Matrix]:
    """For each probe, a row with its `count` nearest other objects in order, and one with their distances."""
    found, distances = np.empty((len(probes), 0), np.intp), np.empty((len(probes), 0))
    for rows, block in in_blocks(space, objects, objects[probes]):
        others = np.arange(rows.start, rows.start + len(block))
        found = np.hstack([found, np.tile(others, (len(probes), 1))])
        distances = np.hstack([distances, np.where(others == probes[:, None], np.inf, block.T)])
        if found.shape[1] > count:
            kept = np.argpartition(distances, count)[:, :count]
            found, distances = np.take_along_axis(found, kept, 1), np.take_along_axis(distances, kept, 1)
    order = np.argsort(distances)
    return np.take_along_axis(found, order, 1), np.take_along_axis(distances, order, 1)
