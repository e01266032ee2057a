"""What an earlier release stored still opens, whole, and can be changed."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from formats import make_members
from formats.make import COLLECTIONS, PASSPHRASE, PAYLOAD
from veilsearch.client import Client, Key, Member, PermissionDenied


@pytest.fixture(scope="module", params=["format-1.tar.xz"])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).parents[2] / "formats" / request.param) as tar:
        tar.extractall(folder, filter="data")
    return folder, Key.load(folder / "owner.json", PASSPHRASE)


def plain(item):
    if isinstance(item, tuple | list | np.ndarray):
        return list(map(plain, item))
    return item


@pytest.mark.parametrize("name", COLLECTIONS)
def test_a_stored_collection(stored, name):
    (folder, key), (_, _, count, item) = stored, COLLECTIONS[name]
    with Client(folder / "vault", key) as client:
        assert client.collections() == sorted(COLLECTIONS)
        collection = client.collection(name)
        assert collection.verify().records == count
        records = {record.id: (plain(record.object), record.metadata) for record in collection.export()}
        assert records == {str(n): (plain(item(n)), {"n": n}) for n in range(count)}
        assert collection.query(item(7), k=1)[0].id == "7"
        assert collection.upsert(None, [item(count)]) == [str(count)]
        assert collection.delete(["1"]) == 1
        assert collection.verify().records == count


def test_a_stored_reader_key_and_payload(stored):
    folder, _ = stored
    with Client(folder / "vault", Key.load(folder / "reader.json")) as reader:
        assert reader.collection("ehi").open_payload("0").read() == PAYLOAD


def test_a_stored_collection_with_members(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "formats" / "members-2.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    owner, analyst, ingest, leaver = (
        Client(tmp_path / "vault", Key.load(tmp_path / f"{name}.json"))
        for name in ("owner", *make_members.GRANTS)
    )
    with owner, analyst, ingest, leaver:
        owned, reader, writer = (client.collection("team") for client in (owner, analyst, ingest))
        assert owned.members() == [Member("analyst", False, False), Member("ingest", True, True)]
        records = {record.id: (plain(record.object), record.metadata) for record in reader.export()}
        assert records == {str(n): (make_members.vector(n), {"n": n}) for n in range(make_members.COUNT)}
        assert writer.open_payload("99").read() == make_members.PAYLOAD
        with pytest.raises(PermissionDenied, match="revoked"):
            leaver.collection("team")
        assert writer.delete(["1"]) == 1
        owned.rotate()
        assert reader.count(where={"n": {"$lt": 3}}) == 2
        assert writer.verify().records == make_members.COUNT - 1
