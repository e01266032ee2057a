"""Reading one version of a collection, in whichever scheme: by id, by scan and by distance."""

from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any, cast

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.engines.reader import Found, Reader
from veilsearch.client.errors import IntegrityError
from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.inputs.filters import Filter
from veilsearch.client.metrics import Batch
from veilsearch.client.results import Verified
from veilsearch.client.schemes import scheme_class
from veilsearch.client.schemes.base import PagedScheme, Places
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.payload_file import open_payloads
from veilsearch.client.store.records import DecodedPages, Records, read_pages
from veilsearch.client.store.sealed_map import SealedMap
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.store.steps import fetch
from veilsearch.client.store.view import Transaction, View

SCAN_FIRST_PAGES, SCAN_BYTES = 64, 8 << 20
SEARCHES_IN_LOCKSTEP = 1024  # each holds its own frontier, so a longer batch goes in turns


class PagedReader(Reader):
    scheme: PagedScheme

    def __init__(self, view: View, overrides: Mapping[str, Any] | None = None) -> None:
        super().__init__(view)
        self.scheme = cast(PagedScheme, scheme_class(self.state.scheme)(self.snapshot, overrides))

    @property
    def id_map(self) -> SealedMap:
        return SealedMap(self.snapshot, self.state.ids, Kind.IDS)

    def places(self, ids: Iterable[str]) -> Places:
        return self.view.run(self.id_map.get(ids))

    def at(self, places: Places) -> Records:
        if not places:
            return Records.none()
        addresses = self.view.run(self.scheme.locate(set(places.values())))
        records = self.view.run(read_pages(self.snapshot, addresses.values())).records()
        return records[records.among(places)]

    def get(self, ids: Iterable[str]) -> Records:
        # A write shows the server which records it changes, so for a write a scan would hide nothing.
        if not self.scheme.anonymous or isinstance(self.view, Transaction):
            return self.at(self.places(ids))
        wanted = set(ids)  # a record's page, or its leaf in the map of ids, would give it away
        return Records.join(part[part.among(wanted)] for part in self.select(None, None))

    def as_query(self, id: str, spec: QuerySpec) -> Batch:
        if not self.state.count or not (pages := self.view.run(self.scheme.searched_whole())):
            return self.get([id]).objects
        parts = (DecodedPages(self.snapshot.space.form, [page]).records() for page in pages)
        return Records.join(part[part.among({id})] for part in parts).objects

    def scan(self) -> Iterator[tuple[list[int], DecodedPages]]:
        """Every record page with its place, a few megabytes at a time.

        They go in the order of their random addresses, since the index's order shows which are neighbours.
        """
        addresses = self.view.run(self.scheme.locate(None)) if self.state.count else {}
        pages = sorted(addresses.items(), key=itemgetter(1))
        start, step = 0, SCAN_FIRST_PAGES
        while batch := dict(pages[start : start + step]):
            plaintexts = self.view.run(fetch(batch.values(), Kind.RECORDS))
            yield list(batch), DecodedPages(self.snapshot.space.form, plaintexts)
            start, step = start + step, max(1, SCAN_BYTES * step // sum(map(len, plaintexts)))

    def select(self, ids: list[str] | None, where: Filter | None) -> Iterator[Records]:
        for records in (decoded.records() for _, decoded in self.scan()) if ids is None else [self.get(ids)]:
            yield records.passing(where)

    def count(self, where: Filter) -> int:
        return sum(map(len, self.select(None, where)))

    def search(self, queries: Batch, spec: QuerySpec) -> list[Found]:
        found: list[Found] = []
        for start in range(0, len(queries) if self.state.count else 0, SEARCHES_IN_LOCKSTEP):
            rows = range(start, min(start + SEARCHES_IN_LOCKSTEP, len(queries)))
            searches = [Nearest(self.snapshot.space, queries[row : row + 1], spec) for row in rows]
            self.view.run(self.scheme.search(searches))
            found += [Found(search.best, search.offered) for search in searches]
        return found or [Found([], 0) for _ in queries]

    def warm(self) -> None:
        if self.state.count:
            self.view.run(self.scheme.warm())
            self.view.run(self.id_map.load_branches())

    def verify(self, progress: Progress) -> Verified:
        pages = self.view.audit()
        view, records, payloads = self.view, 0, list[bytes]()
        if self.state.count:
            view.run(self.scheme.warm())
            view.run(self.scheme.audit())
        unseen = view.run(self.id_map.items())
        for places, decoded in self.scan():
            for place, page in zip(places, decoded.by_page(), strict=True):
                if any(unseen.pop(id, None) != place for id in page.ids):
                    raise _inconsistent()
                # A reader key made without payloads checks everything else.
                payloads += filter(None, page.payloads if view.epoch.secrets.payload else ())
            records += len(decoded)
            progress("verifying", records, self.state.count)
        if unseen or records != self.state.count:
            raise _inconsistent()
        for done, (_, file) in enumerate(open_payloads(view, payloads), 1):
            file.check_whole()
            progress("verifying payloads", done, len(payloads))
        return Verified(records, len(pages), len(payloads))


def _inconsistent() -> IntegrityError:
    return IntegrityError("the map of ids disagrees with the records; `compact` rebuilds it")
