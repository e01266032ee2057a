"""Tells the user, once, when pruning fails on their data, as it does in many dimensions."""

import logging
from collections.abc import Sequence

from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.snapshot import Snapshot

# The advice is for plain searches of a collection that is costly to read, and that `sketch` could hold.
METRICS, FEWEST_RECORDS, LARGEST_K = ("l2", "cosine"), 5000, 100

log = logging.getLogger("veilsearch")


def advise(snapshot: Snapshot, finished: Sequence[Nearest]) -> None:
    state, hints, spec = snapshot.state, snapshot.hints, finished[0].spec
    plain = spec.where is None and spec.k is not None and spec.k <= LARGEST_K
    if not plain or state.metric not in METRICS or state.count < FEWEST_RECORDS or "advised" in hints:
        return
    queries, shares = hints.get("read", (0, 0.0))
    queries += len(finished)
    shares += sum(search.offered for search in finished) / state.count
    hints["read"] = queries, shares
    if shares > queries / 2:
        hints["advised"] = True
        log.warning(
            "exact queries read %.0f%% of this collection's %s records, because pruning fades in many"
            ' dimensions; one with scheme="sketch" reads a few dozen, for approximate answers',
            100 * shares / queries,
            f"{state.count:,}",
        )
