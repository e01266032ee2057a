"""Changes a few records by rewriting their leaves and the paths above them.

A page that overflows splits, and the tree grows at the root, so all leaves stay at one depth. A leaf that
deletes have left thin is dissolved into its neighbours. Each entry is made anew from what lies below it, so
bounds tighten again when records go.
"""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from veilsearch.client.metrics import Batch
from veilsearch.client.schemes.base import Places
from veilsearch.client.schemes.ehi.entries import NUMBER, Entries, numbers_of
from veilsearch.client.schemes.ehi.frontier import Frontier
from veilsearch.client.schemes.ehi.tree import Top, Tree, Visited
from veilsearch.client.schemes.ehi.writer import TreeWriter
from veilsearch.client.store.records import Records, read_pages
from veilsearch.client.store.snapshot import Draft
from veilsearch.client.store.steps import Steps, together

THIN = 1 / 4  # of a leaf's capacity
HOMES_CONSIDERED = 3
ROUTED_TOGETHER = 1024


class Editor:
    def __init__(self, draft: Draft, tree: Tree, top: Top, writer: TreeWriter) -> None:
        self._draft, self._tree, self._top, self._writer = draft, tree, top, writer
        self._leaves: dict[int, Records] = {}
        self._levels: list[dict[int, Visited]] = [{} for _ in range(tree.root.level)]
        self._was_at: Places = {}
        self._places: Places = {}

    def apply(self, removed: Places, added: Records) -> Steps[Places]:
        yield from self._load(set(removed.values()))
        homeless, thin = [added], set()
        for number, records in self._leaves.items():
            self._leaves[number] = kept = records[~records.among(removed)]
            if not len(kept) or self._writer.weights(kept).sum() < THIN:
                homeless.append(kept)
                thin.add(number)
                self._leaves[number] = Records.none()
        yield from self._insert(Records.join(homeless), thin)
        yield from self._write_upward()
        places = self._places.items()
        return {id: place for id, place in places if id in removed or self._was_at.get(id) != place}

    def _load(self, numbers: Collection[int]) -> Steps[None]:
        if not numbers:
            return
        levels, addresses = yield from self._tree.paths(numbers)
        for known, found in zip(self._levels, levels, strict=True):
            known.update(found)
            for number, page in found.items():
                self._writer.stored_parents.update(dict.fromkeys(numbers_of(page.entries.links), number))
        decoded = yield from read_pages(self._tree.snapshot, addresses.values())
        self._draft.retire(addresses.values())
        for number, records in zip(addresses, decoded.by_page(), strict=True):
            self._leaves[number] = records
            self._was_at.update(dict.fromkeys(records.ids, number))

    def _insert(self, records: Records, avoided: set[int]) -> Steps[None]:
        rows_for = defaultdict(list)
        for start in range(0, len(records), ROUTED_TOGETHER):
            rows = range(start, min(start + ROUTED_TOGETHER, len(records)))
            homes = yield from together(self._route(records.objects[row : row + 1], avoided) for row in rows)
            for row, home in zip(rows, homes, strict=True):
                rows_for[home].append(row)
            self._draft.progress("placing", rows.stop, len(records))
        yield from self._load(rows_for.keys() - self._leaves.keys())
        for number, its_rows in rows_for.items():
            self._leaves[number] = Records.join([self._leaves[number], records[np.array(its_rows)]])

    def _route(self, item: Batch, avoided: set[int]) -> Steps[int]:
        """A record goes where a search for it would look first."""
        homes = numbers_of(
            (yield from Frontier(self._tree, self._top, item).take_promising(1, HOMES_CONSIDERED))
        )
        return next((number for number in homes if number not in avoided), homes[0])

    def _write_upward(self) -> Steps[None]:
        replacements: dict[int, list[Entries]] = {}
        for number, records in self._leaves.items():
            replacements[number] = []
            if len(records):
                entries, places = self._writer.rewrite_leaf(number, records)
                replacements[number].append(entries)
                self._places.update(zip(records.ids, places.tolist(), strict=True))
            self._draft.progress("sealing", len(replacements), len(self._leaves))
        for level in self._levels[:-1]:
            merged = {number: self._merge(page, replacements) for number, page in level.items()}
            replacements = {
                number: [self._writer.inner(children, number)] if len(children) else []
                for number, children in merged.items()
            }
        [root] = self._levels[-1].values()
        yield from self._writer.finish(self._merge(root, replacements))

    def _merge(self, page: Visited, replacements: dict[int, list[Entries]]) -> Entries:
        self._draft.retire([page.address])
        changed = [number for number in numbers_of(page.entries.links) if number in replacements]
        self._writer.parents.update((str(number), None) for number in changed if not replacements[number])
        kept = page.entries[~np.isin(page.entries.links[:, NUMBER], changed)]
        return Entries.join([kept, *(part for number in changed for part in replacements[number])])
