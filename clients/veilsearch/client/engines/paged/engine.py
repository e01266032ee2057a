"""The paged engine: it runs each operation on one version, and again if the head changes under it."""

import os
import random
import time
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from veilsearch.client.engines.base import Engine, Overrides
from veilsearch.client.engines.changes import Change
from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.engines.paged.writer import PagedWriter
from veilsearch.client.engines.rotation import rekeyed
from veilsearch.client.errors import InvalidInput, NotFound, Unavailable
from veilsearch.client.store.records import Records
from veilsearch.client.store.slot import HeadChanged
from veilsearch.client.store.snapshot import Progress, no_progress
from veilsearch.client.store.view import Transaction, View
from veilsearch.client.transport.meter import Meter
from veilsearch.v1.limits import LEASE_BYTES

T = TypeVar("T")
V = TypeVar("V", bound=View)

MIN_ATTEMPTS = 8  # a slow operation gets this many, even past the timeout


class PagedEngine(Engine):
    def run(self, operation: Callable[[View], T], meter: Meter | None = None) -> T:
        return self._retrying(View, operation, meter or Meter())

    def reader(self, view: View, overrides: Overrides | None = None) -> PagedReader:
        return PagedReader(view, overrides)

    def write(self, change: Change[T], progress: Progress) -> T:
        def draft(transaction: Transaction) -> T:
            old, new, result = change.plan(transaction, reader := PagedReader(transaction))
            PagedWriter(transaction, reader).replace(old, new)
            return result

        return self.transact(draft, progress)

    def rebuild(self, progress: Progress, *, rekey: bool) -> None:
        def draft(transaction: Transaction) -> None:
            records = Records.join(PagedReader(transaction).select(None, None))
            # Building afresh also draws new anchors and hash functions, which a revoked reader knew.
            records = rekeyed(transaction, records) if rekey else records
            PagedWriter(transaction, PagedReader(transaction)).rebuild(records)
            transaction.draft.purge = True

        self.transact(draft, progress)

    def transact(self, operation: Callable[[Transaction], T], progress: Progress = no_progress) -> T:
        """Commit what `operation` drafts, atomically. After a lost race it runs again, on the new head."""
        self.slot.key.require_owner()
        self.slot.driver.check_usable()
        lease = os.urandom(LEASE_BYTES)

        def attempt(transaction: Transaction) -> T:
            transaction.begin(lease, progress)
            result = operation(transaction)
            transaction.commit()
            return result

        with self.slot.writing:
            return self._retrying(Transaction, attempt, Meter())

    def _retrying(self, kind: type[V], operation: Callable[[V], T], meter: Meter) -> T:
        give_up = time.monotonic() + self.slot.driver.timeout_s
        for attempt in count():
            # A head that came during this call is new enough for a read: asking again could starve it.
            started, view = (
                time.monotonic(),
                kind(self.slot, self.head(meter), self.metric, meter, attempt > 0),
            )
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
            if kind is Transaction and attempt:
                time.sleep(random.uniform(0, min(attempt, 8) * min(time.monotonic() - started, 0.25)))
                self.slot.refresh(meter)
        raise Unavailable("other clients keep changing the collection, and nothing was changed; try again")


ENGINE = PagedEngine
