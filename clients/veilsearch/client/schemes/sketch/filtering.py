"""Which records pass a filter, from the metadata pages.

Every block's page is read whatever the filter, so which pages are read says nothing about it.
"""

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.inputs.filters import Filter
from veilsearch.client.schemes.sketch.layout import SLOTS, Entry, decode_documents
from veilsearch.client.schemes.sketch.loaded import Eligible, LoadedCodes
from veilsearch.client.store.snapshot import Snapshot
from veilsearch.client.store.steps import Steps

FILTERS_KEPT = 32


def passing(
    snapshot: Snapshot, loaded: LoadedCodes, everything: Eligible, spec: QuerySpec
) -> Steps[Eligible]:
    assert spec.where
    directory, known = everything.directory, loaded.filtered.get(spec.where)
    if known and known.directory.pages == directory.pages:
        return known
    bits = yield from _verdicts(snapshot, directory.entries, spec.where, known)
    # In a block without metadata, free slots pass or fail with the rest.
    counts = np.minimum(np.bitwise_count(bits).sum(axis=1, dtype=int), [e.records for e in directory.entries])
    total = int(counts.sum())
    # Matches that crowd into a few cells may lie far from the query, where the order of the cells says
    # little. So no cell counts for more than its share, and as many are probed as if they were spread evenly.
    shares = -(-everything.sizes * total // everything.total)
    eligible = Eligible(
        directory, np.minimum(directory.per_cell(counts, len(shares)), shares), total, bits.ravel()
    )
    # A new dict, since other threads may be reading the old one.
    loaded.filtered = dict([*loaded.filtered.items(), (spec.where, eligible)][-FILTERS_KEPT:])
    return eligible


def _verdicts(
    snapshot: Snapshot, entries: list[Entry], where: Filter, known: Eligible | None
) -> Steps[NDArray[np.uint8]]:
    """By block, a bit for each slot. `known`, the same filter in another version, spares most blocks."""
    passes = where.matcher()
    bits = np.full((len(entries), SLOTS // 8), 0xFF * passes(b""), np.uint8)
    unread = {number: entry.metadata for number, entry in enumerate(entries) if entry.metadata}
    if known and known.bits is not None:
        same = [n for n, entry in enumerate(known.directory.entries) if unread.get(n) == entry.metadata]
        bits[same] = known.bits.reshape(-1, SLOTS // 8)[same]
        for number in same:
            del unread[number]
    pages = yield from snapshot.index_plaintexts(list(unread.values()))
    for number, page in zip(unread, pages, strict=True):
        verdicts = [metadata is not None and passes(metadata) for metadata in decode_documents(page)]
        bits[number] = np.packbits(verdicts, bitorder="little")
    return bits
