"""Format 1 has no log and no metadata index. It is read as it is, and left behind at the first write."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from formats.make import COLLECTIONS, PASSPHRASE, PAYLOAD, vector
from veilsearch.client import Client, Key

PAGED = [name for name in COLLECTIONS if name != "oblivious"]
FEW = {"n": {"$gte": 5, "$lt": 9}}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Each test has a collection of its own."""
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as tar:
        tar.extractall(folder, filter="data")
    return folder, Key.load(folder / "owner.json", PASSPHRASE)


def head_of(folder, slot):
    with closing(
        sqlite3.connect(folder / "vault" / slot[:32].hex() / slot[32:].hex() / "index.sqlite")
    ) as db:
        return db.execute("SELECT signed FROM head").fetchall()


def assert_answers(collection, numbers):
    item, few = COLLECTIONS[collection.name][3], [str(n) for n in numbers if 5 <= n < 9]
    assert (collection.count(), collection.count(FEW)) == (len(numbers), len(few))
    assert list(collection.get(where=FEW)) == few
    assert list(collection.get(limit=5, after="1")) == sorted(id for id in map(str, numbers) if id > "1")[:5]
    hits = [hit.id for hit in collection.query(item(7), k=10, where=FEW)]
    assert hits[0] == "7"
    assert sorted(hits) == few if collection.info().exact else set(hits) <= set(few)
    assert collection.verify().records == len(numbers)


@pytest.mark.parametrize("name", PAGED)
def test_it_is_read_unchanged_and_moves_on_at_its_first_write(stored, tmp_path, name):
    (folder, key), numbers = stored, list(range(COLLECTIONS[name][2]))
    before = head_of(folder, key.slot(name))
    with (
        Client(folder / "vault", key) as owner,
        Client(folder / "vault", Key.load(folder / "reader.json"), state_dir=tmp_path / "reader") as reader,
    ):
        collection = owner.collection(name)
        views = [collection, reader.collection(name)] if name == "ehi" else [collection]
        for view in views:
            assert_answers(view, numbers)
        assert (collection.info().format, head_of(folder, key.slot(name))) == (1, before)

        with collection._engine.slot.writing:  # the fold waits, so the log lies over the old indexes
            assert collection.delete(where={"n": 6}) == 1
            numbers.remove(6)
            assert collection.info().format == 2
            for view in views:
                assert_answers(view, numbers)
        collection._engine.settle()
        assert collection._engine.run(lambda view: view.snapshot.state.metadata)
        for view in views:
            assert_answers(view, numbers)


@pytest.mark.parametrize("first", ["upsert", "medium upsert", "compact", "rotate"])
def test_any_first_write_keeps_metadata_and_payloads(stored, tmp_path, monkeypatch, first):
    monkeypatch.setattr("veilsearch.client.engines.paged.appender.MOST_RECORDS", 8)
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as tar:
        tar.extractall(tmp_path, filter="data")
    with Client(tmp_path / "vault", stored[1]) as client:
        collection, numbers = client.collection("ehi"), range(12 if first == "medium upsert" else 1)
        if first.endswith("upsert"):
            collection.upsert(list(map(str, numbers)), list(map(vector, numbers)))
        else:
            getattr(collection, first)()
        collection._engine.settle()
        assert_answers(collection, range(600))
        assert collection.get(["0"])["0"].metadata == {"n": 0}
        assert (collection.info().format, collection.open_payload("0").read()) == (2, PAYLOAD)
