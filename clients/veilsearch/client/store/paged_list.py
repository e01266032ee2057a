"""A copy-on-write list of 16-byte entries, in inner pages. An entry that is all zeros is empty."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.store.snapshot import Draft, Snapshot
from veilsearch.client.store.steps import Steps

ENTRY_BYTES = 16
PAGE_ENTRIES = 1020  # with its overhead, a full page just fits the 16 KiB size class
EMPTY = bytes(ENTRY_BYTES)


class _Page(bytes):
    @property
    def nbytes(self) -> int:
        """What the cache counts it as."""
        return len(self)


class PagedList:
    def __init__(self, snapshot: Snapshot, pages: Sequence[bytes]) -> None:
        self._snapshot, self.pages = snapshot, pages

    def load(self, numbers: Iterable[int] | None = None) -> Steps[dict[int, bytes]]:
        """These pages, or all. One past the end is left out."""
        stored = range(len(self.pages))
        wanted = stored if numbers is None else [number for number in numbers if number in stored]
        pages = yield from self._snapshot.index_pages([self.pages[number] for number in wanted], _Page)
        return dict(zip(wanted, pages, strict=True))

    def get(self, positions: Sequence[int]) -> Steps[list[bytes]]:
        pages = yield from self.load({position // PAGE_ENTRIES for position in positions})
        entries = []
        for position in positions:
            number, start = divmod(position * ENTRY_BYTES, PAGE_ENTRIES * ENTRY_BYTES)
            entries.append(pages.get(number, b"")[start : start + ENTRY_BYTES] or EMPTY)
        return entries

    def updated(self, draft: Draft, changes: Mapping[int, bytes]) -> Steps[list[bytes]]:
        """Write the list with these changes, which leave no whole page unwritten, and return its pages."""
        groups: dict[int, list[int]] = defaultdict(list)
        for position in changes:
            groups[position // PAGE_ENTRIES].append(position)
        old, addresses = (yield from self.load(groups)), list(self.pages)
        for number, positions in sorted(groups.items()):
            size = (max(positions) % PAGE_ENTRIES + 1) * ENTRY_BYTES
            page = bytearray(old.get(number, b"").ljust(size, b"\0"))
            for position in positions:
                start = position % PAGE_ENTRIES * ENTRY_BYTES
                page[start : start + ENTRY_BYTES] = changes[position]
            draft.retire(addresses[number : number + 1])
            addresses[number : number + 1] = [draft.put(Kind.INDEX, bytes(page))]
        return addresses
