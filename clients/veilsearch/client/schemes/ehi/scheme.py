"""`ehi` as a scheme: its options, and which of its parts does what."""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.schemes.base import Options, PagedScheme, Places
from veilsearch.client.schemes.copies import orphaned
from veilsearch.client.schemes.ehi import search
from veilsearch.client.schemes.ehi.advice import advise
from veilsearch.client.schemes.ehi.editor import Editor
from veilsearch.client.schemes.ehi.tree import Root, Tree
from veilsearch.client.schemes.ehi.writer import TreeWriter
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import Records, RecordSource, Rows
from veilsearch.client.store.snapshot import Draft
from veilsearch.client.store.steps import Steps, together

PIVOT_BYTES = 4 << 20
SAMPLED = 256  # records, for a build's pivots and its check of the metric
SETTLED_RECORDS = 512  # pivots drawn from this many records are kept however the collection grows
SPOT_CHECKED = 8  # of an edit's objects, and of the anchors


class EhiOptions(Options, frozen=True):
    nodes_per_round: Annotated[int, msgspec.Meta(ge=1)] | Literal["auto"] = "auto"
    pivots: Annotated[int, msgspec.Meta(ge=0, le=256)] = 32
    leaf_size: Annotated[int, msgspec.Meta(ge=2, le=4096)] | None = None


class Ehi(PagedScheme):
    exact = True
    server_learns = (
        "which pages are touched: repeated and nearby queries and, over time, which pages are neighbours"
    )
    options_type = EhiOptions
    query_options = frozenset({"nodes_per_round"})
    options: EhiOptions

    def wants_rebuild(self, changed: int) -> bool:
        if super().wants_rebuild(changed):
            return True
        built_on = Tree(self.snapshot).root.built_on
        return built_on < SETTLED_RECORDS and self.snapshot.state.count >= 2 * built_on

    def forget(self, old: Records, new: Records) -> Steps[bool]:
        """An edit draws its pages' anchors afresh, but a pivot goes only with a build.

        Every inner page holds distances to it, which would locate it. On average that costs a delete the
        building of as many records as there are pivots.
        """
        top = yield from Tree(self.snapshot).top()
        return not len((yield from orphaned(self, top.pivots, old, new)))

    def admits(self, added: Records) -> Steps[bool]:
        if self.snapshot.metric and self.snapshot.state.count:
            top = yield from Tree(self.snapshot).top()
            known = [top.pivots[:SPOT_CHECKED]] if len(top.pivots) else []
            self.snapshot.space.spot_check(
                np.concatenate([added.objects[:SPOT_CHECKED], top.entries.anchors[:SPOT_CHECKED], *known])
            )
        return True

    def build_from(self, draft: Draft, source: RecordSource) -> Steps[Rows]:
        tree = Tree(self.snapshot)
        tree.root, form = Root(built_on=source.count), tree.space.form
        sample = source.sample(SAMPLED, form).objects
        tree.space.spot_check(sample)
        # Choosing pivots cleverly saves about a tenth of the bytes, and costs many calls to the metric.
        pivots = sample[: self.options.pivots]
        if len(pivots):
            pivots = pivots[np.cumsum(form.nbytes(pivots)) <= PIVOT_BYTES]
            tree.root.pivots = draft.put(Kind.INDEX, form.pack(pivots, [len(pivots)])[0])
        return (yield from TreeWriter(draft, tree, pivots, self.options.leaf_size).load(source))

    def edit(self, draft: Draft, removed: Places, added: Records) -> Steps[Places]:
        tree = Tree(self.snapshot)
        top = yield from tree.top()
        writer = TreeWriter(draft, tree, top.pivots, self.options.leaf_size)
        return (yield from Editor(draft, tree, top, writer).apply(removed, added))

    def search(self, searches: Sequence[Nearest]) -> Steps[None]:
        tree, nodes = Tree(self.snapshot), self.options.nodes_per_round
        top = yield from tree.top()
        if nodes == "auto":
            yield from together(search.planned(tree, top, nearest, len(searches)) for nearest in searches)
        else:
            yield from together(search.best_first(tree, top, nearest, nodes) for nearest in searches)
        advise(self.snapshot, searches)

    def locate(self, places: Collection[int] | None) -> Steps[dict[int, bytes]]:
        tree = Tree(self.snapshot)
        if places is None:
            return (yield from tree.all_leaves())
        return (yield from tree.paths(places))[1]

    def warm(self) -> Steps[None]:
        tree = Tree(self.snapshot)
        yield from tree.top()
        loads: list[Steps[object]] = [tree.warm(), tree.parents.items()]
        yield from together(loads)
