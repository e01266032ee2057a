"""Answers lookups in server tables, which it keeps in a bounded cache that any replica can fill alike."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from veilsearch.services.errors import BadRequest
from veilsearch.services.ranking import ServerTable
from veilsearch.services.settings import Settings
from veilsearch.services.shares import Hold
from veilsearch.services.storage.base import Storage
from veilsearch.services.tag_index import Positions
from veilsearch.v1.index_pb2 import Answers, Lookup
from veilsearch.v1.limits import MAX_LOOKUPS, MAX_MASKS

LOADS_AT_ONCE = 4
FOUND_ROW_BYTES, ROW_COPIES = 128, 4  # what an answer takes while it is made
LAST_SEQUENCE = 2**63 - 1  # that a database can hold


class _Cached(NamedTuple):
    sequence: int
    link: list[bytes]  # names the commit, and so its whole history: a restored backup cannot match by chance
    table: ServerTable


class TableCache:
    """The newest table asked for in each slot."""

    def __init__(self, limit_bytes: int) -> None:
        self._lock = threading.Lock()
        self._loading = [threading.Lock() for _ in range(LOADS_AT_ONCE)]
        self.resize(limit_bytes)

    def resize(self, limit_bytes: int) -> None:
        """Start empty. A table that alone passes the limit is kept in place of all the others."""
        limit = max(limit_bytes, 1)
        self._tables = LRUCache[bytes, _Cached](limit, lambda cached: min(cached.table.nbytes + 1, limit))

    def table(self, storage: Storage, slot: bytes, sequence: int) -> ServerTable | None:
        """None if that version does not exist, or has lost rows to the sweep."""
        if not 0 < sequence <= LAST_SEQUENCE or not (link := storage.links(slot, sequence - 1, sequence)):
            return None
        if (old := self._get(slot)) and (old.sequence, old.link) == (sequence, link):
            return old.table
        # Otherwise every query that finds the cache cold would hold a copy of the rows at once.
        with self._loading[hash(slot) % LOADS_AT_ONCE]:
            return self._load(storage, slot, sequence, link)

    def forget(self, slot: bytes) -> None:
        with self._lock:
            self._tables.pop(slot, None)

    def _get(self, slot: bytes) -> _Cached | None:
        with self._lock:
            return self._tables.get(slot)

    def _load(self, storage: Storage, slot: bytes, sequence: int, link: list[bytes]) -> ServerTable | None:
        if (old := self._get(slot)) and (old.sequence, old.link) == (sequence, link):
            return old.table
        if old and old.link != storage.links(slot, old.sequence - 1, old.sequence):
            old = None
        if old and old.sequence < sequence and (changes := storage.rows(slot, old.sequence, sequence)):
            table = old.table.changed(changes.retired, ServerTable.of(changes.born))
        elif changes := storage.rows(slot, 0, sequence):
            table = ServerTable.of(changes.born)
        else:
            return None
        if not old or old.sequence < sequence:
            with self._lock:
                self._tables.pop(slot, None)  # or the cache would make room for both versions
                self._tables[slot] = _Cached(sequence, link, table)
        return table


# One for the process, since a link names a table wherever it is stored.
cache = TableCache(Settings.table_cache_bytes)


def look_up(
    storage: Storage, slot: bytes, sequence: int, lookups: Sequence[Lookup], hold: Hold
) -> tuple[bytes, set[bytes]]:
    """A serialised Answers, and the addresses of the pages that go with it."""
    if len(lookups) > MAX_LOOKUPS:
        raise BadRequest(f"a request holds at most {MAX_LOOKUPS} lookups")
    if (table := cache.table(storage, slot, sequence)) is None:
        return b"", set()
    answers, addresses = Answers(), set()
    held_bytes, row_bytes = 0, ROW_COPIES * table.nbytes // max(len(table), 1)
    for lookup in lookups:
        positions, counts = _find(table, lookup)
        hold(held_bytes := held_bytes + len(positions) * (FOUND_ROW_BYTES + lookup.with_rows * row_bytes))
        answer = answers.answers.add(numbers=table.numbers[positions].tolist(), counts=counts)
        if lookup.with_rows:
            answer.rows.extend(table.rows(positions))
        if lookup.with_pages:
            addresses.update(table.addresses[positions].tolist())
    return answers.SerializeToString(), addresses


def _find(table: ServerTable, lookup: Lookup) -> tuple[Positions, list[int]]:
    match lookup.WhichOneof("kind"):
        case "cells":
            return table.cells(lookup.cells.tags, lookup.limit)
        case "hamming":
            return table.by_hamming(lookup.hamming.key, lookup.limit), []
        case "product":
            tags = lookup.product.tags
            among = table.under_any(tags) if tags else np.arange(len(table))
            return table.by_product(lookup.product.vector, among, lookup.limit), [len(among)]
        case "masked":
            masked = lookup.masked
            if len(masked.masks) > MAX_MASKS:
                raise BadRequest(f"a lookup holds at most {MAX_MASKS} masks")
            positions, matched = table.within(masked.key, masked.masks, masked.radius, lookup.limit)
            return positions, [matched]
        case "numbered":
            return table.numbered(list(lookup.numbered.numbers))[: lookup.limit], []
    raise BadRequest("a lookup is of no kind that this service knows; upgrade it")
