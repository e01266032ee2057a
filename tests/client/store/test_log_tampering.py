"""The log and the metadata index against a server that alters them, or reads what it is sent."""

import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from veilsearch.client import Client, IntegrityError
from veilsearch.client.schemes.sketch.calibration import FEWEST_RECORDS
from veilsearch.client.store import log, scratch, spool
from veilsearch.client.store.metadata_index import MetadataIndex
from veilsearch.client.transport.folder import FolderTransport

INDEXED, ENTRIES = FEWEST_RECORDS, 7  # with fewer, a query reads every record and no index
ROWS = np.arange(2 * (INDEXED + ENTRIES)).reshape(-1, 2)
DAMAGES = {
    "altered": lambda page, other: page[:40] + bytes([page[40] ^ 1]) + page[41:],
    "swapped": lambda page, other: other,
    "dropped": lambda page, other: None,
}


@pytest.fixture
def logged(key, tmp_path, monkeypatch):
    """A collection whose log has list pages as well as a tail."""
    monkeypatch.setattr(log, "TAIL_ENTRIES", 3)
    with Client(tmp_path / "vault", key) as client:
        collection = client.create_collection("c", "l2", "sketch")
        collection.upsert(None, ROWS[:INDEXED], [{"n": n, "even": n % 2 == 0} for n in range(INDEXED)])
        for n in range(INDEXED, INDEXED + ENTRIES - 1):
            collection.upsert(None, ROWS[n : n + 1], [{"n": n, "even": n % 2 == 0}])
        collection.delete(["0"])
        yield collection


def addresses_of(view):
    root, index = view.snapshot.state.log, view.run(MetadataIndex(view.snapshot).root())
    return {
        "entries": view.run(log.load(view.snapshot, root)).addresses,
        "lists": root.lists,
        "metadata": [view.snapshot.state.metadata, *index.places, *index.keys["n"], *index.keys["even"]],
    }


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("part", "pages"), [("entries", ENTRIES), ("lists", 2), ("metadata", 4)])
def test_damage_to_a_stored_page_is_an_error(logged, key, tmp_path, part, pages, damage):
    addresses, where = logged._engine.run(addresses_of)[part], {"n": {"$lt": 300}, "even": True}
    assert len(addresses) == pages
    with closing(sqlite3.connect(next(tmp_path.rglob("index.sqlite")), isolation_level=None)) as db:
        select = "SELECT address, lease, body FROM pages WHERE address = ?"
        stored = [db.execute(select, [address]).fetchone() for address in addresses]
        for (address, lease, page), (_, _, other) in zip(stored, stored[1:] + stored[:1], strict=True):
            db.execute("DELETE FROM pages WHERE address = ?", [address])
            put = "REPLACE INTO pages (address, lease, body) VALUES (?, ?, ?)"
            if damaged := DAMAGES[damage](page, other):
                db.execute(put, [address, lease, damaged])
            with pytest.raises(IntegrityError):
                logged.verify()
            for call in (
                lambda cold: cold.count(where),
                lambda cold: cold.get(where=where),
                lambda cold: cold.query([0, 0], where=where),
                lambda cold: cold.delete(where=where),
            ):
                with Client(tmp_path / "vault", key, cache_bytes=0) as new, pytest.raises(IntegrityError):
                    call(new.collection("c"))
            db.execute(put, [address, lease, page])
    assert logged.verify().records == INDEXED + ENTRIES - 2


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_page_that_comes_with_a_head_is_fetched_again(logged, key, tmp_path, monkeypatch, damage):
    read, damaged = FolderTransport.read, []

    def damaging(transport, requests):
        for reply in (replies := read(transport, requests)):
            if pages := list(reply.head.pages):
                damaged.extend(pages)
                reply.head.pages[:] = filter(None, (DAMAGES[damage](page, os.urandom(256)) for page in pages))
        return replies

    with Client(tmp_path / "vault", key, state_dir=tmp_path / "other") as client:
        (other := client.collection("c")).warm()
        logged.delete(["1"])
        monkeypatch.setattr(FolderTransport, "read", damaging)
        assert [hit.id for hit in other.query([0, 0], k=1)] == ["2"]
    assert damaged


def test_nothing_planted_is_in_the_log_the_index_or_the_spool(key, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 10_000)
    value, seen, files, temporary_file = np.float64(1234.56789012345), [], [], scratch.TemporaryFile
    rows, ids = np.c_[np.arange(1200.0), [value] * 1200], [f"planted-id-{n}" for n in range(1200)]
    metadata = [{"planted-key": f"planted-{n % 3}", "long": "planted " * 40} for n in range(1200)]

    def kept_open(**options):
        files.append(os.fdopen(os.dup((file := temporary_file(**options)).fileno()), "rb"))
        return file

    def listening(send):
        def call(transport, requests):
            requests = list(requests)
            seen.extend(request.SerializeToString() for request in requests)
            return send(transport, requests)

        return call

    monkeypatch.setattr(scratch, "TemporaryFile", kept_open)
    for name in ("read", "write"):
        monkeypatch.setattr(FolderTransport, name, listening(getattr(FolderTransport, name)))
    with Client(tmp_path / "vault", key) as client:
        collection = client.create_collection("c", "l2")
        collection.upsert(ids, rows, metadata)
        collection.rotate()
        for step in (collection._engine.fold, collection.export):
            collection.upsert(ids[:1], rows[:1], metadata[:1])
            collection.update(ids[1:2], [{"planted-later": "planted"}])
            collection.delete(ids[2:4], {"planted-key": {"$ne": "planted-filter"}})
            assert collection.count({"planted-key": "planted-1"}) == 400
            seen += [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
            step()
    for file in files:
        with file:
            file.seek(0)
            seen.append(spooled := file.read())
            assert len(spooled) > 10_000
    assert files and any(key.slot("c") in each for each in seen)
    assert not any(needle in each for each in seen for needle in (b"planted", value.tobytes()))
