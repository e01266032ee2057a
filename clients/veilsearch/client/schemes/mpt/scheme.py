"""`mpt` as a scheme: its options, and how a build or an edit finds each record's cell."""

import math
import os
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from veilsearch.client.metrics import Batch
from veilsearch.client.schemes import anchors
from veilsearch.client.schemes.anchor_scheme import AnchorOptions, AnchorScheme
from veilsearch.client.schemes.base import Places
from veilsearch.client.schemes.gap import NO_ANCHOR, with_far_objects
from veilsearch.client.schemes.mpt import buckets
from veilsearch.client.schemes.mpt.buckets import Buckets
from veilsearch.client.schemes.mpt.cells import CELL, NO_CELL, Assignment, CellDirectory, Cells, MptRoot
from veilsearch.client.schemes.mpt.search import Searcher
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import Records, Rows
from veilsearch.client.store.snapshot import Draft
from veilsearch.client.store.steps import Steps, together

MOST_ANCHORS = 1024  # unless the user asks for more: a build measures every object against each
SPOT_CHECKED = 12  # how many of a write's objects, and of the anchors, are tested for the metric axioms


class MptOptions(AnchorOptions, frozen=True):
    buckets: Literal["nearest", "equal"] = "nearest"


class Mpt(AnchorScheme[MptRoot]):
    exact = True
    server_learns = (
        "which cells are touched: repeated and nearby queries; the cells' sizes and, over time, which are"
        " adjacent"
    )
    options_type = MptOptions
    options: MptOptions
    root_type = MptRoot
    reads_cells = True
    _dissolved: Sequence[int] = ()  # the places of the cells whose anchor the next edit replaces
    _unassigned = Records.none()  # the records of those cells that stay, and need new buckets

    @property
    def directory(self) -> CellDirectory:
        return CellDirectory(self.snapshot, self.root)

    @property
    def built_on(self) -> int:
        return self.root.built_on

    def admits(self, added: Records) -> Steps[bool]:
        if self.snapshot.metric and self.snapshot.state.count:
            chosen = yield from self.load_anchors()
            self.snapshot.space.spot_check(
                np.concatenate([added.objects[:SPOT_CHECKED], chosen[:SPOT_CHECKED]])
            )
        return (yield from super().admits(added))

    def breaks_gap(self, added: Batch) -> Steps[bool]:
        """Whether an added object has no anchor far enough away. A build adds one, or refuses."""
        return bool(self.root.gap) and self._lacks_anchor(added, (yield from self._load())[0])

    def substitutes(self, chosen: Batch, rows: Rows, old: Records) -> Steps[Batch | None]:
        """Dissolve the departing anchors' buckets, and fill their rows with copies of anchors that stay.

        With no new anchor, every other object still belongs to its nearest, which searches rely on.
        """
        cells, staying = (yield from self.directory.cells()), np.delete(chosen, rows, axis=0)
        self._dissolved = np.flatnonzero(np.isin(cells["bucket"], rows) & (cells["count"] > 0)).tolist()
        members = (yield from self.table.read(self._dissolved)).records()
        self._unassigned = members[~members.among(set(old.ids))]
        if self._lacks_anchor(self._unassigned.objects, staying):
            return None
        return staying[anchors.sample(len(staying), len(rows))]

    def build(self, draft: Draft, records: Records) -> Steps[Places]:
        space, objects, equal = self.snapshot.space, records.objects, self.options.buckets == "equal"
        space.spot_check(objects)
        gap = self.gap_for(objects)
        count = self.options.anchors or min(math.ceil(8 * math.sqrt(len(objects))), MOST_ANCHORS)
        found = buckets.nearest(space, objects, anchors.draw(space, objects, count), gap)
        if not equal:
            found = buckets.maintained(space, objects, found, gap)
        if NO_ANCHOR in found.of:
            strict = self.must_be_feasible(len(objects))
            chosen = with_far_objects(space, objects, found.anchors, gap, strict=strict)
            found = buckets.nearest(space, objects, chosen, gap)
        if equal:
            found = buckets.capped(space, objects, found, gap)

        self.root = MptRoot(anchors.write(draft, found.anchors), len(objects), gap, os.urandom(8), [])
        distances = np.where(found.of == NO_ANCHOR, 0, found.distances)
        assignment = Assignment(found.of, np.full(len(records), NO_CELL), distances)
        return (yield from self.directory.write(draft, np.zeros(0, CELL), (), records, assignment))

    def edit(self, draft: Draft, removed: Places, added: Records) -> Steps[Places]:
        space, (chosen, cells) = self.snapshot.space, (yield from self._load())
        self.write_anchors(draft)
        added, dissolved = Records.join([added, self._unassigned]), list(self._dissolved)
        cells["count"][dissolved] = 0  # so that none is chosen as a target
        new = buckets.nearest(space, added.objects, chosen, self.root.gap)
        targets = _target_cells(cells, new)
        touched = sorted({*removed.values(), *targets.tolist()} - {NO_CELL, *dissolved})

        parts, assignments = [added], [Assignment(new.of, targets, new.distances)]
        for place, page in zip(touched, (yield from self.table.read(touched)).by_page(), strict=True):
            if count := len(kept := page[~page.among(removed)]):
                bucket, distances = cells["bucket"][place], np.zeros(count)
                if bucket != NO_ANCHOR:
                    distances = space.distances(kept.objects, chosen[[bucket]])[:, 0]
                parts.append(kept)
                assignments.append(Assignment(np.full(count, bucket), np.full(count, place), distances))
        assignment = Assignment(*map(np.concatenate, zip(*assignments, strict=True)))
        return (
            yield from self.directory.write(
                draft, cells, touched + dissolved, Records.join(parts), assignment
            )
        )

    def search(self, searches: Sequence[Nearest]) -> Steps[None]:
        chosen, cells = yield from self._load()
        by_nearest = self.options.buckets == "nearest" and not self.root.gap
        searcher = Searcher(self.directory, chosen, cells, by_nearest, self.options.candidates)
        yield from together(map(searcher.search, searches))

    def warm(self) -> Steps[None]:
        loads: list[Steps[object]] = [self._load(), self.table.warm()]
        yield from together(loads)

    def _lacks_anchor(self, objects: Batch, chosen: Batch) -> bool:
        gap = self.root.gap
        return bool(gap) and NO_ANCHOR in buckets.nearest(self.snapshot.space, objects, chosen, gap).of

    def _load(self) -> Steps[tuple[Batch, Cells]]:
        loads: list[Steps[Any]] = [self.load_anchors(), self.directory.cells()]
        chosen, cells = yield from together(loads)
        return chosen, cells


def _target_cells(cells: Cells, new: Buckets) -> Rows:
    """For each object, its bucket's last cell that starts below it, or else the first; NO_CELL if none."""
    targets = np.full(len(new.of), NO_CELL)
    for bucket in np.unique(new.of):
        places = np.flatnonzero((cells["bucket"] == bucket) & (cells["count"] > 0))
        if len(places):
            places, rows = places[np.argsort(cells["low"][places])], new.of == bucket
            targets[rows] = places[np.searchsorted(cells["low"][places[1:]], new.distances[rows])]
    return targets
