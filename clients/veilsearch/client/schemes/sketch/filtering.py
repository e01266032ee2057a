"""Which of a sketch's labels pass a filter, from what the metadata index says of it."""

import numpy as np

from veilsearch.client.schemes.sketch.layout import SLOTS
from veilsearch.client.schemes.sketch.loaded import Eligible
from veilsearch.client.store.metadata_index import Matches


def passing(everything: Eligible, matches: Matches) -> Eligible:
    directory, known = everything.directory, matches.derived.get("sketch")
    if isinstance(known, Eligible):
        return known
    allowed, total = np.zeros(len(directory.entries) * SLOTS, bool), len(matches.places)
    allowed[matches.places] = True
    bits = np.packbits(allowed, bitorder="little")
    counts = np.bitwise_count(bits.view(np.uint64)).reshape(len(directory.entries), -1).sum(axis=1)
    # Matches that crowd into a few cells may lie far from the query, where the order of the cells says
    # little. So no cell counts for more than its share, and as many are probed as if they were spread evenly.
    shares = -(-everything.sizes * total // everything.total)
    eligible = Eligible(directory, np.minimum(directory.per_cell(counts, len(shares)), shares), total, bits)
    matches.derived["sketch"] = eligible
    return eligible
