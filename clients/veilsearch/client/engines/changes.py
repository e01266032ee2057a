"""What each kind of write does to records, in whichever engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from veilsearch.client.engines.reader import Reader
from veilsearch.client.errors import InvalidInput, NotFound
from veilsearch.client.inputs import arguments, frames, json_values
from veilsearch.client.inputs.filters import Filter, Where, parse_filter
from veilsearch.client.inputs.limits import MAX_ID_BYTES
from veilsearch.client.metrics import infer_layout
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.store import payloads as blobs
from veilsearch.client.store.payloads import Payload, Reference
from veilsearch.client.store.records import Records, Stored
from veilsearch.client.store.view import Transaction

T = TypeVar("T")


class Change(ABC, Generic[T]):
    @abstractmethod
    def plan(self, transaction: Transaction, reader: Reader) -> tuple[Records, Records, T]:
        """The stored records to take out, those to put in, and the call's result. It may be asked again."""


@dataclass
class Delete(Change[int]):
    ids: list[str] | None
    where: Filter | None

    def plan(self, transaction: Transaction, reader: Reader) -> tuple[Records, Records, int]:
        old = Records.join(reader.select(self.ids, self.where))
        return old, Records.none(), len(old)


@dataclass
class Update(Change[None]):
    patches: Mapping[str, dict[str, Any]]  # by id

    def plan(self, transaction: Transaction, reader: Reader) -> tuple[Records, Records, None]:
        old = reader.get(self.patches)
        if missing := self.patches.keys() - set(old.ids):
            raise NotFound(
                f"there is no record {min(missing)!r}, so nothing was changed; upsert adds records"
            )
        return old, replace(old, metadata=boxed(map(self._patched, old.rows()))), None

    def _patched(self, stored: Stored) -> bytes:
        patch = self.patches[stored.id]
        merged = json_values.decode(stored.metadata) | patch
        kept = {key: value for key, value in merged.items() if value is not None or key not in patch}
        return json_values.encode(kept, f"the metadata of {stored.id!r}")


class Upsert(Change[list[str]]):
    """One call's arguments, checked once, with its payloads uploaded once however often it is drafted."""

    def __init__(
        self,
        ids: Sequence[str] | None,
        metadata: Sequence[Any] | None,
        replace_where: Where | None,
        objects: Any,
        payloads: Sequence[Payload | None] | None,
    ) -> None:
        self._objects = arguments.sequence(objects, "objects")
        size = len(self._objects)
        self._ids = None if ids is None else arguments.ids(ids, distinct=True, length=size)
        self._metadata = {
            row: json_values.encode(document, f"the metadata of {self._label(row)}")
            for row, document in _given(frames.as_dicts(metadata), "metadata", size)
        }
        self._sources = {
            row: blobs.PayloadSource(payload, self._label(row))
            for row, payload in _given(payloads, "payloads", size)
        }
        self._replaced = parse_filter(replace_where)
        if replace_where is not None and self._replaced is None:
            raise InvalidInput("replace_where is empty and would delete every other record; give a condition")
        self._uploaded: dict[bytes, dict[int, bytes]] = {}  # by epoch, since that decides their key

    def plan(self, transaction: Transaction, reader: Reader) -> tuple[Records, Records, list[str]]:
        state, size = transaction.snapshot.state, len(self._objects)
        if size and not state.layout:
            state.layout = infer_layout(state.metric, self._objects, self._label)
            state.columns = state.columns or frames.names_of(self._objects)
            if state.columns and state.layout.width not in (None, len(state.columns)):
                raise InvalidInput(
                    f"{self._label(0)} has {state.layout.width} values for {len(state.columns)} columns"
                )
        objects = reader.prepare(self._objects, self._label) if size else boxed([])

        first = int(state.next_id)
        ids = list(map(str, range(first, first + size))) if self._ids is None else self._ids
        if ids and len(ids[-1]) > MAX_ID_BYTES:
            raise InvalidInput("the counter has passed the longest id that is allowed; give ids of your own")
        # The counter passes every id that it could come to, so it never overwrites a record.
        numbers = (
            [first + size - 1]
            if self._ids is None
            else (int(id) for id in ids if id.isascii() and id.isdigit())
        )
        state.next_id = str(max(first, max(numbers, default=-1) + 1))

        old = Records.none() if self._ids is None else reader.get(ids)
        metadata, payloads = boxed([b""] * size), boxed([b""] * size)
        if len(old):
            row_of = {id: row for row, id in enumerate(ids)}
            rows = [row_of[id] for id in old.ids]
            metadata[rows], payloads[rows] = old.metadata, old.payloads
        for column, given in ((metadata, self._metadata), (payloads, self._references(transaction))):
            column[list(given)] = boxed(given.values())
        if self._replaced:
            batch = set(ids)
            old = Records.join(
                [old, *(part[~part.among(batch)] for part in reader.select(None, self._replaced))]
            )
        return old, Records(boxed(ids), objects, metadata, payloads), ids

    def _references(self, transaction: Transaction) -> dict[int, bytes]:
        if (epoch := transaction.epoch.id) not in self._uploaded:
            references = blobs.upload(transaction, list(self._sources.values()))
            self._uploaded[epoch] = dict(zip(self._sources, map(Reference.encode, references), strict=True))
        return self._uploaded[epoch]

    def _label(self, row: int) -> str:
        return f"row {row}" if self._ids is None else f"row {row} (id {self._ids[row]!r})"


def _given(values: Sequence[Any] | None, what: str, length: int) -> list[tuple[int, Any]]:
    items = () if values is None else arguments.sequence(values, what, length)
    return [(row, item) for row, item in enumerate(items) if item is not None]
