"""Reading one version of a collection, in whichever scheme: by id, by scan and by distance."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from veilsearch.client import documents, frames
from veilsearch.client.filters import Filter
from veilsearch.client.metrics import Batch, Label, infer_layout, open_space
from veilsearch.client.results import Hit, Record
from veilsearch.client.schemes import scheme_class
from veilsearch.client.schemes.base import Places
from veilsearch.client.schemes.nearest import Goal, Nearest
from veilsearch.client.sealing import Kind
from veilsearch.client.store.payloads import Reference
from veilsearch.client.store.records import Records, Shelf, Stored, read_pages
from veilsearch.client.store.sealed_map import SealedMap
from veilsearch.client.store.session import View
from veilsearch.client.store.steps import fetch

SCAN_FIRST_PAGES, SCAN_BYTES = 64, 8 << 20
SEARCHES_IN_LOCKSTEP = 1024  # each holds its own frontier, so a longer batch goes in turns


class Reader:
    def __init__(self, view: View, options: Mapping[str, Any] | None = None) -> None:
        self.view, self.snapshot, self.state = view, view.snapshot, view.snapshot.state
        self.scheme = scheme_class(self.state.scheme)(self.snapshot, options)
        self.examined: list[int] = []  # by each search so far

    @property
    def id_map(self) -> SealedMap:
        return SealedMap(self.snapshot, self.state.ids, Kind.IDS)

    def prepare(self, objects: Sequence[Any], label: Label) -> Batch:
        """Check one or more objects against the collection or, if it has never held one, each other."""
        objects = frames.aligned(objects, self.state.columns)
        if self.state.layout:
            return self.snapshot.space.form.prepare(objects, label)
        layout = infer_layout(self.state.metric, objects, label)
        return open_space(self.state.metric, layout).form.prepare(objects, label)

    def places(self, ids: Iterable[str]) -> Places:
        return self.view.run(self.id_map.get(ids))

    def at(self, places: Places) -> Records:
        if not places:
            return Records.none()
        addresses = self.view.run(self.scheme.locate(set(places.values())))
        records = self.view.run(read_pages(self.snapshot, addresses.values())).records()
        return records[records.among(places)]

    def get(self, ids: Iterable[str]) -> Records:
        if not self.scheme.anonymous:
            return self.at(self.places(ids))
        wanted = set(ids)  # a record's page, or its leaf in the map of ids, would give it away
        return Records.join(part[part.among(wanted)] for part in self.select(None, None))

    def as_query(self, id: str) -> Batch:
        """A record's object as a batch of one, or of none. It shows the server no more than a search does."""
        if not self.state.count or not (pages := self.view.run(self.scheme.searched_whole())):
            return self.get([id]).objects
        parts = (Shelf(self.snapshot.space.form, [page]).records() for page in pages)
        return Records.join(part[part.among({id})] for part in parts).objects

    def scan(self) -> Iterator[tuple[list[int], Shelf]]:
        """Every record page with its place, a few megabytes at a time.

        They go in the order of their random addresses, since the index's order shows which are neighbours.
        """
        addresses = self.view.run(self.scheme.locate(None)) if self.state.count else {}
        pages = sorted(addresses.items(), key=itemgetter(1))
        start, step = 0, SCAN_FIRST_PAGES
        while batch := dict(pages[start : start + step]):
            plaintexts = self.view.run(fetch(batch.values(), Kind.RECORDS))
            yield list(batch), Shelf(self.snapshot.space.form, plaintexts)
            start, step = start + step, max(1, SCAN_BYTES * step // sum(map(len, plaintexts)))

    def select(self, ids: list[str] | None, where: Filter | None) -> Iterator[Records]:
        """The records that have one of these ids, if any are given, and that pass the filter."""
        for records in (shelf.records() for _, shelf in self.scan()) if ids is None else [self.get(ids)]:
            yield records if where is None else records[_passing(records, where)]

    def search(self, queries: Batch, goal: Goal) -> list[list[Hit]]:
        hits: list[list[Hit]] = []
        for start in range(0, len(queries) if self.state.count else 0, SEARCHES_IN_LOCKSTEP):
            rows = range(start, min(start + SEARCHES_IN_LOCKSTEP, len(queries)))
            searches = [Nearest(self.snapshot.space, queries[row : row + 1], goal) for row in rows]
            self.view.run(self.scheme.search(searches))
            self.examined += [search.offered for search in searches]
            hits += [[self.hit(*found) for found in search.best] for search in searches]
        return hits or [[] for _ in queries]

    def hit(self, distance: float, stored: Stored) -> Hit:
        return Hit(*self._fields(stored), distance)

    def public(self, records: Records) -> Iterator[Record]:
        return (Record(*self._fields(stored)) for stored in records.rows())

    def _fields(self, stored: Stored) -> tuple[str, Any, dict[str, Any], int | None]:
        size = Reference.decode(stored.payload).size if stored.payload else None
        return (
            stored.id,
            self.snapshot.space.form.export(stored.object),
            documents.decode(stored.metadata),
            size,
        )


def _passing(records: Records, where: Filter) -> Batch:
    return np.fromiter(map(where.matcher(), records.metadata), bool, len(records))
