"""Small writes: each becomes an entry of the log, and those of one client's threads share their commits.

After a lost race a write is planned again on the new head. That costs no round, because the entries that won
came with the reply, and the pages that it has read are the same until the log is folded.
"""

import contextvars
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from veilsearch.client.engines.base import Engine
from veilsearch.client.engines.changes import Change, Effect
from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.engines.paged.writer import PagedWriter, addresses_of, entry_for
from veilsearch.client.errors import InvalidInput, NotFound, Unavailable, VeilsearchError
from veilsearch.client.store import log as logs
from veilsearch.client.store.downloads import Pages
from veilsearch.client.store.heads import HeadChanged, TrustedHead, contended
from veilsearch.client.store.log import Log
from veilsearch.client.store.records import Records
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.store.view import Transaction
from veilsearch.client.transport.driver import cancellation
from veilsearch.client.transport.meter import Meter

T = TypeVar("T")

MOST_RECORDS, MOST_BYTES = 1024, 1 << 20  # in a small write
MOST_SHARING = 64  # writes in one commit
MIN_ATTEMPTS = 8  # a write gets this many, even past the timeout


class TooLarge(Exception):
    """The change is no small write. Nothing was stored, and its uploads are still there."""


@dataclass(eq=False)
class _Write:
    change: Change[Any]
    lease: bytes
    progress: Progress
    alone: bool  # it has uploads, which only a commit under its own lease can add, or it may fix the layout
    pages: dict[bytes, Pages] = field(default_factory=dict)  # that it has read, by the log's id
    cancelled: threading.Event | None = field(default_factory=cancellation.get)  # its caller's
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class Appender:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._queue: list[_Write] = []
        self._committing = False
        self._callers: set[int] = set()  # the threads that are in `submit`
        self._changed = threading.Condition()

    def submit(self, change: Change[T], lease: bytes, progress: Progress) -> T:
        """Whichever thread finds no commit under way makes the next one, for all the writes that wait."""
        head = self._engine.head(meter := Meter())
        write = _Write(change, lease, progress, bool(change.uploaded) or not head.state.layout)
        self._callers.add(caller := threading.get_ident())
        try:
            if len(self._callers) > 1:  # it reads now, beside the others, so that a shared commit need not
                with suppress(HeadChanged, VeilsearchError, TooLarge):
                    transaction = self._transaction(head, [write], meter)
                    self._planned(change, transaction, PagedReader(transaction))
                self._engine.slot.driver.check_usable()
            with self._changed:
                self._queue.append(write)
            while batch := self._next_batch(write):
                self._lead(batch, write)
        finally:
            self._callers.discard(caller)
            with self._changed, suppress(ValueError):
                self._queue.remove(write)
        if write.error:
            raise write.error
        return cast(T, write.result)

    def _next_batch(self, own: _Write) -> list[_Write]:
        """Wait until this thread's write is done, or until it falls to this thread to commit some."""
        with self._changed:
            self._changed.wait_for(lambda: own.done or not self._committing)
            if own.done:
                return []
            first = self._queue[0]
            batch = (
                [first] if first.alone else [each for each in self._queue if not each.alone][:MOST_SHARING]
            )
            self._queue, self._committing = [each for each in self._queue if each not in batch], True
            return batch

    def _lead(self, batch: list[_Write], own: _Write) -> None:
        try:
            # Cancelling one call must not cancel the others.
            self._commit(batch) if batch == [own] else contextvars.Context().run(self._commit, batch)
        except BaseException as error:
            doubt = Unavailable("a write that shared this one's commit was interrupted; read it back")
            for write in batch:
                write.error = error if isinstance(error, Exception) else doubt
            if not isinstance(error, Exception):
                raise
        finally:
            with self._changed:
                for write in batch:
                    write.done = True
                self._committing = False
                self._changed.notify_all()

    def _commit(self, batch: list[_Write]) -> None:
        meter, give_up = Meter(), time.monotonic() + self._engine.slot.driver.timeout_s
        sent = False
        for attempt in count():
            transaction = self._transaction(self._engine.head_to_follow(meter), batch, meter)
            try:
                if self._draft(transaction, batch, first_attempt=not attempt):
                    sent = True
                    transaction.commit(retries=not transaction.draft.rebuilt)
                elif not attempt:  # its outcome is right only if the head is still the newest
                    transaction.fresh = False
                    transaction.confirm_fresh()
                elif sent and not batch[0].change.uploaded:  # it lost, and has nothing left to commit
                    self._engine.slot.abandon(transaction.lease)
                return
            except HeadChanged:
                if attempt >= MIN_ATTEMPTS and time.monotonic() > give_up:
                    break
        raise contended()

    def _transaction(self, head: TrustedHead, batch: list[_Write], meter: Meter) -> Transaction:
        engine, [first, *others] = self._engine, batch
        transaction = Transaction(engine.slot, head, engine.metric, meter, first.lease, first.progress)
        transaction.opened = first.pages.setdefault(head.state.log.id, {})
        for write in others:
            transaction.opened.update(write.pages.pop(head.state.log.id, {}))
        return transaction

    def _draft(self, transaction: Transaction, batch: list[_Write], *, first_attempt: bool) -> bool:
        """Plan the writes one after another, and note their outcomes. Return whether records change."""
        reader, state, draft = PagedReader(transaction), transaction.state, transaction.draft
        entries, logged, frees_payloads = [], reader.log.changes, False
        for write in batch:
            if write.cancelled and write.cancelled.is_set():
                write.error = Unavailable("the call was cancelled")
                continue
            next_id = state.next_id
            try:
                (old, new), entry = self._planned(write.change, transaction, reader)
            except (InvalidInput, NotFound, TooLarge) as error:
                state.next_id, write.error = next_id, error
                continue
            write.result, write.error = write.change.result(len(old)), None
            draft.added += addresses_of(write.change.uploaded)
            frees_payloads |= not old.references() <= new.references()
            entries.append(entry)
        if not (entry := Log.join(entries)).changes:
            return False
        busy = state.announced is not None and state.announced.live
        # A first write is built at once, so it is the one to learn if the scheme cannot take its records.
        most_of_it = not state.count or (first_attempt and 4 * len(entry.changes) >= state.total)
        if most_of_it and len(batch) == 1 and not busy and state.log.nbytes <= MOST_BYTES:
            (writer := PagedWriter(transaction, reader)).rebuild()
            draft.retire(addresses_of(writer.dead))
            return True
        logs.append(draft, entry)
        supersedes = bool(entry.shadowed) or len(reader.log.changes) < len(logged) + sum(
            len(e.changes) for e in entries
        )
        state.log = replace(
            state.log,
            growth=reader.log.growth,
            supersedes=state.log.supersedes or supersedes,
            frees_payloads=state.log.frees_payloads or frees_payloads,
        )
        state.announced = state.announced and replace(state.announced, pause_s=0.0)
        return True

    def _planned(
        self, change: Change[Any], transaction: Transaction, reader: PagedReader
    ) -> tuple[Effect, Log]:
        change.prepare(transaction, reader)
        effect = change.apply(Records.join(_at_most(change.touched(reader))))
        if len(new := effect.new) and (
            new.nbytes(reader.snapshot.space.form).sum() > MOST_BYTES
            or not transaction.run(reader.scheme.admits(new))
        ):
            raise TooLarge
        return effect, entry_for(reader, effect)


def _at_most(parts: Iterable[Records]) -> Iterator[Records]:
    total = 0
    for part in parts:
        if (total := total + len(part)) > MOST_RECORDS:
            raise TooLarge
        yield part
