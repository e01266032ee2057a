"""The log: the small writes since the indexes last changed. Every client holds all of it.

An entry has whole records and deleted ids, so it can be laid over the indexes without reading them. The
server sees an entry's size, and nothing of where its records will lie.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import msgspec
import numpy as np
from msgspec.structs import replace

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.metrics.forms import Form
from veilsearch.client.store.locations import PLACE, ROW_SHIFT, Locations
from veilsearch.client.store.records import DecodedPages, Records, Rows, Stored, encode_pages
from veilsearch.client.store.snapshot import Draft, Snapshot
from veilsearch.client.store.state import LogRoot
from veilsearch.client.store.steps import Steps
from veilsearch.v1.chain import split_addresses

TAIL_ENTRIES = 32  # in the manifest; then they are listed in a page
ENTRY_RECORDS, ENTRY_BYTES = 16_384, 4 << 20

Changes = Mapping[str, Stored | None]  # by id, with None for a record that is deleted


@dataclass(frozen=True)
class Log:
    """What some entries come to."""

    changes: Changes = field(default_factory=dict)
    shadowed: Locations = field(default_factory=dict)  # the records of the indexes that those changes replace
    references: frozenset[bytes] = frozenset()  # of every payload that any of the entries has had
    addresses: tuple[bytes, ...] = ()  # of the entries

    @classmethod
    def join(cls, logs: Sequence["Log"], addresses: tuple[bytes, ...] = ()) -> "Log":
        changes, shadowed = dict[str, Stored | None](), Locations()
        for log in logs:
            changes.update(log.changes)
            shadowed.update(log.shadowed)
        return cls(changes, shadowed, frozenset().union(*(log.references for log in logs)), addresses)

    @cached_property
    def records(self) -> Records:
        return Records.of([stored for stored in self.changes.values() if stored])

    @cached_property
    def shadowed_places(self) -> Rows:
        return np.fromiter(self.shadowed.values(), np.int64) & PLACE

    @cached_property
    def shadowed_rows(self) -> Rows:
        return np.fromiter(self.shadowed.values(), np.int64) >> ROW_SHIFT

    @property
    def growth(self) -> int:
        return sum(map(bool, self.changes.values())) - len(self.shadowed)


class _Entry(msgspec.Struct, array_like=True):
    records: bytes  # as in a record page, or empty
    deleted: list[str]
    shadowed: dict[str, int]
    references: list[bytes]  # beyond those of its records: of entries that it stands for


def load(snapshot: Snapshot, root: LogRoot, skip: int = 0) -> Steps[Log]:
    """The log, or its entries after the first few. The client extends the last one that it loaded."""
    if not root.tail:
        return Log()
    listed = yield from snapshot.index_pages(root.lists, split_addresses)
    addresses = (*chain.from_iterable(listed), *root.tail)[skip:]
    known: Log = snapshot.hints.get("log") or Log()
    if known.addresses == addresses:
        return known
    if known.addresses != addresses[: len(known.addresses)]:
        known = Log()
    form = snapshot.space.form
    entries = yield from snapshot.index_pages(
        addresses[len(known.addresses) :], lambda page: _decoded(form, page)
    )
    log = Log.join([known, *entries], addresses)
    if not skip:
        snapshot.hints["log"] = log
    return log


def append(draft: Draft, entry: Log) -> None:
    """Add an entry to the draft's log, in several pages if it is long. Its growth is left to the caller."""
    root, form = draft.state.log, draft.snapshot.space.form
    lists, tail, nbytes = root.lists, root.tail, root.nbytes
    for page in _encoded(form, entry):
        if len(tail) == TAIL_ENTRIES:
            lists, tail = (*lists, draft.put(Kind.INDEX, b"".join(tail))), ()
        tail, nbytes = (*tail, draft.put(Kind.INDEX, page)), nbytes + len(page)
    draft.state.log = replace(
        root, lists=lists, tail=tail, records=root.records + len(entry.changes), nbytes=nbytes
    )


def emptied() -> LogRoot:
    return LogRoot(id=os.urandom(8))


def entry_count(root: LogRoot) -> int:
    return len(root.lists) * TAIL_ENTRIES + len(root.tail)


def _encoded(form: Form, entry: Log) -> Iterator[bytes]:
    def page(
        records: bytes, deleted: list[str], ids: Iterable[str], references: Iterable[bytes] = ()
    ) -> bytes:
        shadowed = {id: entry.shadowed[id] for id in ids if id in entry.shadowed}
        return msgspec.msgpack.encode(_Entry(records, deleted, shadowed, list(references)))

    records, deleted = entry.records, [id for id, stored in entry.changes.items() if not stored]
    superseded = list(entry.references - records.references())
    sizes = np.bincount(records.nbytes(form).cumsum() // ENTRY_BYTES) if len(records) else np.zeros(0, int)
    start, runs = 0, sizes[sizes > 0].tolist()
    packed = list(encode_pages(form, records, runs)) if runs else []
    for n in range(max(len(runs), -(-max(len(deleted), len(superseded)) // ENTRY_RECORDS))):
        stop, rest = start + sum(runs[n : n + 1]), slice(n * ENTRY_RECORDS, (n + 1) * ENTRY_RECORDS)
        ids = [*records.ids[start:stop], *deleted[rest]]
        yield page(b"".join(packed[n : n + 1]), deleted[rest], ids, superseded[rest])
        start = stop


def _decoded(form: Form, page: bytes) -> Log:
    entry = msgspec.msgpack.decode(page, type=_Entry)
    records = DecodedPages(form, [entry.records] if entry.records else []).records()
    changes = dict.fromkeys(entry.deleted) | {stored.id: stored for stored in records.rows()}
    return Log(changes, entry.shadowed, frozenset(records.references().union(entry.references)))
