"""A full disk is a clear error, and nothing is lost."""

import os
import resource
from contextlib import contextmanager, suppress

import pytest

from testkit.waiting import eventually
from veilsearch.services.errors import CannotStore


@contextmanager
def files_up_to(size_bytes, pid=0):
    """The kernel then fails a write as it does on a full disk, and no privilege is needed."""
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


def assert_refused_and_nothing_lost(writer, full, **upload):
    kept = [os.urandom(250_000) for _ in range(4)]
    head = writer.commit(kept).head
    with full:
        with pytest.raises(CannotStore, match="its disk"):
            writer.commit(retire=kept, **upload)
        assert (writer.storage.head(writer.slot), writer.stored(kept)) == (head, set(kept))
        assert {body for _, body in writer.storage.dump(writer.slot)} >= set(kept)  # a backup still works

    def accepts_writes():
        with suppress(CannotStore):
            return writer.commit([b"page"])

    eventually(accepts_writes)
    assert writer.stored([b"page", *kept]) == {b"page", *kept}


UPLOADS = {"pages": [bytes(9 << 20)], "blobs": {bytes(16): bytes(9 << 20)}}


@pytest.mark.parametrize("kind", UPLOADS)
def test_a_full_folder(new_site, start, kind):
    writer = start(new_site("embedded").open())
    assert_refused_and_nothing_lost(writer, files_up_to(3 << 20), **{kind: UPLOADS[kind]})


@pytest.mark.slow
def test_a_full_bucket(scaled, start):
    writer = start(scaled.open(cache_bytes=0))
    assert_refused_and_nothing_lost(writer, files_up_to(3 << 20, scaled.s3.process.pid), **UPLOADS)


def test_a_full_database(scaled, start):
    """PostgreSQL is made to raise its disk-full error at the last step of a commit."""

    @contextmanager
    def full():
        [(schema,)] = scaled.sql("SELECT schemaname FROM pg_tables WHERE tablename = 'links'")
        scaled.sql(
            "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';"
            f"CREATE TRIGGER fail BEFORE INSERT ON {schema}.links EXECUTE FUNCTION fail()"
        )
        yield
        scaled.sql("DROP FUNCTION fail CASCADE")

    assert_refused_and_nothing_lost(start(scaled.open(cache_bytes=0)), full(), pages=[b"new"])
