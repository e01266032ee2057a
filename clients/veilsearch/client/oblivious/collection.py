"""The Collection interface over a Holder, and what an oblivious collection refuses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from veilsearch.client import arguments
from veilsearch.client.collection import Collection
from veilsearch.client.errors import InvalidInput, NotFound
from veilsearch.client.filters import Where, parse_filter
from veilsearch.client.images.album import Album
from veilsearch.client.keys import Key
from veilsearch.client.link.meter import Meter
from veilsearch.client.oblivious import shutdown
from veilsearch.client.oblivious.holder import Holder
from veilsearch.client.oblivious.operations import ObliviousReader, ObliviousWriter
from veilsearch.client.results import Cost, Hit, Info, Result, Verified
from veilsearch.client.schemes.nearest import Goal
from veilsearch.client.store.payloads import Payload
from veilsearch.client.store.session import Session, Transaction, View
from veilsearch.client.store.slot import Slot
from veilsearch.client.store.snapshot import Progress, no_progress

T = TypeVar("T")


class _HeldSession(Session):
    """A session that never retries: no other client commits while this one holds the claim."""

    def read(self, operation: Callable[[View], T], meter: Meter | None = None) -> T:
        holder, meter = self.slot.holder, meter or Meter()
        with holder.turn(self._collection_id, meter):
            return operation(holder.view(meter))

    def write(self, operation: Callable[[Transaction], T], progress: Progress | None = None) -> T:
        holder: Holder = self.slot.holder
        with holder.turn(self._collection_id, meter := Meter()):
            return holder.write(operation, meter, progress or no_progress)


class ObliviousCollection(Collection):
    """A client claims the collection when it first reads or writes records, and frees it when it closes."""

    _reader, _writer = ObliviousReader, ObliviousWriter

    def __init__(self, slot: Slot, collection_id: bytes, album: Album | None) -> None:
        with slot.writing:
            slot.holder = slot.holder or Holder(slot, lambda draft: ObliviousWriter(draft).compact())
        super().__init__(_HeldSession(slot, collection_id, None), album)
        self._collection_id = collection_id
        self._unheld = Collection(Session(slot, collection_id, None))  # for what the manifest alone answers
        self._watch_signals()

    def upsert(
        self,
        ids: Sequence[str] | None,
        objects: Any,
        metadata: Sequence[Mapping[str, Any] | None] | None = None,
        payloads: Sequence[Payload | None] | None = None,
        replace_where: Where | None = None,
        *,
        progress: Progress | None = None,
    ) -> list[str]:
        given = () if payloads is None else arguments.sequence(payloads, "payloads")
        if self._album or any(payload is not None for payload in given):
            raise InvalidInput(
                "oblivious stores no payloads or image files, since fetching one would show which record it"
                " is; use metadata, or another scheme"
            )
        return super().upsert(ids, objects, metadata, payloads, replace_where, progress=progress)

    def query_payloads(
        self,
        /,
        obj: Any,
        k: int | None = None,
        where: Where | None = None,
        radius: float | None = None,
        **options: Any,
    ) -> list[tuple[Hit, bytes | None]]:
        return [(hit, None) for hit in self.query(obj, k, where, radius, **options)]

    def iter_nearest(self, /, obj: Any, where: Where | None = None, **options: Any) -> Iterator[Hit]:
        raise InvalidInput("oblivious reads a fixed number of records, so it has no iter_nearest; use query")

    def reader_key(self, payloads: bool = True) -> Key:
        raise InvalidInput("oblivious has no reader keys, because every query writes; use another scheme")

    def count(self, where: Where | None = None) -> int:
        if (predicate := parse_filter(where)) is None:
            return self._unheld.count()
        return self._session.read(lambda view: ObliviousReader(view).count(predicate))

    def info(self, *, refresh: bool = True) -> Info:
        return self._unheld.info(refresh=refresh)

    def warm(self) -> Cost:
        """Claim the collection and load the client's state."""
        self._session.read(View.confirm_fresh, meter := Meter())
        return meter.cost()

    def verify(self, *, progress: Progress | None = None) -> Verified:
        return self._session.read(lambda view: ObliviousReader(view).verify(progress or no_progress))

    def _watch_signals(self) -> None:
        shutdown.handle_stop_signals()

    def _accepted(self) -> None:
        """Draw fresh leaves, since the server may have seen the present ones before it was rolled back."""
        self._session.slot.holder.redraw_leaves(self._collection_id)

    def _search(self, objects: Sequence[Any], goal: Goal, options: Mapping[str, Any]) -> list[Result]:
        # Before any read, or the operations of a refused query by id would show whether the record exists.
        self._session.peek(lambda view: ObliviousReader(view).check_goal(goal))
        try:
            return super()._search(objects, goal, options)
        except NotFound:  # a query by id is two operations, whether or not the record exists
            self._session.read(lambda view: ObliviousReader(view).idle())
            raise
