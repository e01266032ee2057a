"""The indexes of one version, without its log: the scheme's, the map of ids and the metadata index."""

from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.schemes.base import PagedScheme
from veilsearch.client.store.addresses import in_order
from veilsearch.client.store.locations import Locations, places_of
from veilsearch.client.store.metadata_index import MetadataIndex
from veilsearch.client.store.records import DecodedPages, Records, read_pages
from veilsearch.client.store.sealed_map import SealedMap
from veilsearch.client.store.steps import fetch
from veilsearch.client.store.view import View

SCAN_FIRST_PAGES, SCAN_BYTES = 64, 8 << 20


class Indexes:
    def __init__(self, view: View, scheme: PagedScheme) -> None:
        self.view, self.snapshot, self.scheme = view, view.snapshot, scheme

    @property
    def ids(self) -> SealedMap:
        return SealedMap(self.snapshot, self.snapshot.state.ids, Kind.IDS)

    @property
    def metadata(self) -> MetadataIndex:
        return MetadataIndex(self.snapshot)

    def locations(self, ids: Iterable[str]) -> Locations:
        """Missing ids are left out."""
        return self.view.run(self.ids.get(wanted)) if (wanted := list(ids)) else {}

    def at(self, locations: Locations) -> Records:
        if not locations:
            return Records.none()
        addresses = self.view.run(self.scheme.locate(set(places_of(locations).values())))
        records = self.view.run(read_pages(self.snapshot, set(addresses.values()))).records()
        return records[records.among(locations)]

    def scan(self, places: NDArray[Any] | None = None) -> Iterator[tuple[list[bytes], DecodedPages]]:
        """The record pages at these places, or all, with their addresses, a few megabytes at a time.

        They go in the order of their random addresses, since the index's order shows which are neighbours.
        """
        if not self.snapshot.state.count or (places is not None and not len(places)):
            return
        if places is None:
            addresses = in_order(self.view.run(self.scheme.record_pages()))
        else:
            addresses = in_order(set(self.view.run(self.scheme.locate(set(places.tolist()))).values()))
        start, step = 0, SCAN_FIRST_PAGES
        while batch := addresses[start : start + step].tolist():
            plaintexts = self.view.run(fetch(batch, Kind.RECORDS))
            yield batch, DecodedPages(self.snapshot.space.form, plaintexts)
            start, step = start + step, max(1, SCAN_BYTES * step // sum(map(len, plaintexts)))
