"""What an earlier release stored still opens, whole, and can be changed."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from formats.make import COLLECTIONS, PASSPHRASE, PAYLOAD
from veilsearch.client import Client, Key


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
