"""What is particular to `mpt`: its variants, the δ invariant, cheating on cells, and its cost."""

import re
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from testkit.folding import always_folded, fold, folded_and_logged
from testkit.oracle import DISTANCES, needs_data, pairs, ranked, real
from veilsearch.client import Client, IntegrityError, InvalidInput, Metric
from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.schemes import anchors

DRAWS = {
    "l1": lambda rng: rng.integers(0, 30, 3).tolist(),
    "edit": lambda rng: "".join(rng.choice(list("abc"), rng.integers(1, 9))),
    "jaccard": lambda rng: set(rng.integers(0, 12, 4).tolist()),
    "cosine": lambda rng: rng.normal(size=3).tolist(),
}


def stored(collection):
    """δ, the anchors, and each record's object with its cell, once the log is folded."""
    fold(collection)

    def read(view):
        scheme, export = PagedReader(view).scheme, view.snapshot.space.form.export
        directory = scheme.directory
        chosen, cells = (
            view.run(anchors.load(view.snapshot, directory.root.anchors)),
            view.run(directory.cells()),
        )
        places = list(view.run(scheme.locate(None)))
        pages = view.run(directory.table.read(places)).by_page()
        objects = [
            (export(item), cells[p]) for p, page in zip(places, pages, strict=True) for item in page.objects
        ]
        return directory.root.gap, list(map(export, chosen)), objects

    return collection._engine.run(read)


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("l1", {"min_gap": 12}),
        ("l1", {"min_gap": 40, "anchors": 2}),
        ("l1", {"gap_order": 5}),
        ("l1", {"buckets": "equal", "anchors": 7, "candidates": 1}),
        ("l1", {"buckets": "equal", "min_gap": 20}),
        ("l1", {"anchors": 1}),
        ("edit", {"min_gap": 3}),
        ("jaccard", {"min_gap": 0.6}),
        ("cosine", {"min_gap": 0.3}),
    ],
    ids=str,
)
@folded_and_logged
@pytest.mark.slow
def test_variants_stay_exact_and_keep_their_gap_under_churn(client, metric, options):
    rng, objects = np.random.default_rng(0), {}
    collection = client.create_collection("c", metric, "mpt", **options)
    for added, deleted in [(300, 0), (1, 1), (60, 0), (60, 70), (50, 5), (0, 150), (20, 1)]:
        batch = {str(id): DRAWS[metric](rng) for id in rng.choice(900, added, replace=False)}
        collection.upsert(list(batch), list(batch.values()))
        objects |= batch
        collection.delete(gone := rng.permutation(list(objects))[:deleted].tolist())
        objects = {id: item for id, item in objects.items() if id not in gone}

        for k in (1, 10):
            query = DRAWS[metric](rng)
            expected = [id for _, id in ranked(metric, objects, query)[:k]]
            assert [hit.id for hit in collection.query(query, k=k)] == expected

        gap, chosen, cells = stored(collection)
        assert len(cells) == len(objects)
        assert gap > 0 if "gap_order" in options else gap == options.get("min_gap", 0)
        assert min(cell["bucket"] for _, cell in cells) >= 0
        assert min(DISTANCES[metric](item, chosen[cell["bucket"]]) for item, cell in cells) >= gap
    assert collection.verify().records == len(objects)


def test_the_order_sets_the_gap_to_the_mean_distance_to_that_neighbour(client):
    collection = client.create_collection("c", "l1", "mpt", gap_order=3)
    collection.upsert(None, [[3 * n] for n in range(100)])
    assert stored(collection)[0] == pytest.approx((98 * 6 + 2 * 9) / 100)


def test_an_infeasible_gap_names_the_largest_feasible_one(client):
    points = np.random.default_rng(0).normal(size=(200, 2))
    largest = np.abs(points[:, None] - points).sum(axis=2).max(axis=1).min()
    collection = client.create_collection("wide", "l1", "mpt", min_gap=100, anchors=3)
    with pytest.raises(InvalidInput, match="infeasible") as refusal:
        collection.upsert(None, points)
    named = float(re.search(r"min_gap is ([\d.]+\d)", str(refusal.value))[1])
    assert (named, collection.count()) == (pytest.approx(largest), 0)
    client.create_collection("fits", "l1", "mpt", min_gap=named, anchors=3).upsert(None, points)


@folded_and_logged
def test_an_insert_that_breaks_the_gap_is_refused_and_a_delete_never_is(client):
    collection = client.create_collection("c", "l1", "mpt", min_gap=80)
    collection.upsert(["first"], [[0]])
    collection.upsert(None, [[n] for n in [*range(1, 10), *range(91, 101)]])
    with pytest.raises(InvalidInput, match="min_gap is 50"):
        collection.upsert(["middle"], [[50]])
    assert collection.delete([str(n) for n in range(9, 19)]) == 10
    collection.update(["first"], [{"a": 1}])
    assert {cell["bucket"] for _, cell in stored(collection)[2]} == {-1}
    assert pairs(collection.query([100], k=2)) == [(91, "8"), (92, "7")]


def test_deletes_in_the_log_that_break_the_gap_fail_no_fold(client):
    collection = client.create_collection("c", "l1", "mpt", min_gap=80)
    collection.upsert(None, [[100]] + [[n / 10] for n in range(50)])
    collection.upsert(None, [[6], [7]])
    collection.delete(["0"])
    assert {cell["bucket"] for _, cell in stored(collection)[2]} == {-1}
    assert pairs(collection.query([100], k=2)) == [(93, "52"), (94, "51")]


def test_equal_buckets_keep_to_their_capacity(client):
    collection = client.create_collection("c", "l2", "mpt", buckets="equal", anchors=10)
    collection.upsert(None, np.random.default_rng(0).lognormal(size=(995, 2)))
    assert np.bincount([cell["bucket"] for _, cell in stored(collection)[2]]).max() == 100


@always_folded
def test_inserts_in_one_spot_split_its_cell_without_a_rebuild(client):
    rng, collection = np.random.default_rng(0), client.create_collection("c", "l2", "mpt")
    collection.upsert(None, rng.normal(size=(1000, 8)))
    before = stored(collection)[1]
    for _ in range(8):
        collection.upsert(None, 9 + rng.normal(size=(100, 8)) / 100)
    _, after, cells = stored(collection)
    assert np.array_equal(before, after)
    assert max(cell["count"] for _, cell in cells) < 120


def test_a_gap_under_a_metric_of_ones_own(client):
    metric = Metric("apart", lambda a, b: abs(a - b), lambda n: str(n).encode(), int)
    collection = client.create_collection("c", metric, "mpt", min_gap=30)
    collection.upsert(None, range(100))
    _, chosen, cells = stored(collection)
    assert min(abs(item - chosen[cell["bucket"]]) for item, cell in cells) >= 30
    assert [hit.object for hit in collection.query(200, k=2)] == [99, 98]


@pytest.mark.parametrize(
    "options",
    [
        {"min_gap": 1, "gap_order": 1},
        {"min_gap": np.inf},
        {"min_gap": 1e160},
        {"anchors": 0},
        {"candidates": 10**30},
    ],
)
def test_bad_options_are_refused(client, options):
    with pytest.raises(InvalidInput, match="bad option"):
        client.create_collection("c", "l1", "mpt", **options)


@pytest.mark.parametrize(
    "cheat",
    [
        "DELETE FROM rows WHERE number = 2",
        "UPDATE rows SET tags = (SELECT tags FROM rows WHERE number = 1) WHERE number = 2",
        "UPDATE pages SET body = zeroblob(256) WHERE address = (SELECT address FROM rows WHERE number = 2)",
    ],
)
def test_a_cell_that_is_missing_moved_or_altered_is_an_error(tmp_path, key, cheat):
    with Client(tmp_path / "vault", key) as client:
        collection = client.create_collection("c", "l1", "mpt")
        collection.upsert(None, [[n] for n in range(300)])
        with closing(sqlite3.connect(next((tmp_path / "vault").rglob("index.sqlite")))) as db, db:
            db.execute(cheat)
        for call in (lambda: collection.query([0], k=300), collection.verify):
            with pytest.raises(IntegrityError):
                call()


@needs_data
@pytest.mark.parametrize(("name", "most_bytes"), [("yeast", 25_000), ("mush", 20_000), ("shuttle", 20_000)])
@pytest.mark.slow
def test_two_rounds_and_few_bytes_on_the_wire(proxy, key, name, most_bytes):
    metric, objects = real(name)
    objects = objects[np.random.default_rng(0).permutation(len(objects))]
    with Client(f"grpc://{proxy.address}", key) as client:
        collection = client.create_collection("c", metric, "mpt")
        collection.upsert(None, objects[100:])
        collection.warm()
        before = proxy.counters()
        assert max(collection.query(query, k=1).cost.rounds for query in objects[:100]) == 2
        assert (proxy.counters() - before).total <= 100 * most_bytes
