"""`get(limit=, after=)`: records in order of id.

The map of ids is in hash order, so a client reads all of it once and keeps it sorted. Each page of results
then costs only its own records.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.engines.paged.indexes import Indexes
from veilsearch.client.engines.reader import first_by_id
from veilsearch.client.inputs.filters import Filter
from veilsearch.client.store.locations import ROW_SHIFT
from veilsearch.client.store.log import Log
from veilsearch.client.store.metadata_index import Matches
from veilsearch.client.store.records import Records

FEW_RECORDS = 256  # so few are read and sorted instead
LOOKED_AT, GROWTH, MOST_READ = 1 << 16, 4, 1 << 14  # ids at a time; and for records that fail the filter


class _SortedIds(NamedTuple):
    root: bytes  # of the map
    ids: list[str]
    locations: NDArray[np.int64]


def page(
    indexes: Indexes, log: Log, matches: Matches | None, where: Filter | None, after: str | None, limit: int
) -> Records:
    _, ids, locations = _sorted_ids(indexes)
    parts, step = [], limit
    start, found = 0 if after is None else bisect_right(ids, after), 0
    while found < limit and start < len(ids):
        looked_at = locations[start : start + LOOKED_AT]
        passing = matches.verdicts[looked_at >> ROW_SHIFT] if matches else np.ones(len(looked_at))
        taken = (start + np.flatnonzero(passing)[:step]).tolist()
        start = taken[-1] + 1 if len(taken) == step else start + len(looked_at)
        wanted = {ids[n]: int(locations[n]) for n in taken if ids[n] not in log.changes}
        parts.append(indexes.at(wanted).passing(where))
        found += len(parts[-1])
        step = min(GROWTH * step, max(limit, MOST_READ)) if len(parts[-1]) < len(wanted) else limit - found
    return first_by_id([*parts, log.records.passing(where)], after, limit)


def _sorted_ids(indexes: Indexes) -> _SortedIds:
    hints, root = indexes.snapshot.hints, indexes.snapshot.state.ids
    known: _SortedIds | None = hints.get("sorted ids")
    if known is None or known.root != root:
        locations = indexes.view.run(indexes.ids.items())
        ids = sorted(locations)
        known = hints["sorted ids"] = _SortedIds(
            root, ids, np.fromiter(map(locations.__getitem__, ids), np.int64)
        )
    return known
