"""Reading one version in whichever paged scheme: the indexes, with the log laid over them."""

from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, cast

from veilsearch.client.engines.paged import paging, verification
from veilsearch.client.engines.paged.indexes import Indexes
from veilsearch.client.engines.reader import Found, Reader
from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.inputs.filters import Filter
from veilsearch.client.metrics import Batch
from veilsearch.client.results import Verified
from veilsearch.client.schemes import scheme_class
from veilsearch.client.schemes.base import PagedScheme
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store import log
from veilsearch.client.store.locations import NO_METADATA, NO_PAYLOAD
from veilsearch.client.store.log import Log
from veilsearch.client.store.metadata_index import Matches
from veilsearch.client.store.records import DecodedPages, Records
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.store.steps import Steps, together
from veilsearch.client.store.view import Transaction, View

SEARCHES_IN_LOCKSTEP = 1024  # each holds its own frontier, so a longer batch goes in turns


class PagedReader(Reader):
    scheme: PagedScheme

    def __init__(self, view: View, overrides: Mapping[str, Any] | None = None) -> None:
        super().__init__(view)
        self.scheme = cast(PagedScheme, scheme_class(self.state.scheme)(self.snapshot, overrides))
        self.indexes = Indexes(view, self.scheme)
        self._log: Log | None = None
        # Under anonymity, reading only some records would give them away. A write shows which it changes.
        self._reads_all = self.scheme.anonymous and not isinstance(view, Transaction)

    @property
    def log(self) -> Log:
        """Not a cached_property, which before Python 3.12 holds one lock for all threads while it loads."""
        if self._log is None:
            self._log = self.view.run(log.load(self.snapshot, self.state.log))
        return self._log

    @log.setter
    def log(self, with_changes: Log) -> None:
        self._log = with_changes

    def get(self, ids: Iterable[str]) -> Records:
        if self._reads_all:
            wanted = set(ids)
            return Records.join(part[part.among(wanted)] for part in self.select(None, None))
        logged, unlogged = self._split(ids)
        return Records.join([logged, self.indexes.at(self.indexes.locations(unlogged))])

    def replaced(self, ids: Iterable[str], keeping: Container[str]) -> Records:
        logged, unlogged = self._split(ids)
        needed = {
            id: location
            for id, location in self.indexes.locations(unlogged).items()
            if not location & NO_PAYLOAD or (id in keeping and not location & NO_METADATA)
        }
        return Records.join([logged, self.indexes.at(needed)])

    def select(self, ids: list[str] | None, where: Filter | None) -> Iterator[Records]:
        if ids is not None:
            yield self.get(ids).passing(where)
            return
        matches = self._matching(where)
        for _, decoded in self.indexes.scan(matches.places if matches else None):
            yield self._unshadowed(decoded.records()).passing(where)
        yield self.log.records.passing(where)

    def page(self, ids: list[str] | None, where: Filter | None, after: str | None, limit: int) -> Records:
        matches = self._matching(where) if ids is None else None
        few = self.state.count if matches is None else len(matches.places)
        if ids is not None or self._reads_all or few <= max(paging.FEW_RECORDS, limit):
            return super().page(ids, where, after, limit)
        return paging.page(self.indexes, self.log, matches, where, after, limit)

    def count(self, where: Filter) -> int:
        if not (matches := self._matching(where)) or not matches.exact:
            return sum(map(len, self.select(None, where)))
        shadowed = int(matches.verdicts[self.log.shadowed_rows].astype(bool).sum())
        return len(matches.places) - shadowed + len(self.log.records.passing(where))

    def search(self, queries: Batch, spec: QuerySpec) -> list[Found]:
        found: list[Found] = []
        for start in range(0, len(queries) if self.state.total else 0, SEARCHES_IN_LOCKSTEP):
            rows = range(start, min(start + SEARCHES_IN_LOCKSTEP, len(queries)))
            searches = [Nearest(self.snapshot.space, queries[row : row + 1], spec, self.log) for row in rows]
            if self.state.count:
                self.view.run(self.scheme.search(searches))
            for search in searches if self.log.changes else ():
                search.offer_log()
            found += [Found(search.best, search.offered) for search in searches]
        return found or [Found([], 0) for _ in queries]

    def as_query(self, id: str, spec: QuerySpec) -> Batch:
        if not self.state.count or not (pages := self.view.run(self.scheme.searched_whole())):
            return self.get([id]).objects
        stored = (
            self._unshadowed(DecodedPages(self.snapshot.space.form, [page]).records()) for page in pages
        )
        return Records.join(part[part.among({id})] for part in chain(stored, [self.log.records])).objects

    def warm(self) -> None:
        loads: list[Steps[object]] = [log.load(self.snapshot, self.state.log)]
        if self.state.count:
            loads += [self.scheme.warm(), self.indexes.ids.load_branches(), self.indexes.metadata.warm()]
        self.view.run(together(loads))

    def verify(self, progress: Progress) -> Verified:
        return verification.verify(self.indexes, progress)

    def _matching(self, where: Filter | None) -> Matches | None:
        return (
            None if where is None or self._reads_all else self.view.run(self.indexes.metadata.matching(where))
        )

    def _split(self, ids: Iterable[str]) -> tuple[Records, list[str]]:
        """Those of these records that are in the log, and the ids that it says nothing of."""
        changes, wanted = self.log.changes, dict.fromkeys(ids)
        logged = Records.of([stored for id in wanted if (stored := changes.get(id))])
        return logged, [id for id in wanted if id not in changes]

    def _unshadowed(self, records: Records) -> Records:
        return records[~records.among(self.log.shadowed)] if self.log.shadowed else records
