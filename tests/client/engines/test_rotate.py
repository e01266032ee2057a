import os
from pathlib import Path

import numpy as np
import pytest

from testkit.registry import VECTOR_SCHEMES
from veilsearch.client import Client, PermissionDenied

ROWS = np.random.default_rng(0).normal(size=(300, 4))
PAYLOADS = [os.urandom(size) for size in (0, 65_536, 200_000)]


def create(client, scheme="ehi"):
    collection = client.create_collection("c", "l2", scheme, allow_leakage=True)
    collection.upsert(None, ROWS, [{"n": n} for n in range(300)], PAYLOADS + [None] * 297)
    return collection


def assert_whole(collection):
    assert collection.verify().records == 300
    assert collection.query(ROWS[7], k=1)[0].metadata == {"n": 7}
    assert [collection.open_payload(str(n)).read() for n in range(3)] == PAYLOADS


@pytest.mark.parametrize("scheme", VECTOR_SCHEMES)
def test_rotation_keeps_everything_and_locks_out_old_readers(location, key, tmp_path, scheme):
    with Client(location, key) as client, Client(location, key, state_dir=tmp_path / "other") as other:
        collection = create(client, scheme)
        elsewhere = other.collection("c")
        elsewhere.warm()
        with Client(location, collection.reader_key(), state_dir=tmp_path / "reader") as reader:
            revoked = reader.collection("c")
            revoked.warm()
            collection.rotate()
            for read in (lambda: revoked.query(ROWS[0]), lambda: reader.collection("c")):
                with pytest.raises(PermissionDenied, match="revoked"):
                    read()
        with Client(location, collection.reader_key()) as reader:
            for each in (collection, elsewhere, reader.collection("c")):
                assert_whole(each)


def test_nothing_sealed_under_the_old_epoch_remains(services, client, key):
    def blobs():
        return {file.name for file in Path(services.settings.data, key.owner.hex()).rglob("blobs/*")}

    collection = create(client)
    before, old_reader = blobs(), collection.reader_key()._material
    collection.rotate()
    new_reader = collection.reader_key()._material
    assert len(blobs()) == len(before) == 3
    assert not blobs() & before
    assert old_reader.search != new_reader.search
    assert old_reader.payload != new_reader.payload


@pytest.mark.parametrize("stage", ["uploading payloads", "sealing"])
def test_an_interrupted_rotation_changes_nothing(services, client, stage):
    def interrupt(reached, done, total):
        if reached == stage:
            raise RuntimeError

    collection = create(client)
    with Client(services.location, collection.reader_key()) as reader:
        with pytest.raises(RuntimeError):
            collection.rotate(progress=interrupt)
        assert_whole(reader.collection("c"))
    collection.rotate()
    assert_whole(collection)


def test_a_write_that_a_rotation_overtakes_is_sealed_under_the_new_keys(services, client, key):
    collection, rotations = create(client), []

    def rotate_once(*_):
        if not rotations:
            with Client(services.location, key) as other:
                rotations.append(other.collection("c").rotate())

    collection.upsert(["late"], ROWS[:1], payloads=[b"scan"], progress=rotate_once)
    assert collection.open_payload("late").read() == b"scan"
    assert collection.verify().payloads == 4
