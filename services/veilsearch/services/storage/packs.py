"""Packs: objects that hold pages, or parts of blobs, end to end.

packs         a row from before the object is uploaded until after it is deleted. No name is used twice
pages, parts  where in which pack each lies. Nothing joins a pack once it is stored
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple
from uuid import uuid4

from veilsearch.services.errors import BadRequest, CannotStore, Damaged
from veilsearch.services.storage import ledger
from veilsearch.services.storage.bucket import Bucket, Missing
from veilsearch.services.storage.postgres import PgConnection, Tables, damaged
from veilsearch.services.storage.schema import scope_of
from veilsearch.v1.batches import by_size
from veilsearch.v1.chain import address_of
from veilsearch.v1.limits import SLOT_BYTES

PACK_BYTES = 4 << 20  # what a repack writes, and what a read holds, at a time
GAP_BYTES = 64 << 10  # places this close are fetched in one request
FETCHERS = 16
UPLOAD_ATTEMPTS = 5
ADDRESSES_PER_SELECT = 4096
PLACE = "address, pack, start, size"
# The items of a new pack, from their addresses and then `layout`.
NEW_ITEMS = "unnest(?::bytea[], ?::bigint[], ?::integer[]) AS new (address, start, size)"


class Place(NamedTuple):
    address: bytes
    pack: str
    start: int
    size: int


def layout(items: Iterable[bytes]) -> tuple[list[int], list[int]]:
    """The start and the size of each, when they are packed."""
    sizes = list(map(len, items))
    return list(accumulate(sizes, initial=0))[:-1], sizes


def mark_untidy(db: PgConnection) -> None:
    """Tell the sweep that the chosen slot's packs have gained dead bytes."""
    db.run("UPDATE veilsearch.collections SET untidy = gen_random_uuid() WHERE id = ?", db.scope.id)


class Packs:
    def __init__(self, tables: Tables, bucket: Bucket, store: str) -> None:
        self._tables, self._bucket, self._store = tables, bucket, store
        self._fetchers = ThreadPoolExecutor(FETCHERS, "fetcher")

    def folder(self, slot: bytes) -> str:
        """Where the slot's packs are, with those of a restore that is to replace it."""
        return f"{self._store}/{slot[:SLOT_BYTES].hex()}"

    def upload(
        self, slot: bytes, body: Callable[[], bytes], record: Callable[[PgConnection, str], int]
    ) -> None:
        """Store a pack. `record` then gives its contents their rows, and returns how many bytes got one.

        `body` is called once the pack has a row, so that a purge knows of any copy that it makes.
        """
        for _ in range(UPLOAD_ATTEMPTS):
            pack = f"packs/{uuid4().hex}"
            with self._tables.connect(slot) as db:
                db.run("INSERT INTO packs VALUES (?, 0, ?)", pack, time.time())
            try:
                self._bucket.put(f"{self.folder(slot)}/{pack}", data := body())
                with self._tables.transaction(slot) as db:
                    query = "UPDATE packs SET size = ?, uploading_since = NULL WHERE name = ? AND NOT dead"
                    if db.run(f"{query} RETURNING 1", len(data), pack):
                        if record(db, pack) < len(data):
                            mark_untidy(db)
                        return
            except (BadRequest, Damaged):
                with self._tables.connect(slot) as db:
                    db.run("UPDATE packs SET dead = true WHERE name = ?", pack)
                raise
            # A purge took the pack for what a crash had left, perhaps before the object was there. No
            # database ever named anything in it.
            self._bucket.delete([f"{self.folder(slot)}/{pack}"])
        raise CannotStore("purges keep removing this upload, and nothing was changed; repeat the write")

    def write_pages(self, slot: bytes, lease: bytes, pages: Sequence[bytes]) -> None:
        by_address = {address_of(page): page for page in pages}

        def record(db: PgConnection, pack: str) -> int:
            query = f"INSERT INTO pages SELECT address, ?, ?, start, size FROM {NEW_ITEMS}"
            values = ledger.touch_lease(db, lease), pack, list(by_address), *layout(by_address.values())
            return sum(ledger.column(db, f"{query} ON CONFLICT DO NOTHING RETURNING size", *values))

        self.upload(slot, lambda: b"".join(by_address.values()), record)

    def read_pages(self, slot: bytes, addresses: Sequence[bytes]) -> Iterator[dict[bytes, bytes]]:
        """Those that are stored, by address, a few megabytes at a time."""

        def locate(wanted: Sequence[bytes]) -> list[Place]:
            query = f"SELECT {PLACE} FROM veilsearch.pages WHERE collection = ? AND address = ANY(?)"
            found = self._tables.read(f"{query} ORDER BY pack, start", scope_of(slot).id, list(wanted))
            return list(map(Place._make, found))

        for start in range(0, len(addresses), ADDRESSES_PER_SELECT):
            located = locate(addresses[start : start + ADDRESSES_PER_SELECT])
            for places in by_size(located, lambda place: place.size, PACK_BYTES):
                found = self.fetch(slot, places, lambda moved: locate([place.address for place in moved]))
                yield {place.address: page for place, page in found.items()}

    def fetch(
        self, slot: bytes, places: list[Place], locate_again: Callable[[list[Place]], list[Place]]
    ) -> dict[Place, bytes]:
        """The bytes at each place, in their order, going after those that a repack moves meanwhile."""
        while True:
            try:
                return self._fetch(slot, places)
            except Missing as error:
                tried, places = places, locate_again(places)
                if places == tried:
                    raise damaged(slot, str(error)) from None

    def close(self) -> None:
        self._fetchers.shutdown()

    def _fetch(self, slot: bytes, places: list[Place]) -> dict[Place, bytes]:
        def fetch(run: list[Place]) -> list[tuple[Place, bytes]]:
            first, end = run[0].start, run[-1].start + run[-1].size
            data = self._bucket.get_range(f"{self.folder(slot)}/{run[0].pack}", first, end)
            return [(place, bytes(data[place.start - first :][: place.size])) for place in run]

        found, runs = dict.fromkeys(places, b""), _runs(places)
        # One request needs no other thread, so long reads of blobs do not queue before those of pages.
        for fetched in map(fetch, runs) if len(runs) == 1 else self._fetchers.map(fetch, runs):
            found.update(fetched)
        return found


def _runs(places: list[Place]) -> list[list[Place]]:
    """The places that hold a byte, in groups that one request fetches."""
    by_pack: dict[str, list[list[Place]]] = defaultdict(list)
    for place in sorted((place for place in places if place.size), key=lambda place: place.start):
        runs = by_pack[place.pack]
        if not runs or place.start > runs[-1][-1].start + runs[-1][-1].size + GAP_BYTES:
            runs.append([])
        runs[-1].append(place)
    return [run for runs in by_pack.values() for run in runs]
