"""What only PostgreSQL and S3 can get wrong: setting up, outages, the cache and orphaned objects."""

import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from testkit.waiting import eventually
from veilsearch.services.errors import CannotStore
from veilsearch.services.storage import Unreachable, open_storage


def test_the_flags_must_name_one_storage(tmp_path):
    for place in [(None, None, None), (None, "postgresql://", None), (str(tmp_path), None, "s3://bucket")]:
        with pytest.raises(CannotStore, match="either --data, or both"):
            open_storage(*place)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "veilsearch.services.storage.scaled", None)
    with pytest.raises(CannotStore, match=r"veilsearch\[scale\]"):
        open_storage(None, "postgresql://", "s3://bucket")


def test_without_keys_or_an_endpoint_no_s3_client_is_made(scaled, monkeypatch):
    monkeypatch.setattr("veilsearch.services.storage.bucket.S3Store", lambda *_, **__: pytest.fail("it was"))
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
    for name in ("AWS_ENDPOINT_URL", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"):
        monkeypatch.delenv(name)
        with pytest.raises(CannotStore, match=f"needs {name};"):
            scaled.open()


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


@pytest.mark.parametrize(("status", "repeated"), [(503, True), (400, False)])
def test_a_busy_object_store_is_worth_another_try(monkeypatch, status, repeated):
    pytest.importorskip("obstore")
    from veilsearch.services.storage import bucket

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    store = bucket.S3Store
    monkeypatch.setattr(
        bucket, "S3Store", lambda *name, **rest: store(*name, **rest | {"retry_config": {"max_retries": 0}})
    )
    with HTTPServer(("127.0.0.1", 0), Refusing) as server, ThreadPoolExecutor(1) as pool:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{server.server_port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        server.timeout = 30
        pool.submit(server.handle_request)
        with pytest.raises(CannotStore, match=str(status)) as caught:
            bucket.Bucket("s3://bucket").get("name", [(0, 1)])
    assert isinstance(caught.value, Unreachable) == repeated


def test_replicas_start_together_and_refuse_an_unknown_format(scaled, start):
    with ThreadPoolExecutor(4) as pool:
        replicas = list(pool.map(lambda _: scaled.open(), range(4)))
        slot = os.urandom(48)
        list(pool.map(lambda replica: replica.ledgers.create(slot), replicas))
    assert all(replica.slots() == [slot] for replica in replicas)
    scaled.sql("UPDATE veilsearch.store SET format = 2")
    with pytest.raises(CannotStore, match="has format 2"):
        scaled.open()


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
    assert 80_000 < idle.storage.cache.bytes <= 100_000
    writer.commit(dropped=True)
    eventually(lambda: purged)
    assert (idle.storage.cache.bytes, purged) == (0, [writer.slot])


def test_a_warm_read_needs_no_object_and_a_cold_one_reports_a_lost_pack(scaled, start):
    writer = start(scaled.open())
    writer.commit([b"page"])
    assert writer.stored([b"page"]) == {b"page"}
    scaled.store.delete(list(scaled.bulk()))
    assert writer.stored([b"page"]) == {b"page"}
    with pytest.raises(CannotStore, match="lost an object"):
        writer.at(scaled.open()).stored([b"page"])


@pytest.mark.parametrize("purge", [False, True])
def test_an_upload_survives_a_sweep_or_a_purge_that_comes_before_its_pages_are_recorded(scaled, start, purge):
    writer, sweeper = start(scaled.open()), scaled.open()
    bucket, tidy = (
        writer.storage._bucket,
        [lambda: sweeper.purge(writer.slot, 0) if purge else sweeper.sweep()],
    )
    put = bucket.put
    bucket.put = lambda *arguments: (put(*arguments), tidy and tidy.pop()())
    writer.commit([b"page"])
    assert (writer.stored([b"page"]), list(scaled.bulk().values()), tidy) == ({b"page"}, [b"page"], [])


def test_a_reader_follows_pages_that_a_repack_moves(scaled, start):
    writer, sweeper = start(scaled.open()), scaled.open(grace_s=0)
    writer.commit([dead := os.urandom(999), b"page"])
    writer.commit(retire=[dead])
    bucket = writer.storage._bucket
    get = bucket.get
    bucket.get = lambda *arguments: sweeper.sweep() or get(*arguments)
    assert (writer.stored([b"page"]), list(scaled.bulk().values())) == ({b"page"}, [b"page"])


def test_what_a_crash_leaves_in_the_bucket_is_swept(scaled, start):
    writer = start(scaled.open())
    writer.commit([b"page"])
    [pack] = scaled.bulk()
    foreign = f"{pack[:-32]}notes.txt"
    for name in (pack[:-32] + os.urandom(16).hex(), foreign):
        scaled.store.put(name, b"stray")
    with closing(writer.storage.create_blob(writer.slot, bytes(16), bytes(16))) as blob:
        blob.write(bytes(9 << 20))
    assert len(scaled.bulk()) == 4
    scaled.open(lease_s=0).sweep()
    assert set(scaled.bulk()) == {pack, foreign}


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
            writer.storage.sweep,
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
