"""What only PostgreSQL and S3 can get wrong: setting up, outages, the cache and orphaned objects."""

import os
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from testkit import backends
from testkit.waiting import eventually
from veilsearch.services.errors import CannotStore, Damaged
from veilsearch.services.storage import open_storage
from veilsearch.services.storage.base import Part, Unreachable
from veilsearch.v1.chain import address_of, label_of


def test_the_flags_must_name_one_storage(tmp_path):
    for place in [(None, None, None), (None, "postgresql://", None), (str(tmp_path), None, "s3://bucket")]:
        with pytest.raises(CannotStore, match="either --data, or both"):
            open_storage(*place)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "veilsearch.services.storage.scaled", None)
    with pytest.raises(CannotStore, match=r"veilsearch\[scale\]"):
        open_storage(None, "postgresql://", "s3://bucket")


def test_mistaken_settings_are_explained_without_their_secrets(scaled, monkeypatch, caplog):
    def refusal(database=scaled.database, objects=scaled.objects):
        with pytest.raises(CannotStore) as raised:
            open_storage(None, database, objects)
        said = "".join(traceback.format_exception(raised.value, limit=0)) + caplog.text
        assert not any(secret in said for secret in (password, scaled.s3.key, scaled.s3.secret))
        return said

    password = scaled.postgres.password
    scaled.open()
    assert "password authentication failed" in refusal(scaled.database.replace(password, f"{password}x"))
    assert "does not exist" in refusal(f"{scaled.database}x")
    assert "malformed" in refusal(scaled.database.replace(password, f"{password}%zz"))
    assert "malformed" in refusal(objects=f"s3://{scaled.s3.key}:{scaled.s3.secret}@bucket")
    assert "another bucket or prefix" in refusal(objects=scaled.s3.new_prefix())
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{scaled.s3.secret}x")
    assert "refused the keys" in refusal()


def test_replicas_start_together_and_refuse_an_unknown_format(scaled, start):
    with ThreadPoolExecutor(4) as pool:
        replicas = list(pool.map(lambda _: scaled.open(), range(4)))
        slot = os.urandom(48)
        list(pool.map(lambda replica: replica.ledgers.create(slot), replicas))
    assert all(replica.slots() == [slot] for replica in replicas)
    scaled.sql("UPDATE veilsearch.store SET format = 3")
    with pytest.raises(CannotStore, match="has format 3"):
        scaled.open()


@pytest.mark.slow
def test_two_databases_in_one_prefix_leave_each_other_alone(new_site, start):
    first, second = new_site("scaled"), new_site("scaled")
    second.objects = first.objects
    writer = start(first.open())
    writer.commit([b"page"])
    writer.at(second.open()).commit(purge=True)
    assert writer.stored([b"page"]) == {b"page"}


def test_the_cache_is_bounded_and_an_idle_replica_lets_go_of_what_was_purged(scaled, start):
    writer, pages, purged = start(scaled.open()), [os.urandom(10_000) for _ in range(30)], []
    writer.commit(pages)
    idle = writer.at(scaled.open(cache_bytes=100_000, on_purge=purged.append))
    assert idle.stored(pages) == set(pages)
    assert 80_000 < idle.storage.cache.size_bytes <= 100_000
    writer.commit(dropped=True)
    eventually(lambda: purged)
    assert (idle.storage.cache.size_bytes, purged) == (0, [writer.slot])


def test_a_warm_read_needs_no_object_and_a_cold_one_reports_a_lost_pack(scaled, start):
    writer = start(scaled.open())
    writer.commit([b"page"])
    assert writer.stored([b"page"]) == {b"page"}
    scaled.store.delete(list(scaled.bulk()))
    assert writer.stored([b"page"]) == {b"page"}
    with pytest.raises(Damaged, match="lost an object"):
        writer.at(scaled.open()).stored([b"page"])


@pytest.mark.parametrize("purge", [False, True])
def test_an_upload_survives_a_sweep_or_a_purge_that_comes_before_its_pages_are_recorded(scaled, start, purge):
    writer, sweeper = start(scaled.open()), scaled.open()
    bucket, tidy = (
        writer.storage._bucket,
        [lambda: writer.at(sweeper).commit(purge=purge) and sweeper.sweep()],
    )
    put = bucket.put
    bucket.put = lambda *arguments: (put(*arguments), tidy and tidy.pop()())
    writer.storage.stage(writer.slot, bytes(16), [b"page"])
    assert (writer.stored([b"page"]), list(scaled.bulk().values()), tidy) == ({b"page"}, [b"page"], [])


def test_a_reader_follows_pages_that_a_repack_moves(scaled, start):
    writer, sweeper = start(scaled.open()), scaled.open(grace_s=0)
    writer.commit([dead := os.urandom(999), b"page"])
    writer.commit(retire=[dead])
    bucket = writer.storage._bucket
    get = bucket.get_range
    bucket.get_range = lambda *arguments: sweeper.sweep() or get(*arguments)
    assert (writer.stored([b"page"]), list(scaled.bulk().values())) == ({b"page"}, [b"page"])


def test_a_sweep_deletes_what_a_crash_left_and_only_a_purge_what_has_no_row(scaled, start):
    writer = start(scaled.open())
    writer.commit([b"page"])
    [pack] = scaled.bulk()
    unknown, foreign = pack[:-32] + os.urandom(16).hex(), f"{pack[:-32]}notes.txt"
    for name in (unknown, foreign):
        scaled.store.put(name, b"stray")
    with closing(writer.storage.create_blob(writer.slot, bytes(16), bytes(16))) as blob:
        blob.write(bytes(9 << 20))
    assert len(scaled.bulk()) == 4
    scaled.open(lease_s=0).sweep()
    assert set(scaled.bulk()) == {pack, unknown, foreign}
    writer.commit(purge=True)
    assert set(scaled.bulk()) == {pack, foreign}


def test_a_pooler_in_transaction_mode_mixes_up_nothing_and_keeps_no_state(new_site, start):
    site = new_site("pooled")
    replicas = [site.open(grace_s=0, cache_bytes=0) for _ in range(2)]
    writers = [start(replica) for replica in replicas * 3]

    def churn(writer):
        for n in range(7):  # psycopg would prepare a statement at its sixth use
            writer.commit([kept := b"%d" % n + writer.slot, b"x" * 999], retire=[b"x" * 999], purge=n == 3)
            writer.storage.sweep()
            assert writer.stored([kept]) == {kept}

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(churn, writers))
    for writer in writers:
        assert len(writer.stored([b"%d" % n + writer.slot for n in range(7)])) == 7
    for _ in range(8):  # each server connection in turn
        assert (
            site.sql(
                "SELECT name FROM pg_settings WHERE source = 'session'"
                " AND name NOT IN ('application_name', 'transaction_isolation')"
                " UNION SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels()"
                " UNION SELECT mode FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
            )
            == []
        )


def test_a_plain_role_is_enough_and_the_tables_may_be_published(scaled, start):
    role, name = f"role_{os.urandom(6).hex()}", scaled.database.rpartition("/")[2]
    scaled.sql(
        f"CREATE ROLE {role} LOGIN PASSWORD '{scaled.postgres.password}';"
        f" GRANT CREATE ON DATABASE {name} TO {role}; CREATE PUBLICATION everything FOR ALL TABLES"
    )
    scaled.database = scaled.database.replace("veilsearch:", f"{role}:")
    writer = start(scaled.open())
    writer.commit([b"old", b"page"], {bytes(16): b"blob"}, rows=[(0, address_of(b"old"), b"key", b"")])
    writer.commit(retire=[b"old", bytes(16)], purge=True)
    assert list(scaled.bulk().values()) == [b"page"]


def test_replicas_may_finish_one_purge_together(scaled, start):
    replicas = [scaled.open(grace_s=0, cache_bytes=0) for _ in range(3)]
    writer, kept, doomed = start(replicas[0]), [os.urandom(99) for _ in range(6)], []
    for page in kept:
        doomed.append(os.urandom(50))
        writer.commit([page, doomed[-1]])
    commit = writer.prepare(retire=doomed, purge=True)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda replica: replica.commit(commit), replicas))
    assert not any(page in body for page in doomed for body in scaled.bulk().values())
    replicas[0].sweep()
    assert writer.stored(kept) == set(kept)


def test_a_purge_waits_for_an_older_snapshot_and_never_blinds_it(scaled, start, monkeypatch):
    import psycopg

    monkeypatch.setattr("veilsearch.services.storage.postgres.REWRITE_S", 0.2)
    writer, key = start(scaled.open()), os.urandom(64)
    writer.commit([b"page"], rows=[(0, address_of(b"page"), key, b"")])
    with psycopg.connect(scaled.database) as dumping:
        dumping.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        with pytest.raises(CannotStore, match="stored, but old data is not yet erased: a long transaction"):
            writer.commit(dropped=True)
        heads = " UNION ALL ".join(f"SELECT sequence FROM veilsearch.head_{shard}" for shard in range(8))
        assert dumping.execute(heads).fetchall() == [(2,)]
    monkeypatch.setattr("veilsearch.services.storage.postgres.REWRITE_S", 20)
    writer.storage.sweep()
    assert key not in scaled.every_byte()


@pytest.mark.parametrize("damage", ["lost", "cut short"])
def test_a_damaged_collection_is_named_harms_no_other_and_can_be_replaced(scaled, start, caplog, damage):
    storage, pages = scaled.open(grace_s=300, cache_bytes=0), [b"first", b"second", os.urandom(999)]
    broken, sound = start(storage), start(storage)
    for writer in (broken, sound):
        writer.commit(pages, {bytes(16): b"blob"})
        writer.commit(retire=pages[2:])
    saved = [(part, b"\n\2\x18\1" if part is Part.HEAD else body) for part, body in storage.dump(broken.slot)]
    for name in scaled.bulk():
        if broken.slot.hex() in name:
            scaled.store.delete(name) if damage == "lost" else scaled.store.put(name, b"f")

    for read in (lambda: broken.stored(pages), lambda: broken.blob(bytes(16), 2)):
        with pytest.raises(Damaged, match=label_of(broken.slot)):
            read()
    scaled.open(grace_s=0).sweep()
    assert label_of(broken.slot) in caplog.text
    assert sorted(body for name, body in scaled.bulk().items() if sound.slot.hex() in name) == [
        b"blob",
        b"firstsecond",
    ]

    storage.load(broken.slot, saved, replace=True)
    assert (broken.stored(pages), broken.blob(bytes(16))) == (set(pages[:2]), b"blob")
    assert sum(map(len, scaled.bulk().values())) == storage.usage().stored_bytes == 30


def test_a_collection_whose_manifest_is_garbled_can_be_dropped(scaled, client_of):
    storage = scaled.open()
    client_of(storage).create_collection("c", "l1").upsert(["a"], [[1]], payloads=[b"payload"])
    for shard in range(8):
        scaled.sql(f"UPDATE veilsearch.head_{shard} SET signed = 'garbled'")
    (client := client_of(storage)).drop_collection("c")
    assert (list(client.collections()), scaled.bulk()) == ([], {})


def test_a_replacement_shows_only_once_whole_and_a_killed_one_leaves_nothing(scaled, start, monkeypatch):
    storage = scaled.open(cache_bytes=0)
    writer, new = start(storage), [os.urandom(3 << 20) for _ in range(3)]
    old = writer.commit([b"old"], {bytes(16): b"old blob"})

    def pieces(end=None):
        yield from [(Part.HEAD, b"\n\2\x18\1"), *((Part.PAGE, page) for page in new)]
        yield from [(Part.BLOB, bytes(16)), (Part.DATA, b"new "), (Part.DATA, b"blob")]
        assert storage.slots() == [writer.slot]
        assert (storage.head(writer.slot), writer.stored([b"old", *new])) == (old.head, {b"old"})
        assert writer.blob(bytes(16)) == b"old blob"
        if end:
            raise end

    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(storage, "_abandon_load", lambda _: None)
        storage.load(writer.slot, pieces(KeyboardInterrupt), replace=True)
    assert len(scaled.bulk()) > 2
    scaled.open(lease_s=0).sweep()
    assert sorted(scaled.bulk().values()) == [b"old", b"old blob"]

    storage.load(writer.slot, pieces(), replace=True)
    assert (writer.stored([b"old", *new]), writer.blob(bytes(16))) == (set(new), b"new blob")
    assert sum(map(len, scaled.bulk().values())) == (9 << 20) + 8


def test_blobs_take_few_requests(scaled, start, requests_of):
    writer = start(scaled.open())
    requests, short = requests_of(writer.storage), [(os.urandom(16), os.urandom(2000)) for _ in range(256)]
    writer.storage.put_blobs(writer.slot, bytes(16), short)
    assert len(requests) == 1
    writer.commit(blobs={bytes(16): (long := os.urandom(17 << 20))})
    assert len(requests) == 1 + 3
    assert writer.blob(short[99][0]) == short[99][1]
    assert writer.blob(bytes(16), 1 << 20, 8 << 20) == long[1 << 20 : 9 << 20]
    assert len(requests) == 4 + 1 + 2


def test_a_blob_with_a_part_that_failed_is_never_whole(scaled, start, monkeypatch):
    writer = start(scaled.open())
    put, failures = writer.storage._bucket.put, [CannotStore("the bucket is full")]

    def failing_once(name, data):
        if "packs" in name and failures:
            raise failures.pop()
        put(name, data)

    monkeypatch.setattr(writer.storage._bucket, "put", failing_once)
    with pytest.raises(CannotStore, match="bucket is full"):
        writer.commit(blobs={bytes(16): bytes(9 << 20)})
    assert scaled.sql("SELECT whole FROM veilsearch.blobs") == [(0,)]


def test_a_sweep_with_nothing_to_do_visits_no_collection_and_no_object(scaled, start, requests_of):
    storage = scaled.open()
    writer = start(storage)
    writer.commit([b"old", b"page"], {bytes(16): b"blob"})
    writer.commit(retire=[b"old"], purge=True)
    writer.commit(retire=[bytes(16)])  # within its grace period
    start(storage).commit(dropped=True)
    requests = requests_of(storage)
    storage.sweep()
    assert storage._tidier.due() == requests == []
    assert storage.usage() == (8, 1)


@pytest.mark.parametrize("count", [20, pytest.param(10_000, marks=pytest.mark.slow)])
def test_collections_add_no_relation_and_every_table_has_a_key(scaled, start, requests_of, count):
    storage = scaled.open()
    relations = scaled.sql("SELECT count(*) FROM pg_class")
    for _ in range(count):
        storage.ledgers.create(os.urandom(48))
    start(storage).commit([b"page"])
    assert scaled.sql("SELECT count(*) FROM pg_class") == relations
    assert not scaled.sql(
        "SELECT relname FROM pg_class WHERE relkind = 'r' AND relnamespace = 'veilsearch'::regnamespace"
        " AND oid NOT IN (SELECT conrelid FROM pg_constraint WHERE contype = 'p')"
    )
    dump = subprocess.run([backends.program("pg_dump"), scaled.database], check=True, capture_output=True)
    assert max(storage.slots()).hex().encode() in dump.stdout
    requests = requests_of(storage)
    storage.sweep()
    assert requests == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["postgres", "s3"])
def test_an_outage_is_a_clean_refusal_and_then_all_is_well(scaled, start, caplog, monkeypatch, name):
    monkeypatch.setattr("veilsearch.services.storage.postgres.WAIT_S", 1.0)
    writer, server = start(scaled.open(cache_bytes=0)), getattr(scaled, name)
    acknowledged = writer.commit([b"page"], {bytes(16): b"blob"})
    server.stop()
    try:
        for attempt in (
            lambda: writer.commit([b"new"]),
            lambda: writer.stored([b"page"]),
            writer.storage.check,
        ):
            with pytest.raises(Unreachable, match="check that"):
                attempt()
    finally:
        server.start()

    def works():
        try:
            return (writer.stored([b"page"]), writer.blob(bytes(16))) == ({b"page"}, b"blob")
        except CannotStore:
            return False

    eventually(works)
    assert writer.head() == acknowledged.head.version
    writer.commit([b"new"])
    assert writer.stored([b"new"]) == {b"new"}
    assert scaled.postgres.password not in caplog.text
