"""Writes the metadata index, and reads it back whole for `verify`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.store import columns
from veilsearch.client.store.columns import ABSENT, LONG, LONGEST_VALUE_BYTES
from veilsearch.client.store.metadata_index import (
    FREE,
    GROUP_ROWS,
    LONGEST_KEY,
    MOST_KEYS,
    PLACE,
    Root,
    decode_places,
)
from veilsearch.client.store.snapshot import Draft, Snapshot
from veilsearch.client.store.steps import Steps

Cells = dict[str, bytes]  # a row's, by key
_decode_cells = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class MetadataEditor:
    """Changes rows, and writes only the pages that differ for it. A build is an edit of an empty index."""

    def __init__(self, snapshot: Snapshot, root: Root) -> None:
        self._snapshot = snapshot
        keys = {key: list(pages) for key, pages in root.keys.items()}
        self._root = Root(list(root.places), list(root.free), keys, root.overflowed)
        self._places: dict[int, NDArray[np.uint32]] = {}  # by group, for those that are open
        self._cells: dict[tuple[str, int], dict[int, bytes]] = defaultdict(dict)  # new, by key, group and row

    def open(self, rows: NDArray[Any]) -> Steps[None]:
        groups = list(set((rows // GROUP_ROWS).tolist()) - self._places.keys())
        pages = yield from self._snapshot.index_pages([self._root.places[n] for n in groups], decode_places)
        self._places.update(zip(groups, map(np.copy, pages), strict=True))

    def place(self, rows: NDArray[Any], places: NDArray[Any]) -> None:
        """Set the places of rows that are open. FREE takes a row out of use."""
        groups, within = np.divmod(rows, GROUP_ROWS)
        for group in np.unique(groups).tolist():
            self._places[group][within[groups == group]] = places[groups == group]

    def allot(self, places: NDArray[Any]) -> Steps[NDArray[np.int64]]:
        """Give a row to each of some new records: first in the groups that are open, then in the emptiest."""
        rows, root = [np.zeros(0, np.int64)], self._root
        wanted, free = len(places), {n: count for n, count in enumerate(root.free) if count}
        chosen = list(self._places)
        room = sum(int((self._places[n] == FREE).sum()) for n in chosen)
        for n in sorted(free.keys() - self._places.keys(), key=free.__getitem__, reverse=True):
            if room < wanted:
                chosen.append(n)
                room += free[n]
        yield from self.open(np.array(chosen, np.int64) * GROUP_ROWS)
        while wanted:
            if not chosen:
                chosen.append(len(root.places))
                self._places[len(root.places)] = np.full(GROUP_ROWS, FREE, PLACE)
                root.places.append(b"")
                root.free.append(GROUP_ROWS)
            group = chosen.pop(0)
            within = np.flatnonzero(self._places[group] == FREE)[:wanted]
            self._places[group][within] = places[len(places) - wanted :][: len(within)]
            rows.append(group * GROUP_ROWS + within)
            wanted -= len(within)
        return np.concatenate(rows)

    def describe(self, changes: Iterable[tuple[int, bytes, bytes]]) -> None:
        """Each change is a row, the metadata that it had and the metadata that it has."""
        changed = [(row, _cells(old), _cells(new)) for row, old, new in changes if old != new]
        keys = self._root.keys
        for key, _ in Counter(key for _, _, new in changed for key in new if key not in keys).most_common():
            self._root.overflowed |= len(keys) == MOST_KEYS or len(key) > LONGEST_KEY
            if len(keys) < MOST_KEYS and len(key) <= LONGEST_KEY:
                keys[key] = []
        for row, old, new in changed:
            group, within = divmod(row, GROUP_ROWS)
            for key, cell in (dict.fromkeys(old, ABSENT) | new if old else new).items():
                if key in keys and cell != old.get(key):
                    self._cells[key, group][within] = cell

    def write(self, draft: Draft, *, only_full: bool = False) -> Steps[None]:
        """Write the open groups. A build writes those that are full as it goes, and then the rest."""
        root = self._root
        groups = {n for n, places in self._places.items() if not only_full or FREE not in places}
        edits = {(key, n): self._cells.pop((key, n)) for key, n in list(self._cells) if n in groups}
        for key, n in edits:
            root.keys[key] += [b""] * (n + 1 - len(root.keys[key]))
        stored = [address for key, n in edits if (address := root.keys[key][n])]
        pages = dict(zip(stored, (yield from self._snapshot.index_plaintexts(stored)), strict=True))
        draft.retire(stored)
        for (key, n), changed in edits.items():
            cells = _padded(pages.get(root.keys[key][n]))
            for within, cell in changed.items():
                cells[within] = cell
            while cells and not cells[-1]:
                cells.pop()
            root.keys[key][n] = draft.put(Kind.INDEX, columns.encode(cells)) if cells else b""
        for n in groups:
            places = self._places.pop(n)
            [old] = (
                (yield from self._snapshot.index_pages([root.places[n]], decode_places))
                if root.places[n]
                else [None]
            )
            if old is None or (old != places).any():
                draft.retire(filter(None, [root.places[n]]))
                used = np.flatnonzero(places != FREE)
                root.places[n] = draft.put(Kind.INDEX, places[: used.max(initial=-1) + 1].tobytes())
                root.free[n] = GROUP_ROWS - len(used)
        if not only_full:
            root.keys = {key: pages for key, pages in root.keys.items() if any(pages) or root.overflowed}
            draft.state.metadata = draft.put(Kind.INDEX, msgspec.msgpack.encode(root))

    def stored_rows(self) -> Steps[Iterator[tuple[int, int, Cells]]]:
        """For `verify`: each row that is in use, with its place and its cells."""
        root, pages = self._root, {key: self._root.pages(key) for key in self._root.keys}
        addresses = [*root.places, *(address for groups in pages.values() for address in groups.values())]
        opened = dict(zip(addresses, (yield from self._snapshot.index_plaintexts(addresses)), strict=True))

        def rows() -> Iterator[tuple[int, int, Cells]]:
            for n, address in enumerate(root.places):
                cells = {key: _padded(opened[groups[n]]) for key, groups in pages.items() if n in groups}
                for within, place in enumerate(decode_places(opened[address]).tolist()):
                    if place != FREE:
                        yield (
                            n * GROUP_ROWS + within,
                            place,
                            {k: c[within] for k, c in cells.items() if c[within]},
                        )

        return rows()

    def indexed(self, metadata: bytes) -> Cells:
        """The cells that a record with this metadata should have."""
        return {
            key: cell
            for key, cell in _cells(metadata).items()
            if key in self._root.keys or not self._root.overflowed
        }


def _cells(metadata: bytes) -> Cells:
    cells = _decode_cells(metadata) if metadata else {}
    return {key: LONG if len(value) > LONGEST_VALUE_BYTES else bytes(value) for key, value in cells.items()}


def _padded(page: bytes | None) -> list[bytes]:
    cells = columns.cells_of(page) if page else []
    return cells + [ABSENT] * (GROUP_ROWS - len(cells))
