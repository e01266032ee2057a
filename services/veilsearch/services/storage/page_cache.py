"""A replica's cache of pages, which follows the purges of every replica.

A page never changes, so a warm read need not ask the database about it. But a purge must reach the cache.
Purges are numbered in the database; a cache serves only within TRUST_S of asking for new ones, and a purge
waits that long before it is acknowledged.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from cachetools import LRUCache

from veilsearch.services.errors import CannotStore
from veilsearch.services.storage.postgres import Tables
from veilsearch.services.storage.schema import scope_of

TRUST_S = 0.2
WATCH_S = 1.0  # how soon an idle replica lets go of what was purged
ENTRY_BYTES = 300  # Python's own cost of holding a page


def _cost(page: bytes) -> int:
    return len(page) + ENTRY_BYTES


class PageCache:
    def __init__(self, tables: Tables, limit_bytes: int, on_purge: Callable[[bytes], None] | None) -> None:
        self._tables, self._on_purge = tables, on_purge
        self._pages: LRUCache[tuple[bytes, bytes], bytes] = LRUCache(limit_bytes, _cost)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._trusted_until = 0.0
        self._last_purge: int = tables.read("SELECT purges FROM veilsearch.store")[0][0]
        self._watcher = threading.Thread(target=self._watch, name="purge watcher", daemon=True)
        self._watcher.start()

    @property
    def size_bytes(self) -> int:
        return int(self._pages.currsize)

    def pages(
        self,
        slot: bytes,
        addresses: Sequence[bytes],
        read: Callable[[bytes, Sequence[bytes]], Iterator[dict[bytes, bytes]]],
    ) -> Iterator[bytes]:
        missing = []
        for address in dict.fromkeys(addresses):
            self._catch_up()
            with self._lock:
                page = self._pages.get((slot, address))
            if page is None:
                missing.append(address)
            else:
                yield page
        if missing:
            last_purge = self._last_purge
            for found in read(slot, missing):
                self._keep(slot, found, last_purge)
                yield from found.values()

    @contextmanager
    def purging(self, slot: bytes) -> Iterator[None]:
        """Announce that the ledger has forgotten pages. When the block ends, no replica serves them."""
        with self._tables.begin() as db:
            # The counter's row lock makes purges appear in the order of their numbers. The clock keeps the
            # numbers rising when the database is rewound under running replicas.
            db.run(
                "WITH counted AS (UPDATE veilsearch.store"
                " SET purges = greatest(purges + 1, extract(epoch FROM now()) * 1000) RETURNING purges)"
                " UPDATE veilsearch.collections SET purged = counted.purges FROM counted WHERE id = ?",
                scope_of(slot).id,
            )
        distrusted_at = time.monotonic() + TRUST_S
        yield
        time.sleep(max(0.0, distrusted_at - time.monotonic()))
        self._catch_up()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()

    def _keep(self, slot: bytes, found: dict[bytes, bytes], last_purge: int) -> None:
        with self._lock:
            if last_purge != self._last_purge:  # they may have been read just before it
                return
            for address, page in found.items():
                if _cost(page) <= self._pages.maxsize:
                    self._pages[slot, address] = page

    def _catch_up(self) -> None:
        if (asked_at := time.monotonic()) < self._trusted_until:
            return
        query = "SELECT slot, purged FROM veilsearch.collections WHERE purged > ?"
        purged = dict(self._tables.read(query, self._last_purge))
        with self._lock:
            if purged:
                for key in [key for key in self._pages if key[0] in purged]:
                    del self._pages[key]
                self._last_purge = max(self._last_purge, *purged.values())
            self._trusted_until = max(self._trusted_until, asked_at + TRUST_S)
        if self._on_purge:
            for slot in purged:
                self._on_purge(slot)

    def _watch(self) -> None:
        while not self._closed.wait(WATCH_S):
            with suppress(CannotStore):
                self._catch_up()
