"""An upsert: its records are checked and spooled once, and its payloads uploaded once for each epoch."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain, count
from typing import Any

import msgspec
import numpy as np

from veilsearch.client.engines.changes import Change, Effect
from veilsearch.client.engines.reader import Reader
from veilsearch.client.errors import InvalidInput, Unavailable
from veilsearch.client.inputs import arguments, frames
from veilsearch.client.inputs.batches import EMPTY_METADATA, InputBatch, batches
from veilsearch.client.inputs.filters import Where, parse_filter
from veilsearch.client.inputs.limits import MAX_ID_BYTES
from veilsearch.client.metrics import infer_layout
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.store import payloads as blobs
from veilsearch.client.store.heads import HeadChanged
from veilsearch.client.store.payloads import PayloadSource
from veilsearch.client.store.records import Records
from veilsearch.client.store.spool import BUCKETS, Spool
from veilsearch.client.store.view import Transaction

SPOOLED_VALUES, SPOOLED_ROWS = 1 << 20, 16_384  # at a time


class Upsert(Change[list[str]]):
    """A spooled record has no metadata or payload where it is to keep the stored one.

    Its payload is a number among the call's own and, if ids come from the counter, its id is its row.
    """

    def __init__(
        self, ids: Any, metadata: Any, replace_where: Where | None, objects: Any, payloads: Any
    ) -> None:
        self._where, self._numbered = parse_filter(replace_where), ids is None
        if replace_where is not None and self._where is None:
            raise InvalidInput("replace_where is empty and would delete every other record; give a condition")
        self._batches = batches(ids, objects, metadata, payloads)
        self._first = next(self._batches)
        self._streamed = False  # whether there have been more batches, which cannot be read again
        self._shape: object = None  # of the version that the spool was made for
        self._spool: Spool | None = None
        self._sources: list[PayloadSource] = []
        self._uploads: dict[tuple[bytes, bytes], list[bytes]] = {}  # by epoch and lease
        self._references: list[bytes] = []
        self._ids: list[bytes] = []  # by batch, encoded
        self._first_id, self._largest_id = 0, -1

    @property
    def uploaded(self) -> Collection[bytes]:
        return self._references

    @property
    def size(self) -> tuple[int, int]:
        """How many records it has, and about how many bytes."""
        return (self._spool.count, self._spool.nbytes) if self._spool else (0, 0)

    def prepare(self, transaction: Transaction, reader: Reader) -> None:
        state, batch = transaction.state, self._first
        if not len(batch.objects):
            return
        if not state.layout:
            state.layout = infer_layout(state.metric, batch.objects, batch.label)
            state.columns = state.columns or frames.names_of(batch.objects)
            if state.columns and state.layout.width not in (None, len(state.columns)):
                raise InvalidInput(
                    f"{batch.label(0)} has {state.layout.width} values for {len(state.columns)} columns"
                )
        if self._shape != state.shape:
            self._fill(transaction, reader)
            self._shape = state.shape
        # The counter passes every id that it could come to, so it never overwrites a record.
        self._first_id = int(state.next_id)
        last = self._first_id + self.size[0] - 1 if self._numbered else self._largest_id
        if len(str(last)) > MAX_ID_BYTES:
            raise InvalidInput("the counter has passed the longest id that is allowed; give ids of your own")
        state.next_id = str(max(self._first_id, last + 1))
        if self._sources:
            if (key := (transaction.epoch.id, transaction.lease)) not in self._uploads:
                self._uploads[key] = [each.encode() for each in blobs.upload(transaction, self._sources)]
            self._references = self._uploads[key]

    def touched(self, reader: Reader) -> Iterable[Records]:
        rows = Records.none() if self._numbered else self.rows()
        named = (
            [] if self._numbered else [reader.replaced(rows.ids, set(rows.ids[~rows.metadata.astype(bool)]))]
        )
        ids = set(rows.ids)
        others = (part[~part.among(ids)] for part in reader.select(None, self._where)) if self._where else ()
        return chain(named, others)

    def apply(self, stored: Records, among: Collection[str] | None = None) -> Effect:
        rows = self.rows() if among is None else self._rows_among(among)
        if self._numbered and among is not None and stored.among(set(rows.ids)).any():
            raise HeadChanged  # another write has named an id that this one had reserved, so it takes others
        return self.merged(stored, rows)

    def result(self, touched: int) -> list[str]:
        if self._numbered:
            return list(map(str, range(self._first_id, self._first_id + self.size[0])))
        if not self._streamed:
            return self._first.ids or []
        return list(self._given_ids())

    def rows(self, buckets: Collection[int] = range(BUCKETS)) -> Records:
        """The call's records in some buckets of the spool, for `merged`."""
        return self._renumbered(self._spool.read(buckets)) if self._spool else Records.none()

    def merged(self, stored: Records, rows: Records) -> Effect:
        """The effect of some of the call's records on stored ones, among which are any that they replace."""
        metadata, payloads = rows.metadata.copy(), rows.payloads.copy()
        for row in np.flatnonzero(has_payload := payloads.astype(bool)).tolist():
            payloads[row] = self._references[int(payloads[row])]
        old = Records.none()
        if len(stored):
            row_of = {id: row for row, id in enumerate(rows.ids)}
            old = stored[named := stored.among(row_of)]
            at = np.fromiter(map(row_of.__getitem__, old.ids), np.intp, len(old))
            metadata[at] = np.where(metadata[at].astype(bool), metadata[at], old.metadata)
            payloads[at] = np.where(has_payload[at], payloads[at], old.payloads)
            old = Records.join([old, stored[~named].passing(self._where)]) if self._where else old
        metadata[metadata == EMPTY_METADATA] = b""
        return Effect(old, replace(rows, metadata=metadata, payloads=payloads))

    def _fill(self, transaction: Transaction, reader: Reader) -> None:
        if self._streamed:
            raise Unavailable("another client stored the collection's first records meanwhile; try again")
        self._spool, self._ids = Spool(reader.snapshot.space.form, transaction.slot.scratch), []
        payload_numbers = count()
        for batch in chain([self._first], self._batches):
            self._streamed = batch is not self._first
            for records in self._spooled(batch, reader, payload_numbers):
                self._spool.add(records)
            if batch.ids is not None:
                numbers = (int(id) for id in batch.ids if id.isascii() and id.isdigit())
                self._largest_id = max(self._largest_id, max(numbers, default=-1))
                self._ids.append(msgspec.msgpack.encode(batch.ids))
        for part in self._spool.parts() if self._streamed and not self._numbered else ():
            if len(set(ids := part.ids.tolist())) < len(ids):
                [(repeated, _)] = Counter(ids).most_common(1)
                rows = (row for row, id in enumerate(self._given_ids()) if id == repeated)
                raise arguments.repeated_id(repeated, next(rows), next(rows))

    def _given_ids(self) -> Iterator[str]:
        return chain.from_iterable(map(msgspec.msgpack.decode, self._ids))

    def _spooled(
        self, batch: InputBatch, reader: Reader, payload_numbers: Iterator[int]
    ) -> Iterator[Records]:
        objects = reader.prepare(batch.objects, batch.label)
        step = max(1, min(SPOOLED_ROWS, SPOOLED_VALUES // objects[:1].size))
        for start in range(0, len(objects), step):
            rows = range(start, min(start + step, len(objects)))
            ids = batch.ids[start : rows.stop] if batch.ids else (str(batch.start + row) for row in rows)
            payloads = boxed([b""] * len(rows))
            for at, payload in enumerate(batch.payloads[start : rows.stop]):
                if payload is not None:
                    payloads[at] = b"%d" % (number := next(payload_numbers))
                    if number == len(self._sources):  # an earlier fill's source knows where its file began
                        self._sources.append(PayloadSource.of(payload, batch.label(start + at)))
            metadata = boxed(batch.metadata[start : rows.stop] or [b""] * len(rows))
            yield Records(boxed(ids), objects[start : rows.stop], metadata, payloads)

    def _rows_among(self, ids: Collection[str]) -> Records:
        if self._numbered:
            rows = (
                int(id) - self._first_id for id in ids if id.isascii() and id.isdigit() and id == str(int(id))
            )
            ids = {str(row) for row in rows if 0 <= row < self.size[0]}
        return self._renumbered(self._spool.find(ids)) if self._spool and ids else Records.none()

    def _renumbered(self, rows: Records) -> Records:
        if not self._numbered or not self._first_id:
            return rows
        return replace(rows, ids=boxed(str(int(row) + self._first_id) for row in rows.ids))
