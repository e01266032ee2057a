"""An oblivious collection beside plain dicts, and what it refuses."""

import json
import random
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from testkit.oracle import assert_same_up_to_rounding, ranked
from veilsearch.client import AsyncClient, Client, InvalidInput, NotFound


@pytest.mark.parametrize(("metric", "start"), [("l2", 480), ("cosine", 5900), ("dot", 5900)])
@pytest.mark.slow
def test_churn_across_growth_and_reopening(vault, key, rows, metric, start):
    chance, objects = random.Random(start), {str(n): row for n, row in enumerate(rows[:start])}
    tags = dict.fromkeys(objects, 0)
    with Client(vault, key) as client:
        collection = client.create_collection("c", metric, "oblivious", candidates=16, filters=True)
        collection.upsert(None, rows[:start], [{"tag": 0}] * start)
    for session in range(1, 5):
        with Client(vault, key) as client:
            collection = client.collection("c")
            for _ in range(6):
                ids = [str(n) for n in chance.sample(range(8 * start), chance.choice([1, 4, 9, 12]))]
                batch = rows[chance.sample(range(6000), len(ids))] + session
                collection.upsert(ids, batch, [{"tag": session}] * len(ids))
                objects |= dict(zip(ids, batch, strict=True))
                tags |= dict.fromkeys(ids, session)
                gone = chance.choice(sorted(objects))
                assert collection.delete([gone, "absent"]) == 1
                del objects[gone], tags[gone]
                found = collection.get([gone, *ids[:3]])
                assert found.keys() == objects.keys() & ids[:3]
                assert all(np.array_equal(record.object, objects[id]) for id, record in found.items())

            query, passing = rows[session], {id: objects[id] for id in objects if tags[id] == session}
            hits = collection.query(query, k=5, where={"tag": session})
            assert len(hits) == 5
            listed = {hit.id: passing[hit.id] for hit in hits}
            assert_same_up_to_rounding(hits, ranked(metric, listed, query), 5)
            assert collection.count({"tag": session}) == len(passing)
            assert collection.get(where={"tag": session}).keys() == passing.keys()
            assert collection.verify().records == collection.count() == len(objects)
            assert {record.id: record.metadata["tag"] for record in collection.export()} == tags


def test_a_filter_that_matches_many_records_scans_for_them(client, filled):
    collection = filled(client, 600, filters=True)
    assert collection.delete(where={"n": {"$gte": 100}}) == 500
    assert collection.get(where={"n": {"$gte": 50}}).keys() == set(map(str, range(50, 100)))


def test_a_filter_finds_the_few_far_records_that_match(client, filled, rows):
    collection, far = filled(client, 2000, filters=True), np.linalg.norm(rows[:2000], axis=1).argsort()[-20:]
    hits = collection.query([0] * 8, k=3, where={"n": {"$in": far.tolist()}})
    assert len(hits) == 3
    assert {int(hit.id) for hit in hits} < set(far)


def test_recall_in_one_round(client, rows):
    collection = client.create_collection("c", "l2", "oblivious")
    collection.upsert(None, rows[30:])
    collection.warm()
    found = 0
    for query in rows[:30]:
        result = collection.query(query)
        assert (result.cost.rounds, result.exact) == (1, False)
        nearest = np.linalg.norm(rows[30:] - query, axis=1).argsort()[:10]
        found += len({int(hit.id) for hit in result} & set(nearest))
    assert found >= 0.95 * 300


def test_the_server_keeps_no_replaced_page(vault, key, filled, rows):
    with Client(vault, key) as client:
        collection = filled(client)
        collection.query_many(rows[:5])
        pages = collection.verify().pages
    with closing(sqlite3.connect(next(vault.rglob("index.sqlite")))) as db:
        assert db.execute("SELECT count(*) FROM pages").fetchone() == (pages,)


def test_a_collection_from_empty_to_empty(client):
    collection = client.create_collection("c", "l2", "oblivious")
    assert list(collection.query([0, 0])) == list(collection.export()) == []
    assert (collection.get(["a"]), collection.delete(["a"]), collection.verify().records) == ({}, 0, 0)
    collection.compact()
    assert collection.upsert(None, np.array([[1, 2], [3, 4]], np.uint8), [{"a": 1}, None]) == ["0", "1"]
    collection.upsert(["0"], [[0.1, 0.2]])
    collection.update(["0"], [{"b": 2}])
    [hit] = collection.query(id="1")
    assert (hit.object.tolist(), hit.metadata) == ([0.1, 0.2], {"a": 1, "b": 2})
    assert collection.delete(["0", "1"]) == 2
    collection.compact()
    assert list(collection.query([0, 0])) == []
    assert collection.upsert(None, [[5, 6]]) == ["2"]


def test_the_calls_for_payloads_find_none(client, filled, rows):
    collection, saved = filled(client, 20), []
    assert [(hit.id, payload) for hit, payload in collection.query_payloads(rows[3], k=1)] == [("3", None)]
    collection.export_payloads(lambda id, _: saved.append(id))
    assert saved == []
    with pytest.raises(NotFound, match="has no payload"):
        collection.open_payload("3")


def test_a_wider_vector_is_stored_whole(client):
    collection = client.create_collection("c", "l2", "oblivious", metadata_bytes=16)
    collection.upsert(None, np.ones((3, 64), np.float32))
    collection.upsert(["wide"], [wide := np.linspace(0, 1, 64)])
    assert np.array_equal(collection.get(["wide"])["wide"].object, wide)


@pytest.mark.parametrize("vectors", [np.full((3, 8000), 0.1, np.float32), np.full((3, 64), 9, np.uint8)])
def test_a_wider_type_whose_values_fit_widens_no_record(client, vectors):
    """A list is of 64-bit numbers, which would multiply the size of the tree or make a rebuild impossible."""
    collection = client.create_collection("c", "l2", "oblivious")
    collection.upsert(None, vectors)
    collection.upsert(["list"], [vectors[0].tolist()])
    before = client.collection("c")._engine.client.root.shape.record_bytes
    collection.compact()
    assert np.array_equal([record.object for record in collection.export()], vectors[[0] * 4])
    assert client.collection("c")._engine.client.root.shape.record_bytes == before


def test_copies_of_one_vector_still_fill_k(client):
    collection = client.create_collection("c", "l2", "oblivious")
    collection.upsert(None, np.ones((1000, 4)))
    assert [hit.distance for hit in collection.query([1, 1, 1, 1], k=64)] == [0] * 64


def test_ids_that_share_a_tag_stay_apart(client, filled, rows, monkeypatch):
    monkeypatch.setattr(
        "veilsearch.client.engines.oblivious.finding.Finder.tags",
        lambda self, ids: np.array([int(id) // 2 for id in ids], np.uint32),
    )
    collection = filled(client, 600)
    collection.upsert(["10"], rows[:1])
    assert collection.delete(["12"]) == 1
    found = collection.get(["10", "11", "12", "13"])
    assert [record.metadata["n"] for record in found.values()] == [10, 11, 13]


def test_a_stated_capacity_fixes_the_tree(client, rows):
    pages = set()
    for count in (600, 4000):
        collection = client.create_collection(str(count), "l2", "oblivious", capacity=5000)
        collection.upsert(None, rows[:count])
        pages.add(collection.verify().pages)
    assert len(pages) == 1


def test_a_stash_past_its_bound_loses_nothing(client, filled, rows, monkeypatch):
    collection = filled(client)
    monkeypatch.setattr("veilsearch.client.engines.oblivious.oram.STASH_SLOTS", 1)
    collection.query_many(rows[:3])
    assert collection.verify().records == 6000


def test_rotation_keeps_the_records_and_changes_the_keys(client, filled, rows):
    collection = filled(client, 700)
    collection.query(rows[0])
    before = client.collection("c")._engine.client.head.contents.epoch.secrets.search
    collection.rotate()
    assert collection.query(rows[7])[0].metadata == collection.get(["7"])["7"].metadata == {"n": 7}
    assert client.collection("c")._engine.client.head.contents.epoch.secrets.search != before


def test_threads_and_handles_take_turns(client, filled, rows):
    filled(client)

    def work(n):
        collection = client.collection("c")
        collection.upsert([f"t{n}"], rows[n : n + 1] + 0.01)
        return collection.query(rows[n] + 0.01, k=1)[0].id

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [f"t{n}" for n in range(8)]


async def test_the_async_client(services, key):
    for expected in ("0", "1"):
        async with AsyncClient(services.location, key) as client:
            collection = await client.create_collection("c", "l2", "oblivious", exist_ok=True)
            await collection.upsert(None, [[int(expected), 0]])
            assert (await collection.query([5, 0], k=1))[0].id == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.query([0] * 8, k=17), "at most 16"),
        (lambda c: c.query(id="1", k=16), "at most 15"),
        (lambda c: c.query([0] * 8, radius=1), "no radius"),
        (lambda c: c.query([0] * 8, candidates=32), "not an option of a query"),
        (lambda c: c.query([0] * 8, where={"n": 1}), "filters=True"),
        (lambda c: c.delete(where={"n": 1}), "filters=True"),
        (lambda c: c.iter_nearest([0] * 8), "no iter_nearest"),
        (lambda c: c.reader_key(), "no reader keys"),
        (lambda c: c.upsert(["1"], [[0] * 8], payloads=[b"scan"]), "no payloads"),
        (lambda c: c.upsert(["1"], [[0] * 8], [{"text": "a" * 120}]), "metadata_bytes"),
        (lambda c: c.update(["1"], [{"text": "a" * 105}]), "metadata_bytes"),
    ],
)
def test_refusals_change_nothing(client, filled, rows, call, message):
    collection = filled(client, 20)
    with pytest.raises(InvalidInput, match=message):
        call(collection)
    assert collection.query(rows[1], k=1)[0].metadata == {"n": 1}
    assert collection.count() == 20


def test_vectors_too_long_for_a_stash_page_are_refused(client):
    with pytest.raises(InvalidInput, match="narrower type"):
        client.create_collection("c", "l2", "oblivious").upsert(None, np.ones((1, 10_000)))


def test_each_run_of_the_command_line_frees_the_collection(vault, key, rows, tmp_path):
    def run(*words):
        command = [sys.executable, "-c", "from veilsearch.cli.main import main; main()", *words]
        command += ["--at", vault, "--key", tmp_path / "key"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    key.save(tmp_path / "key")
    np.save(tmp_path / "rows.npy", rows[:600])
    run("add", "c", tmp_path / "rows.npy", "--metric", "l2", "--scheme", "oblivious")
    assert run("delete", "c", "5") == "deleted 1 record\n"
    hits = json.loads(run("query", "c", "--json", f"--vector={','.join(map(str, rows[6]))}"))["hits"]
    assert hits[0]["id"] == "6"
