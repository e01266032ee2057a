"""The two ways to spend rounds on a search. Both end only when no leaf within γ is unread."""

from collections import deque
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.metrics import Matrix
from veilsearch.client.schemes.ehi.entries import LEVEL, NUMBER, Links, addresses_of
from veilsearch.client.schemes.ehi.frontier import Frontier
from veilsearch.client.schemes.ehi.tree import Top, Tree
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.metadata_index import MetadataIndex
from veilsearch.client.store.records import DecodedPages, Rows, read_pages
from veilsearch.client.store.steps import Steps, fetch, together

FIRST_RECORDS, RECORDS_PER_HIT = 48, 4  # the size of a lean first round, which only has to find a good γ
FIRST_LEAVES, GROWTH = 12, 4
FEW_MATCHES = 256
SHALLOW_LEVELS = 2  # a cold client can afford to descend this many inner levels twice
REMEMBERED_SEARCHES = 64
ASSUMED_SHARES = (0.6, 0.7, 0.8, 0.9, 1.0)
ASSUMED_LEAF_BYTES = 4096
LEAF_OVERHEAD_BYTES, LEAF_OPENING_S = 100, 5e-6  # its address, seal and padding; checking and decrypting it
ROUND_WORK_S = 2e-4  # what another round costs a search in the client's own work


@dataclass
class _Experience:
    """What earlier searches of one kind found: γ as a share of the distance to the k-th nearest anchor."""

    shares: deque[float] = field(default_factory=lambda: deque(ASSUMED_SHARES, REMEMBERED_SEARCHES))
    leaf_bytes: float = ASSUMED_LEAF_BYTES

    def forecasts(self, to_anchor: float) -> Matrix:
        """Equally likely values of γ, ascending. The whole distance is always one: it is the safe choice."""
        shares: Matrix = np.array(sorted([*self.shares, 1.0]))
        return shares * to_anchor


def planned(tree: Tree, top: Top, nearest: Nearest, sharing: int) -> Steps[None]:
    """A few promising leaves give γ, and one more round takes every leaf that survives it.

    On a long link the first round takes the leaves that would probably survive instead. `sharing` is
    how many searches share the rounds.
    """
    frontier, spec = Frontier(tree, top, nearest.query, nearest.bound), nearest.spec
    if (k := spec.k) is None:
        return (yield from _finish(tree, frontier, nearest))
    prices, records = tree.snapshot.times.prices(), FIRST_RECORDS + RECORDS_PER_HIT * k
    if prices is None and tree.root.level <= SHALLOW_LEVELS:
        yield from _read(tree, frontier, nearest, (yield from frontier.take_promising(records)))
        return (yield from _finish(tree, frontier, nearest))

    kind = "ehi", k.bit_length(), spec.where is None, spec.excluded is None
    experience = tree.snapshot.hints.get(kind) or tree.snapshot.hints.setdefault(kind, _Experience())
    yield from _descend(frontier, records, k)
    to_anchor = frontier.to_anchor(k)
    forecasts = experience.forecasts(to_anchor)
    closed = yield from frontier.expand_cached(forecasts[-1])
    if prices:
        leaf_s = (experience.leaf_bytes + LEAF_OVERHEAD_BYTES) * prices.byte_s + LEAF_OPENING_S
        rows = _worth_fetching(frontier, forecasts, (prices.round_s / sharing + ROUND_WORK_S) / leaf_s)
    else:
        rows = frontier.promising(0, records)
    bounds = frontier.bounds[rows]
    fetching = fetch(addresses_of(frontier.take(rows)), Kind.RECORDS)
    if closed:  # opening them now keeps a cold client's next round its last
        both: list[Steps[Any]] = [fetching, frontier.expand(frontier.inner_within(forecasts[-1]))]
        pages, _ = yield from together(both)
    else:
        pages = yield from fetching

    # The metric may be costly, so it sees only those of the later leaves that the first ones leave in doubt.
    nearest.offer(DecodedPages(tree.space.form, pages[:FIRST_LEAVES]))
    if needed := list(compress(pages[FIRST_LEAVES:], bounds[FIRST_LEAVES:] <= nearest.bound)):
        nearest.offer(DecodedPages(tree.space.form, needed))
    frontier.prune(nearest.bound)
    yield from _finish(tree, frontier, nearest)
    if to_anchor and nearest.full:
        experience.shares.append(nearest.bound / to_anchor)
    if pages:
        experience.leaf_bytes = sum(map(len, pages)) / len(pages)


def _descend(frontier: Frontier, records: int, k: int) -> Steps[None]:
    """Reach the promising leaves. Each step also opens the higher pages that γ may not rule out."""
    for step, level in enumerate(frontier.inner_levels()):
        rows = frontier.promising(level, records)
        if step:
            rows = np.concatenate([rows, frontier.inner_within(frontier.to_anchor(k), above=level)])
        yield from frontier.expand(rows)


def _worth_fetching(frontier: Frontier, forecasts: Matrix, leaves_per_round: float) -> Rows:
    """The leaves, least bound first, that make the expected time least if a round costs that many leaves.

    With m fetched now and n within γ, the search pays for max(m, n) leaves, and for a round if n > m.
    """
    rows = frontier.at(0)
    bounds = frontier.bounds[rows]
    order = bounds.argsort()
    needs = bounds[order].searchsorted(forecasts, "right")
    # Choosing the i-th need covers the first i forecasts, each of which would have cost its need and a round.
    costs = needs * np.arange(1, len(needs) + 1) - (needs + leaves_per_round).cumsum()
    return rows[order[: max(1, needs[costs.argmin()])]]


def _finish(tree: Tree, frontier: Frontier, nearest: Nearest) -> Steps[None]:
    k, where = nearest.spec.k, nearest.spec.where
    if where and k and not nearest.full and len(frontier):
        # Few records nearby pass the filter, so the metadata index may know of few enough to read them all.
        matches = yield from MetadataIndex(tree.snapshot).matching(where)
        if matches and len(matches.places) <= FEW_MATCHES + RECORDS_PER_HIT * k:
            leaves = yield from frontier.take_all()
            return (
                yield from _read(tree, frontier, nearest, leaves[np.isin(leaves[:, NUMBER], matches.places)])
            )
    while k is not None and not nearest.full and len(frontier):
        # A filter has let too few through, so read as many more as its rate calls for.
        growth = max(GROWTH, 2 * k // len(nearest.best) if nearest.best else 16)
        leaves = yield from frontier.take_promising(max(nearest.offered, k) * growth)
        yield from _read(tree, frontier, nearest, leaves)
    if len(frontier):
        yield from _read(tree, frontier, nearest, (yield from frontier.take_all()))


def best_first(tree: Tree, top: Top, nearest: Nearest, nodes_per_round: int) -> Steps[None]:
    """The paper's algorithm: each round fetches the λ pages with the least bounds. Cached pages are free."""
    frontier = Frontier(tree, top, nearest.query, nearest.bound)
    while len(frontier):
        rows = np.lexsort((frontier.to_anchors, frontier.bounds))[:nodes_per_round]
        if len(free := frontier.cached(rows[frontier.links[rows, LEVEL] > 0])):
            yield from frontier.expand(free)
            continue
        links = frontier.take(rows)
        inner = links[:, LEVEL] > 0
        yield from together(
            [_read(tree, frontier, nearest, links[~inner]), _open(tree, frontier, links[inner])]
        )


def _read(tree: Tree, frontier: Frontier, nearest: Nearest, leaves: Links) -> Steps[None]:
    if len(leaves):
        nearest.offer((yield from read_pages(tree.snapshot, addresses_of(leaves))))
        frontier.prune(nearest.bound)


def _open(tree: Tree, frontier: Frontier, inner: Links) -> Steps[None]:
    frontier.add((yield from tree.pages(addresses_of(inner))))
