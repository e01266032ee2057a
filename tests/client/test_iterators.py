"""An upsert from iterators stores what one from lists would, and after an error nothing."""

import asyncio
from itertools import tee

import numpy as np
import pytest

from testkit import subjects
from veilsearch.client import AsyncClient, Client, InvalidInput
from veilsearch.client.inputs import batches

ROWS = batches.ITERATED_ROWS


def columns(count, scheme="brute"):
    numbers = range(count)
    return (
        [f"r{n}" for n in numbers],
        [subjects.item(scheme, n) for n in numbers],
        [{"n": n} for n in numbers],
    )


def contents(collection):
    return {record.id: (repr(record.object), record.metadata) for record in collection.export()}


def failing(items, error):
    yield from items
    raise error


@pytest.mark.parametrize("count", [0, 1, ROWS - 1, ROWS, ROWS + 1, 2 * ROWS])
def test_a_shared_source_of_any_length(client, count):
    collection, (ids, objects, metadata) = subjects.create(client, "brute"), columns(count)
    copies = tee(zip(ids, objects, metadata, strict=True), 3)
    assert collection.upsert(*(map(lambda row, i=i: row[i], copy) for i, copy in enumerate(copies))) == ids
    stored = {record.id: (record.object.tolist(), record.metadata) for record in collection.export()}
    assert stored == dict(zip(ids, zip(objects, metadata, strict=True), strict=True))
    assert collection.upsert(None, iter(objects)) == list(map(str, range(count)))


def test_later_rows_may_need_wider_numbers_and_have_payloads(client):
    collection, rows = subjects.create(client, "brute"), [[1, 2]] * ROWS + [[0.1, 1e12]]
    collection.upsert(None, iter(rows), payloads=iter([None] * ROWS + [b"last"]))
    found = collection.get(["0", str(ROWS)])
    assert [record.object.tolist() for record in found.values()] == [rows[0], rows[-1]]
    assert collection.get_payloads(list(found)) == {str(ROWS): b"last"}


@pytest.mark.parametrize("scheme", subjects.METRICS)
def test_every_scheme_stores_all_or_nothing(tmp_path, key, scheme, monkeypatch):
    monkeypatch.setattr(batches, "ITERATED_ROWS", 8)
    ids, objects, metadata = columns(24, scheme)
    refused = [
        ("16|ids", ids[:16], objects, metadata),
        ("20|objects", ids, objects[:20], metadata),
        ("objects|0 records", ids, [], metadata),
        ("metadata", ids, objects, metadata[:8]),
        ("24", ids, objects, [*metadata, {}]),
        ("'r0' is in both row 0 and row 23", [*ids[:-1], "r0"], objects, metadata),
        ("row 23", [*ids[:-1], 5], objects, metadata),
        ("row 23", ids, [*objects[:-1], "text"], metadata),
        ("row 23", ids, objects, [*metadata[:-1], {"n": object()}]),
    ]
    with Client(tmp_path / "vault", key) as client:
        collection = subjects.create(client, scheme)
        for _ in ("empty", "in use"):
            before = contents(collection)
            for message, *given in refused:
                with pytest.raises(InvalidInput, match=message):
                    collection.upsert(*map(iter, given))
            for error in (KeyError("mine"), OSError("mine"), KeyboardInterrupt("mine")):
                with pytest.raises(type(error)) as raised:
                    collection.upsert(iter(ids), failing(objects[:20], error), metadata)
                assert raised.value is error
            assert contents(collection) == before
            collection.upsert(ids[:12], objects[12:], [{"old": True}] * 12)
        assert (
            collection.upsert(iter(ids[4:]), iter(objects[4:]), metadata[4:], None, {"old": True}) == ids[4:]
        )
        streamed = contents(collection)
        collection.upsert(ids[4:], objects[4:], metadata[4:])
        assert streamed == contents(collection)
        assert sorted(streamed) == sorted(ids[4:])


@pytest.mark.parametrize("scheme", subjects.SHARED)
def test_a_few_batches_enter_the_log(tmp_path, key, scheme, monkeypatch):
    ids, objects, metadata = columns(60, scheme)
    with Client(tmp_path / "vault", key) as client:
        collection = subjects.create(client, scheme)
        collection.upsert(ids, objects, metadata)
        expected = contents(collection)
        collection.delete(ids[:4])
        monkeypatch.setattr(batches, "ITERATED_ROWS", 2)
        assert (
            collection.upsert(iter(ids[:7]), iter(objects[:7]), [*metadata[:4], None, None, None]) == ids[:7]
        )
        assert contents(collection) == expected


def test_an_iterator_may_read_the_collection_that_it_feeds(client):
    collection = subjects.create(client, "brute")
    collection.upsert(["seed"], [[1, 2]])
    rows = (collection.get(["seed"])["seed"].object if n % 1000 == 0 else [n, n] for n in range(2 * ROWS))
    assert len(collection.upsert(None, rows)) == 2 * ROWS


async def slowly(items, then=None):
    for item in items:
        yield item
    if then:
        await then()


@pytest.mark.asyncio
async def test_async_iterators(services, key):
    ids, objects, metadata = columns(ROWS + 5)
    stalled = asyncio.Event()

    async def fail():
        raise KeyError("mine")

    async def stall():
        stalled.set()
        await asyncio.Event().wait()

    async with AsyncClient(services.location, key) as client:
        collection = await client.create_collection("c", "l2", "brute")
        with pytest.raises(KeyError, match="mine"):
            await collection.upsert(ids, slowly(objects, fail))
        call = asyncio.create_task(collection.upsert(None, slowly(objects, stall)))
        await stalled.wait()
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert await collection.upsert(slowly(ids), slowly(objects), iter(metadata)) == ids
        assert await collection.count() == len(ids)
        last = (await collection.get(ids[-1:]))[ids[-1]]
        assert np.array_equal(last.object, objects[-1])
        assert last.metadata == metadata[-1]
