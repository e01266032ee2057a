"""Making a store's tables, or bringing them from layout 1, where each slot had a schema of its own.

Each slot moves in one transaction, and no object changes. A replica serves only once all have moved, so an
upgrade that is interrupted goes on at the next start, and replicas that start together share the work.
"""

import logging
import secrets
from hashlib import sha256

import psycopg

from veilsearch.services.storage import claim, schema
from veilsearch.services.storage.bucket import Bucket
from veilsearch.services.storage.ledger import column, require_format
from veilsearch.services.storage.packs import mark_untidy
from veilsearch.services.storage.postgres import SETUP, PgConnection, Tables, damaged

log = logging.getLogger(__name__)

ALONE = f"SELECT pg_advisory_xact_lock({SETUP}, 0)"
# With its list of slots gone, a replica of the earlier release fails, and neither writes nor deletes.
BEGIN_UPGRADE = f"""
ALTER TABLE veilsearch.slots RENAME TO unmoved;
ALTER TABLE veilsearch.store ADD PRIMARY KEY (name);
UPDATE veilsearch.store SET format = {schema.LAYOUT};
"""
OLD_PART_BYTES = 8 << 20
# The old tables by their schema's name, into the views of the slot.
MOVE = f"""
LOCK {{old}}.head, {{old}}.packs;
INSERT INTO head SELECT * FROM {{old}}.head;
INSERT INTO links SELECT * FROM {{old}}.links;
INSERT INTO leases SELECT * FROM {{old}}.leases;
INSERT INTO retired SELECT * FROM {{old}}.retired;
INSERT INTO rows SELECT * FROM {{old}}.rows;
INSERT INTO pins SELECT * FROM {{old}}.pins;
INSERT INTO purges SELECT DISTINCT sequence FROM {{old}}.purges;
UPDATE horizon SET sequence = (SELECT max(sequence) FROM {{old}}.horizon);
INSERT INTO packs SELECT 'packs/' || replace(name::text, '-', ''), size, uploading_since FROM {{old}}.packs;
INSERT INTO pages SELECT address, lease, 'packs/' || replace(pack::text, '-', ''), start, size
    FROM {{old}}.pages;
INSERT INTO blobs SELECT * FROM {{old}}.blobs;
WITH moved AS (
    INSERT INTO parts
    SELECT address, at, format('blobs/%s-%s.%s', encode(address, 'hex'), lease, at / {OLD_PART_BYTES}),
        0, least(size - at, {OLD_PART_BYTES})
    FROM {{old}}.blobs, generate_series(0, size - 1, {OLD_PART_BYTES}) AS at RETURNING pack, size)
INSERT INTO packs SELECT * FROM moved;
DROP SCHEMA {{old}} CASCADE;
"""
UNREADABLE = ("42P01", "42703", "3F000", "23", "XX00", "58P01")  # SQLSTATEs: missing, senseless or corrupt


def open_store(tables: Tables, bucket: Bucket) -> str:
    """Return the store's random name. Its objects lie under it, apart from those of other databases."""
    with tables.begin(ALONE) as db:
        if not _has(db, "store"):
            db.execute(schema.STORE + schema.tables_and_views())
            db.run(
                "INSERT INTO veilsearch.store VALUES (?, ?, false, 0)", schema.LAYOUT, secrets.token_hex(8)
            )
            claim.stake(db, tables.address, dormant=False)
        [(layout, name)] = db.run("SELECT format, name FROM veilsearch.store")
        if layout != 1:
            require_format(layout, schema.LAYOUT)
        claim.bind(db, bucket, name)
        if layout == 1:
            db.execute(BEGIN_UPGRADE + schema.tables_and_views())
            claim.stake(db, tables.address, dormant=True)
            # A database is older than its tables, unless they came with its template.
            db.run("UPDATE claim SET database = 0 WHERE database > 'store'::regclass::oid::bigint")
        unmoved = column(db, "SELECT slot FROM veilsearch.unmoved") if _has(db, "unmoved") else None
    if unmoved is not None:
        log.warning("upgrading the tables of %d collections", len(unmoved))
        for slot in unmoved:
            _move(tables, slot)
        _finish(tables, behind=_has_unknown_packs(tables, bucket, name))
    return str(name)


def forget_damage(db: PgConnection, slot: bytes) -> bool:
    """Remove the old tables of the chosen slot if they could not be moved, and say whether that was so."""
    query = "UPDATE veilsearch.collections SET damaged = false WHERE id = ? AND damaged RETURNING 1"
    if found := bool(db.run(query, db.scope.id)):
        db.execute(f"DROP SCHEMA IF EXISTS {_old_schema(slot)} CASCADE")
    return found


def _move(tables: Tables, slot: bytes) -> None:
    with tables.locked(slot) as db:  # the earlier release's writers take the same lock
        if db.run("SELECT 1 FROM veilsearch.collections WHERE id = ?", db.scope.id):
            return
        db.register(slot)
        try:
            with db.transaction():
                db.execute(MOVE.format(old=_old_schema(slot)))
                mark_untidy(db)
        except psycopg.Error as error:
            if not (error.sqlstate or "").startswith(UNREADABLE):
                raise
            log.warning("%s", damaged(slot, str(error.diag.message_primary)))
            db.run("UPDATE veilsearch.collections SET damaged = true WHERE id = ?", db.scope.id)


def _has_unknown_packs(tables: Tables, bucket: Bucket, store: str) -> bool:
    """Layout 1 left no mark in the bucket, so packs without rows are the only sign of a later state."""
    unread = {slot.hex() for (slot,) in tables.read("SELECT slot FROM veilsearch.collections WHERE damaged")}
    for names in bucket.names(store, "[0-9a-f]+/packs/[0-9a-f]{32}"):
        packs = [pack for slot, pack in (name.split("/", 1) for name in names) if slot not in unread]
        if len(tables.read("SELECT 1 FROM veilsearch.packs WHERE name = ANY(?)", packs)) < len(packs):
            return True
    return False


def _finish(tables: Tables, *, behind: bool) -> None:
    with tables.begin(ALONE) as db:
        if _has(db, "unmoved"):  # otherwise another replica has finished, and may be writing
            db.run("DROP TABLE veilsearch.unmoved")
            db.run("UPDATE veilsearch.claim SET marks = '{}' WHERE ?", behind)


def _has(db: PgConnection, table: str) -> bool:
    return bool(db.run("SELECT 1 FROM pg_tables WHERE schemaname = 'veilsearch' AND tablename = ?", table))


def _old_schema(slot: bytes) -> str:
    return f"veilsearch_{sha256(slot).hexdigest()[:40]}"
