"""Rounds, bytes and storage, which unlike times are the same on every machine."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from testkit.folding import folded_and_logged
from testkit.oracle import needs_data, real
from testkit.waiting import eventually
from veilsearch.client import Client
from veilsearch.client.engines.paged.long_write import LongWrite
from veilsearch.client.schemes.ehi.tree import Tree
from veilsearch.services import Services
from veilsearch.services.storage.base import Retention
from veilsearch.services.storage.embedded import EmbeddedStorage
from veilsearch.v1.chain import address_of


def clustered(count, seed):
    random = np.random.default_rng(seed)
    centres = np.random.default_rng(0).uniform(0, 1000, (20, 6))
    return np.rint(centres[random.integers(20, size=count)] + random.normal(0, 20, (count, 6)))


def mean_bytes(collection, queries):
    costs = [collection.query(query, k=1).cost for query in queries]
    return np.mean([cost.bytes_sent + cost.bytes_received for cost in costs])


def stored_pages(folder):
    [path] = folder.rglob("index.sqlite")
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT count(*) FROM pages").fetchone()[0]


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(
    ("name", "warm_kb", "inner_kb", "cold_kb"),
    [("yeast", 20, 60, 74), ("mush", 20, 218, 327), ("shuttle", 8, 509, 407), ("temps", 60, 1732, 266)],
)
def test_bytes_and_rounds_on_real_data(client, proxy, key, tmp_path, name, warm_kb, inner_kb, cold_kb):
    metric, rows = real(name)
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    client.create_collection("c", metric).upsert(None, rows[100:])
    with Client(f"grpc://{proxy.address}", key, state_dir=tmp_path / "cold") as cold:
        assert 1 + cold.collection("c").query(rows[0], k=1).cost.rounds <= 6
        assert proxy.counters().total <= cold_kb * 1000
    with Client(f"grpc://{proxy.address}", key, state_dir=tmp_path / "warm") as warm:
        collection = warm.collection("c")
        assert collection.warm().bytes_received <= inner_kb * 1000
        before = proxy.counters()
        assert max(collection.query(query, k=1).cost.rounds for query in rows[:100]) <= 2
        assert (proxy.counters() - before).total / 100 <= warm_kb * 1000


def test_the_cache_outlives_the_client_and_keeps_to_its_limit(client, services, key, tmp_path):
    client.create_collection("c", "l1").upsert(None, clustered(30_000, 1))
    for name, limit in (("roomy", 1 << 30), ("tight", 50_000)):
        with Client(services.location, key, state_dir=tmp_path / name, cache_bytes=limit) as first:
            first.collection("c").warm()
        with Client(services.location, key, state_dir=tmp_path / name, cache_bytes=limit) as second:
            results = second.collection("c").query_many(clustered(20, 2))
        assert (results[0].cost.rounds <= 2) == (name == "roomy")
        assert sum(file.stat().st_size for file in (tmp_path / name / "cache").glob("*/*/*")) <= limit


@pytest.mark.parametrize("count", [3000, 30_000])
def test_one_change_writes_few_pages(key, tmp_path, count, log_mode):
    with Client(tmp_path / "vault", key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(None, rows := clustered(count, 1))
        pivots = collection._engine.run(lambda view: view.run(Tree(view.snapshot).top()).pivots)
        ordinary = [row for row in range(70) if not (pivots == rows[row]).all(axis=1).any()]
        totals = [stored_pages(tmp_path / "vault")]
        for row, point in zip(ordinary, clustered(30, 2), strict=False):
            for change in (lambda: collection.upsert(None, [point]), lambda: collection.delete([str(row)])):  # noqa: B023
                change()
                totals.append(stored_pages(tmp_path / "vault"))  # retired pages are still there
    # Its entry in the log. A fold adds five pages of the tree and the ids, and two of the metadata index.
    assert np.median(np.diff(totals)) <= (1 if log_mode == "logged" else 8)
    assert np.diff(totals).max() <= 60  # a split, which also rewrites the places of the records that moved


@pytest.mark.parametrize("history", ["churn", "growth", "sorted growth"])
@folded_and_logged
@pytest.mark.slow
def test_edits_leave_queries_at_most_twice_as_costly_as_a_fresh_build(key, tmp_path, history):
    rows, queries = clustered(9000, 1), clustered(60, 2)
    with Client(tmp_path / "vault", key) as client:
        collection = client.create_collection("c", "l1")
        if history == "churn":
            collection.upsert(None, rows[:6000])
            for start in range(0, 3000, 100):
                collection.delete(list(map(str, range(start, start + 100))))
                collection.upsert(None, rows[6000 + start : 6100 + start])
        else:
            rows = rows[np.argsort(rows[:6000, 0])] if history == "sorted growth" else rows[:6000]
            for start in range(0, 6000, 50):
                collection.upsert(None, rows[start : start + 50])
        edited = mean_bytes(collection, queries)
        collection.compact()
        assert edited <= 2 * mean_bytes(collection, queries)


@folded_and_logged
@pytest.mark.slow
def test_retired_pages_and_blobs_go_after_the_grace_period(key, tmp_path):
    with Services(tmp_path / "server", grace_s=1) as services, Client(services.location, key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(None, clustered(2000, 1))
        for row in range(40):
            collection.upsert([str(row % 7)], clustered(1, row), payloads=[b"scan"])
            collection.delete([str(100 + row)])
        collection._engine.settle()
        live = collection.verify()
        eventually(lambda: stored_pages(tmp_path / "server") == live.pages)
        assert len(list((tmp_path / "server").rglob("blobs/*"))) == live.payloads == 7


def test_a_payload_that_is_replaced_during_a_fold_is_freed_by_the_next(client, monkeypatch):
    collection, commit = client.create_collection("c", "l1"), LongWrite.commit
    collection.upsert(None, clustered(200, 1), payloads=[b"scan"] * 200)
    pending = ["1"]

    def overtaken(write, *given):
        while pending:
            collection.upsert([pending.pop()], clustered(1, 2), payloads=[b"later"])
        return commit(write, *given)

    monkeypatch.setattr(LongWrite, "commit", overtaken)
    collection.upsert(["0"], clustered(1, 3), payloads=[b"later"])
    collection._engine.settle()
    assert not pending
    assert not collection._engine.run(lambda view: view.snapshot.state.log.tail)


def test_an_upload_that_is_never_committed_goes_with_its_lease(key, tmp_path):
    with Client(tmp_path / "vault", key) as client:
        collection, slot = client.create_collection("c", "l1"), key.slot("c")
        collection.upsert(["a"], [[1]])
        with closing(sqlite3.connect(next((tmp_path / "vault").rglob("index.sqlite")))) as db:
            live = [page for (page,) in db.execute("SELECT body FROM pages")]
        with closing(EmbeddedStorage(tmp_path / "vault", Retention(lease_s=0))) as storage:
            storage.stage(slot, bytes(16), [b"abandoned", *live])  # naming live pages must not doom them
            with closing(storage.create_blob(slot, bytes(16), bytes(16))) as blob:
                blob.write(b"half")
            assert list(storage.pages(slot, [address_of(b"abandoned")])) == [b"abandoned"]
            storage.sweep()
        assert stored_pages(tmp_path / "vault") == collection.verify().pages
        assert list((tmp_path / "vault").rglob("blobs/*")) == []
