"""In a folder, damage stays with one collection, and a replacement is all or nothing."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

from veilsearch.client import Client
from veilsearch.services import backup
from veilsearch.services.errors import Damaged
from veilsearch.services.storage.base import Part
from veilsearch.v1.chain import label_of

VEILSEARCH = Path(sys.executable).with_name("veilsearch")


def overwrite_all_but_the_first_page(file):
    file.write_bytes(file.read_bytes()[:8192].ljust(file.stat().st_size, b"?"))


def overwrite_the_table_of_pages(file):
    with closing(sqlite3.connect(file)) as db:
        [(number,)] = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'pages'")
    with file.open("r+b") as opened:
        opened.seek((number - 1) * 8192)
        opened.write(b"?" * 8192)


DAMAGE = {
    "garbage": lambda file: file.write_bytes(b"garbage" * 9000),
    "garbage inside": overwrite_all_but_the_first_page,
    "truncated": lambda file: os.truncate(file, 8192),
    "emptied": lambda file: os.truncate(file, 0),
    "missing": Path.unlink,
}


@pytest.fixture
def vault(new_site, key):
    """Closed, with the collections `harmed` and `sound`."""
    site = new_site("embedded")
    with Client(site.data, key) as client:
        for name in ("harmed", "sound"):
            client.create_collection(name, "l1").upsert(["old"], [[1]], payloads=[b"old payload"])
    return site


def folder_of(site, slot):
    return site.data / slot[:32].hex() / label_of(slot)


def payloads(client, name="harmed"):
    collection = client.collection(name)
    collection.verify()
    return {record.id: collection.open_payload(record.id).read() for record in collection.export()}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_collection_affects_no_other_and_can_be_restored(vault, key, client_of, tmp_path, damage):
    storage, slot = vault.open(), key.slot("harmed")
    backup.back_up(storage, tmp_path / "earlier")
    storage.close()
    DAMAGE[damage](folder_of(vault, slot) / "index.sqlite")

    with pytest.raises(Damaged, match=f"{label_of(slot)} is damaged.*--replace"):
        storage.head(slot)
    assert set(storage.slots()) == {slot, key.slot("sound")}
    storage.check()
    storage.sweep()
    assert storage.usage().stored_bytes > 0
    with pytest.raises(backup.Incomplete, match=label_of(slot)):
        backup.back_up(storage, tmp_path / "later")
    assert [saved.slot for saved in backup.contents(tmp_path / "later")] == [key.slot("sound")]

    with pytest.raises(backup.Taken, match=r"\(damaged\).*--replace"):
        backup.restore(storage, tmp_path / "earlier")
    backup.restore(storage, tmp_path / "earlier", [label_of(slot)], replace=True)
    for name in ("harmed", "sound"):
        assert payloads(client_of(storage), name) == {"old": b"old payload"}


@pytest.mark.parametrize("damage", ["truncated", "emptied", "missing"])
def test_damage_to_an_open_database_is_noticed(vault, key, damage):
    storage, slot = vault.open(), key.slot("harmed")
    assert storage.head(slot)
    DAMAGE[damage](folder_of(vault, slot) / "index.sqlite")
    with pytest.raises(Damaged):
        storage.stage(slot, bytes(16), [b"page"])


def test_a_head_alone_replaces_a_damaged_collection_and_erases_its_payloads(vault, key):
    storage, slot = vault.open(), key.slot("harmed")
    pieces = [piece for piece in storage.dump(slot) if piece[0] in (Part.HEAD, Part.LINK)]
    storage.close()
    DAMAGE["garbage"](folder_of(vault, slot) / "index.sqlite")
    storage.load(slot, pieces, replace=True)
    assert list(storage.dump(slot)) == pieces
    assert list(folder_of(vault, slot).glob("blobs/*")) == []


@pytest.mark.parametrize("damage", [*DAMAGE, "pages only"])
def test_a_client_drops_a_damaged_collection_and_uses_its_name_again(vault, key, damage):
    DAMAGE.get(damage, overwrite_the_table_of_pages)(folder_of(vault, key.slot("harmed")) / "index.sqlite")
    with Client(vault.data, key) as client:
        client.drop_collection("harmed")
        assert (client.collections(), client.damaged_collections()) == (["sound"], [])
        client.create_collection("harmed", "l1").upsert(["new"], [[1]], payloads=[b"new"])
        assert payloads(client) == {"new": b"new"}


def test_the_command_saves_the_others_names_the_damaged_one_and_fails(vault, key, tmp_path):
    shutil.rmtree(folder_of(vault, key.slot("harmed")) / "blobs")
    done = subprocess.run(
        [VEILSEARCH, "backup", tmp_path / "new", *vault.flags], capture_output=True, text=True
    )
    assert done.returncode != 0
    assert done.stdout.startswith("backed up 1 collection (")
    assert label_of(key.slot("harmed")) in done.stderr
    assert [saved.slot for saved in backup.contents(tmp_path / "new")] == [key.slot("sound")]


def test_a_replacement_reaches_a_service_that_has_the_collection_open(vault, key, client_of, tmp_path):
    storage = vault.open()
    backup.back_up(storage, tmp_path / "backup")
    client_of(storage).collection("harmed").upsert(["undone"], [[2]], payloads=[b"undone"])
    subprocess.run([VEILSEARCH, "restore", tmp_path / "backup", "--replace", *vault.flags], check=True)
    client_of(storage).collection("harmed").upsert(["new"], [[3]], payloads=[b"new"])
    storage.close()
    assert payloads(client_of(vault.open())) == {"old": b"old payload", "new": b"new"}


# For each line read, a child runs the command, and is killed just before that many changes to names.
KILLING = """
import os, signal, sys
from itertools import count
from veilsearch.cli.main import main
import veilsearch.services.backup

def kill_in_time(event, _):
    if event in ("os.rename", "os.remove", "os.rmdir", "sqlite3.connect") and next(steps) == int(line):
        os.kill(os.getpid(), signal.SIGKILL)

for line in sys.stdin:
    if not os.fork():
        os.dup2(2, 1)
        steps = count()
        sys.addaudithook(kill_in_time)
        main()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.slow
def test_a_restore_killed_at_any_step_leaves_the_old_version_or_the_new(vault, key, client_of, tmp_path):
    slot, storage = key.slot("harmed"), vault.open()
    backup.back_up(storage, tmp_path / "backup", [label_of(slot)])
    collection = client_of(storage).collection("harmed")
    collection.delete(["old"])
    collection.compact()
    collection.upsert(["later"], [[2]], payloads=[b"only in the log"])
    shutil.copytree(vault.data, tmp_path / "before")
    storage.close()

    command = [sys.executable, "-c", KILLING, "restore", tmp_path / "backup", "--replace", *vault.flags]
    found = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killer:
        for step in count():
            shutil.rmtree(vault.data)
            shutil.copytree(tmp_path / "before", vault.data)
            print(step, file=killer.stdin, flush=True)
            status = int(killer.stdout.readline())
            found.append(payloads(client_of(storage)))
            storage.sweep()
            assert len(list(vault.data.rglob("blobs/*"))) == 2  # one for each collection
            storage.close()
            if status != -signal.SIGKILL:
                break
    old, new = {"later": b"only in the log"}, {"old": b"old payload"}
    assert status == 0
    assert 5 < (switch := found.index(new)) < step
    assert found == [old] * switch + [new] * (len(found) - switch)
