"""A database, a bucket and a backup of layout 1, as its release wrote them, open whole."""

import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

from formats import make_scaled as made
from testkit import backends
from veilsearch.client import Key
from veilsearch.services import backup
from veilsearch.services.errors import CannotStore, Damaged
from veilsearch.v1.chain import label_of

pytestmark = pytest.mark.slow
LIVE = made.RECORDS - made.DELETED


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layout-1")
    with tarfile.open(Path(made.__file__).with_name("scaled-1.tar.xz")) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def key(archive):
    return Key.load(archive / "owner.json", made.PASSPHRASE)


@pytest.fixture
def old(request, new_site, archive):
    site = new_site(getattr(request, "param", "scaled"))
    direct = site.postgres.url(site.database.rpartition("/")[2])
    psql = [backends.program("psql"), "-1", "-v", "ON_ERROR_STOP=1", "-f", archive / "database.sql", direct]
    subprocess.run(psql, check=True, capture_output=True)
    for path in (archive / "bucket").rglob("*"):
        if path.is_file():
            site.store.put(str(path.relative_to(archive / "bucket")), path.read_bytes(), use_multipart=False)
    return site


def old_schemas(site):
    return {name for (name,) in site.sql("SELECT nspname FROM pg_namespace WHERE nspname ~ '_[0-9a-f]{40}$'")}


def assert_whole(client):
    assert sorted(client.collections()) == sorted(made.SCHEMES)
    points = np.array(list(map(made.vector, range(LIVE))))
    nearest = np.sort(np.linalg.norm(points - points[7], axis=1))[:5]
    for collection in map(client.collection, made.SCHEMES):
        found = collection.verify()
        assert (found.records, found.payloads) == (LIVE, 1)
        assert [hit.distance for hit in collection.query(points[7], k=5)] == pytest.approx(nearest, rel=1e-4)
        assert collection.open_payload("0").read() == made.PAYLOAD


@pytest.mark.parametrize("old", ["scaled", pytest.param("pooled", marks=pytest.mark.slow)], indirect=True)
def test_replicas_upgrade_a_store_together_and_it_goes_on_working(old, client_of):
    before = old.bulk()
    with ThreadPoolExecutor(2) as pool:
        storage, eager = pool.map(lambda s: old.open(grace_s=s, lease_s=s * 1e7, cache_bytes=0), (300, 0))
    assert not old_schemas(old)
    assert storage.read_blob(min(storage.slots()), made.LONG_BLOB_ADDRESS, 0, 1 << 30) == made.LONG_BLOB
    assert_whole(client := client_of(storage))
    eager.sweep()  # this may be a trial of the upgrade on a copy, until somebody writes
    assert old.bulk() == before

    client.collection("aspe").upsert(["1"], [made.vector(1)])
    eager.sweep()
    assert sum(map(len, old.bulk().values())) < 100_000
    client.collection("mpt").compact()
    assert_whole(client)
    for name in made.SCHEMES:
        client.drop_collection(name)
    assert old.bulk() == {}


def test_an_interrupted_upgrade_goes_on_at_the_next_start(old, client_of, monkeypatch):
    from veilsearch.services.storage import migration

    def interrupt_the_second(db):  # within the transaction that moves a slot
        if moved:
            raise KeyboardInterrupt
        moved.append(db)

    for left in (3, 2, 1):
        moved = []
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(migration, "mark_untidy", interrupt_the_second)
            old.open()
        assert len(old_schemas(old)) == left
    assert old.sql("SELECT format FROM veilsearch.store") == [(2,)]  # which the earlier release refuses
    assert_whole(client_of(old.open()))


def test_a_damaged_collection_does_not_stop_the_upgrade(old, archive, client_of):
    saved = max(backup.contents(archive / "backup"), key=lambda each: each.size_bytes)
    old.sql(f"DROP TABLE veilsearch_{sha256(saved.slot).hexdigest()[:40]}.pages")
    storage = old.open()
    with pytest.raises(Damaged, match=label_of(saved.slot)):
        storage.head(saved.slot)
    assert all(storage.head(slot) for slot in storage.slots() if slot != saved.slot)
    backup.restore(storage, archive / "backup", [saved.label], replace=True)
    assert_whole(client_of(storage))
    assert not old_schemas(old)


@pytest.mark.parametrize("why", ["is a copy", "is behind the bucket"])
def test_a_copy_from_before_the_upgrade_deletes_nothing(old, why):
    if why == "is a copy":
        old = old.copy()
    else:
        old.store.put(max(old.bulk())[:-32] + "0" * 32, b"a pack of a later write")
    with pytest.raises(CannotStore, match=why):
        old.open(grace_s=0, lease_s=0).sweep()


def test_the_wrong_bucket_upgrades_nothing(old):
    old.objects = old.s3.new_prefix()
    with pytest.raises(CannotStore, match="another bucket"):
        old.open()
    assert old.sql("SELECT format FROM veilsearch.store") == [(1,)]


def test_its_backup_restores_to_either_backend(site, archive, client_of):
    backup.restore(storage := site.open(), archive / "backup")
    assert_whole(client_of(storage))
