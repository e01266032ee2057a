"""Writes records into a sketch. A build is an edit of a sketch that has a model and no blocks."""

from collections.abc import Collection, Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.crypto.sealing import PAGE_OVERHEAD, Kind, padme
from veilsearch.client.metrics.forms import Form
from veilsearch.client.schemes.sketch.layout import (
    DIRECTORY_ENTRIES,
    SLOTS,
    Block,
    Directory,
    Entry,
    Root,
)
from veilsearch.client.schemes.sketch.model import CHUNK_VALUES, Codes, Integers
from veilsearch.client.schemes.sketch.ranking import NONE, by_cell
from veilsearch.client.store.addresses import ADDRESS
from veilsearch.client.store.records import Records, RecordSource, Rows, encode_pages, read_pages
from veilsearch.client.store.snapshot import Draft, shuffled
from veilsearch.client.store.steps import Steps

# Small records share a page of up to about this length, because a page costs the server some 100 bytes.
SHARED_BYTES, MOST_SHARING = 1200, 8
SIZED_ON_RECORDS, FITTING_SHARE = 2048, 0.9
SLACK_BYTES = 16


def page_shape(form: Form, source: RecordSource) -> tuple[int, int]:
    """How many records go in a page, and one sealed length that nearly all pages will fit."""
    sample = source.sample(min(SIZED_ON_RECORDS, CHUNK_VALUES // (form.width or 1)), form)
    sharing = int(np.clip(SHARED_BYTES // sample.nbytes(form).mean(), 1, MOST_SHARING))
    page_records = 1 << sharing.bit_length() - 1
    lengths = list(map(len, encode_pages(form, sample, [page_records] * (len(sample) // page_records))))
    usual = int(np.quantile(lengths, FITTING_SHARE)) + PAGE_OVERHEAD
    return page_records, (usual // SLACK_BYTES + 2) * SLACK_BYTES


class BlockWriter:
    """A record page is never changed: it is removed whole, and whatever stays in it is added again."""

    def __init__(self, draft: Draft, root: Root, directory: Directory, code_bytes: int) -> None:
        self._draft, self._root, self._code_bytes = draft, root, code_bytes
        self._directory = Directory(directory.pages, list(directory.entries))
        self._entries, self._block_pages = self._directory.entries, SLOTS // root.page_records
        self._changed: set[int] = set()
        self._open: dict[int, Block] = {}
        self._waiting, self._waiting_cells = Records.none(), np.zeros(0, np.int64)  # for a page to fill
        self._page_cells: list[Integers] = []  # by part, as are the addresses
        self._addresses: list[NDArray[np.void]] = []
        self._sealed = 0

    def remove(self, places: Collection[int]) -> Steps[Records]:
        """Take out the record pages at these places, and return all that they held."""
        spots = {divmod(place // self._root.page_records, self._block_pages) for place in places}
        yield from self._load({number for number, _ in spots})
        addresses = []
        for number, page in spots:
            block = self._open[number]
            addresses.append(block.addresses[page].tobytes())
            block.used[page] = False
            self._entries[number] = self._entries[number]._replace(pages=self._entries[number].pages - 1)
        self._draft.retire(addresses)
        return (yield from read_pages(self._draft.snapshot, addresses)).records()

    def write_records(self, records: Records, cells: Integers, total: int) -> Steps[None]:
        """Page the next part of `total` records. A cell's pages fill in the records' order."""
        records, cells = Records.join([self._waiting, records]), np.append(self._waiting_cells, cells)
        width, order = self._root.page_records, cells.argsort(kind="stable")
        ordered = cells[order]
        ranks = np.arange(len(order)) - ordered.searchsorted(ordered)  # in the cell
        in_full_page = ranks < np.bincount(cells)[ordered] // width * width
        ready = in_full_page | (self._sealed + len(records) == total)
        self._waiting, self._waiting_cells = records[order[~ready]], ordered[~ready]

        opens_page = (within := ranks[ready] % width) == 0
        pages = np.full((opens_page.sum(), width), NONE)
        pages[opens_page.cumsum() - 1, within] = order[ready]
        self._page_cells.append(cells[pages[:, 0]].astype(np.int32))
        self._addresses.append((yield from self._seal(records, pages, total)))

    def write_blocks(self, cells: Integers, codes: Codes) -> Steps[Rows]:
        """Enter all the records that were written, and return their places."""
        width, addresses = self._root.page_records, np.concatenate(self._addresses)
        self._addresses.clear()
        pages_of = by_cell(np.concatenate(self._page_cells))
        shares = [
            share
            for cell, rows in by_cell(cells).items()
            for share in self._shares(cell, rows, pages_of[cell])
        ]
        yield from self._load(number for number, _, _ in shares if self._entries[number].codes)

        places = np.zeros(len(cells), np.intp)
        for number, rows, pages in shuffled(shares):
            block = self._open.pop(number, None) or Block.empty(width, self._code_bytes)
            free = np.flatnonzero(~block.used[:, 0])[: len(pages)]
            slots = (free[:, None] * width + np.arange(width)).ravel()[: len(rows)]
            block.used.ravel()[slots], block.codes[slots] = True, codes[rows]
            block.addresses[free], places[rows] = addresses[pages], number * SLOTS + slots
            self._write_block(number, block)
            yield from self._draft.flush()
        return places

    def finish(self, root: Root) -> None:
        """Write the directory, and this root with it."""
        for number, block in self._open.items():
            self._write_block(number, block)
        pages = list(root.directory)
        for page in sorted({number // DIRECTORY_ENTRIES for number in self._changed}):
            entries = self._entries[page * DIRECTORY_ENTRIES : (page + 1) * DIRECTORY_ENTRIES]
            self._draft.retire(pages[page : page + 1])
            pages[page : page + 1] = [self._draft.put(Kind.INDEX, msgspec.msgpack.encode(entries))]
        root = msgspec.structs.replace(root, directory=tuple(pages))
        self._draft.state.index = msgspec.msgpack.encode(root)

    def _shares(self, cell: int, rows: Integers, pages: Integers) -> Iterable[tuple[int, Integers, Integers]]:
        """Deal a cell's new rows, and their pages, to its blocks that have room, and then to new ones."""
        # Those that are open come first, since they are rewritten anyway.
        numbers = sorted(self._directory.blocks[cell], key=self._open.__contains__)
        while len(rows):
            if not numbers:
                numbers.append(len(self._entries))
                self._entries.append(Entry(cell))
            number = numbers.pop()
            if room := self._block_pages - self._entries[number].pages:
                taken = room * self._root.page_records
                yield number, rows[:taken], pages[:room]
                rows, pages = rows[taken:], pages[room:]

    def _seal(self, records: Records, pages: Integers, total: int) -> Steps[NDArray[np.void]]:
        """Write a page for each row of row numbers, and return their addresses."""
        draft, form, size = self._draft, self._draft.snapshot.space.form, self._root.page_bytes
        # In random order, or the parts of a long upload would show which pages share a cell.
        addresses, order = np.zeros(len(pages), ADDRESS), np.random.default_rng().permutation(len(pages))
        step = max(1, CHUNK_VALUES // size)
        for start in range(0, len(pages), step):
            numbers = order[start : start + step]
            used = pages[numbers] != NONE
            sealed = [
                draft.put(Kind.RECORDS, page, size if len(page) + PAGE_OVERHEAD <= size else None)
                for page in encode_pages(form, records[pages[numbers][used]], used.sum(axis=1).tolist())
            ]
            addresses[numbers] = np.frombuffer(b"".join(sealed), ADDRESS)
            self._sealed += int(used.sum())
            draft.progress("sealing", self._sealed, total)
            yield from draft.flush()
        return addresses

    def _load(self, numbers: Iterable[int]) -> Steps[None]:
        closed = [number for number in numbers if number not in self._open]
        pages = yield from self._draft.snapshot.index_plaintexts([self._entries[n].codes for n in closed])
        self._open.update(
            zip(closed, (Block.decode(page, self._root.page_records) for page in pages), strict=True)
        )

    def _write_block(self, number: int, block: Block) -> None:
        draft, old, codes = self._draft, self._entries[number], block.encode()
        draft.retire(filter(None, [old.codes]))
        self._changed.add(number)
        self._entries[number] = Entry(
            old.cell,
            len(block.slots),
            len(block.pages),
            # Its length follows only the number of records, so it can be padded finely.
            draft.put(Kind.INDEX, codes, padme(len(codes) + PAGE_OVERHEAD)) if block.used.any() else b"",
        )
