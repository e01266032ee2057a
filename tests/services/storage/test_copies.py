"""Copies and earlier states of a PostgreSQL database, on the bucket of the live one."""

import os
import shutil
import subprocess
import sys
from copy import copy
from pathlib import Path

import pytest

from testkit import backends
from veilsearch.services.errors import CannotStore

KEPT, LATE, NEWER = b"kept", b"committed after the copy was made", b"uploaded after the copy was made"


class History:
    """A collection in which a copy inherits every kind of reason to delete, each of them wrong or early."""

    def __init__(self, storage, start):
        self.writer, retired = start(storage), os.urandom(999)
        self.writer.commit([KEPT, retired], {bytes(16): b"blob"})
        self.writer.commit(retire=[retired])  # so a sweep would repack what is kept
        self._uploaded = self.writer.prepare([LATE])  # and would find this abandoned

    def go_on(self, storage):
        storage.commit(self._uploaded)
        self.writer.at(storage).commit([NEWER])

    def assert_whole(self, storage):
        writer = self.writer.at(storage)
        assert (writer.stored([KEPT, LATE, NEWER]), writer.blob(bytes(16))) == ({KEPT, LATE, NEWER}, b"blob")


def assert_deletes_nothing(site, history, why):
    before, storage = site.bulk(), site.open(grace_s=0, lease_s=0)
    writer = history.writer.at(storage)
    with pytest.raises(CannotStore, match=f"deletes nothing.*{why}.*veilsearch adopt"):
        storage.sweep()
    assert site.bulk() == before
    assert writer.stored([KEPT]) == {KEPT}
    for how in ("purge", "dropped"):
        with pytest.raises(CannotStore, match=f"not yet erased.*{why}"):
            writer.commit(**{how: True})
    storage.close()
    assert site.bulk() == before


def assert_deletes(site, start):
    writer = start(site.open())
    writer.commit([b"doomed"])
    writer.commit(dropped=True)
    writer.storage.close()
    assert b"doomed" not in site.bulk().values()


@pytest.fixture
def own_server(scaled):
    """The site, on a server that a test may stop, copy and rewind."""
    with backends.postgres() as scaled.postgres:
        scaled.database = scaled.postgres.new_database()
        yield scaled


def copy_folder(server, source, target):
    subprocess.run(["cp", "-a", source, target], check=True, **server.identity)


def restored_from_a_dump(site):
    twin = copy(site)
    twin.database = site.postgres.new_database()
    dump = subprocess.check_output([backends.program("pg_dump"), "--format=custom", site.database])
    subprocess.run([backends.program("pg_restore"), "-1", "-d", twin.database], input=dump, check=True)
    return twin


@pytest.mark.parametrize(
    "copy_of", [lambda site: site.copy(), restored_from_a_dump], ids=["template", "dump"]
)
def test_a_copy_deletes_nothing_and_says_why(scaled, start, caplog, copy_of):
    history = History(scaled.open(), start)
    twin = copy_of(scaled)
    history.go_on(scaled.open())
    assert_deletes_nothing(twin, history, "is a copy")
    assert "is a copy" in caplog.text

    live = scaled.open(grace_s=0, lease_s=0)
    live.sweep()
    history.assert_whole(live)
    assert_deletes(scaled, start)


def test_adopting_a_copy_makes_it_the_only_one_that_deletes(scaled, start):
    history = History(scaled.open(), start)
    twin = scaled.copy()
    running = twin.open(grace_s=0)
    command = [Path(sys.executable).with_name("veilsearch"), "adopt", *twin.flags]
    assert "is the live one" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert_deletes_nothing(scaled, history, "is behind the bucket")

    running.sweep()
    assert KEPT in twin.bulk().values()
    assert_deletes(twin, start)


@pytest.mark.slow
def test_a_snapshot_of_the_server_deletes_nothing_even_while_the_live_one_is_idle(own_server, start):
    history, server = History(storage := own_server.open(), start), own_server.postgres
    storage.close()
    server.stop()
    with backends.postgres() as other:
        other.stop()
        shutil.rmtree(other.data)
        copy_folder(other, server.data, other.data)
        other.password = server.password
        for each in (other, server):
            each.start()
        twin = copy(own_server)
        twin.database = other.url(own_server.database.rpartition("/")[2])
        assert_deletes_nothing(twin, history, "is a copy")
    assert_deletes(own_server, start)  # a restart is no reason for doubt
    with backends.pgbouncer(server) as pooler:  # nor is a new way in
        own_server.database = pooler.url(own_server.database.rpartition("/")[2])
        assert_deletes(own_server, start)


@pytest.mark.slow
def test_a_server_that_was_rewound_in_place_deletes_nothing_until_it_is_adopted(own_server, start):
    history, server = History(storage := own_server.open(), start), own_server.postgres
    storage.close()
    server.stop()
    copy_folder(server, server.data, snapshot := server.folder / "snapshot")
    server.start()
    history.go_on(storage := own_server.open())
    storage.close()

    server.stop()
    shutil.rmtree(server.data)
    snapshot.rename(server.data)
    server.start()
    assert_deletes_nothing(own_server, history, "is behind the bucket")
    (storage := own_server.open()).adopt()
    storage.sweep()  # which finishes the drop
    storage.close()
    assert own_server.bulk() == {}
