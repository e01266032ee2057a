"""A search: rank the codes of the records that pass the filter, then fetch the best and measure them."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.schemes.sketch.calibration import K, cheapest
from veilsearch.client.schemes.sketch.filtering import passing
from veilsearch.client.schemes.sketch.layout import Root
from veilsearch.client.schemes.sketch.loaded import LoadedCodes
from veilsearch.client.store.metadata_index import MetadataIndex
from veilsearch.client.store.records import DecodedPages
from veilsearch.client.store.snapshot import Snapshot
from veilsearch.client.store.steps import Steps, together

GROWTH = 4


def search(
    snapshot: Snapshot, root: Root, searches: Sequence[Nearest], recall: float
) -> Steps[list[Nearest]]:
    """Return the searches that no shortlist can serve, which have been offered nothing."""
    spec, form, growth = searches[0].spec, snapshot.space.form, snapshot.state.count / root.trained_on
    if spec.where:
        loads: list[Steps[Any]] = [
            LoadedCodes.load(snapshot, root),
            MetadataIndex(snapshot).matching(spec.where),
        ]
        (loaded, eligible), matches = yield from together(loads)
        eligible = passing(eligible, matches) if matches else eligible
    else:
        (loaded, eligible), matches = (yield from LoadedCodes.load(snapshot, root)), None
    if (measured := cheapest(loaded.plans, recall)) is None:
        return list(searches)
    in_doubt = spec.where is not None and not (matches and matches.exact)
    shadowed = searches[0].log.shadowed_places if root.by_slot else np.zeros(0, np.int64)

    # With only a radius, k grows until the shortlist reaches past it. If records of the shortlist may fail
    # the filter, k grows until there are enough hits, and then once more for the sake of their recall.
    k = spec.k or GROWTH * K
    unfinished: dict[Nearest, set[bytes]] = {nearest: set() for nearest in searches}  # with the pages read
    while unfinished and eligible.total:
        plan = measured.scaled(k, growth)
        plan = plan._replace(shortlist=plan.shortlist + (spec.excluded is not None))
        points = loaded.model.points(np.concatenate([nearest.query for nearest in unfinished]))
        if (shortlists := (yield from loaded.shortlists(snapshot, eligible, points, plan, shadowed))) is None:
            for nearest in unfinished:
                nearest.best = []
            return list(unfinished)
        unread = [set(listed) - read for listed, read in zip(shortlists, unfinished.values(), strict=True)]
        pages = yield dict.fromkeys(chain.from_iterable(unread), Kind.RECORDS)
        were_full = {nearest for nearest in unfinished if nearest.full}
        for (nearest, read), addresses in zip(unfinished.items(), unread, strict=True):
            nearest.offer(DecodedPages(form, map(pages.__getitem__, addresses)))
            read |= addresses
        if (spec.k and not in_doubt) or plan.shortlist >= eligible.total:
            break
        unfinished = {
            nearest: read
            for nearest, read in unfinished.items()
            if (nearest not in were_full if in_doubt else len(nearest.best) >= k)
        }
        k *= GROWTH
    return []
