"""The entries that one search has seen and not yet followed, each with a lower bound on its distance."""

import math

import numpy as np

from veilsearch.client.metrics import Batch
from veilsearch.client.schemes.ehi.entries import COUNT, LEVEL, LINK_WORDS, WORD, Entries, Links, addresses_of
from veilsearch.client.schemes.ehi.tree import Top, Tree
from veilsearch.client.store.records import Rows
from veilsearch.client.store.steps import Steps

# To find promising leaves, open at least this many pages a level, holding this many times the records wanted.
BEAM_PAGES = 4
BEAM_RECORDS = 4


class Frontier:
    def __init__(self, tree: Tree, top: Top, query: Batch, limit: float = math.inf) -> None:
        self._tree, self._space, self._query, self._limit = tree, tree.space, query, limit
        coordinates, slack = tree.coordinates(query, top.pivots)[0], tree.space.relative_slack
        self._ring_offsets = np.concatenate([coordinates * (1 + slack), coordinates * (slack - 1)])
        self.links: Links = np.empty((0, LINK_WORDS), WORD)
        self.bounds = self.to_anchors = np.empty(0)
        self.add([top.entries])

    def __len__(self) -> int:
        return len(self.links)

    def add(self, pages: list[Entries]) -> None:
        if not pages:
            return
        entries, shrink = Entries.join(pages), 1 - self._space.relative_slack
        by_rings = (entries.rings - self._ring_offsets).max(axis=1, initial=0.0)
        # The rings go first because they are cheap, and spare the metric the anchors that they rule out.
        rows = np.flatnonzero(by_rings * shrink <= self._limit)
        if not len(rows):
            return
        to_anchors = self._space.distances(self._query, entries.anchors[rows])[0]
        bounds = np.maximum(by_rings[rows], to_anchors * shrink - entries.radii[rows]) * shrink
        self.links = np.concatenate([self.links, entries.links[rows]])
        self.bounds = np.concatenate([self.bounds, bounds])
        self.to_anchors = np.concatenate([self.to_anchors, to_anchors])
        self.prune(self._limit)

    def prune(self, limit: float) -> None:
        """Drop what lies strictly beyond the limit, now and as more is added."""
        self._limit = limit
        if limit < math.inf:
            self._keep(np.flatnonzero(self.bounds <= limit))

    def take(self, rows: Rows) -> Links:
        if not len(rows):
            return self.links[:0]
        taken, remaining = self.links[rows], np.ones(len(self), bool)
        remaining[rows] = False
        self._keep(np.flatnonzero(remaining))
        return taken

    def at(self, level: int) -> Rows:
        return np.flatnonzero(self.links[:, LEVEL] == level)

    def expand(self, rows: Rows) -> Steps[None]:
        """Replace inner entries with their children."""
        if len(rows):
            self.add((yield from self._tree.pages(addresses_of(self.take(rows)))))

    def inner_levels(self) -> range:
        return range(self._tree.root.level - 1, 0, -1)

    def cached(self, rows: Rows) -> Rows:
        """Those of these inner entries that can be expanded without a round."""
        return np.compress(list(map(self._tree.is_cached, addresses_of(self.links[rows]))), rows)

    def inner_within(self, reach: float, above: int = 0) -> Rows:
        return np.flatnonzero((self.links[:, LEVEL] > above) & (self.bounds <= reach))

    def expand_cached(self, reach: float) -> Steps[bool]:
        """Expand what lies within reach and costs no round. Return whether other inner entries lie there."""
        while len(rows := self.inner_within(reach)) and len(free := self.cached(rows)):
            yield from self.expand(free)
        return bool(len(rows))

    def to_anchor(self, rank: int) -> float:
        """The distance to the rank-th nearest anchor, or to the furthest if there are fewer.

        Anchors are copies of distinct records, so for k = rank this is at least γ unless some are
        filtered out. That makes it fit to plan with, and never to prune with.
        """
        position = min(rank, len(self)) - 1
        return float(np.partition(self.to_anchors, position)[position]) if len(self) else 0.0

    def promising(self, level: int, records: int, leaves: int = 1) -> Rows:
        """The entries likeliest to lead to that many near records, best first."""
        entries, records = (BEAM_PAGES, BEAM_RECORDS * records) if level else (leaves, records)
        rows = self.at(level)
        # Many bounds are 0, so by themselves they cannot tell the home of the query from a wide neighbour.
        rows = rows[np.argsort(self.bounds[rows] + self.to_anchors[rows])]
        enough = int(np.searchsorted(np.cumsum(self.links[rows, COUNT]), records)) + 1
        return rows[: max(enough, entries)]

    def take_promising(self, records: int, leaves: int = 1) -> Steps[Links]:
        """The leaves likeliest to hold near records, best first: enough to hold that many records."""
        for level in self.inner_levels():
            yield from self.expand(self.promising(level, records))
        return self.take(self.promising(0, records, leaves))

    def take_all(self) -> Steps[Links]:
        """Every leaf within the limit."""
        for level in self.inner_levels():
            yield from self.expand(self.at(level))
        return self.take(np.arange(len(self)))

    def _keep(self, rows: Rows) -> None:
        self.links = self.links.take(rows, axis=0)  # several times faster than indexing
        self.bounds, self.to_anchors = self.bounds[rows], self.to_anchors[rows]
