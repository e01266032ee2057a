"""The interface between a Collection and its records.

An engine supplies a way to run on one version, a Reader of that version, and its writes. What can be built
from those is built here, once for both engines.
"""

import functools
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import Any, BinaryIO, ClassVar, Concatenate, ParamSpec, TypeVar

from veilsearch.client.crypto.keys import Key
from veilsearch.client.engines import payloads
from veilsearch.client.engines.changes import Change
from veilsearch.client.engines.reader import Queries, Reader
from veilsearch.client.errors import InvalidInput, NotFound
from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.inputs.filters import Filter
from veilsearch.client.metrics import Metric
from veilsearch.client.results import Cost, Hit, Info, Record, Result, Verified
from veilsearch.client.schemes import scheme_class
from veilsearch.client.store.heads import HeadChanged, TrustedHead
from veilsearch.client.store.payload_file import PayloadFile
from veilsearch.client.store.records import Records
from veilsearch.client.store.slot import Slot
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.store.spool import Spool
from veilsearch.client.store.view import View
from veilsearch.client.transport.meter import Meter

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound="Engine")
Overrides = Mapping[str, Any]  # of the scheme's options, for one query

FIRST_NEAREST, NEAREST_GROWTH = 16, 4


class Capability(Enum):
    PAYLOADS = auto()
    READER_KEYS = auto()
    MEMBERS = auto()
    ANY_K = auto()  # a search can be widened until it has found every record


def on_one_version(method: Callable[Concatenate[E, View, P], T]) -> Callable[Concatenate[E, P], T]:
    """Give an engine's method a view of the newest version. The method may be run again, on a newer one."""

    @functools.wraps(method)
    def call(engine: E, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return engine.run(lambda view: method(engine, view, *args, **kwargs))

    return call


class Engine(ABC):
    """One client's access to one collection. It ends when that collection is dropped."""

    lacks: ClassVar[Mapping[Capability, str]] = {}  # each with the reason that users are given

    def __init__(self, slot: Slot, collection_id: bytes, metric: Metric | None) -> None:
        self.slot, self.collection_id, self.metric = slot, collection_id, metric

    @abstractmethod
    def run(self, operation: Callable[[View], T], meter: Meter | None = None) -> T:
        """Run a read on the newest version."""

    @abstractmethod
    def reader(self, view: View, overrides: Overrides | None = None) -> Reader: ...

    @abstractmethod
    def write(self, change: Change[T], progress: Progress) -> T:
        """Make a change atomically and durably, and return its result."""

    @abstractmethod
    def rebuild(self, progress: Progress, *, rekey: bool, without: bytes | None = None) -> None:
        """Write every record afresh, and erase what was deleted.

        With `rekey`, do it under a new epoch, for every member but the one whose public key is `without`.
        """

    # An engine that holds nothing between calls needs none of these five.

    def before_sharing(self) -> None:  # noqa: B027
        """See that no page which a new key leads to holds a record that was deleted before it was issued."""

    def take_over(self) -> None:  # noqa: B027
        """Take the collection from a client that stopped without closing."""

    def after_rollback(self) -> None:  # noqa: B027
        """The user has accepted an older version."""

    def watch_signals(self) -> None:  # noqa: B027
        """Prepare to close on SIGTERM. It takes effect only on the main thread."""

    def close(self) -> None:  # noqa: B027
        """Finish the work that is under way, and free what is held."""

    def require(self, capability: Capability) -> None:
        if reason := self.lacks.get(capability):
            raise InvalidInput(reason)

    def head(self, meter: Meter, *, refresh: bool = False) -> TrustedHead:
        """The newest head that this client has seen or, with `refresh`, that the server has."""
        self.slot.driver.check_usable()
        if refresh:
            with suppress(HeadChanged):
                self.slot.fetch([], self.head(meter).version, meter)
        head = self.slot.head(meter)
        if not head.contents or head.contents.epoch.collection_id != self.collection_id:
            raise NotFound("the collection has been dropped; open or create it again")
        return head

    def head_to_follow(self, meter: Meter) -> TrustedHead:
        """The head for a small commit, once no long write asks it to wait."""
        return self.head(meter)

    def info(self, *, refresh: bool) -> Info:
        head = self.head(Meter(), refresh=refresh)
        assert head.contents
        state, scheme = head.contents.state, scheme_class(head.contents.state.scheme)
        return Info(
            name=state.name,
            count=state.total,
            metric=state.metric,
            extractor=state.extractor,
            scheme=state.scheme,
            options=dict(state.options),
            exact=scheme.exact,
            server_learns=scheme.server_learns,
            form=state.layout.form if state.layout else None,
            dimensions=state.layout.width if state.layout else None,
            columns=list(state.columns) if state.columns else None,
            version=head.version.sequence,
            format=head.contents.format,
        )

    def reader_key(self, *, payloads: bool) -> Key:
        self.before_sharing()
        contents = self.head(Meter(), refresh=True).contents
        assert contents
        return self.slot.key.reader(self.slot.name, contents.epoch.secrets, payloads=payloads)

    @on_one_version
    def search(self, view: View, queries: Queries, spec: QuerySpec, overrides: Overrides) -> list[Result]:
        reader = self.reader(view, overrides)
        searches = reader.search(reader.query_objects(queries, spec), spec)
        view.confirm_fresh()
        cost, exact = view.meter.cost(), reader.scheme.exact
        return [Result(reader.hits(search.best), exact, cost, search.examined) for search in searches]

    def iter_nearest(self, query: Queries, where: Filter | None, overrides: Overrides) -> Iterator[Hit]:
        """Search again for more hits whenever they run out. If the version expires, go on in the newest.

        An exact scheme keeps its order, so it skips a record that has since been stored nearer than the last
        hit. An approximate one gives a hit late if only a wider search finds it.
        """

        def search(view: View, spec: QuerySpec) -> tuple[Reader, list[Hit]]:
            reader = self.reader(view, overrides)
            return reader, reader.hits(reader.search(reader.query_objects(query, spec), spec)[0].best)

        def widening(spec: QuerySpec, reader: Reader, hits: list[Hit]) -> Iterator[Hit]:
            given: set[str] = set()
            last = -float("inf"), ""
            while True:
                for hit in hits:
                    if hit.id not in given and (not reader.scheme.exact or (hit.distance, hit.id) >= last):
                        given.add(hit.id)
                        last = hit.distance, hit.id
                        yield hit
                if len(hits) != spec.k:
                    return
                spec = replace(spec, k=len(hits) * NEAREST_GROWTH)
                try:
                    reader, hits = search(reader.view, spec)
                except HeadChanged:
                    reader, hits = self.run(functools.partial(search, spec=spec))

        first = QuerySpec(FIRST_NEAREST, where=where)  # searched at once, so that the call raises any fault
        return widening(first, *self.run(functools.partial(search, spec=first)))

    @on_one_version
    def select(self, view: View, ids: list[str] | None, where: Filter | None) -> dict[str, Record]:
        reader = self.reader(view)
        return {record.id: record for part in reader.select(ids, where) for record in reader.records(part)}

    @on_one_version
    def page(
        self, view: View, ids: list[str] | None, where: Filter | None, after: str | None, limit: int
    ) -> dict[str, Record]:
        reader = self.reader(view)
        return {record.id: record for record in reader.records(reader.page(ids, where, after, limit))}

    @on_one_version
    def count(self, view: View, where: Filter) -> int:
        return self.reader(view).count(where)

    @on_one_version
    def everything(self, view: View) -> tuple[Reader, Iterator[Records]]:
        """It reads everything first, so that the version cannot expire however slowly the caller iterates."""
        reader, spool = self.reader(view), None
        for part in filter(len, reader.select(None, None)):
            spool = spool or Spool(reader.snapshot.space.form, self.slot.scratch)
            spool.add(part)
        return reader, spool.parts() if spool else iter(())

    def export(self) -> Iterator[Record]:
        reader, parts = self.everything()
        return (record for part in parts for record in reader.records(part))

    @on_one_version
    def warm(self, view: View) -> Cost:
        self.reader(view).warm()
        view.confirm_fresh()
        return view.meter.cost()

    @on_one_version
    def verify(self, view: View, progress: Progress) -> Verified:
        return self.reader(view).verify(progress)

    @on_one_version
    def search_payloads(
        self, view: View, query: Queries, spec: QuerySpec, overrides: Overrides
    ) -> list[tuple[Hit, bytes | None]]:
        reader = self.reader(view, overrides)
        return payloads.of_hits(reader, reader.query_objects(query, spec), spec)

    @on_one_version
    def get_payloads(self, view: View, ids: list[str]) -> dict[str, bytes]:
        return payloads.of_ids(self.reader(view), ids)

    @on_one_version
    def export_payloads(self, view: View, save: Callable[[str, BinaryIO], object]) -> None:
        payloads.of_all(self.reader(view), save)

    @on_one_version
    def open_payload(self, view: View, id: str) -> BinaryIO:
        pinned = payloads.pinned_by(self.reader(view), id)

        def check_still_pinned() -> None:
            if self.run(lambda newest: payloads.pinned_by(self.reader(newest), id)) != pinned:
                raise NotFound(f"the payload of {id!r} was replaced while it was open; open it again")

        return io.BufferedReader(PayloadFile(view, pinned, check_still_pinned))
