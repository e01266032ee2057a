"""What only SQLite and a folder can get wrong."""

import os
import sqlite3
import subprocess
import sys
import tracemalloc
from contextlib import closing

import pytest
from filelock import FileLock

from veilsearch.services.errors import CannotStore
from veilsearch.services.storage import connections, databases, embedded, folders
from veilsearch.services.storage.embedded import EmbeddedStorage
from veilsearch.v1.chain import address_of


@pytest.fixture
def folder(new_site):
    return new_site("embedded")


def test_large_pages_are_read_one_at_a_time(folder, start):
    writer, pages = start(folder.open()), [os.urandom(1 << 20) for _ in range(20)]
    writer.commit([*pages, b"small"])
    wanted = [address_of(page) for page in (*pages, b"small", b"absent")]
    tracemalloc.start()
    found = set(map(address_of, writer.storage.pages(writer.slot, wanted)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == set(wanted[:-1])
    assert peak < 5 << 20


@pytest.mark.parametrize("tidy", ["sweep", "purge"])
def test_a_payload_whose_upload_a_drop_overtook_does_not_stay(folder, start, monkeypatch, tidy):
    writer, open_file = start(folder.open()), embedded._BlobFile
    with monkeypatch.context() as patch:
        patch.setattr(embedded, "_BlobFile", lambda *given: writer.commit(dropped=True) and open_file(*given))
        with closing(writer.storage.create_blob(writer.slot, bytes(16), bytes(16))) as blob:
            blob.write(b"overtaken")
            blob.finish()
    writer.commit(blobs={(kept := os.urandom(16)): b"kept"})
    (foreign := next(folder.data.rglob("blobs")) / "notes.txt").touch()
    writer.storage.sweep() if tidy == "sweep" else writer.commit(purge=True)
    assert {path.name for path in foreign.parent.iterdir()} == {kept.hex(), foreign.name}


def test_an_old_sqlite_is_named(folder, start, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(CannotStore, match=r"SQLite 3\.35 or later"):
        start(folder.open())


def test_every_write_and_checkpoint_holds_the_folders_lock(folder, start, monkeypatch):
    writer = start(folder.open())
    with monkeypatch.context() as impatient, FileLock(writer.storage.ledgers.folder(writer.slot) / "lock"):
        impatient.setattr(folders, "BUSY_TIMEOUT_S", 0)
        for write in (writer.commit, lambda: writer.storage.ledgers.rewrite(writer.slot)):
            with pytest.raises(CannotStore, match="another program"):
                write()
        assert writer.head().sequence == 1
    assert writer.commit().head.version == writer.head()


COMPACTING = """
import sys
from pathlib import Path
from veilsearch.services.storage.embedded import EmbeddedStorage

EmbeddedStorage(Path(sys.argv[1])).purge(bytes.fromhex(sys.argv[2]), 0)
"""


@pytest.mark.slow
def test_compacting_shrinks_the_file_and_puts_nothing_in_the_temporary_folder(folder, start, tmp_path):
    """SQLite unlinks a temporary file at once, but that still changes the time of its folder."""
    writer = start(folder.open())
    pages = [os.urandom(1 << 20) for _ in range(60)]  # more than VACUUM would keep in memory
    writer.commit(pages)
    writer.commit(retire=pages[:10])
    os.utime(tmp_path, (0, 0))
    command = [sys.executable, "-c", COMPACTING, folder.data, writer.slot.hex()]
    subprocess.run(command, env=os.environ | {"SQLITE_TMPDIR": str(tmp_path)}, check=True)
    assert tmp_path.stat().st_mtime == 0
    assert writer.stored(pages) == set(pages[10:])
    assert len(folder.every_byte()) < 51 << 20


def test_a_sweep_leaves_no_byte_of_a_retired_page(folder, start):
    writer, pages = start(folder.open()), [os.urandom(size) for size in range(100, 20_000, 199)]
    writer.commit(pages)
    writer.commit(retire=pages[::2])
    folder.open(grace_s=0).sweep()
    left = folder.every_byte()
    assert [page[:32] in left or page[-32:] in left for page in pages] == [False, True] * 50


def test_usage_follows_writes_and_opens_no_idle_collection(folder, start, monkeypatch):
    writer, page = start(storage := folder.open()), os.urandom(100_000)
    writer.commit([page], {bytes(16): bytes(500_000)})
    assert storage.usage().sweep_backlog == 0
    writer.commit(retire=[page, bytes(16)])
    on_disk = sum(len(body) for path, body in folder.bulk().items() if not path.name.endswith("-shm"))
    assert storage.usage() == (on_disk, 2)
    monkeypatch.delattr(databases.Databases, "connect")
    assert storage.usage() == (on_disk, 2)


def test_the_check_fails_while_the_folder_is_gone(folder, tmp_path):
    storage = folder.open()
    folder.data.rename(tmp_path / "away")
    with pytest.raises(CannotStore, match="check the data folder"):
        storage.check()
    (tmp_path / "away").rename(folder.data)
    storage.check()


def test_more_collections_than_may_be_open_at_once(folder, start, monkeypatch):
    monkeypatch.setattr(connections, "OPEN_FILES", 2)
    writers = [start(folder.open()) for _ in range(5)]
    for writer in writers * 2:
        writer.commit()
    assert len(list(folder.data.rglob("*-wal"))) == 2
    assert [writer.head().sequence for writer in writers] == [3] * 5


def test_a_folder_may_have_any_name(start, tmp_path):
    with closing(EmbeddedStorage(tmp_path / os.fsdecode(b"a?b#c%20'\xff"))) as storage:
        writer = start(storage)
        writer.commit([b"page"], purge=True)
        assert writer.stored([b"page"]) == {b"page"}
    assert len(list(tmp_path.iterdir())) == 1
