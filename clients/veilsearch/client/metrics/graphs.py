"""Labelled, undirected graphs, and a metric that stands in for their edit distance, which is NP-hard.

A node's *star* is its label and the multiset of its (edge label, neighbour's label) pairs. Two stars are
apart by 1 if their labels differ, plus the fewest pairs to add, remove or change. Two graphs are apart by
the cheapest matching of their stars, where an unmatched star costs 1 and its number of pairs.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs import frames
from veilsearch.client.inputs.limits import MAX_GRAPH_NODES
from veilsearch.client.metrics.forms import Batch, Packable, boxed, tokens
from veilsearch.client.metrics.space import Matrix

STARS_AT_ONCE = 2048  # of the first batch, which bounds the table of costs


class Graph(NamedTuple):
    """An object of the metric "graph": a label for each node, and edges (u, v) or (u, v, label).

    Edges are undirected, and u and v are positions in `nodes`.
    """

    nodes: list[Any]
    edges: list[tuple[Any, ...]]


# The label, and the pairs, each numbered among its equals so that a set can stand for the multiset.
Star = tuple[Any, frozenset[tuple[Any, Any, int]]]


@dataclass
class _StoredGraph:
    nodes: list[Any]
    edges: list[list[Any]]

    @cached_property
    def stars(self) -> list[Star]:
        pairs: list[Counter[tuple[Any, Any]]] = [Counter() for _ in self.nodes]
        for u, v, *label in self.edges:
            for here, there in {(u, v), (v, u)}:
                pairs[here][label[0] if label else None, self.nodes[there]] += 1
        return [
            (node, frozenset((*pair, n) for pair, count in around.items() for n in range(count)))
            for node, around in zip(self.nodes, pairs, strict=True)
        ]


class Graphs(Packable):
    def checked(self, item: Any, label: str) -> list[Any]:
        try:
            nodes, edges = (frames.plain(part, label) for part in frames.plain(item, label))
            nodes, edges = tokens(nodes, label), [tokens(edge, label) for edge in edges]
        except (TypeError, ValueError):
            raise InvalidInput(f"{label} is not a graph; pass Graph(node labels, edges)") from None
        if len(nodes) > MAX_GRAPH_NODES:
            raise InvalidInput(
                f"{label} has {len(nodes):,} nodes, and at most {MAX_GRAPH_NODES:,} are allowed"
            )
        for edge in edges:
            if len(edge) not in (2, 3) or not all(
                isinstance(n, Integral) and 0 <= int(n) < len(nodes) for n in edge[:2]
            ):
                raise InvalidInput(
                    f"{label} has an edge that is not (u, v) or (u, v, label), with nodes from 0"
                )
        if len({(frozenset(edge[:2]), *edge[2:]) for edge in edges}) < len(edges):
            raise InvalidInput(f"{label} has an edge twice; edges are undirected, so give each once")
        return [nodes, edges]

    def batch_of(self, plain: Iterable[Any]) -> Batch:
        return boxed(_StoredGraph(*graph) for graph in plain)

    def plain(self, batch: Batch) -> list[Any]:
        return [[graph.nodes, graph.edges] for graph in batch]

    def export(self, item: _StoredGraph) -> Graph:
        return Graph(list(item.nodes), list(map(tuple, item.edges)))


class _Stars:
    """The distinct stars of a batch, and which of them each graph has."""

    def __init__(self, batch: Batch, labels: dict[Any, int], pairs: dict[Any, int]) -> None:
        distinct: dict[Star, int] = {}
        self.of_graph = [
            np.array([distinct.setdefault(s, len(distinct)) for s in g.stars], int) for g in batch
        ]
        self.labels = np.array([labels.setdefault(label, len(labels)) for label, _ in distinct], int)
        self.sizes = np.array([len(around) for _, around in distinct], int)
        self.totals = np.array([len(stars) + self.sizes[stars].sum() for stars in self.of_graph], float)
        self._pairs = [pairs.setdefault(pair, len(pairs)) for _, around in distinct for pair in around]

    def incidence(self, width: int) -> Any:
        from scipy.sparse import csr_array

        starts = np.concatenate([[0], np.cumsum(self.sizes)])
        return csr_array((np.ones(len(self._pairs)), self._pairs, starts), (len(self.sizes), width))


def distances(a: Batch, b: Batch) -> Matrix:
    from scipy.optimize import linear_sum_assignment  # slow to import, and only this metric needs it

    if len(a) < len(b):
        return distances(b, a).T
    result = np.empty((len(a), len(b)))
    step = max(1, STARS_AT_ONCE // max((len(graph.nodes) + 1 for graph in a), default=1))
    labels: dict[Any, int] = {}
    pairs: dict[Any, int] = {}
    theirs = _Stars(b, labels, pairs)
    for start in range(0, len(a), step):
        ours = _Stars(a[start : start + step], labels, pairs)
        shared = (ours.incidence(len(pairs)) @ theirs.incidence(len(pairs)).T).toarray()
        # What matching two stars saves against leaving both unmatched. It is always positive, so the best
        # matching is the largest one, and the smaller graph needs no padding.
        savings = (
            1 + (ours.labels[:, None] == theirs.labels) + np.minimum.outer(ours.sizes, theirs.sizes) + shared
        )
        for row, stars in enumerate(ours.of_graph):
            its_savings = savings[stars]
            for column, other in enumerate(theirs.of_graph):
                table = its_savings[:, other]
                saved = table[linear_sum_assignment(table, maximize=True)].sum()
                result[start + row, column] = ours.totals[row] + theirs.totals[column] - saved
    return result
