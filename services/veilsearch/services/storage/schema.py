"""The tables that all slots share in PostgreSQL, and the views that show one slot its own part of them.

The views have the names and columns of a SQLite ledger, so the ledger's SQL runs on them unchanged, and
cannot reach another slot's rows. A transaction chooses its slot with `SET LOCAL`.

A purge must rewrite the tables whose deleted rows hold ciphertext. Each of those is split in SHARDS, so that
a purge copies and locks only a part. Every shard has a schema of views.
"""

from hashlib import sha256
from typing import NamedTuple
from uuid import UUID

LAYOUT = 2  # in 1, each slot had a schema of its own
SHARDS = 8
SHARDED = ("head", "rows")
CHOSEN = "current_setting('veilsearch.collection')::uuid"
COLLECTION = f"collection uuid NOT NULL DEFAULT {CHOSEN}"

# What each view shows. ledger.py and packs.py say what the tables mean.
COLUMNS = {
    "head": "one, sequence, digest, signed",
    "links": "sequence, link",
    "leases": "id, token, touched",
    "packs": "name, size, uploading_since, dead",
    "pages": "address, lease, pack, start, size",
    "blobs": "address, lease, whole, size",
    "parts": "address, position, pack, start, size",
    "retired": "address, at",
    "rows": "number, address, key, tags, born, retired",
    "horizon": "sequence",
    "purges": "sequence, begun",
    "pins": "token, until",
}

STORE = """
CREATE SCHEMA IF NOT EXISTS veilsearch;
CREATE TABLE veilsearch.store (
    format integer NOT NULL, name text PRIMARY KEY, bound boolean NOT NULL, purges bigint NOT NULL);
"""

# The planner takes a collection that it has not sampled for a tiny one, and would read all of it to find one
# address. So in the large tables, an index that begins with `collection` is partial: that makes it usable
# only by statements which also constrain its second column.
# Ids are random, because logical replication does not carry sequences, and a lease's id must never recur.
SHARED = f"""
CREATE TABLE collections (
    id uuid PRIMARY KEY, slot bytea NOT NULL, owner bytea,
    purged bigint NOT NULL DEFAULT 0, untidy uuid, damaged boolean NOT NULL DEFAULT false);
CREATE INDEX ON collections (owner);
CREATE INDEX ON collections (purged);
CREATE INDEX ON collections (untidy) WHERE untidy IS NOT NULL;
CREATE TABLE claim (
    one boolean PRIMARY KEY DEFAULT true, database bigint, started timestamptz,
    addresses text[] NOT NULL, marks bytea[] NOT NULL, dormant boolean NOT NULL);
CREATE TABLE links (
    sequence bigint, link bytea NOT NULL, {COLLECTION}, PRIMARY KEY (collection, sequence));
CREATE TABLE leases (
    id bigint NOT NULL DEFAULT ('x' || md5(gen_random_uuid()::text))::bit(62)::bigint + 1,
    token bytea, touched float8 NOT NULL, {COLLECTION}, PRIMARY KEY (collection, token));
CREATE TABLE packs (
    name text COLLATE "C", size bigint NOT NULL, uploading_since float8, dead boolean NOT NULL DEFAULT false,
    {COLLECTION}, PRIMARY KEY (name, collection));
CREATE INDEX ON packs (collection, size) WHERE size IS NOT NULL;
CREATE INDEX ON packs (collection) WHERE dead;
CREATE INDEX ON packs (collection) WHERE uploading_since IS NOT NULL;
CREATE TABLE pages (
    address bytea, lease bigint NOT NULL,
    pack text COLLATE "C" NOT NULL, start bigint NOT NULL, size integer NOT NULL,
    {COLLECTION}, PRIMARY KEY (address, collection));
CREATE INDEX ON pages (collection, lease) WHERE lease IS NOT NULL;
CREATE INDEX ON pages (pack);
CREATE TABLE blobs (
    address bytea, lease bigint NOT NULL, whole integer NOT NULL, size bigint NOT NULL,
    {COLLECTION}, PRIMARY KEY (address, collection));
CREATE INDEX ON blobs (collection, lease) WHERE lease IS NOT NULL;
CREATE TABLE parts (
    address bytea, position bigint,
    pack text COLLATE "C" NOT NULL, start bigint NOT NULL, size integer NOT NULL,
    {COLLECTION}, PRIMARY KEY (address, collection, position),
    FOREIGN KEY (address, collection) REFERENCES blobs ON DELETE CASCADE ON UPDATE CASCADE);
CREATE INDEX ON parts (pack);
CREATE TABLE retired (
    address bytea NOT NULL, at float8 NOT NULL, {COLLECTION}, id uuid PRIMARY KEY DEFAULT gen_random_uuid());
CREATE INDEX ON retired (collection, at);
CREATE TABLE horizon (sequence bigint NOT NULL, {COLLECTION} PRIMARY KEY);
CREATE TABLE purges (
    sequence bigint, begun boolean NOT NULL DEFAULT false, {COLLECTION}, PRIMARY KEY (collection, sequence));
CREATE TABLE pins (token bytea PRIMARY KEY, until float8 NOT NULL, {COLLECTION});
"""

SHARD = f"""
CREATE TABLE {{head}} (
    one integer, sequence bigint NOT NULL, digest bytea NOT NULL, signed bytea NOT NULL,
    {COLLECTION} PRIMARY KEY);
CREATE TABLE {{rows}} (
    number bigint, address bytea, key bytea NOT NULL, tags bytea NOT NULL, born bigint, retired bigint,
    {COLLECTION}, PRIMARY KEY (address, collection, number, born));
CREATE INDEX ON {{rows}} (collection, born) WHERE born IS NOT NULL;
CREATE INDEX ON {{rows}} (collection, retired) WHERE retired IS NOT NULL;
-- The planner's samples of these columns would outlive a purge.
ALTER TABLE {{rows}} ALTER key SET STATISTICS 0, ALTER tags SET STATISTICS 0;
ALTER TABLE {{head}} ALTER signed SET STATISTICS 0;
"""


class Scope(NamedTuple):
    """Where one slot's rows are."""

    id: UUID  # their value of `collection`
    shard: int
    lock: int  # the second key of the slot's advisory lock


def scope_of(slot: bytes) -> Scope:
    digest = sha256(slot).digest()
    return Scope(UUID(bytes=digest[:16]), digest[0] % SHARDS, int(digest.hex()[33:40], 16))


def table(view: str, shard: int) -> str:
    """The table behind a view."""
    return f"veilsearch.{view}_{shard}" if view in SHARDED else f"veilsearch.{view}"


def views(shard: int) -> str:
    """The schema that holds a shard's views."""
    return f"veilsearch_ledger_{shard}"


def tables_and_views() -> str:
    """SQL that makes everything but `veilsearch.store`, in a transaction."""
    statements = ["SET LOCAL search_path = veilsearch;", SHARED]
    for shard in range(SHARDS):
        statements.append(SHARD.format(head=table("head", shard), rows=table("rows", shard)))
        statements.append(f"CREATE SCHEMA {views(shard)};")
        statements += (
            f"CREATE VIEW {views(shard)}.{view} AS"
            f" SELECT {columns} FROM {table(view, shard)} WHERE collection = {CHOSEN};"
            for view, columns in COLUMNS.items()
        )
    return "".join(statements)
