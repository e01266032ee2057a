"""What `rotate` adds to a rebuild: every payload is copied under the new epoch's keys."""

import copy
import io
from collections.abc import Iterable, Iterator
from dataclasses import replace

from veilsearch.client.metrics.forms import boxed
from veilsearch.client.store import payloads
from veilsearch.client.store.payload_file import PayloadFile
from veilsearch.client.store.payloads import CHUNK_BYTES, PayloadSource
from veilsearch.client.store.records import Records
from veilsearch.client.store.view import Transaction, View


class _StoredPayload(PayloadSource):
    """A payload that is streamed from the server only when its turn comes."""

    def __init__(self, view: View, pinned: bytes) -> None:
        self._view, self._pinned = view, pinned

    def chunks(self) -> Iterator[bytes]:
        with io.BufferedReader(PayloadFile(self._view, self._pinned)) as file:
            while len(chunk := file.read(CHUNK_BYTES)) == CHUNK_BYTES:
                yield chunk
            yield chunk


class Rotation:
    def __init__(self, transaction: Transaction) -> None:
        """Move the transaction to a new epoch."""
        self._old_view, self._transaction = copy.copy(transaction), transaction
        self._copies = {b"": b""}  # references, by those of the originals
        transaction.rekey()

    def copy(self, references: Iterable[bytes]) -> None:
        old = [pinned for pinned in references if pinned not in self._copies]
        new = payloads.upload(self._transaction, [_StoredPayload(self._old_view, pinned) for pinned in old])
        self._copies.update(zip(old, (reference.encode() for reference in new), strict=True))

    def copies_of(self, references: Iterable[bytes]) -> list[bytes]:
        return list(map(self._copies.__getitem__, references))

    def moved(self, records: Records) -> Records:
        """With the copies of their payloads in place of the originals."""
        return replace(records, payloads=boxed(self.copies_of(records.payloads)))
