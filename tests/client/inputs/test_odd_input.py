"""Values that Python or NumPy would quietly turn into others."""

import gzip
import io
from enum import Enum

import numpy as np
import pytest
from scipy.sparse import csr_array

from veilsearch.client import AsyncClient, Client, InvalidInput


class Site(str, Enum):  # noqa: UP042 (a StrEnum prints its value, and would show nothing)
    NORTH = "north"


def test_a_str_enum_is_its_text(client):
    words = client.create_collection("words", "edit")
    words.upsert([Site.NORTH, "b"], [Site.NORTH, "south"], [{"north": 1}, {Site.NORTH: 2}])
    assert words.get(["north"])["north"].object == "north"
    assert words.delete(where={Site.NORTH: {"$ne": 1}}) == 1
    assert list(words.get()) == ["north"]


@pytest.mark.parametrize("rows", [[[2**53 + 1, 0.5], [2**53, 0.5]], [[2**63 + 1, 5], [2**63 + 2, 5]]])
def test_a_large_integer_is_never_rounded(client, rows):
    with pytest.raises(InvalidInput, match=r"row 0.*2\^53"):
        client.create_collection("numbers", "l1").upsert(None, rows)
    codes = client.create_collection("codes", "hamming")
    codes.upsert(None, rows)
    assert [(hit.distance, hit.object) for hit in codes.query(rows[1])] == [(0, rows[1]), (1, rows[0])]


def test_bad_input_is_named(client, key, tmp_path):
    collection = client.create_collection("c", "l1")
    collection.upsert(["9" * 1024], [[1, 2]])
    cut_short = gzip.open(io.BytesIO(gzip.compress(bytes(999))[:-9]))  # noqa: SIM115
    refusals = {
        "masked": lambda: collection.query(np.ma.masked_equal([1.0, -9999], -9999)),
        "1024 bits": lambda: collection.upsert(["a"], [[1, 2]], [{"n": -(10**4299)}]),
        "counter": lambda: collection.upsert(None, [[1, 2]]),
        "sparse": lambda: collection.upsert(None, csr_array(np.eye(2))),
        "radius": lambda: collection.query([1, 2], radius=10**400),
        "cannot read the payload": lambda: collection.upsert(["a"], [[1, 2]], payloads=[cut_short]),
        "valid Unicode": lambda: key.save(tmp_path / "key", "secret\udcff"),
        "a location is": lambda: Client(None, key),
        "must be numbers": lambda: Client(tmp_path, key, timeout_s=None),
    }
    for message, call in refusals.items():
        with pytest.raises(InvalidInput, match=message):
            call()
    assert collection.count() == 1


def test_the_callers_own_error_is_not_a_broken_connection(client):
    def fail(*_):
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine"):
        client.create_collection("c", "l1").upsert(["a"], [[1]], payloads=[b"x"], progress=fail)


async def test_async_keeps_a_schemes_own_refusals(location, key):
    async with AsyncClient(location, key) as client:
        collection = await client.create_collection("c", "l2", "oblivious")
        with pytest.raises(InvalidInput, match="stores no payloads"):
            await collection.upsert(["a"], [[1.0, 2]], payloads=[b"scan"])
        await collection.upsert(["a"], [[1.0, 2]])
        await collection.rotate()
        assert (await collection.verify()).records == 1
