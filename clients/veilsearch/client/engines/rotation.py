"""`rotate`: a full copy under a new epoch, staged beside the old one and swapped in by a single commit.

Until that commit nothing has changed, so an interruption leaves only uploads that expire with their lease.
"""

import copy
import io
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from veilsearch.client.metrics.forms import boxed
from veilsearch.client.store import payloads
from veilsearch.client.store.payload_file import PayloadFile
from veilsearch.client.store.payloads import CHUNK_BYTES, PayloadSource, Reference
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


def rekeyed(transaction: Transaction, records: Records) -> Records:
    """Move the transaction to a new epoch, copy these records' payloads into it, and return the records."""
    old_view = copy.copy(transaction)
    transaction.rekey()

    rows = np.flatnonzero(list(map(bool, records.payloads)))
    old = records.payloads[rows]
    new = payloads.upload(transaction, [_StoredPayload(old_view, pinned) for pinned in old])
    transaction.draft.retire(Reference.decode(pinned).address for pinned in old)
    transaction.draft.added += [reference.address for reference in new]
    references = records.payloads.copy()
    references[rows] = boxed(map(Reference.encode, new))
    return replace(records, payloads=references)
