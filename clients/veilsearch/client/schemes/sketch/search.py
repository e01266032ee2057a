"""A search: rank the codes of the records that pass the filter, then fetch the best and measure them."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.schemes.sketch.calibration import K, cheapest
from veilsearch.client.schemes.sketch.filtering import passing
from veilsearch.client.schemes.sketch.layout import Root
from veilsearch.client.schemes.sketch.loaded import LoadedCodes
from veilsearch.client.store.records import DecodedPages
from veilsearch.client.store.snapshot import Snapshot
from veilsearch.client.store.steps import Steps

RADIUS_GROWTH = 4


def search(
    snapshot: Snapshot, root: Root, searches: Sequence[Nearest], recall: float
) -> Steps[list[Nearest]]:
    """Return the searches that no shortlist can serve, which have been offered nothing."""
    loaded, eligible = yield from LoadedCodes.load(snapshot, root)
    spec, form, growth = searches[0].spec, snapshot.space.form, snapshot.state.count / root.trained_on
    if (measured := cheapest(loaded.plans, recall)) is None:
        return list(searches)
    if spec.where:
        eligible = yield from passing(snapshot, loaded, eligible, spec)

    # With only a radius, k grows until the shortlist reaches past it.
    k = spec.k or RADIUS_GROWTH * K
    unfinished: dict[Nearest, set[bytes]] = {nearest: set() for nearest in searches}  # with the pages read
    while unfinished and eligible.total:
        plan = measured.scaled(k, growth)
        plan = plan._replace(shortlist=plan.shortlist + (spec.excluded is not None))
        points = loaded.model.points(np.concatenate([nearest.query for nearest in unfinished]))
        if (shortlists := (yield from loaded.shortlists(snapshot, eligible, points, plan))) is None:
            for nearest in unfinished:
                nearest.best = []
            return list(unfinished)
        unread = [set(listed) - read for listed, read in zip(shortlists, unfinished.values(), strict=True)]
        pages = yield dict.fromkeys(chain.from_iterable(unread), Kind.RECORDS)
        for (nearest, read), addresses in zip(unfinished.items(), unread, strict=True):
            nearest.offer(DecodedPages(form, map(pages.__getitem__, addresses)))
            read |= addresses
        if spec.k or plan.shortlist >= eligible.total:
            break
        unfinished = {nearest: read for nearest, read in unfinished.items() if len(nearest.best) >= k}
        k *= RADIUS_GROWTH
    return []
