"""The ways to read payloads: by id, those of a query's hits, and all of them."""

import io
from collections.abc import Callable, Iterable
from typing import BinaryIO

from veilsearch.client.engines.reader import Reader
from veilsearch.client.errors import NotFound, PermissionDenied
from veilsearch.client.inputs import json_values
from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.metrics import Batch
from veilsearch.client.results import Hit
from veilsearch.client.store.payload_file import open_payloads
from veilsearch.client.store.records import Records

WHOLE_ROUND_BYTES = 256 << 20  # of payloads that the caller wants in memory anyway


def pinned_by(reader: Reader, id: str) -> bytes:
    """The reference to one record's payload."""
    payloads = _chosen(reader, [id]).payloads
    if not any(payloads):
        raise NotFound(f"the record {id!r} {'has no payload' if len(payloads) else 'does not exist'}")
    return bytes(payloads[0])


def of_ids(reader: Reader, ids: list[str]) -> dict[str, bytes]:
    owners = _owners([_chosen(reader, ids)])
    files = open_payloads(reader.view, owners, WHOLE_ROUND_BYTES)
    found = {owners[pinned]: file.readall() for pinned, file in files}
    return {id: found[id] for id in ids if id in found}


def of_hits(reader: Reader, query: Batch, spec: QuerySpec) -> list[tuple[Hit, bytes | None]]:
    """Under anonymity every candidate's payload is read whole, in the order of their random addresses."""
    [search] = reader.search(query, QuerySpec(None) if reader.scheme.anonymous else spec)
    hits = [
        (distance, found)
        for distance, found in search.best
        if distance <= spec.radius
        and (not spec.where or spec.where.matches(json_values.decode(found.metadata)))
    ][: spec.k]
    payloads: dict[bytes, bytes | None] = {found.payload: None for _, found in hits}
    candidates = (found.payload for _, found in search.best if found.payload)
    for pinned, file in open_payloads(reader.view, candidates, WHOLE_ROUND_BYTES):
        content = file.readall()
        if pinned in payloads:
            payloads[pinned] = content
    return [(hit, payloads[found.payload]) for hit, (_, found) in zip(reader.hits(hits), hits, strict=True)]


def of_all(reader: Reader, save: Callable[[str, BinaryIO], object]) -> None:
    owners = _owners(reader.select(None, None))
    for pinned, file in open_payloads(reader.view, owners):
        save(owners[pinned], io.BufferedReader(file))


def _chosen(reader: Reader, ids: list[str]) -> Records:
    if reader.scheme.anonymous:
        raise PermissionDenied(
            "under anonymity, fetching one payload would show the server which record you want;"
            " query_payloads fetches those of all the candidates, and export_payloads every one"
        )
    return reader.get(ids)


def _owners(parts: Iterable[Records]) -> dict[bytes, str]:
    """The id of the record that each reference belongs to."""
    return {
        pinned: id for part in parts for id, pinned in zip(part.ids, part.payloads, strict=True) if pinned
    }
