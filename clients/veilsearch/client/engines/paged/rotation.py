"""What `rotate` adds to a rebuild: every payload is copied under the new epoch's keys."""

import copy
from collections.abc import Iterable
from dataclasses import replace

from veilsearch.client.metrics.forms import boxed
from veilsearch.client.store import payloads
from veilsearch.client.store.payload_file import StoredPayload
from veilsearch.client.store.records import Records
from veilsearch.client.store.view import Transaction


class Rotation:
    def __init__(self, transaction: Transaction) -> None:
        """Move the transaction to a new epoch."""
        self._old_view, self._transaction = copy.copy(transaction), transaction
        self._copies = {b"": b""}  # references, by those of the originals
        transaction.rekey()

    def copy(self, references: Iterable[bytes]) -> None:
        old = [pinned for pinned in references if pinned not in self._copies]
        new = payloads.upload(self._transaction, [StoredPayload(self._old_view, pinned) for pinned in old])
        self._copies.update(zip(old, (reference.encode() for reference in new), strict=True))

    def copies_of(self, references: Iterable[bytes]) -> list[bytes]:
        return list(map(self._copies.__getitem__, references))

    def moved(self, records: Records) -> Records:
        """With the copies of their payloads in place of the originals."""
        return replace(records, payloads=boxed(self.copies_of(records.payloads)))
