"""Turns records into leaves and entries into inner pages, splitting whatever does not fit one page.

A bulk load and an edit differ only in what they hand to it.
"""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.metrics import Batch, Matrix
from veilsearch.client.metrics.forms import spans
from veilsearch.client.schemes.ehi import entries as encoding
from veilsearch.client.schemes.ehi.entries import COUNT, LEVEL, Entries, Links, make_links, numbers_of
from veilsearch.client.schemes.ehi.partition import LANDMARKS, partition
from veilsearch.client.schemes.ehi.regions import Measured, regions
from veilsearch.client.schemes.ehi.tree import Tree
from veilsearch.client.store.records import Records, RecordSource, Rows, write_pages
from veilsearch.client.store.snapshot import Draft
from veilsearch.client.store.spool import PageSpool
from veilsearch.client.store.steps import Steps

# Small leaves prune well, but each costs an entry, so a leaf of tiny records holds more of them.
LEAF_RECORDS, TINY_LEAF_RECORDS, TINY_LEAF_BYTES, LEAF_BYTES = 16, 32, 768, 64 << 10
PAGE_ENTRIES, PAGE_BYTES = 32, 1 << 20
# A wide root saves a cold client a level, and so two rounds.
ROOT_ENTRIES, ROOT_BYTES = 512, 8 << 20
VALUES_PER_BATCH = 1 << 19


class TreeWriter:
    def __init__(self, draft: Draft, tree: Tree, pivots: Batch, leaf_size: int | None) -> None:
        self._draft, self._tree, self._root, self._space = draft, tree, tree.root, tree.space
        self._pivots, self._leaf_size = pivots, leaf_size
        self.parents: dict[str, int | None] = {}
        self.stored_parents: dict[int, int] = {}  # those known to be in the map already

    def weights(self, records: Records) -> Matrix:
        """The share of a leaf that each record takes."""
        sizes = records.nbytes(self._space.form)
        by_count = np.clip(sizes / TINY_LEAF_BYTES, 1 / TINY_LEAF_RECORDS, 1 / LEAF_RECORDS)
        by_bytes = np.minimum(sizes / LEAF_BYTES, 1 / 2)
        return np.maximum(1 / self._leaf_size if self._leaf_size else by_count, by_bytes)

    def load(self, source: RecordSource) -> Steps[Rows]:
        """Write a whole tree, region by region, and return the records' places."""
        places, written, done = np.empty(source.count, np.intp), [], 0
        pages = PageSpool(self._draft)  # or the order of the uploads would show the regions
        for region in regions(self._space, self._measured(source), source.count, self._draft.scratch):
            entries, places[region.rows] = self._leaves(region.records, region.coordinates, None)
            # The entries of all the leaves would take more memory than everything else together.
            written.append(entries if len(region) == source.count else self.inner(entries))
            pages.hold()
            self._draft.progress("sealing", done := done + len(region), source.count)
        yield from pages.release()
        yield from self.finish(Entries.join(written))
        return places

    def rewrite_leaf(self, number: int, records: Records) -> tuple[Entries, Rows]:
        """Write one or more records, and give their places. If they take several leaves, one has `number`."""
        return self._leaves(records, self._tree.coordinates(records.objects, self._pivots), number)

    def inner(self, children: Entries, number: int | None = None) -> Entries:
        """Write one or more entries as pages of the level above them."""
        by_bytes = np.minimum(self._space.form.nbytes(children.anchors) / PAGE_BYTES, 1 / 4)
        groups = self._partition(children.anchors, children.centres(), np.maximum(1 / PAGE_ENTRIES, by_bytes))
        numbers = self._numbers(groups, number)
        addresses = [self._page(children[group], n) for group, n in zip(groups, numbers, strict=True)]
        counts = np.array([children.links[group, COUNT].sum() for group in groups])
        links = make_links(addresses, numbers, counts, int(children.links[0, LEVEL]) + 1)
        return self._summarise(links, children[np.concatenate(groups)], [len(group) for group in groups])

    def finish(self, children: Entries) -> Steps[None]:
        """Write the root over these entries, adding a level or removing one as their number calls for."""
        root = self._root
        while len(children) > ROOT_ENTRIES or self._space.form.nbytes(children.anchors).sum() > ROOT_BYTES:
            children = self.inner(children)
        level = int(children.links[0, LEVEL])
        if len(children) == 1 and level > 0:
            [root.address], [root.number] = encoding.addresses_of(children.links), numbers_of(children.links)
            root.level, self.parents[str(root.number)] = level, None
        else:
            root.address, root.level = self._page(children, root.number), level + 1
        root.parents = yield from self._tree.parents.updated(self._draft, self.parents)
        self._draft.state.index = msgspec.msgpack.encode(root)

    def _measured(self, source: RecordSource) -> Iterator[Measured]:
        done = 0
        for part in source.parts():
            order, step = np.random.default_rng().permutation(len(part)), self._batch_rows(part)
            for start in range(0, len(part), step):
                batch = part[rows := order[start : start + step]]
                yield Measured(batch, done + rows, self._tree.coordinates(batch.objects, self._pivots))
                self._draft.progress("measuring", done + start + len(rows), source.count)
            done += len(part)

    def _leaves(self, records: Records, coordinates: Matrix, number: int | None) -> tuple[Entries, Rows]:
        groups = self._partition(records.objects, coordinates, self.weights(records))
        written, numbers, places = [], self._numbers(groups, number), np.empty(len(records), np.intp)
        step = max(1, self._batch_rows(records) * len(groups) // len(records))
        for start in range(0, len(groups), step):
            batch, its_numbers = groups[start : start + step], numbers[start : start + step]
            rows, sizes = np.concatenate(batch), [len(group) for group in batch]
            part, places[rows] = records[rows], np.repeat(its_numbers, sizes)
            links = make_links(write_pages(self._draft, part, sizes), its_numbers, np.array(sizes), 0)
            # A record is an entry with no radius, whose rings are its own distances.
            rings = np.hstack([coordinates[rows], -coordinates[rows]])
            written.append(
                self._summarise(links, Entries(links, part.objects, np.zeros(len(rows)), rings), sizes)
            )
        return Entries.join(written), places

    def _batch_rows(self, records: Records) -> int:
        return max(1, VALUES_PER_BATCH // max(records.objects[:1].size, len(self._pivots), LANDMARKS))

    def _page(self, children: Entries, number: int) -> bytes:
        moved = (child for child in numbers_of(children.links) if self.stored_parents.get(child) != number)
        self.parents.update(dict.fromkeys(map(str, moved), number))
        return self._draft.put(Kind.INDEX, encoding.encode(self._space.form, children))

    def _partition(self, objects: Batch, points: Matrix, weights: Matrix) -> list[Rows]:
        if not len(self._pivots) and weights.sum() > 1:
            landmarks = np.random.default_rng().permutation(len(objects))[:LANDMARKS]
            points = self._space.distances(objects, objects[landmarks])
        return partition(points, weights)

    def _numbers(self, groups: Sequence[Rows], inherited: int | None) -> list[int]:
        first = self._root.next_number
        self._root.next_number += len(groups) - (inherited is not None)
        numbers = list(range(first, self._root.next_number))
        if inherited is not None:
            numbers.insert(int(np.argmax([len(group) for group in groups])), inherited)
        return numbers

    def _summarise(self, links: Links, members: Entries, sizes: Sequence[int]) -> Entries:
        """An entry for each run of members. Its anchor is the member nearest to the middle of its rings."""
        runs = list(spans(sizes))
        rings = np.minimum.reduceat(members.rings, [start for start, _ in runs])
        reach = (members.rings - np.repeat(rings, sizes, axis=0)).max(axis=1, initial=0.0)
        anchors, radii = [], []
        for start, stop in runs:
            objects, own_radii = members.anchors[start:stop], members.radii[start:stop]
            middle = int(reach[start:stop].argmin())
            candidates = slice(middle, middle + 1) if len(self._pivots) else slice(0, None)
            extents = (self._space.distances(objects[candidates], objects) + own_radii).max(axis=1)
            anchors.append(start + candidates.start + int(extents.argmin()))
            radii.append(extents.min())
        # A sum of rounded distances could fall short of a true one.
        slack = self._space.relative_slack if members.radii.any() else 0.0
        return Entries(links, members.anchors[anchors], np.array(radii) * (1 + slack), rings)
