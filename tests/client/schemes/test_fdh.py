"""What is particular to `fdh`: its accuracy and cost, its bits, displacement, and cheating on rows."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from testkit.folding import always_folded
from testkit.oracle import needs_data, real
from veilsearch.client import Client, IntegrityError, InvalidInput, Metric
from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.metrics import infer_layout, open_space
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.schemes.fdh.displacing import MOVES, displaced

POINTS = np.random.default_rng(0).normal(size=(3300, 6))
QUERIES, STORED = POINTS[:300], POINTS[300:]
TRUE = np.linalg.norm(QUERIES[:, None] - STORED, axis=2)


def filled(client, **options):
    collection = client.create_collection("c", "l2", "fdh", **options)
    collection.upsert(None, STORED, [{"tenth": n % 10} for n in range(len(STORED))])
    collection.warm()
    return collection


def recall(results, expected):
    found = [
        len({int(hit.id) for hit in hits} & set(ids)) for hits, ids in zip(results, expected, strict=True)
    ]
    return sum(found) / sum(map(len, expected))


def hash_and_keys(collection):
    """The hash, and each id's key as the server holds it."""

    def read(view):
        scheme = PagedReader(view).scheme
        places = list(view.run(scheme.locate(None)))
        ids, rows = view.run(scheme.table.read(places)).records().ids, view.run(scheme.table.rows(places))
        return view.run(scheme._hash()), {id: row.key for id, row in zip(ids, rows, strict=True)}

    return collection._engine.run(read)


@pytest.mark.parametrize("options", [{}, {"bits": "balls", "anchors": 100}, {"gap_order": 1}], ids=str)
def test_the_default_candidates_are_calibrated(client, options):
    collection = filled(client, **options)
    for k in (1, 10):
        results = collection.query_many(QUERIES, k=k)
        assert (results[0].exact, results[0].cost.rounds) == (False, 1)
        assert recall(results, np.argsort(TRUE)[:, :k]) >= 0.9


def test_filters_and_radii_keep_the_accuracy(client):
    collection = filled(client)
    filtered = collection.query_many(QUERIES[:40], where={"tenth": 0})
    assert recall(filtered, 10 * np.argsort(TRUE[:40, ::10])[:, :10]) >= 0.9
    assert (
        recall(collection.query_many(QUERIES[:40], radius=1.8), list(map(np.flatnonzero, TRUE[:40] <= 1.8)))
        >= 0.9
    )


def test_candidates_are_set_at_query_time(client):
    collection = filled(client)
    few, every = (collection.query_many(QUERIES[:20], candidates=count) for count in (1, len(STORED)))
    assert {len(result) for result in few} == {10}
    assert recall(few, np.argsort(TRUE)[:20, :10]) < recall(every, np.argsort(TRUE)[:20, :10]) == 1


@pytest.mark.parametrize("bits", ["pairs", "balls"])
def test_ties_and_duplicates_make_no_bit_constant(client, bits):
    collection = client.create_collection("c", "hamming", "fdh", bits=bits, anchors=8)
    collection.upsert(None, np.random.default_rng(0).random((500, 6)) < 0.15)
    ones = np.unpackbits(np.frombuffer(b"".join(hash_and_keys(collection)[1].values()), np.uint8))
    assert all(0 < share < 1 for share in ones.reshape(500, 8).mean(axis=0))


CASES = [
    *((metric, 0.4, [[1, 2, 3], [-4, 0, 1e17]]) for metric in ("l1", "l2", "linf", "cosine")),
    ("l1", 5e-324, [[1] * 20]),
    ("cosine", 2, [[1, 2]]),
    ("hamming", 1.5, [[1, 2, 3], [0, 0, 0]]),
    ("hamming", 2, [["a", "b", "c"]]),
    ("hamming", 3, ["abcd", "\ue000aaa"]),
    ("bits", 9.5, ["ff00", "0101"]),
    ("bits", 8, [b"\x00"]),
    ("jaccard", 0.6, [["a", "b", "c", "d"]]),
    ("jaccard", 0.5, [set(), {1}, {1, "a", 2.5, None, 7}]),
    ("jaccard", 0.5, [[0, 0, 0, 0], [1, 1, 0, 1]]),
    ("edit", 3, ["", "ab", "abababab"]),
]


@pytest.mark.parametrize(("metric", "gap", "objects"), CASES)
def test_every_form_is_moved_by_the_gap_and_comes_back_unchanged(client, metric, gap, objects):
    layout = infer_layout(metric, objects, str)
    space, ids = open_space(metric, layout), boxed(map(str, range(len(objects))))
    batch = space.form.prepare(objects, str)
    for secret in map(bytes, range(20)):
        moved = displaced(MOVES[metric, layout.form], ids, batch, gap, secret)
        assert (space.to_reported(space.distances(batch, moved)).diagonal() >= gap - 1e-15).all()

    collection = client.create_collection("c", metric, "fdh", min_gap=gap)
    collection.upsert(list(ids), objects)
    for record, item in zip(collection.get(list(ids)).values(), objects, strict=True):
        assert np.all(record.object == item)
    assert collection.query(objects[-1], k=1)[0].distance == pytest.approx(0)


@pytest.mark.parametrize(
    ("metric", "form", "gap", "objects", "expected"),
    [
        (
            "l2",
            "vectors",
            2,
            np.array([[1, 2, 3]]),
            pytest.approx([2.8965766056, 1.3908404522, 2.8213331804]),
        ),
        ("edit", "strings", 2, boxed(["abcdefgh"]), "abc\ue000\ue000fgh"),
        ("jaccard", "sets", 0.5, boxed([frozenset(range(8))]), {1, 2, 3, 7}),
    ],
)
def test_a_move_is_the_same_in_every_release(metric, form, gap, objects, expected):
    assert displaced(MOVES[metric, form], boxed(["id"]), objects, gap, bytes(32)).tolist() == [expected]


@always_folded
def test_the_server_holds_the_same_displaced_bitmap_after_each_upload(client):
    collection = filled(client, min_gap=2)
    hash, before = hash_and_keys(collection)
    collection.upsert(["7", "twin"], STORED[[7, 7]])
    after = hash_and_keys(collection)[1]
    assert before["7"] == after["7"] != after["twin"]
    assert not set(before.values()) & set(map(bytes, hash.bitmaps(STORED)))


@always_folded
def test_under_a_metric_of_ones_own_another_record_stands_in(client):
    squared = Metric("squared", lambda a, b: (a - b) ** 2, lambda n: str(n).encode(), int)
    collection = client.create_collection("c", squared, "fdh", min_gap=60**2)
    collection.upsert(None, values := [*range(20), *range(80, 100)])
    collection.upsert(["40"], [25])
    hash, keys = hash_and_keys(collection)
    bitmaps = hash.bitmaps(boxed((b"", value) for value in values))
    for id, value in enumerate([*values, 25]):
        assert keys[str(id)] in {
            bytes(b) for b, v in zip(bitmaps, values, strict=True) if abs(v - value) >= 60
        }
    with pytest.raises(InvalidInput, match="largest feasible min_gap is 2500"):
        collection.upsert(None, [50])


@pytest.mark.parametrize(("metric", "item"), [("hamming", "abc"), ("jaccard", {1}), ("cosine", [1, 2])])
def test_a_gap_beyond_the_metric_is_refused(client, metric, item):
    with pytest.raises(InvalidInput, match="largest feasible"):
        client.create_collection("c", metric, "fdh", min_gap=4).upsert(None, [item])


@always_folded
def test_a_deleted_row_is_rejected_and_verify_finds_a_lost_one(tmp_path, key):
    with Client(tmp_path / "vault", key) as client:
        collection = filled(client)
        collection.delete(["5"])
        with closing(sqlite3.connect(next((tmp_path / "vault").rglob("index.sqlite")))) as db, db:
            db.execute("DELETE FROM rows WHERE rowid = (SELECT min(rowid) FROM rows WHERE retired IS NULL)")
            db.execute("UPDATE rows SET retired = NULL")
        for call in (lambda: collection.query(STORED[5]), collection.verify):
            with pytest.raises(IntegrityError):
                call()


@needs_data
@pytest.mark.parametrize(("name", "most_bytes"), [("yeast", 17_500), ("shuttle", 9_700)])
def test_one_round_finds_the_nearest_in_few_bytes(proxy, key, name, most_bytes):
    metric, objects = real(name)
    objects = objects[np.random.default_rng(0).permutation(len(objects))]
    queries, objects = objects[:200], objects[200:]
    with Client(f"grpc://{proxy.address}", key) as client:
        collection = client.create_collection("c", metric, "fdh")
        collection.upsert(None, objects)
        collection.warm()
        before = proxy.counters()
        results = [collection.query(query, k=1) for query in queries]
        assert (proxy.counters() - before).total <= len(queries) * most_bytes
    assert {result.cost.rounds for result in results} == {1}
    true = [np.abs(objects - query).sum(axis=1).min() for query in queries]
    assert np.isclose([result[0].distance for result in results], true).mean() >= 0.9
