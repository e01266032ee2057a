"""Drafts new indexes, in whichever paged scheme: by editing them, or by building them afresh."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.engines.changes import Effect
from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.engines.paged.rotation import Rotation
from veilsearch.client.engines.upsert import Upsert
from veilsearch.client.schemes.copies import changed_objects
from veilsearch.client.store import log as logs
from veilsearch.client.store.locations import PLACE, ROW_SHIFT, Locations, packed, places_of
from veilsearch.client.store.log import Log
from veilsearch.client.store.metadata_editor import MetadataEditor
from veilsearch.client.store.metadata_index import FREE, Root
from veilsearch.client.store.payloads import Reference
from veilsearch.client.store.records import Records, RecordSource
from veilsearch.client.store.spool import Spool, runs
from veilsearch.client.store.steps import Steps
from veilsearch.client.store.view import Transaction

INDEXED_ROWS = 1 << 14  # at a time, since their cells take far more memory than their metadata


def entry_for(reader: PagedReader, effect: Effect) -> Log:
    """A change's effect as an entry of the log. From here on the reader sees it."""
    old, new = effect
    changes = dict.fromkeys(old.ids) | {stored.id: stored for stored in new.rows()}
    shadowed = reader.indexes.locations(id for id in changes if id not in reader.log.changes)
    entry = Log(changes, shadowed, frozenset(new.references()))
    reader.log = Log.join([reader.log, entry], reader.log.addresses)
    return entry


def addresses_of(references: Iterable[bytes]) -> list[bytes]:
    return [Reference.decode(pinned).address for pinned in references]


class PagedWriter:
    """Each of its public methods leaves indexes that hold all that the reader sees, and an empty log.

    The payloads that no record has any more are left in `dead`, for the commit to retire.
    """

    def __init__(self, transaction: Transaction, reader: PagedReader) -> None:
        self._transaction, self._reader, self._state = transaction, reader, transaction.state
        self._indexes, self._scheme = reader.indexes, reader.scheme
        self.dead = set(reader.log.references)
        self.rotation: Rotation | None = None
        self.copied: set[bytes] = set()  # by the rotation, for the records of the new indexes

    def fold(self) -> None:
        """By an edit, unless the scheme calls for a build."""
        log, state, draft = self._reader.log, self._state, self._transaction.draft
        new, size = log.records, max(len(log.shadowed), len(log.records))
        if not state.metadata or self._scheme.wants_rebuild(size):
            return self.rebuild()
        old = self._indexes.at(log.shadowed)
        if not self._transaction.run(self._prepare_edit(old, new)):
            return self.rebuild()
        if size:
            self._transaction.run(self._edit(old, log.shadowed, new))
        draft.retire([*log.addresses, *state.log.lists])
        self.dead = (self.dead | old.references()) - new.references()
        state.log = logs.emptied()
        return None

    def rebuild(self, *, rekey: bool = False) -> None:
        """Building afresh also draws new anchors and hash functions, which a revoked reader knew."""
        spool, live = self._spooled()
        if not rekey:
            self.dead -= live
            return self._build(RecordSource(spool.count if spool else 0, spool.parts if spool else _no_parts))
        self.rotation = rotation = Rotation(self._transaction)
        rotation.copy(live)
        self.copied = set(rotation.copies_of(live))
        self._transaction.draft.added += addresses_of(self.copied)
        source = RecordSource(
            spool.count if spool else 0, lambda: map(rotation.moved, spool.parts() if spool else ())
        )
        return self._build(source)

    def rebuild_with(self, upsert: Upsert) -> None:
        """For an upsert that is too large to hold: it is merged with the stored records part by part."""
        spool, live = self._spooled()
        count, nbytes = upsert.size
        self.dead -= live

        def effects() -> Iterator[tuple[Records, Effect]]:
            for buckets in runs(nbytes + (spool.nbytes if spool else 0)):
                stored = spool.read(buckets) if spool else Records.none()
                yield stored, upsert.merged(stored, upsert.rows(buckets))

        def parts() -> Iterator[Records]:
            merged = (
                Records.join([stored[~stored.among(set(old.ids))], new]) for stored, (old, new) in effects()
            )
            return filter(len, merged)

        for stored, (old, new) in effects() if spool else ():
            count += len(stored) - len(old)
            self.dead |= old.references() - new.references()
        self._build(RecordSource(count, parts))

    def _spooled(self) -> tuple[Spool | None, set[bytes]]:
        """Every record, and the references of their payloads."""
        transaction, log, live = self._transaction, self._reader.log, set[bytes]()
        transaction.opened = None  # a scan's pages are not needed again, and may not fit in memory
        if not self._state.count and not len(log.records):
            return None, live
        spool = Spool(transaction.snapshot.space.form, transaction.slot.scratch)
        for _, decoded in self._indexes.scan():
            self.dead |= (records := decoded.records()).references()
            spool.add(records := records[~records.among(log.shadowed)])
            live |= records.references()
            transaction.draft.progress("reading", spool.count, self._state.count)
        spool.add(log.records)
        return spool, live | log.records.references()

    def _build(self, source: RecordSource) -> None:
        transaction, state = self._transaction, self._state
        transaction.draft.rebuilt, state.log, state.departed = True, logs.emptied(), 0
        state.index, state.ids, state.metadata, state.count = b"", b"", b"", source.count
        if source.count:
            places = transaction.run(self._scheme.build_from(transaction.draft, source))
            state.ids = transaction.run(
                self._indexes.ids.built(transaction.draft, self._indexed(source, places))
            )

    def _indexed(self, source: RecordSource, places: NDArray[Any]) -> Iterator[Locations]:
        """Build the metadata index, and give the records' locations on the way."""
        transaction, table, done = self._transaction, MetadataEditor(self._transaction.snapshot, Root()), 0
        for whole in source.parts():
            for part in (whole[start : start + INDEXED_ROWS] for start in range(0, len(whole), INDEXED_ROWS)):
                its_places, done = places[done : done + len(part)], done + len(part)
                rows = transaction.run(table.allot(its_places))
                described = part.metadata.astype(bool)
                table.describe(
                    zip(rows[described].tolist(), repeat(b""), part.metadata[described], strict=False)
                )
                transaction.run(table.write(transaction.draft, only_full=True))
                transaction.run(transaction.draft.flush())
                yield dict(zip(part.ids.tolist(), packed(part, its_places, rows), strict=True))
        transaction.run(table.write(transaction.draft))

    def _prepare_edit(self, old: Records, new: Records) -> Steps[bool]:
        """Return whether an edit can make this change. If not, it takes a build."""
        if len(old) and not (yield from self._scheme.forget(old, new)):
            return False
        gone, come = changed_objects(self._transaction.snapshot, old, new)
        self._state.departed += len(gone)
        return not ((len(gone) or len(come)) and (yield from self._scheme.has_drifted(gone, come)))

    def _edit(self, old: Records, removed: Locations, new: Records) -> Steps[None]:
        draft, state, ids = self._transaction.draft, self._state, self._indexes.ids
        places = yield from self._scheme.edit(draft, places_of(removed), new)
        fresh = set(new.ids)
        moved = yield from ids.get(id for id in places if id not in fresh)
        moved = {id: location & ~PLACE | places[id] for id, location in moved.items()}

        # A record that is replaced or moved keeps its row, so its columns change only where it does.
        table = MetadataEditor(draft.snapshot, (yield from self._indexes.metadata.root()))
        row_of = {id: location >> ROW_SHIFT for id, location in (removed | moved).items()}
        kept_rows = np.array(list(row_of.values()), np.int64)
        yield from table.open(kept_rows)
        table.place(kept_rows, np.array([places.get(id, FREE) for id in row_of], np.int64))
        born = [id for id in new.ids if id not in row_of]
        allotted = yield from table.allot(np.array([places[id] for id in born], np.int64))
        before = {row_of[id]: metadata for id, metadata in zip(old.ids, old.metadata, strict=True)}
        row_of.update(zip(born, allotted.tolist(), strict=True))
        rows = [row_of[id] for id in new.ids]
        after = dict(zip(rows, new.metadata, strict=True))
        table.describe(
            (row, before.get(row, b""), after.get(row, b"")) for row in before.keys() | after.keys()
        )
        draft.retire([state.metadata])
        yield from table.write(draft)

        located = packed(new, np.array([places[id] for id in new.ids], np.int64), np.array(rows, np.int64))
        changes = dict.fromkeys(removed) | moved | dict(zip(new.ids, located, strict=True))
        state.ids = yield from ids.updated(draft, changes)
        state.count += len(new) - len(old)


def _no_parts() -> Iterator[Records]:
    return iter(())
