"""Filling a new collection from another, which may have another location and another owner."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import tee
from operator import itemgetter
from typing import Any

from veilsearch.client.engines.base import Engine
from veilsearch.client.engines.reader import Reader
from veilsearch.client.engines.upsert import Upsert
from veilsearch.client.errors import IntegrityError, Unavailable
from veilsearch.client.results import Verified
from veilsearch.client.store.heads import HeadChanged
from veilsearch.client.store.payload_file import StoredPayload
from veilsearch.client.store.records import Records
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.store.view import Transaction
from veilsearch.client.transport.meter import Meter
from veilsearch.v1.limits import LEASE_BYTES


def fill(target: Engine, source: Reader, parts: Iterator[Records], progress: Progress) -> Verified:
    """Store the records, verify them, and only then clear the mark that hides the target. It is closed."""
    with closing(target):
        if source.state.total:
            columns = (map(itemgetter(n), rows) for n, rows in enumerate(tee(_rows(source, parts), 4)))
            ids, objects, metadata, payloads = columns
            target.write(Upsert(ids, metadata, None, objects, payloads), progress)
        verified = target.verify(progress)
    if verified.records != source.state.total:
        raise IntegrityError("the copy has another number of records than its source; run `verify` on that")
    while True:
        head, lease = target.head(meter := Meter(), refresh=True), os.urandom(LEASE_BYTES)
        transaction = Transaction(target.slot, head, target.metric, meter, lease, progress)
        transaction.state.copying = False
        with suppress(HeadChanged):
            transaction.commit()
            return verified


def _rows(source: Reader, parts: Iterator[Records]) -> Iterator[tuple[Any, ...]]:
    def check_unexpired() -> None:
        try:
            source.view.check_unexpired()
        except HeadChanged:  # which the target's write would take for a race of its own
            raise Unavailable("a payload was erased from the source during the copy; copy it again") from None

    for part in parts:
        for record, pinned in zip(source.records(part), part.payloads, strict=True):
            payload = StoredPayload(source.view, pinned, check_unexpired) if pinned else None
            yield record.id, record.object, record.metadata, payload
