"""`brute`: every query downloads every record, so queries show nothing and any distance will do."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.schemes.base import Options, PagedScheme, Places
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import DecodedPages, Records, RecordSource, Rows, read_pages, write_pages
from veilsearch.client.store.snapshot import Draft, shuffled
from veilsearch.client.store.steps import Steps, fetch

PAGE_BYTES = 60 << 10  # of records; with its overhead, a full page just fits the 64 KiB size class
DIRECTORY_ENTRIES = 1024
PAGES_PER_BATCH = 64


class Entry(NamedTuple):
    address: bytes  # empty for a place that is free
    used_bytes: int


FREE = Entry(b"", 0)
_decode_directory = msgspec.msgpack.Decoder(list[Entry]).decode


class Brute(PagedScheme):
    """The state lists directory pages, which list an entry for each place in turn."""

    exact = True
    server_learns = "nothing from queries; which pages writes and gets touch"
    _downloaded: list[bytes] | None = None  # a query by id finds its object here, and then searches them

    @classmethod
    def check_metric(cls, metric: str, options: Options) -> None:
        pass

    def build_from(self, draft: Draft, source: RecordSource) -> Steps[Rows]:
        entries, places, done = list[Entry](), np.empty(source.count, np.intp), 0
        for part in source.parts():
            rows_at, first = _fill([], part.nbytes(self.snapshot.space.form).tolist()), len(entries)
            entries += [FREE] * len(rows_at)
            for place, rows in shuffled([(first + n, np.array(rows)) for n, rows in rows_at.items()]):
                entries[place], places[done + rows] = self._write_page(draft, part[rows]), place
                yield from draft.flush()
            draft.progress("sealing", done := done + len(part), source.count)
        draft.state.index = msgspec.msgpack.encode([])
        self._write_directory(draft, entries, range(len(entries)))
        return places

    def edit(self, draft: Draft, removed: Places, added: Records) -> Steps[Places]:
        form, entries = self.snapshot.space.form, (yield from self._entries())
        rows_at = _fill(
            [entry.used_bytes for entry in entries], added.nbytes(form).tolist() if len(added) else []
        )
        entries += [FREE] * (max(rows_at, default=0) + 1 - len(entries))
        touched = sorted(rows_at.keys() | removed.values())

        stored = [place for place in touched if entries[place].address]
        decoded = yield from read_pages(self.snapshot, [entries[place].address for place in stored])
        kept = {
            place: page[~page.among(removed)] for place, page in zip(stored, decoded.by_page(), strict=True)
        }
        draft.retire(entries[place].address for place in stored)
        for done, place in enumerate(shuffled(touched), 1):
            page = Records.join(
                [kept.get(place, Records.none()), added[np.array(rows_at.get(place, []), np.intp)]]
            )
            entries[place] = self._write_page(draft, page) if len(page) else FREE
            draft.progress("sealing", done, len(touched))
            yield from draft.flush()

        self._write_directory(draft, entries, touched)
        return {added.ids[row]: place for place, rows in rows_at.items() for row in rows}

    def search(self, searches: Sequence[Nearest]) -> Steps[None]:
        pages = yield from self._download()
        for start in range(0, len(pages), PAGES_PER_BATCH):
            decoded = DecodedPages(self.snapshot.space.form, pages[start : start + PAGES_PER_BATCH])
            for search in searches:
                search.offer(decoded)

    def searched_whole(self) -> Steps[list[bytes]]:
        return self._download()

    def locate(self, places: Collection[int] | None) -> Steps[dict[int, bytes]]:
        entries = yield from self._entries()
        wanted = range(len(entries)) if places is None else places
        return {place: entries[place].address for place in wanted if entries[place].address}

    def warm(self) -> Steps[None]:
        yield from self._entries()

    def _download(self) -> Steps[list[bytes]]:
        if self._downloaded is None:
            self._downloaded = yield from fetch((yield from self.locate(None)).values(), Kind.RECORDS)
        return self._downloaded

    def _directory(self) -> list[bytes]:
        return msgspec.msgpack.decode(self.snapshot.state.index, type=list[bytes])

    def _entries(self) -> Steps[list[Entry]]:
        pages = yield from self.snapshot.index_pages(self._directory(), _decode_directory)
        return [entry for page in pages for entry in page]

    def _write_page(self, draft: Draft, records: Records) -> Entry:
        [address] = write_pages(draft, records, [len(records)])
        return Entry(address, int(records.nbytes(self.snapshot.space.form).sum()))

    def _write_directory(self, draft: Draft, entries: list[Entry], changed: Iterable[int]) -> None:
        directory = self._directory()
        for number in sorted({place // DIRECTORY_ENTRIES for place in changed}):
            part = entries[number * DIRECTORY_ENTRIES : (number + 1) * DIRECTORY_ENTRIES]
            draft.retire(directory[number : number + 1])
            directory[number : number + 1] = [draft.put(Kind.INDEX, msgspec.msgpack.encode(part))]
        draft.state.index = msgspec.msgpack.encode(directory)


def _fill(used_bytes: list[int], sizes: list[int]) -> dict[int, list[int]]:
    """Give each new record a place: the emptiest pages first, then new ones."""
    roomy = sorted(range(len(used_bytes)), key=used_bytes.__getitem__, reverse=True)
    rows_at: dict[int, list[int]] = defaultdict(list)
    place, used, unopened = -1, PAGE_BYTES, len(used_bytes)
    for row, size in enumerate(sizes):
        if used + size > PAGE_BYTES:
            if roomy and (not used_bytes[roomy[-1]] or used_bytes[roomy[-1]] + size <= PAGE_BYTES):
                place = roomy.pop()
                used = used_bytes[place]
            else:
                place, used, unopened = unopened, 0, unopened + 1
        rows_at[place].append(row)
        used += size
    return rows_at
