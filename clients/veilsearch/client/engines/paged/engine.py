"""The paged engine: a read runs on one version, a small write goes to the log, a long one to the indexes."""

import contextvars
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, TypeVar

from veilsearch.client.engines.base import Engine, Overrides
from veilsearch.client.engines.changes import Change
from veilsearch.client.engines.paged import appender
from veilsearch.client.engines.paged.announcer import Displaced
from veilsearch.client.engines.paged.appender import Appender, TooLarge
from veilsearch.client.engines.paged.long_write import LongWrite
from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.engines.paged.writer import PagedWriter, entry_for
from veilsearch.client.engines.upsert import Upsert
from veilsearch.client.errors import InvalidInput, NotFound, VeilsearchError
from veilsearch.client.metrics import Metric
from veilsearch.client.store import log as logs
from veilsearch.client.store.heads import HeadChanged, TrustedHead, contended
from veilsearch.client.store.records import Records
from veilsearch.client.store.slot import Slot
from veilsearch.client.store.snapshot import Progress, no_progress
from veilsearch.client.store.state import State
from veilsearch.client.store.view import Transaction, View
from veilsearch.client.transport.base import Unanswered
from veilsearch.client.transport.meter import Meter
from veilsearch.v1.limits import LEASE_BYTES

T = TypeVar("T")

# Every client downloads the log and every query ranks it, so it is folded when it passes any of these.
# At half the bytes, folds of large records rewrite a third more pages for each.
FOLDED_BYTES, FOLDED_RECORDS, FOLDED_ENTRIES = 1 << 20, 1024, 256
MIN_ATTEMPTS = 8  # a slow operation gets this many, even past the timeout
PAUSED_POLL_S = 0.01
FAILED_FOLD_S = 30.0  # before another is tried

log = logging.getLogger("veilsearch")


class PagedEngine(Engine):
    def __init__(self, slot: Slot, collection_id: bytes, metric: Metric | None) -> None:
        super().__init__(slot, collection_id, metric)
        self._appender = Appender(self)
        self._folding: threading.Thread | None = None
        self._starting, self._fold_after = threading.Lock(), 0.0
        self._check_again = False  # whether another fold may be due when the running one ends

    def run(self, operation: Callable[[View], T], meter: Meter | None = None) -> T:
        meter, give_up = meter or Meter(), time.monotonic() + self.slot.driver.timeout_s
        for attempt in count():
            # A head that came during this call is new enough: asking again could starve it.
            view = View(self.slot, self.head(meter), self.metric, meter, fresh=attempt > 0)
            try:
                try:
                    result = operation(view)
                except (InvalidInput, NotFound):
                    view.confirm_fresh()  # it may be a fault only against an old head
                    raise
                view.confirm_fresh()
                return result
            except HeadChanged:
                if attempt >= MIN_ATTEMPTS and time.monotonic() > give_up:
                    break
        raise contended()

    def reader(self, view: View, overrides: Overrides | None = None) -> PagedReader:
        return PagedReader(view, overrides)

    def write(self, change: Change[T], progress: Progress) -> T:
        self.slot.key.require_writer()
        lease, meter = os.urandom(LEASE_BYTES), Meter()
        # The checks and the payloads take their time on the caller's thread, and hold nobody up.
        with self._freeing(lease, lambda: bool(change.uploaded)):
            self._prepare(change, lease, meter, progress)
            records, nbytes = change.size if isinstance(change, Upsert) else (0, 0)
            if records <= appender.MOST_RECORDS and nbytes <= 2 * appender.MOST_BYTES:
                with suppress(TooLarge):
                    result = self._appender.submit(change, lease, progress)
                    self._fold_if_due()
                    return result
            touched = self._write_long(lambda write: _make(write, change), progress, change, lease)
        return change.result(touched)

    def rebuild(self, progress: Progress, *, rekey: bool, without: bytes | None = None) -> None:
        def draft(write: LongWrite) -> int:
            (writer := PagedWriter(write.transaction, write.reader)).rebuild(rekey=rekey)
            write.transaction.draft.purge = True
            return write.commit(writer, set())

        self._write_long(draft, progress, revoking=without)

    def fold(self) -> None:
        """Fold the log into the indexes now, on this thread."""
        self._write_long(_fold, no_progress)

    def head_to_follow(self, meter: Meter) -> TrustedHead:
        """The head, once a long write that has asked for a pause has committed or has had its time."""
        head = self.head(meter)
        if (announced := head.state.announced) and announced.pause_s:
            until = time.monotonic() + announced.pause_s
            while time.monotonic() < until and head.state.announced == announced and announced.live:
                time.sleep(PAUSED_POLL_S)
                head = self.head(meter, refresh=True)
        return head

    def before_sharing(self) -> None:
        if self.slot.key.writes and self.head(Meter(), refresh=True).state.log.supersedes:
            self.fold()

    def settle(self) -> None:
        """Wait for the fold that is running in the background, if one is."""
        if folding := self._folding:
            folding.join()

    def close(self) -> None:
        self._fold_after = float("inf")
        self.settle()

    def _prepare(self, change: Change[Any], lease: bytes, meter: Meter, progress: Progress) -> None:
        """Again under the new keys, if the collection turns out to have been rotated."""
        for _ in range(MIN_ATTEMPTS):
            transaction = Transaction(self.slot, self.head(meter), self.metric, meter, lease, progress)
            with (
                suppress(HeadChanged),
                self._freeing(lease, partial(attrgetter("sent_payloads"), transaction)),
            ):
                return change.prepare(transaction, PagedReader(transaction))
        raise contended()

    def _write_long(
        self,
        draft: Callable[[LongWrite], int],
        progress: Progress,
        change: Change[Any] | None = None,
        lease: bytes | None = None,
        revoking: bytes | None = None,
    ) -> int:
        self.slot.key.require_writer()
        self.slot.driver.check_usable()
        with self.slot.writing:
            for _ in range(MIN_ATTEMPTS):
                lease = lease or os.urandom(LEASE_BYTES)
                with suppress(Displaced, HeadChanged), self._freeing(lease):
                    with LongWrite(self, lease, progress, change, revoking=revoking) as write:
                        touched = draft(write)
                    self._fold_if_due()
                    return touched
                lease = None
        raise contended()

    @contextmanager
    def _freeing(self, lease: bytes, needed: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Free the uploads of a write that gives up. If the service is silent, they go with their lease."""
        try:
            yield
        except BaseException as error:
            if needed() and not isinstance(error, Unanswered):
                with suppress(VeilsearchError):
                    contextvars.Context().run(self.slot.abandon, lease)  # even if the call was cancelled
            raise

    def _fold_if_due(self) -> None:
        with (
            self._starting,
            suppress(VeilsearchError),
        ):  # the caller's write is stored, whatever has come since
            self._check_again = True
            idle = not (self._folding and self._folding.is_alive())
            if idle and time.monotonic() >= self._fold_after and _is_due(self.head(Meter()).state):
                # It is no daemon, so a program that ends without closing its client still finishes the fold.
                self._folding = threading.Thread(
                    target=self._fold_while_due, name="veilsearch-fold", daemon=False
                )
                self._folding.start()

    def _fold_while_due(self) -> None:
        """A write that comes during a fold starts none, so its payloads would wait for a later write."""
        while True:
            self._fold_quietly()
            with self._starting:
                if not self._check_again:
                    self._folding = None
                    return
                self._check_again = False

    def _fold_quietly(self) -> None:
        lease = os.urandom(LEASE_BYTES)
        try:
            with self.slot.writing:
                if _is_due(self.head(Meter()).state):
                    with (
                        self._freeing(lease),
                        LongWrite(self, lease, no_progress, None, yields=True) as write,
                    ):
                        _fold(write)
        except (Displaced, HeadChanged, NotFound):
            pass
        except VeilsearchError as error:
            self._check_again = False
            self._fold_after = max(self._fold_after, time.monotonic() + FAILED_FOLD_S)
            log.warning(
                "the log of %r could not be folded, so queries slow down as it grows: %s",
                self.slot.name,
                error,
            )


def _is_due(state: State) -> bool:
    root = state.log
    if not root.tail or (state.announced and state.announced.live):
        return False
    return (
        root.nbytes >= FOLDED_BYTES
        or root.records >= FOLDED_RECORDS
        or logs.entry_count(root) >= FOLDED_ENTRIES
        or root.frees_payloads
        or state.announced is not None  # its writer has stopped, and its uploads are to be freed
        or (state.count > 0 and not state.metadata)
    )


def _fold(write: LongWrite) -> int:
    (writer := PagedWriter(write.transaction, write.reader)).fold()
    return write.commit(writer, set())


def _make(write: LongWrite, change: Change[Any]) -> int:
    """A large upsert is merged into a build. Any other change is laid over the log, and folded with it."""
    reader = write.reader
    if isinstance(change, Upsert) and 4 * change.size[0] >= reader.state.total:
        (writer := PagedWriter(write.transaction, reader)).rebuild_with(change)
        return write.commit(writer, set())
    effect = change.apply(Records.join(change.touched(reader)))
    if len(effect.new):
        reader.view.run(reader.scheme.admits(effect.new))  # for its errors
    entry_for(reader, effect)
    (writer := PagedWriter(write.transaction, reader)).fold()
    return write.commit(writer, set(effect.old.ids))


ENGINE = PagedEngine
