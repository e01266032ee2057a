"""Backup and restore, judged by what a real client then finds."""

import gzip
import os
import random
import subprocess
import sys
import tracemalloc
from unittest.mock import Mock

import numpy as np
import pytest

from veilsearch.services import backup
from veilsearch.services.errors import BadRequest, CannotStore
from veilsearch.services.storage.base import Part

POINTS = np.random.default_rng(0).normal(size=(300, 4))
IDS = [str(n) for n in range(len(POINTS))]


def filled(client, name="points", **options):
    collection = client.create_collection(name, metric="l2", **options)
    collection.upsert(IDS, POINTS)
    collection.upsert(["0"], POINTS[:1], payloads=[b"payload" * 1000])
    return collection


def assert_whole(client, name="points"):
    collection = client.collection(name)
    found = collection.verify()
    assert (found.records, found.payloads) == (len(IDS), 1)
    nearest = np.argsort(np.linalg.norm(POINTS - POINTS[7], axis=1))[:5]
    assert [hit.id for hit in collection.query(POINTS[7], k=5)] == [IDS[n] for n in nearest]
    assert collection.open_payload("0").read() == b"payload" * 1000
    return found


def during_the_dump(storage, action):
    """Run `action` once, after the next dump has listed its version and before it reads any page."""
    dump, pending = storage.dump, [action]

    def interrupted(slot):
        for piece in dump(slot):
            yield piece
            if pending:
                pending.pop()()

    storage.dump = interrupted


@pytest.mark.parametrize(("source", "target"), [("embedded", "scaled"), ("scaled", "embedded")])
def test_a_backup_moves_collections_to_the_other_backend(new_site, client_of, tmp_path, source, target):
    old, new = new_site(source).open(), new_site(target).open()
    client = client_of(old)
    filled(client)
    filled(client, "rows", scheme="aspe", allow_leakage=True)
    client.create_collection("gone", metric="l1")
    client.drop_collection("gone")
    saved = backup.back_up(old, tmp_path / "backup")
    assert backup.restore(new, tmp_path / "backup") == saved == backup.contents(tmp_path / "backup")

    for slot in old.slots():
        assert (new.head(slot), new.links(slot, 0, 99)) == (old.head(slot), old.links(slot, 0, 99))
    client = client_of(new)
    assert sorted(client.collections()) == ["points", "rows"]
    for name in ("points", "rows"):
        assert_whole(client, name)
        assert client.collection(name).delete(["7"]) == 1
        assert client.collection(name).query(POINTS[7], k=1)[0].id != "7"


def test_a_backup_holds_one_version_and_no_garbage_while_writers_go_on(site, new_site, client_of, tmp_path):
    storage, eager = site.open(), site.open(grace_s=0)
    filled(client_of(storage))
    [slot], collection = storage.slots(), client_of(eager).collection("points")
    storage.stage(slot, bytes(16), [b"never committed"])
    during_the_dump(storage, lambda: (collection.delete(IDS[:200]), eager.sweep()))
    backup.back_up(storage, tmp_path / "backup")

    restored = new_site("embedded").open()
    backup.restore(restored, tmp_path / "backup")
    assert (
        sum(part is Part.PAGE for part, _ in restored.dump(slot)) == assert_whole(client_of(restored)).pages
    )
    assert collection.count() == 100


def test_a_purge_makes_a_backup_start_again(site, client_of, tmp_path):
    storage = site.open()
    collection = filled(client_of(site.open()))
    during_the_dump(storage, collection.compact)
    [saved] = backup.back_up(storage, tmp_path / "backup")
    assert saved.version == storage.head(saved.slot).version
    assert backup.contents(tmp_path / "backup") == [saved]


def test_restore_overwrites_only_when_told_to(site, client_of, tmp_path):
    storage, path = site.open(), tmp_path / "backup"
    collection, other = filled(client := client_of(storage)), client.create_collection("other", metric="l1")
    saved = max(backup.back_up(storage, path), key=lambda each: each.size_bytes)
    with pytest.raises(backup.Taken, match="exists"):
        backup.back_up(storage, path)
    assert backup.restore(storage, path) == []

    collection.delete(IDS[:9])
    other.upsert(["a"], [[1.0]])
    with pytest.raises(backup.Taken, match=f"{saved.label}.*--replace"):
        backup.restore(storage, path)
    with pytest.raises(CannotStore, match="already stored"):
        storage.load(saved.slot, [])
    assert collection.verify().records == len(IDS) - 9

    assert backup.restore(storage, path, [saved.label], replace=True) == [saved]
    assert_whole(client_of(storage))
    assert other.verify().records == 1


def test_an_interrupted_restore_shows_nothing_and_can_be_repeated(site, new_site, client_of, tmp_path):
    source, target = new_site("embedded").open(), site.open()
    filled(client_of(source))
    [saved] = backup.back_up(source, tmp_path / "backup")

    def interrupted():
        yield from source.dump(saved.slot)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        target.load(saved.slot, interrupted())
    assert target.head(saved.slot) is None
    backup.restore(target, tmp_path / "backup")
    assert_whole(client_of(target))


def test_a_damaged_backup_is_refused_before_anything_is_erased(site, client_of, tmp_path):
    storage, path, chance = site.open(), tmp_path / "backup", random.Random(0)
    client = client_of(storage)
    collections = [filled(client), filled(client, "others")]
    backup.back_up(storage, path)
    for collection in collections:
        collection.update(["1"], [{"since": "the backup"}])
    whole = path.read_bytes()
    places = [*range(60), *chance.sample(range(len(whole)), 60), *range(len(whole) - 60, len(whole))]
    cases = [(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], None) for at in places]
    cases += [(whole[:at], None) for at in places]
    cases += [(whole * 2, "damaged"), (gzip.compress(whole), "unpack it")]
    cases += [(backup.MAGIC + (2).to_bytes(4), "has format 2")]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(BadRequest, match=message):
            backup.restore(storage, path, replace=True)
    for collection in collections:
        assert_whole(client, collection.name)
        assert collection.get(["1"])["1"].metadata == {"since": "the backup"}


def test_restore_loads_the_file_that_it_checked(new_site, client_of, tmp_path, monkeypatch):
    storage, path, choose = new_site("embedded").open(), tmp_path / "backup", backup._chosen
    filled(client_of(storage))
    backup.back_up(storage, path)
    (cut := tmp_path / "cut").write_bytes(path.read_bytes()[:5000])
    monkeypatch.setattr(backup, "_chosen", lambda *given: cut.replace(path) and choose(*given))
    backup.restore(storage, path, replace=True)
    assert not cut.exists()
    assert_whole(client_of(storage))


def test_a_replacement_that_fails_leaves_the_old_collection(new_site, client_of, tmp_path, monkeypatch):
    storage, path = new_site("embedded").open(), tmp_path / "backup"
    collection = filled(client_of(storage))
    [saved] = backup.back_up(storage, path)
    collection.delete(["9"])
    with monkeypatch.context() as full:
        full.setattr(type(storage), "stage", Mock(side_effect=CannotStore("the disk is full")))
        with pytest.raises(CannotStore, match=f"{saved.label} was not restored: the disk is full"):
            backup.restore(storage, path, replace=True)
    assert collection.verify().records == len(IDS) - 1
    backup.restore(storage, path, replace=True)
    assert_whole(client_of(storage))


def test_a_backup_overwrites_no_file_that_appears_while_it_runs(new_site, client_of, tmp_path):
    storage, path = new_site("embedded").open(), tmp_path / "backups" / "backup"
    path.parent.mkdir()
    filled(client_of(storage))
    during_the_dump(storage, lambda: path.write_bytes(b"another backup"))
    with pytest.raises(backup.Taken, match="exists"):
        backup.back_up(storage, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"another backup"]


def test_storage_that_is_all_damaged_gives_no_backup(new_site, client_of, tmp_path):
    site, folder = new_site("embedded"), tmp_path / "backups"
    filled(client_of(site.open()))
    next(site.data.rglob("blobs/*")).write_bytes(b"cut")
    folder.mkdir()
    with pytest.raises(CannotStore, match="no backup was written"):
        backup.back_up(site.open(), folder / "backup")
    assert list(folder.iterdir()) == []


@pytest.mark.slow
def test_a_dump_and_a_load_stream(site, start):
    storage = site.open()
    writer = start(storage)
    writer.commit([os.urandom(50_000) for _ in range(1000)], {bytes(16): os.urandom(50 << 20)})
    tracemalloc.start()
    pieces = (
        (part, b"\n\2\x18\1" if part is Part.HEAD else body) for part, body in storage.dump(writer.slot)
    )
    storage.load(copy := os.urandom(48), pieces)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 45 << 20
    assert storage.read_blob(copy, bytes(16), 49 << 20, 1 << 30) == writer.blob(bytes(16), 49 << 20)


def test_the_commands(site, new_site, client_of, tmp_path):
    def run(*arguments):
        done = subprocess.run([command, *map(str, arguments)], capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    command, path = f"{os.path.dirname(sys.executable)}/veilsearch", tmp_path / "backup"  # noqa: PTH120
    source = new_site("embedded")
    filled(client_of(source.open()))
    assert run("backup", path, *source.flags)[1].startswith("backed up 1 collection (")
    assert backup.contents(path)[0].label in run("restore", path, "--list")[1]
    assert run("restore", path, *site.flags)[1].startswith("restored 1 collection (")
    assert_whole(client_of(site.open()))
    assert run("backup", path, *site.flags) == (1, f"error: {path} exists; name a new file\n")
