"""Record pages as the rows of a server table, and the checks on what the server finds there.

A row's number is its page's place. The sealed directory pins each row three ways: the address of its page,
a hash of the whole row, and, where whole cells are read, a hash of the numbers in each of its cells. So a
forged or deleted row is rejected, and so is a cell that lacks a row. A ranking or a masked lookup can omit a
live row unnoticed.
"""

import random
from collections.abc import Collection, Iterable, Sequence
from hashlib import blake2b
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.crypto.sealing import PAGE_OVERHEAD, Kind
from veilsearch.client.errors import IntegrityError
from veilsearch.client.metrics.forms import spans
from veilsearch.client.store.paged_list import EMPTY, PAGE_ENTRIES, PagedList
from veilsearch.client.store.records import DecodedPages, Records, encode_pages, read_pages
from veilsearch.client.store.sealed_map import SealedMap
from veilsearch.client.store.snapshot import Draft, Snapshot, shuffled
from veilsearch.client.store.steps import Steps, look_up, together
from veilsearch.v1.chain import address_of
from veilsearch.v1.index_pb2 import Lookup, Row
from veilsearch.v1.limits import TAG_BYTES

SMALL_PAGES = (96, 128, 192)  # the size classes go on downwards, since a row often holds one short record
TAGS_PER_LOOKUP = 16_384
ROWS_PER_STEP = 4096
ROWS_PER_AUDIT = 32_768

_shuffle = random.SystemRandom().shuffle


class TableRoot(msgspec.Struct, frozen=True, array_like=True):
    """What a scheme keeps in its state. The default is an empty table."""

    live: tuple[int, ...] = ()  # how many rows each page of the two lists pins
    addresses: tuple[bytes, ...] = ()
    hashes: tuple[bytes, ...] = ()
    cells: bytes = b""


class NewRow(NamedTuple):
    key: bytes = b""  # packed bits or little-endian float64 values, of one length throughout a table
    tags: bytes = b""  # 16 bytes each, no two alike; the server sees their order
    size: int = 1  # how many records its page holds
    place: int | None = None  # of the row that it replaces


class RowTable:
    """Each lookup takes one round when the directory is cached. It gives places, and `read` then gives
    their records without another, since their pages came with the answer."""

    def __init__(self, snapshot: Snapshot, root: TableRoot) -> None:
        self._snapshot, self._root, self._count = snapshot, root, sum(root.live)
        self._addresses, self._hashes = PagedList(snapshot, root.addresses), PagedList(snapshot, root.hashes)

    def __len__(self) -> int:
        return self._count

    def in_cells(self, tags: Iterable[bytes], *, with_pages: bool = True) -> Steps[dict[bytes, list[int]]]:
        """Every row under each tag."""
        wanted = sorted(set(tags))  # so that their order says nothing
        if not wanted:
            return {}
        pieces = (wanted[start : start + TAGS_PER_LOOKUP] for start in range(0, len(wanted), TAGS_PER_LOOKUP))
        found: dict[bytes, list[int]] = {}
        pins, secret = self._cell_pins, self._snapshot.secret("cells")

        def check(tags: list[bytes]) -> Steps[None]:
            lookup = Lookup(cells=Lookup.Cells(tags=b"".join(tags)), limit=self._count, with_pages=with_pages)
            both: list[Steps[Any]] = [pins.get(tag.hex() for tag in tags), look_up(lookup)]
            pinned, answer = yield from together(both)
            numbers = list(answer.numbers)
            if len(answer.counts) != len(tags):
                raise _altered()
            for tag, (start, stop) in zip(tags, spans(answer.counts), strict=True):
                found[tag] = numbers[start:stop]
                if _cell_pin(secret, tag, found[tag]) != pinned.get(tag.hex()):
                    raise _altered()

        yield from together(map(check, pieces))
        return found

    def by_hamming(self, key: bytes, limit: int) -> Steps[list[int]]:
        """The rows whose keys are nearest, nearest first."""
        limit = min(limit, self._count)
        answer = yield from look_up(Lookup(hamming=Lookup.Hamming(key=key), limit=limit, with_pages=True))
        return _distinct(answer.numbers, limit, limit)

    def by_product(
        self, vector: NDArray[np.float64], limit: int, tags: bytes = b""
    ) -> Steps[tuple[list[int], int]]:
        """The rows with the smallest products, among those under any of the tags if there are some; and how
        many the server says that it ranked."""
        limit = min(limit, self._count)
        product = Lookup.Product(vector=vector.astype("<f8").tobytes(), tags=tags)
        answer = yield from look_up(Lookup(product=product, limit=limit, with_pages=True))
        return _distinct(answer.numbers, 0 if tags else limit, limit), sum(answer.counts)

    def within(
        self, key: bytes, masks: Sequence[bytes], radius: int, limit: int
    ) -> Steps[tuple[list[int], int]]:
        """Of the rows within `radius` on the bits of any mask, the nearest on the bits of them all; and how
        many the server says that there are. No other bit is sent. The caller checks that each does match."""
        limit, revealed = min(limit, self._count), 0
        for mask in masks:
            revealed |= int.from_bytes(mask)
        masked = Lookup.Masked(key=(int.from_bytes(key) & revealed).to_bytes(len(key)), radius=radius)
        masked.masks.extend(masks)
        answer = yield from look_up(Lookup(masked=masked, limit=limit, with_pages=True))
        return _distinct(answer.numbers, 0, limit), sum(answer.counts)

    def rows(self, places: Collection[int]) -> Steps[list[Row]]:
        """These rows as the server holds them, in the order of their places."""
        if not (wanted := sorted(places)):
            return []
        lookup = Lookup(numbered=Lookup.Numbered(numbers=wanted), limit=len(wanted), with_rows=True)
        both: list[Steps[Any]] = [self._hashes.get(wanted), look_up(lookup)]
        pinned, answer = yield from together(both)
        if list(map(_row_hash, answer.rows)) != pinned:
            raise _altered()
        return list(answer.rows)

    def read(self, places: Sequence[int]) -> Steps[DecodedPages]:
        """The records of these rows, a page for each in turn."""
        return (yield from read_pages(self._snapshot, (yield from self._live_addresses(places))))

    def locate(self, places: Collection[int] | None) -> Steps[dict[int, bytes]]:
        """As a scheme's `locate`."""
        wanted = range(len(self._root.live) * PAGE_ENTRIES) if places is None else list(places)
        addresses = yield from self._addresses.get(wanted)
        return {place: address for place, address in zip(wanted, addresses, strict=True) if address != EMPTY}

    def warm(self) -> Steps[None]:
        """Load all of the directory that a query needs."""
        loads: list[Steps[object]] = [self._addresses.load(), self._cell_pins.items()]
        yield from together(loads)

    def audit(self) -> Steps[None]:
        """Check that the server holds every row, unaltered."""
        loads: list[Steps[object]] = [self.warm(), self._hashes.load()]
        yield from together(loads)
        places = list((yield from self.locate(None)))
        for start in range(0, len(places), ROWS_PER_AUDIT):
            yield from self.rows(places[start : start + ROWS_PER_AUDIT])

    def write(
        self,
        draft: Draft,
        records: Records,
        rows: Sequence[NewRow],
        removed: Collection[int] = (),
        *,
        pin_cells: bool = True,
    ) -> Steps[tuple[TableRoot, list[int]]]:
        """Remove rows, and add one for each consecutive run of records. Return the root and their places.

        A draft takes one such call, since the next could not read what this one wrote. A table whose writes
        do not pin its cells cannot be read by `in_cells`.
        """
        replaced = {row.place for row in rows if row.place is not None}
        gone = sorted({*removed, *replaced})
        draft.retire((yield from self._live_addresses(gone)))
        vacant = yield from self._vacant(len(rows) - len(replaced), set(removed) - replaced)
        places = [vacant.pop() if row.place is None else row.place for row in rows]

        addresses, hashes = dict.fromkeys(gone, EMPTY), dict.fromkeys(gone, EMPTY)
        sealed = yield from _write_pages(draft, records, [row.size for row in rows])
        for place, new, address in zip(places, rows, sealed, strict=True):
            row = Row(number=place, address=address, key=new.key, tags=new.tags)
            addresses[place], hashes[place] = address, _row_hash(row)
            draft.rows.append(row)

        tags = {place: row.tags for place, row in zip(places, rows, strict=True)}
        root = TableRoot(
            self._live_after(gone, places),
            tuple((yield from self._addresses.updated(draft, addresses))),
            tuple((yield from self._hashes.updated(draft, hashes))),
            (yield from self._write_cells(draft, gone, tags)) if pin_cells else b"",
        )
        return root, places

    @property
    def _cell_pins(self) -> SealedMap:
        return SealedMap(self._snapshot, self._root.cells, Kind.INDEX)

    def _live_addresses(self, places: Sequence[int]) -> Steps[list[bytes]]:
        addresses = yield from self._addresses.get(places)
        if EMPTY in addresses:
            raise _altered()
        return addresses

    def _live_after(self, gone: list[int], new: list[int]) -> tuple[int, ...]:
        live = list(self._root.live)
        live += [0] * (max(new, default=0) // PAGE_ENTRIES + 1 - len(live))
        for place in gone:
            live[place // PAGE_ENTRIES] -= 1
        for place in new:
            live[place // PAGE_ENTRIES] += 1
        return tuple(live)

    def _vacant(self, wanted: int, freed: set[int]) -> Steps[list[int]]:
        """Numbers for new rows, shuffled, since the order of their making shows which are neighbours."""
        vacant, live = sorted(freed), self._root.live
        for page in range(len(live)):
            if len(vacant) < wanted and live[page] < PAGE_ENTRIES:
                places = range(page * PAGE_ENTRIES, (page + 1) * PAGE_ENTRIES)
                taken = yield from self.locate(places)
                vacant += [place for place in places if place not in taken]
        end = len(live) * PAGE_ENTRIES
        vacant = [*vacant[:wanted], *range(end, end + wanted - len(vacant))]
        _shuffle(vacant)
        return vacant

    def _write_cells(self, draft: Draft, gone: list[int], new: dict[int, bytes]) -> Steps[bytes]:
        """Pin again each cell that rows have left or joined. `new` has their tags, by place."""
        cells = joined = _by_tag(new)
        if self._root.cells:
            left = _by_tag({row.number: row.tags for row in (yield from self.rows(gone))})
            changed = [tag for tag in left.keys() | joined.keys() if left.get(tag) != joined.get(tag)]
            cells = {
                tag: sorted(set(members).difference(left.get(tag, ())).union(joined.get(tag, ())))
                for tag, members in (yield from self.in_cells(changed, with_pages=False)).items()
            }
        secret = self._snapshot.secret("cells")
        pins = {tag.hex(): _cell_pin(secret, tag, members) for tag, members in cells.items()}
        return (yield from self._cell_pins.updated(draft, pins))


def _write_pages(draft: Draft, records: Records, sizes: list[int]) -> Steps[list[bytes]]:
    """Write a page for each consecutive run of records, and return their addresses."""
    edges, addresses = list(accumulate(sizes, initial=0)), [EMPTY] * len(sizes)
    order = shuffled(range(len(sizes)))
    for start in range(0, len(order), ROWS_PER_STEP):
        runs = order[start : start + ROWS_PER_STEP]
        part = records[np.array([row for run in runs for row in range(edges[run], edges[run + 1])])]
        pages = encode_pages(draft.snapshot.space.form, part, [sizes[run] for run in runs])
        for run, page in zip(runs, pages, strict=True):
            addresses[run] = draft.put(Kind.RECORDS, page, _small_size(page))
        draft.progress("sealing", start + len(runs), len(order))
        yield from draft.flush()
    return addresses


def _by_tag(tags: dict[int, bytes]) -> dict[bytes, list[int]]:
    """The places under each tag, in order, from the joined tags of each place."""
    every = np.frombuffer(b"".join(tags.values()), f"V{TAG_BYTES}")
    if not len(every):
        return {}
    places = np.repeat(list(tags), [len(joined) // TAG_BYTES for joined in tags.values()])
    # Sorting by the first word is many times quicker than by all the bytes. Should two tags share it, each
    # comes in several runs.
    order = np.argsort(every.view("<u8")[::2])
    every, listed = every[order], places[order].tolist()
    starts = [0, *(np.flatnonzero(every[1:] != every[:-1]) + 1).tolist()]
    cells: dict[bytes, list[int]] = {}
    for tag, (start, stop) in zip(every[starts].tolist(), pairwise([*starts, len(listed)]), strict=True):
        cells[tag] = sorted(cells.get(tag, []) + listed[start:stop])
    return cells


def _small_size(page: bytes) -> int | None:
    for size in SMALL_PAGES:
        if len(page) + PAGE_OVERHEAD <= size:
            return size
    return None


def _row_hash(row: Row) -> bytes:
    return address_of(msgspec.msgpack.encode((row.number, row.address, row.key, row.tags)))


def _cell_pin(secret: bytes, tag: bytes, numbers: list[int]) -> int | None:
    """Keyed, so that the server cannot search for another set of rows with the same 64 bits."""
    if not numbers:
        return None
    return int.from_bytes(blake2b(tag + msgspec.msgpack.encode(numbers), key=secret, digest_size=8).digest())


def _distinct(numbers: Iterable[int], least: int, most: int) -> list[int]:
    listed = list(numbers)
    if not least <= len(listed) <= most or len(set(listed)) < len(listed):
        raise _altered()
    return listed


def _altered() -> IntegrityError:
    return IntegrityError("the server left out, altered or made up a row of its table; `compact` rebuilds it")
