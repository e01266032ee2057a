"""What the client holds about every record and bucket, and the ring of pages that journals it.

Each operation replaces the oldest page of the ring. The new page holds that operation's change, and a fresh
copy of one slice of the directory. So there is a whole checkpoint on every turn of the ring, its cost is
spread evenly, and a client that was away fetches only the pages written since.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.crypto.sealing import PAGE_OVERHEAD, Kind
from veilsearch.client.engines.oblivious.layout import Shape
from veilsearch.client.engines.oblivious.tree import Integers
from veilsearch.client.schemes.oblivious import ObliviousOptions
from veilsearch.client.store.snapshot import Draft
from veilsearch.v1.limits import ADDRESS_BYTES

# A write marks records as ARRIVING or LEAVING, and its last operation settles them all, so it is atomic.
FREE, LIVE, ARRIVING, LEAVING = range(4)

SLICE_BYTES, MOST_PAGES = 64 << 10, 256
FRAMING_BYTES = 128


class JournalEntry(NamedTuple):
    """What one operation did to the directory. Replay applies the fields in this order."""

    rolled_back: bool  # whether the marks of an unfinished write were undone
    numbers: Integers  # the entries that were set
    settled: bool  # whether a write's marks were made final
    buckets: Integers  # the buckets that were rewritten


class _Page(msgspec.Struct, array_like=True):
    rolled_back: bool
    numbers: bytes
    entries: list[bytes]
    settled: bool
    buckets: bytes
    addresses: bytes
    slices: list[bytes]


class Directory:
    """Columns by record number. A free number has a leaf too: a deleted block may still lie on its path."""

    def __init__(self, shape: Shape, options: ObliviousOptions) -> None:
        size = shape.capacity
        self.status = np.zeros(size, np.uint8)
        self.leaves: NDArray[Any] = np.zeros(size, "<u4")
        self.tags = np.zeros(size, "<u4")  # a keyed hash of the id; on a collision, the stored id decides
        self.cells: NDArray[Any] = np.zeros(size, "<u2")
        self.codes = np.zeros((size, shape.code_bytes), np.uint8)
        self.metadata = np.zeros((size, options.metadata_bytes if options.filters else 0), np.uint8)
        self.addresses = np.zeros(shape.tree.buckets, f"V{ADDRESS_BYTES}")  # by bucket
        self._entries: list[NDArray[Any]] = [
            self.status,
            self.leaves,
            self.tags,
            self.cells,
            self.codes,
            self.metadata,
        ]
        total = sum(column.nbytes for column in (*self._entries, self.addresses))
        self.pages = min(-(-total // SLICE_BYTES), MOST_PAGES)
        entry_bytes = sum(column[:1].nbytes for column in self._entries)
        self.page_bytes = (
            sum(part.nbytes for part in self._slices(0))
            + (options.candidates + options.batch) * (4 + entry_bytes)
            + options.candidates * shape.tree.levels * (4 + ADDRESS_BYTES)
            + FRAMING_BYTES
            + PAGE_OVERHEAD
        )

    def settle(self) -> None:
        self._resolve(ARRIVING, LEAVING)

    def roll_back(self) -> bool:
        """Undo the marks of an unfinished write, and return whether there were any."""
        marked = bool(self.status.max() > LIVE)
        self._resolve(LEAVING, ARRIVING)
        return marked

    def write(self, draft: Draft, turn: int, change: JournalEntry) -> bytes:
        """Seal the journal page for this turn of the ring. The change must already be in the columns."""
        page = _Page(
            change.rolled_back,
            change.numbers.astype("<u4").tobytes(),
            [column[change.numbers].tobytes() for column in self._entries],
            change.settled,
            change.buckets.astype("<u4").tobytes(),
            self.addresses[change.buckets].tobytes(),
            [part.tobytes() for part in self._slices(turn)],
        )
        return draft.put(Kind.INDEX, msgspec.msgpack.encode(page), self.page_bytes)

    def replay(self, first_turn: int, plaintexts: Sequence[bytes]) -> None:
        """Apply journal pages, oldest first. Rows whose slice has not come yet are overwritten by it."""
        for turn, plaintext in enumerate(plaintexts, first_turn):
            page = msgspec.msgpack.decode(plaintext, type=_Page)
            if page.rolled_back:
                self.roll_back()
            _assign(self._entries, np.frombuffer(page.numbers, "<u4"), page.entries)
            if page.settled:
                self.settle()
            _assign([self.addresses], np.frombuffer(page.buckets, "<u4"), [page.addresses])
            _assign(self._slices(turn), slice(None), page.slices)

    def _slices(self, turn: int) -> list[NDArray[Any]]:
        columns, part = (*self._entries, self.addresses), turn % self.pages
        steps = [-(-len(column) // self.pages) for column in columns]
        return [column[part * step : (part + 1) * step] for column, step in zip(columns, steps, strict=True)]

    def _resolve(self, kept: int, dropped: int) -> None:
        self.status[self.status == kept] = LIVE
        self.status[self.status == dropped] = FREE


def _assign(columns: Sequence[NDArray[Any]], rows: Any, values: Sequence[bytes]) -> None:
    for column, data in zip(columns, values, strict=True):
        if data:
            column[rows] = np.frombuffer(data, column.dtype).reshape(-1, *column.shape[1:])
