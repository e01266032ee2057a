import asyncio
import logging
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import faiss
import numpy as np
import pytest

from testkit.folding import always_folded, folded_and_logged
from testkit.oracle import DATA, DISTANCES, assert_same_up_to_rounding, needs_data, ranked
from veilsearch.client import AsyncClient, Client, IntegrityError, InvalidInput
from veilsearch.client.crypto.sealing import Kind, PageCipher
from veilsearch.client.schemes.sketch.model import Model, train
from veilsearch.client.store import metadata_index


def clustered(count, width=48, seed=0, centres_seed=0):
    centres = np.random.default_rng(centres_seed).standard_normal((20, width))
    rng = np.random.default_rng([seed, 1])
    return (centres[rng.integers(20, size=count)] + 0.7 * rng.standard_normal((count, width))).astype("f")


def true_distances(metric, records, query):
    records, query = records.astype(float), query.astype(float)
    if metric == "l2":
        return np.linalg.norm(records - query, axis=1)
    if metric == "dot":
        return -records @ query
    return 1 - records @ query / np.linalg.norm(records, axis=1) / np.linalg.norm(query)


def recall(results, metric, records, queries, k=10):
    """`records` are those that a search may find."""
    limits = (np.sort(true_distances(metric, records, query))[k - 1] for query in queries)
    return np.mean(
        [
            sum(hit.distance <= limit + 1e-9 * abs(limit) for hit in result) / k
            for result, limit in zip(results, limits, strict=True)
        ]
    )


def loaded(client, records, metric="l2", metadata=None, **options):
    collection = client.create_collection("c", metric, "sketch", **options)
    collection.upsert(None, records, metadata)
    return collection


@pytest.fixture
def sealed(monkeypatch):
    """The kind and length of every page that is sealed."""
    pages, seal = [], PageCipher.seal

    def recording(self, kind, *rest):
        page = seal(self, kind, *rest)
        pages.append((kind, len(page)))
        return page

    monkeypatch.setattr(PageCipher, "seal", recording)
    return pages


@pytest.mark.parametrize(("metric", "width"), [("l2", 48), ("cosine", 300), ("dot", 33), ("l2", 1)])
def test_recall_with_exact_distances_in_one_round(client, metric, width):
    records, queries = clustered(4000, width), clustered(300, width, seed=1)
    collection = loaded(client, records, metric)
    results = [collection.query(query) for query in queries]
    assert recall(results, metric, records, queries) >= 0.97  # 0.98, less the noise of 300 queries
    assert {(result.cost.rounds, result.exact, len(result)) for result in results} == {(1, False, 10)}
    if width > 1:  # one dimension has a one-byte code, which many records share
        assert results[0].cost.bytes_received < records.nbytes / 4
    for hit in results[0]:
        assert np.array_equal(hit.object, records[int(hit.id)])
        assert hit.distance == pytest.approx(DISTANCES[metric](queries[0], hit.object), abs=1e-9)
    for k in (1, 100):
        assert recall(collection.query_many(queries, k), metric, records, queries, k) >= 0.97


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(("file", "metric"), [("sift10k/base.npy", "l2"), ("text/abc_minilm.npy", "cosine")])
def test_recall_on_real_embeddings(client, file, metric):
    rows = np.random.default_rng(0).permutation(np.load(DATA / file))[:6000]
    records, queries = rows[300:], rows[:300]
    assert recall(loaded(client, records, metric).query_many(queries), metric, records, queries) >= 0.97


def test_recall_is_the_only_dial(client):
    records, queries = clustered(4000, 256), clustered(200, 256, seed=1)
    collection = loaded(client, records, recall=0.7)
    low, high, whole = (
        collection.query_many(queries, **given) for given in ({}, {"recall": 0.99}, {"recall": 1})
    )
    assert 0.7 <= recall(low, "l2", records, queries) < 0.95
    assert recall(high, "l2", records, queries) >= 0.98
    assert recall(whole, "l2", records, queries) == 1
    assert low[0].cost.bytes_sent < high[0].cost.bytes_sent
    for bad in (0, 1.5, "high", float("nan")):
        with pytest.raises(InvalidInput, match="recall"):
            client.create_collection("bad", "l2", "sketch", recall=bad)
    with pytest.raises(InvalidInput, match="l2, cosine, dot, not l1"):
        client.create_collection("bad", "l1", "sketch")


def test_a_cold_client_loads_only_the_cells_that_it_probes(client, services, key, tmp_path):
    records = clustered(20_000)
    expected = [hit.id for hit in loaded(client, records).query(records[0])]
    with Client(services.location, key, state_dir=tmp_path / "cold") as cold:
        collection = cold.collection("c")
        first = collection.query(records[0])
        assert [hit.id for hit in first] == expected
        assert first.cost.rounds == 3  # and one to open it
        assert first.cost.bytes_received < collection.warm().bytes_received / 2
    with Client(services.location, key, state_dir=tmp_path / "cold") as restarted:
        assert restarted.collection("c").query(records[1]).cost.rounds == 1
    with Client(services.location, key, cache_bytes=0) as forgetful:
        assert [hit.id for hit in forgetful.collection("c").query(records[0])] == expected


@folded_and_logged
def test_it_is_exact_while_small_and_trains_as_it_grows(client):
    records, queries = clustered(3000, 200), clustered(100, 200, seed=1)
    collection = client.create_collection("c", "l2", "sketch")
    for start in range(0, 3000, 100):
        collection.upsert(None, records[start : start + 100])
        if start == 300:
            ranking = ranked("l2", {str(row): records[row] for row in range(400)}, queries[0])
            assert_same_up_to_rounding(collection.query(queries[0], 50), ranking, 50)
    assert recall(collection.query_many(queries), "l2", records, queries) >= 0.96
    assert collection.query(queries[0]).cost.bytes_received < records.nbytes / 8
    for start in range(2900, 0, -100):
        collection.delete([str(row) for row in range(start, start + 100)])
    assert recall(collection.query_many(queries), "l2", records[:100], queries) == 1
    assert collection.verify().records == 100


@folded_and_logged
def test_it_trains_again_on_a_new_topic(client):
    collection = loaded(client, clustered(6000))
    topic = 40 + clustered(700, seed=2, centres_seed=2)
    collection.upsert(None, topic[:600])
    assert recall(collection.query_many(topic[600:]), "l2", topic[:600], topic[600:]) >= 0.9


def test_small_writes_rewrite_little_and_reach_a_second_client(
    client, services, key, tmp_path, sealed, log_mode
):
    records = clustered(8000)
    collection = loaded(client, records, metadata=[{"n": n} for n in range(8000)])
    with Client(services.location, key, state_dir=tmp_path / "other") as other:
        watcher, new = other.collection("c"), clustered(1, seed=3)
        watcher.warm()
        sealed.clear()
        collection.upsert(["new"], new, [{"n": -1}])
        assert watcher.query(new[0])[0].id == "new"
        assert [hit.id for hit in watcher.query(records[0], where={"n": -1})] == ["new"]
        collection.delete(["new", "7"])
        assert not watcher.query(records[0], where={"n": -1})
        assert not {"new", "7"} & {hit.id for query in (new[0], records[7]) for hit in watcher.query(query)}
        pages = sum(kind is not Kind.STATE for kind, _ in sealed)
        most_pages, share = (2, 1 / 500) if log_mode == "logged" else (25, 1 / 12)
        assert pages <= most_pages
        assert sum(length for _, length in sealed) < records.nbytes * share


@folded_and_logged
def test_churn_loses_no_record(client):
    rng, records = np.random.default_rng(0), clustered(2000)
    collection = loaded(client, records)
    model = {str(row): (vector, {}) for row, vector in enumerate(records)}
    for step in range(25):
        ids = [str(id) for id in rng.choice(2200, 30, replace=False)]
        vectors = clustered(15, seed=10 + step)
        collection.upsert(ids[:15], vectors, [{"step": step}] * 15)
        model |= {id: (vector, {"step": step}) for id, vector in zip(ids, vectors, strict=False)}
        assert collection.delete(ids[15:]) == sum(model.pop(id, None) is not None for id in ids[15:])
        assert [result[0].id for result in collection.query_many(vectors, 1)] == ids[:15]
        assert {hit.id for hit in collection.query(records[0], 50, {"step": step})} == set(ids[:15])
    stored = {record.id: (record.object.tolist(), record.metadata) for record in collection.export()}
    assert stored == {id: (vector.tolist(), metadata) for id, (vector, metadata) in model.items()}
    assert {hit.id for hit in collection.query(records[0], 5000)} == model.keys()
    assert len(collection.query(records[0], 5000, {"step": {"$ne": -1}})) == len(model)
    assert collection.verify().records == len(model)


def test_filters_return_k_hits_without_extra_rounds(client, services, key, tmp_path):
    records, queries, rows = clustered(20_000), clustered(100, seed=1), np.arange(20_000)
    far = records[:, 0] > np.quantile(records[:, 0], 0.9)
    loaded(client, records, metadata=[{"n": n % 1000, "far": is_far} for n, is_far in enumerate(far)])
    with Client(services.location, key, state_dir=tmp_path / "other") as other:
        collection = other.collection("c")
        collection.warm()
        assert collection.query(queries[0], where={"n": 5}).cost.rounds == 1
        filters = [({"n": {"$lt": n}}, rows % 1000 < n) for n in (500, 10, 1)]
        for where, passing in [*filters, ({"far": True}, far)]:
            results = [collection.query(query, where=where) for query in queries]
            assert {(len(result), result.cost.rounds) for result in results} == {(10, 1)}
            assert all(passing[int(hit.id)] for result in results for hit in result)
            assert recall(results, "l2", records[passing], queries) >= 0.97


def test_radius_and_iteration_reach_past_the_shortlist(client):
    records = clustered(3000)
    collection, distances = loaded(client, records), true_distances("l2", records, records[0])
    radius = np.sort(distances)[400:402].mean()
    found = {int(hit.id) for hit in collection.query(records[0], radius=radius)}
    assert found <= set(np.flatnonzero(distances <= radius))
    assert len(found) >= 390
    assert len(collection.query(records[0], radius=1e9)) == 3000
    assert len(list(collection.iter_nearest(records[0]))) >= 2950
    by_id = collection.query(id="0")
    assert len(by_id) == 10
    assert "0" not in {hit.id for hit in by_id}


AWKWARD = {
    "identical": lambda rows: np.ones_like(rows),
    "mostly identical": lambda rows: np.where(np.arange(len(rows))[:, None] % 3, 1, rows),
    "huge": lambda rows: rows.astype(float) * 1e90,
    "tiny": lambda rows: rows.astype(float) * 1e-90,
    "offset": lambda rows: rows.astype(float) + 1e9,
    "outlier": lambda rows: np.vstack([np.full((1, rows.shape[1]), 1e30, "f"), rows]),
    "bits": lambda rows: rows > 0,
    "integers": lambda rows: (rows * 20).astype(np.int8),
    "wider than long": lambda rows: np.tile(rows[:600], 20),
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("metric", ["l2", "dot"])
def test_awkward_vectors(client, metric, name):
    records = AWKWARD[name](clustered(1100))
    results = loaded(client, records, metric).query_many(records[:60])
    assert set(map(len, results)) == {10}
    assert recall(results, metric, records, records[:60]) >= 0.93
    if metric == "l2":
        assert results[0][0].distance == 0


@always_folded
def test_page_lengths_do_not_follow_content(client, sealed):
    collection = loaded(client, clustered(1000, 200))
    collection.upsert(["zeros"], np.zeros((1, 200), "f"))
    assert len({length for kind, length in sealed if kind is Kind.RECORDS}) == 1


def test_an_altered_record_is_detected(tmp_path, key):
    records = clustered(1000, 200)
    with Client(tmp_path / "vault", key) as client:
        collection = loaded(client, records)
        [file] = (tmp_path / "vault").rglob("index.sqlite")
        with closing(sqlite3.connect(file)) as db, db:
            db.execute(
                "UPDATE pages SET body = zeroblob(length(body)) WHERE length(body) BETWEEN 800 AND 999"
            )
        with pytest.raises(IntegrityError):
            collection.query(records[0])


async def test_batched_and_concurrent_queries_agree_with_single_ones(client, services, key):
    records, queries = clustered(4000), clustered(80, seed=1)
    collection = loaded(client, records)
    single = [[hit.id for hit in collection.query(query)] for query in queries]
    batch = collection.query_many(queries)
    assert batch[0].cost.rounds == 1
    assert [[hit.id for hit in result] for result in batch] == single
    async with AsyncClient(services.location, key) as other:
        results = await asyncio.gather(*map((await other.collection("c")).query, queries))
    assert [[hit.id for hit in result] for result in results] == single


@folded_and_logged
def test_threads_query_while_another_writes(client):
    records = clustered(3000)
    collection = loaded(client, records)

    def write():
        for step in range(20):
            collection.upsert([f"new {n}" for n in range(5)], clustered(5, seed=step + 1))

    with ThreadPoolExecutor(4) as pool:
        writing = pool.submit(write)
        nearest = list(pool.map(lambda query: collection.query(query)[0].id, records[:200]))
        writing.result()
    assert nearest == list(map(str, range(200)))


def test_a_query_leaves_thread_settings_alone(client):
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(3)
    try:
        loaded(client, clustered(600)).query(clustered(1)[0])
        assert faiss.omp_get_max_threads() == 3
    finally:
        faiss.omp_set_num_threads(before)


def test_a_stored_model_codes_alike():
    records = clustered(1500)
    model = train("cosine", *records.shape, lambda size: iter([records[:size]]), np.random.default_rng(0))
    for ours, theirs in zip(model.code(records), Model.decode(model.encode()).code(records), strict=True):
        assert np.array_equal(ours, theirs)


def test_a_missing_extra_is_named(tmp_path):
    program = (
        "import sys; sys.modules['faiss'] = None; from veilsearch.client import *;"
        "Client(sys.argv[1], Key.generate()).create_collection('c', 'l2', 'sketch')"
    )
    run = subprocess.run([sys.executable, "-c", program, tmp_path / "vault"], capture_output=True, text=True)
    assert "InvalidInput" in run.stderr
    assert "pip install 'veilsearch[sketch]'" in run.stderr


@pytest.mark.parametrize(("metric", "width", "warnings"), [("l2", 48, 1), ("l2", 2, 0), ("l1", 48, 0)])
def test_ehi_suggests_sketch_once_when_pruning_fails(client, caplog, metric, width, warnings):
    records = np.random.default_rng(0).random((5000, width))
    collection = client.create_collection("c", metric)
    collection.upsert(None, records)
    with caplog.at_level(logging.WARNING, "veilsearch"):
        for query in records[:3]:
            collection.query(query)
    assert sum('scheme="sketch"' in message for message in caplog.messages) == warnings


def test_a_filter_follows_writes_and_reads_again_only_the_columns_that_changed(client, monkeypatch, log_mode):
    records, rng, where = clustered(6000), np.random.default_rng(0), {"kept": {"$ne": False}}
    collection = loaded(client, records, metadata=[{"kept": n < 5} for n in range(6000)])
    matching, read = set(map(str, range(5))), []
    assert {hit.id for hit in collection.query(records[0], 50, where)} == matching
    column = metadata_index.Column
    monkeypatch.setattr(metadata_index, "Column", lambda page: read.append(page) or column(page))
    for turn, id in enumerate(map(str, rng.choice(range(5, 6000), 8, replace=False))):
        collection.update([id], [{"kept": None if turn % 2 else True}])
        gone = min(matching)
        collection.delete([gone]) if turn % 2 else collection.update([gone], [{"kept": False}])
        matching = matching - {gone} | {id}
        read.clear()
        assert {hit.id for hit in collection.query(records[0], 50, where)} == matching
        assert len(read) in ((1, 2) if log_mode == "folded" else (0,))  # of 3
