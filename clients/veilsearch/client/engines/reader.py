"""What an engine can read from one version, and how stored records become users' records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from veilsearch.client.errors import NotFound
from veilsearch.client.inputs import frames, json_values
from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.inputs.filters import Filter
from veilsearch.client.metrics import Batch, Label, infer_layout, open_space
from veilsearch.client.results import Hit, Record, Verified
from veilsearch.client.schemes.base import Scheme
from veilsearch.client.store.payloads import Reference
from veilsearch.client.store.records import Records, Stored
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.store.view import View

# Gives a call's query objects, from the collection's vocabulary and a way to name one in an error.
Queries = Callable[[bytes], tuple[Sequence[Any], Label]]


class Found(NamedTuple):
    """What one search found."""

    best: list[tuple[float, Stored]]  # with their distances, nearest first
    examined: int


class Reader(ABC):
    scheme: Scheme

    def __init__(self, view: View) -> None:
        self.view, self.snapshot, self.state = view, view.snapshot, view.snapshot.state

    @abstractmethod
    def get(self, ids: Iterable[str]) -> Records:
        """Those of these records that exist, in any order."""

    @abstractmethod
    def select(self, ids: list[str] | None, where: Filter | None) -> Iterator[Records]:
        """The records that have one of these ids, if any are given, and that pass the filter."""

    @abstractmethod
    def count(self, where: Filter) -> int: ...

    @abstractmethod
    def search(self, queries: Batch, spec: QuerySpec) -> list[Found]: ...

    @abstractmethod
    def as_query(self, id: str, spec: QuerySpec) -> Batch:
        """A record's object as a batch of one, or of none. It shows the server no more than a search does."""

    @abstractmethod
    def warm(self) -> None:
        """Load all that later queries need, apart from records."""

    @abstractmethod
    def verify(self, progress: Progress) -> Verified:
        """Read everything from the server, and check that it fits together."""

    def replaced(self, ids: Iterable[str], keeping: Container[str]) -> Records:
        """Of the records that an upsert replaces, at least those with a payload or with metadata to keep."""
        return self.get(ids)

    def page(self, ids: list[str] | None, where: Filter | None, after: str | None, limit: int) -> Records:
        """Of what `select` gives, the first records in order of id that come after `after`."""
        return first_by_id(self.select(ids, where), after, limit)

    def prepare(self, objects: Sequence[Any], label: Label) -> Batch:
        """Check one or more objects against the collection or, if it has never held one, each other."""
        objects = frames.aligned(objects, self.state.columns)
        if self.state.layout:
            return self.snapshot.space.form.prepare(objects, label)
        layout = infer_layout(self.state.metric, objects, label)
        return open_space(self.state.metric, layout).form.prepare(objects, label)

    def query_objects(self, queries: Queries, spec: QuerySpec) -> Batch:
        if spec.excluded is None:
            return self.prepare(*queries(self.state.vocabulary))
        if not len(objects := self.as_query(spec.excluded, spec)):
            raise NotFound(f"there is no record {spec.excluded!r} to query by")
        return objects

    def hits(self, best: Iterable[tuple[float, Stored]]) -> list[Hit]:
        return [Hit(*self._fields(stored), distance) for distance, stored in best]

    def records(self, records: Records) -> Iterator[Record]:
        return (Record(*self._fields(stored)) for stored in records.rows())

    def _fields(self, stored: Stored) -> tuple[str, Any, dict[str, Any], int | None]:
        size = Reference.decode(stored.payload).size if stored.payload else None
        exported = self.snapshot.space.form.export(stored.object)
        return stored.id, exported, json_values.decode(stored.metadata), size


def first_by_id(parts: Iterable[Records], after: str | None, limit: int) -> Records:
    kept: list[Records] = []
    for part in parts:
        kept.append(
            part if after is None else part[np.fromiter((id > after for id in part.ids), bool, len(part))]
        )
        if sum(map(len, kept)) > 2 * limit:
            kept = [_sorted(kept)[:limit]]
    return _sorted(kept)[:limit]


def _sorted(parts: list[Records]) -> Records:
    records = Records.join(parts)
    return records[records.ids.argsort()]
