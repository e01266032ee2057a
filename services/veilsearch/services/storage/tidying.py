"""Freeing the bucket's space.

An object is deleted only when its row says that it is dead, and the database has then proved to be the live
one. Replicas need no lock to tidy a slot together: at worst both copy a page, and one copy is garbage.
"""

import time

from veilsearch.services.storage import ledger
from veilsearch.services.storage.base import Retention
from veilsearch.services.storage.bucket import Bucket
from veilsearch.services.storage.claim import Claim
from veilsearch.services.storage.packs import PACK_BYTES, PLACE, Packs, Place, layout
from veilsearch.services.storage.postgres import PgConnection, Tables
from veilsearch.v1.batches import by_size

MIN_LIVE = 0.5  # a pack with a smaller share of live bytes is repacked
DELETES_PER_REQUEST = 1000
CONTENTS = ("pages", "parts")
STORED = "size >= 0 AND uploading_since IS NULL AND NOT dead"  # the index over a slot's packs needs `size`
LIVE_BYTES = " + ".join(f"(SELECT coalesce(sum(size), 0) FROM {name} WHERE pack = name)" for name in CONTENTS)
OUR_NAMES = r"packs/[0-9a-f]{32}|blobs/[0-9a-f]{32}-\d+\.\d+"  # the second from layout 1
# Each of these reads only pending work, so a slot with none costs nothing.
DUE = """
SELECT slot FROM veilsearch.collections WHERE id = ANY(ARRAY(
    SELECT id FROM veilsearch.collections WHERE untidy IS NOT NULL
    UNION SELECT collection FROM veilsearch.retired WHERE at <= ?
    UNION SELECT collection FROM veilsearch.leases WHERE touched <= ?
    UNION SELECT collection FROM veilsearch.packs WHERE uploading_since <= ?
    UNION SELECT collection FROM veilsearch.packs WHERE dead
    UNION SELECT collection FROM veilsearch.purges))
"""


class Tidier:
    def __init__(
        self, tables: Tables, bucket: Bucket, packs: Packs, claim: Claim, retention: Retention
    ) -> None:
        self._tables, self._bucket, self._packs, self._claim = tables, bucket, packs, claim
        self._retention = retention

    def due(self) -> list[bytes]:
        """The slots in which a sweep has something to do."""
        now = time.time()
        expired = now - self._retention.lease_s
        return [slot for (slot,) in self._tables.read(DUE, now - self._retention.grace_s, expired, expired)]

    def tidy(self, slot: bytes, *, purge: bool) -> None:
        """Empty and delete the wasteful packs, which for a purge are all that hold a dead byte."""
        with self._tables.connect(slot) as db:
            [untidy] = ledger.column(
                db, "SELECT untidy FROM veilsearch.collections WHERE id = ?", db.scope.id
            )
            wasteful = db.run(
                f"SELECT name, live FROM (SELECT name, size, {LIVE_BYTES} AS live FROM packs WHERE {STORED}"
                " OFFSET 0) AS stored WHERE live = 0 OR live < size * ?",
                1.0 if purge else MIN_LIVE,
            )
        try:
            self._repack(slot, [(pack, live) for pack, live in wasteful if live])
        finally:  # a full bucket fails the repack, and needs this all the more
            self._condemn(slot, [pack for pack, _ in wasteful])
            self._delete_dead(slot)
        if purge:
            self._delete_strays(slot)
        with self._tables.connect(slot) as db:  # unless more has died meanwhile
            query = "UPDATE veilsearch.collections SET untidy = NULL WHERE id = ? AND untidy = ?"
            db.run(query, db.scope.id, untidy)

    def _repack(self, slot: bytes, wasteful: list[tuple[str, int]]) -> None:
        if wasteful:
            self._claim.confirm()  # a copy could never delete the old packs, and would only add to the bucket
        for group in by_size(wasteful, lambda pack_and_live: pack_and_live[1], PACK_BYTES):
            self._merge(slot, [pack for pack, _ in group])

    def _merge(self, slot: bytes, old: list[str]) -> None:
        held: dict[Place, bytes] = {}

        def locate(_: object = None) -> list[Place]:
            query = " UNION ALL ".join(f"SELECT {PLACE} FROM {name} WHERE pack = ANY(?)" for name in CONTENTS)
            with self._tables.connect(slot) as db:
                return list(map(Place._make, db.run(f"{query} ORDER BY pack, start, address", old, old)))

        def body() -> bytes:
            nonlocal held
            held = self._packs.fetch(slot, locate(), locate)
            return b"".join(held.values())

        def record(db: PgConnection, pack: str) -> int:
            # Only what is still where it was read: it may have died, moved, or been stored anew.
            items = [place.address for place in held], *layout(held.values())
            was = [place.pack for place in held], [place.start for place in held]
            moved = 0
            for name in CONTENTS:
                query = (
                    f"UPDATE {name} AS item SET pack = ?, start = new.start"
                    " FROM unnest(?::bytea[], ?::bigint[], ?::integer[], ?::text[], ?::bigint[])"
                    " AS new (address, start, size, old_pack, old_start) WHERE item.address = new.address"
                    " AND (item.pack, item.start) IS NOT DISTINCT FROM (old_pack, old_start)"
                    " RETURNING item.size"
                )
                moved += sum(ledger.column(db, query, pack, *items, *was))
            return moved

        self._packs.upload(slot, body, record)

    def _condemn(self, slot: bytes, packs: list[str]) -> None:
        """Record the death of abandoned uploads, and of those among the packs that hold nothing."""
        with self._tables.transaction(slot) as db:
            expired = time.time() - self._retention.lease_s
            db.run("UPDATE packs SET dead = true WHERE uploading_since <= ?", expired)
            db.run(f"UPDATE packs SET dead = true WHERE name = ANY(?) AND {LIVE_BYTES} = 0", packs)

    def _delete_dead(self, slot: bytes) -> None:
        while True:
            with self._tables.connect(slot) as db:
                dead = ledger.column(db, f"SELECT name FROM packs WHERE dead LIMIT {DELETES_PER_REQUEST}")
            if not dead:
                return
            self._delete(slot, dead)
            with self._tables.transaction(slot) as db:
                db.run("DELETE FROM packs WHERE name = ANY(?)", dead)

    def _delete_strays(self, slot: bytes) -> None:
        """Carry out the owner's order to erase all but the newest version, on objects that have no row.

        They come from layout 1, from a copy of the database, or from an upload that landed after its death.
        An upload has its row before it can be listed, so none that is under way is among them.
        """
        for names in self._bucket.names(self._packs.folder(slot), OUR_NAMES):
            known = self._tables.read("SELECT name FROM veilsearch.packs WHERE name = ANY(?)", names)
            if strays := set(names).difference(name for (name,) in known):
                self._delete(slot, list(strays))

    def _delete(self, slot: bytes, packs: list[str]) -> None:
        # After their death is committed, so that a database which knows the new mark knows of that too.
        self._claim.renew()
        self._bucket.delete([f"{self._packs.folder(slot)}/{pack}" for pack in packs])
