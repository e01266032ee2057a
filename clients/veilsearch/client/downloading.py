"""The three ways to read payloads: one by its id, those of a query's hits, and all of them."""

import io
from collections.abc import Callable
from typing import BinaryIO

from veilsearch.client import documents
from veilsearch.client.errors import NotFound, PermissionDenied
from veilsearch.client.metrics import Batch
from veilsearch.client.reading import Reader
from veilsearch.client.results import Hit
from veilsearch.client.schemes.nearest import Goal, Nearest
from veilsearch.client.store.payload_file import PayloadFile


def pinned_by(reader: Reader, id: str) -> bytes:
    """The reference to one record's payload."""
    if reader.scheme.anonymous:
        raise PermissionDenied(
            "under anonymity, fetching one payload would show the server which record you want;"
            " query_payloads fetches those of all the candidates, and export_payloads every one"
        )
    payloads = reader.get([id]).payloads
    if not any(payloads):
        raise NotFound(f"the record {id!r} {'has no payload' if len(payloads) else 'does not exist'}")
    return bytes(payloads[0])


def of_hits(reader: Reader, query: Batch, goal: Goal) -> list[tuple[Hit, bytes | None]]:
    """Under anonymity every candidate's payload is read whole, in the order of their random addresses."""
    if not reader.state.count:
        return []
    search = Nearest(reader.snapshot.space, query, Goal(None) if reader.scheme.anonymous else goal)
    reader.view.run(reader.scheme.search([search]))
    hits = [
        (distance, found)
        for distance, found in search.best
        if distance <= goal.radius
        and (not goal.where or goal.where.matches(documents.decode(found.metadata)))
    ][: goal.k]
    payloads: dict[bytes, bytes | None] = {found.payload: None for _, found in hits}
    for pinned in sorted(found.payload for _, found in search.best if found.payload):
        content = PayloadFile(reader.view, pinned).readall()
        if pinned in payloads:
            payloads[pinned] = content
    return [(reader.hit(distance, found), payloads[found.payload]) for distance, found in hits]


def of_all(reader: Reader, save: Callable[[str, BinaryIO], object]) -> None:
    for part in reader.select(None, None):
        for id, pinned in zip(part.ids, part.payloads, strict=True):
            if pinned:
                save(id, io.BufferedReader(PayloadFile(reader.view, pinned)))
