"""Drafting the next version of a collection, in whichever scheme. A draft may be made more than once."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from veilsearch.client import arguments, documents, frames
from veilsearch.client.errors import InvalidInput, NotFound
from veilsearch.client.filters import Filter, Where, parse_filter
from veilsearch.client.limits import MAX_ID_BYTES
from veilsearch.client.metrics import infer_layout
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.reading import Reader
from veilsearch.client.store import payloads as blobs
from veilsearch.client.store.payloads import Payload, Reference
from veilsearch.client.store.records import Records
from veilsearch.client.store.session import Transaction
from veilsearch.client.store.steps import Steps


class Writer(Reader):
    def __init__(self, transaction: Transaction) -> None:
        super().__init__(transaction)
        self.draft = transaction.draft

    def get(self, ids: Iterable[str]) -> Records:
        """A write shows the server which records it changes, so reading them all would hide nothing."""
        return self.at(self.places(ids))

    def replace(self, old: Records, new: Records) -> None:
        """Take out stored records and put in others. This is the only way in which records change."""
        if not len(old) and not len(new):
            return
        old_blobs, new_blobs = (set(filter(None, records.payloads)) for records in (old, new))
        self.draft.retire(Reference.decode(blob).address for blob in old_blobs - new_blobs)
        self.draft.added += [Reference.decode(blob).address for blob in new_blobs - old_blobs]
        if not self.view.run(self._prepare_edit(old, new)):
            gone = set(old.ids)
            self.rebuild(Records.join([*(part[~part.among(gone)] for part in self.select(None, None)), new]))
            return
        removed = self.places(old.ids)
        places = self.view.run(self.scheme.edit(self.draft, removed, new))
        self.state.ids = self.view.run(self.id_map.updated(self.draft, dict.fromkeys(removed) | places))
        self.state.count += len(new) - len(old)

    def _prepare_edit(self, old: Records, new: Records) -> Steps[bool]:
        """Return whether an edit can make this change. If not, it takes a build."""
        if self.scheme.wants_rebuild(max(len(old), len(new))):
            return False
        if len(old) and not (yield from self.scheme.forget(old, new)):
            return False
        return not (len(new) and (yield from self.scheme.misfits(new.objects)))

    def rebuild(self, records: Records) -> None:
        self.draft.rebuilt = True
        self.state.index, self.state.ids, self.state.count = b"", b"", len(records)
        if len(records):
            places = self.view.run(self.scheme.build(self.draft, records))
            self.state.ids = self.view.run(self.id_map.updated(self.draft, places))

    def delete(self, ids: list[str] | None, where: Filter | None) -> int:
        old = Records.join(self.select(ids, where))
        self.replace(old, Records.none())
        return len(old)

    def update(self, patches: dict[str, dict[str, Any]]) -> None:
        old = self.get(patches)
        if missing := patches.keys() - set(old.ids):
            raise NotFound(
                f"there is no record {min(missing)!r}, so nothing was changed; upsert adds records"
            )
        merged = (_patched(stored.id, stored.metadata, patches[stored.id]) for stored in old.rows())
        self.replace(old, replace(old, metadata=boxed(merged)))

    def compact(self) -> None:
        self.rebuild(Records.join(self.select(None, None)))
        self.draft.purge = True


def _patched(id: str, metadata: bytes, patch: dict[str, Any]) -> bytes:
    merged = documents.decode(metadata) | patch
    kept = {key: value for key, value in merged.items() if value is not None or key not in patch}
    return documents.encode(kept, f"the metadata of {id!r}")


class Upsert:
    """One call's arguments, checked once, with its payloads uploaded once however often it is drafted."""

    def __init__(
        self,
        ids: Sequence[str] | None,
        objects: Any,
        metadata: Sequence[Any] | None,
        payloads: Sequence[Payload | None] | None,
        replace_where: Where | None,
        writer: type[Writer] = Writer,
    ) -> None:
        self._writer = writer
        self._objects = arguments.sequence(objects, "objects")
        size = len(self._objects)
        self._ids = None if ids is None else arguments.ids(ids, distinct=True, length=size)
        self._metadata = {
            row: documents.encode(document, f"the metadata of {self._label(row)}")
            for row, document in _given(frames.as_dicts(metadata), "metadata", size)
        }
        self._sources = {
            row: blobs.Source(payload, self._label(row))
            for row, payload in _given(payloads, "payloads", size)
        }
        self._replaced = parse_filter(replace_where)
        if replace_where is not None and self._replaced is None:
            raise InvalidInput("replace_where is empty and would delete every other record; give a condition")
        self._uploaded: dict[bytes, dict[int, bytes]] = {}  # by epoch, since that decides their key

    def draft(self, transaction: Transaction) -> list[str]:
        writer, state, size = self._writer(transaction), transaction.snapshot.state, len(self._objects)
        if size and not state.layout:
            state.layout = infer_layout(state.metric, self._objects, self._label)
            state.columns = state.columns or frames.names_of(self._objects)
            if state.columns and state.layout.width not in (None, len(state.columns)):
                raise InvalidInput(
                    f"{self._label(0)} has {state.layout.width} values for {len(state.columns)} columns"
                )
        objects = writer.prepare(self._objects, self._label) if size else boxed([])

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

        old = Records.none() if self._ids is None else writer.get(ids)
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
                [old, *(part[~part.among(batch)] for part in writer.select(None, self._replaced))]
            )
        writer.replace(old, Records(boxed(ids), objects, metadata, payloads))
        return ids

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
