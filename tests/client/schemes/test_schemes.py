"""One suite over every scheme, with brute force as the oracle."""

import random

import numpy as np
import pytest

from testkit.folding import always_folded, folded_and_logged
from testkit.oracle import assert_same_up_to_rounding, needs_data, pairs, ranked, real
from testkit.registry import ALL_VECTOR_SCHEMES, EXACT_SCHEMES, VECTOR_SCHEMES, takes
from veilsearch.client import Client, InvalidInput, Metric
from veilsearch.client.metrics import Layout, open_space
from veilsearch.client.schemes.base import PagedScheme

# Small alphabets make ties and duplicates common.
OBJECTS = {
    ("l1", "integers"): lambda r: [r.randrange(8) for _ in range(3)],
    ("l1", "decimals"): lambda r: [r.randrange(-300, 300) / 100 for _ in range(2)],
    ("l2", "integers"): lambda r: [r.randrange(-5, 5) for _ in range(4)],
    ("l2", "outliers"): lambda r: [r.gauss(0, 1) * r.choice([1, 1, 1, 1e3]) for _ in range(3)],
    ("linf", "integers"): lambda r: [r.randrange(20) for _ in range(3)],
    ("cosine", "integers"): lambda r: [r.randrange(1, 5), r.randrange(-4, 5), r.randrange(-4, 5)],
    ("dot", "integers"): lambda r: [r.randrange(-9, 9) for _ in range(4)],
    ("hamming", "bits"): lambda r: [r.randrange(2) for _ in range(12)],
    ("hamming", "strings"): lambda r: "".join(r.choices("ACGT", k=6)),
    ("bits", "bytes"): lambda r: r.randbytes(2),
    ("jaccard", "sets"): lambda r: set(r.sample(range(9), r.randrange(5))),
    ("jaccard", "categories"): lambda r: r.choices("abc", k=5),
    ("edit", "strings"): lambda r: "".join(r.choices("abé", k=r.randrange(7))),
}
ROUNDED = {("l1", "decimals"), ("l2", "outliers"), ("cosine", "integers")}


every_scheme = pytest.mark.parametrize("scheme", ALL_VECTOR_SCHEMES)
all_but_oblivious = pytest.mark.parametrize("scheme", VECTOR_SCHEMES)


def create(client, scheme, metric="l2", **options):
    return client.create_collection("c", metric, scheme, allow_leakage=True, **options)


def line(collection, points, metadata=None):
    collection.upsert([str(point) for point in points], [[point, 0] for point in points], metadata)
    return collection


def ids(hits):
    return [hit.id for hit in hits]


class Model:
    """A collection beside plain dicts that undergo the same changes."""

    def __init__(self, collection, case, seed):
        self.collection, self.case, self.random = collection, case, random.Random(seed)
        self.objects, self.tags = {}, {}

    def draw(self):
        return OBJECTS[self.case](self.random)

    def upsert(self, size, pool):
        batch = [f"r{n}" for n in self.random.sample(range(pool), size)]
        objects, tags = [self.draw() for _ in batch], [self.random.randrange(10) for _ in batch]
        self.collection.upsert(batch, objects, [{"tag": tag} for tag in tags])
        self.objects.update(zip(batch, objects, strict=True))
        self.tags.update(zip(batch, tags, strict=True))

    def delete(self, batch, **where):
        assert self.collection.delete(**where or {"ids": [*batch, "absent"]}) == len(batch)
        for id in batch:
            del self.objects[id], self.tags[id]

    def change(self, pool):
        action = self.random.choices(["upsert", "delete", "filter", "compact"], [10, 7, 1, 1])[0]
        size = self.random.choice([1, 1, 5, 30])
        if action == "upsert":
            self.upsert(size, pool)
        elif action == "delete":
            self.delete(self.random.sample(sorted(self.objects), min(size, len(self.objects))))
        elif action == "filter":
            tag = self.random.randrange(10)
            self.delete([id for id in self.tags if self.tags[id] == tag], where={"tag": tag})
        else:
            self.collection.compact()

    def check(self, **options):
        query, k = self.draw(), self.random.choice([1, 10, 10_000])
        below = self.random.choice([None, None, 1, 5])
        passing = {id: item for id, item in self.objects.items() if below is None or self.tags[id] < below}
        ranking = ranked(self.case[0], passing, query)
        where = None if below is None else {"tag": {"$lt": below}}
        result = self.collection.query(query, k=k, where=where, **options)
        assert all(hit.metadata == {"tag": self.tags[hit.id]} for hit in result)
        assert all(np.all(hit.object == self.objects[hit.id]) for hit in result)
        if not result.exact:
            assert len(result) == min(k, len(ranking))
            assert_same_up_to_rounding(result, [pair for pair in ranking if pair[1] in set(ids(result))], k)
        elif self.case in ROUNDED:
            assert_same_up_to_rounding(result, ranking, k)
        else:
            assert pairs(result) == ranking[:k]
            radius = ranking[len(ranking) // 20][0] if ranking else 1
            within = self.collection.query(query, radius=radius, where=where, **options)
            assert pairs(within) == [pair for pair in ranking if pair[0] <= radius]

    def finish(self):
        assert self.collection.verify().records == self.collection.count() == len(self.objects)
        assert sorted(record.id for record in self.collection.export()) == sorted(self.objects)


@pytest.mark.parametrize(
    ("scheme", "case"),
    [
        pytest.param(
            scheme, case, marks=() if scheme == "ehi" or case == ("l2", "integers") else pytest.mark.slow
        )
        for scheme in VECTOR_SCHEMES
        for case in OBJECTS
        if takes(scheme, case[0])
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
@folded_and_logged
def test_hits_equal_brute_force_under_churn(client, scheme, case):
    model = Model(create(client, scheme, case[0]), case, seed=f"{scheme}{case}")
    model.check()
    model.upsert(300, pool=600)
    for _ in range(15):
        model.change(pool=600)
        model.check()
    model.finish()


@pytest.mark.parametrize(
    "options", [{}, {"nodes_per_round": 1}, {"nodes_per_round": 7}, {"pivots": 0}], ids=str
)
@always_folded
@pytest.mark.slow
def test_a_deep_ehi_tree_stays_exact_as_it_grows_and_empties(client, options, monkeypatch):
    monkeypatch.setattr("veilsearch.client.schemes.ehi.writer.PAGE_ENTRIES", 4)
    monkeypatch.setattr("veilsearch.client.schemes.ehi.writer.ROOT_ENTRIES", 4)
    monkeypatch.setattr("veilsearch.client.schemes.ehi.scheme.Ehi.forget", PagedScheme.forget)  # only edits
    monkeypatch.setattr(
        "veilsearch.client.schemes.ehi.scheme.Ehi.wants_rebuild",
        lambda self, n: not self.snapshot.state.count,
    )
    monkeypatch.setattr("veilsearch.client.store.sealed_map.LEAF_ENTRIES", 4)
    model = Model(create(client, "ehi", "l1", leaf_size=8, **options), ("l1", "integers"), seed=1)
    for _ in range(25):
        model.upsert(model.random.choice([1, 3, 60]), pool=2000)
        model.check()
    model.finish()
    while len(model.objects) > 1:
        model.delete(model.random.sample(sorted(model.objects), max(1, len(model.objects) // 3)))
        model.check()
    model.finish()


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("name", ["yeast", "mush", "shuttle", "temps", "words"])
def test_ehi_equals_a_scan_on_real_data(client, name):
    metric, objects = real(name)
    objects = objects[np.random.default_rng(0).permutation(len(objects))]
    queries, objects = objects[:30], objects[30:]
    collection = create(client, "ehi", metric)
    names = np.array(collection.upsert(None, objects))
    for k in (1, 10):
        for query, result in zip(queries, collection.query_many(queries, k=k), strict=True):
            if metric == "l1":
                distances = np.abs(objects - query).cumsum(axis=1)[:, -1]  # summed left to right
            elif metric == "jaccard":
                differing = (objects != query).sum(axis=1)
                distances = 2 * differing / (objects.shape[1] + differing)
            else:  # the distance itself is held to the oracle under churn
                distances = open_space("edit", Layout("strings")).distances(
                    np.array([query], object), objects
                )[0]
            near = np.flatnonzero(distances <= np.partition(distances, k)[k])
            assert (
                pairs(result) == sorted(zip(distances[near].tolist(), names[near].tolist(), strict=True))[:k]
            )


@every_scheme
def test_fewer_records_than_k_are_not_padded(client, scheme):
    assert pairs(line(create(client, scheme), [0, 1, 2]).query([0, 0], k=5)) == [(0, "0"), (1, "1"), (2, "2")]


@all_but_oblivious
@pytest.mark.parametrize("queries", [0, 1, 20])
def test_an_empty_collection_gives_an_empty_result_for_each_query(client, scheme, queries):
    collection = create(client, scheme)
    assert [list(result) for result in collection.query_many(np.ones((queries, 2)))] == [[]] * queries
    line(collection, [1]).delete(["1"])
    assert [list(result) for result in collection.query_many(np.ones((queries, 2)))] == [[]] * queries
    assert list(collection.iter_nearest([1, 1])) == list(collection.export()) == []


@every_scheme
def test_an_outlier_still_has_k_neighbours(client, scheme):
    result = line(create(client, scheme), [*range(100), 10**9]).query([10**9, 0], k=10)
    assert len(result) == 10
    assert result[0].distance == 0


@all_but_oblivious
def test_a_filter_finds_the_few_far_records_that_match(client, scheme):
    collection = line(create(client, scheme), range(1000), [{"tagged": n >= 997} for n in range(1000)])
    assert ids(collection.query([0, 0], k=3, where={"tagged": True})) == ["997", "998", "999"]


@every_scheme
@folded_and_logged
def test_a_deleted_anchor_is_not_a_hit(client, scheme):
    collection = line(create(client, scheme), [0, 5, 9])
    collection.delete(["0"])
    assert ids(collection.query([0, 0], k=1)) == ["5"]


@all_but_oblivious
@folded_and_logged
def test_the_next_nearest_take_the_place_of_deleted_neighbours(client, scheme):
    rows = np.random.default_rng(0).normal(size=(1500, 4))
    collection = create(client, scheme)
    collection.upsert(None, rows)
    nearest = list(map(str, np.linalg.norm(rows - rows[0], axis=1).argsort()))
    collection.delete(nearest[:250])
    found = ids(collection.query(rows[0], k=10))
    assert len(found) == 10
    assert set(found) <= set(nearest[250:400])


@every_scheme
def test_a_query_by_id_gives_the_others(client, scheme):
    collection = create(client, scheme)
    collection.upsert(["a", "b", "c"], [[1, 1]] * 3)
    assert ids(collection.query(id="b", k=2)) == ["a", "c"]


@pytest.mark.parametrize("scheme", EXACT_SCHEMES)
def test_a_thousand_duplicates_are_ordered_by_id(client, scheme):
    collection = create(client, scheme)
    names = collection.upsert(None, np.ones((1000, 2)))
    assert ids(collection.query([1, 1], k=5)) == sorted(names)[:5]


@pytest.mark.parametrize("scheme", EXACT_SCHEMES)
def test_iter_nearest_gives_everything_in_order(client, scheme):
    objects = {str(n): [n % 17, n % 13] for n in range(500)}
    collection = create(client, scheme)
    collection.upsert(list(objects), list(objects.values()))
    assert pairs(collection.iter_nearest([3, 3])) == ranked("l2", objects, [3, 3])


@pytest.mark.parametrize("scheme", [scheme for scheme in VECTOR_SCHEMES if scheme not in EXACT_SCHEMES])
def test_an_approximate_iter_nearest_gives_each_record_once(client, scheme):
    rows = np.random.default_rng(0).normal(size=(2003, 96)).astype(np.float32)
    collection = create(client, scheme, "cosine", **{"recall": 0.5} if scheme == "sketch" else {})
    names = collection.upsert(None, rows[3:])
    for query in rows[:3]:
        assert sorted(ids(collection.iter_nearest(query))) == sorted(names)


@all_but_oblivious
def test_a_batch_shares_its_rounds_and_equals_single_queries(client, scheme):
    rows = np.random.default_rng(0).normal(size=(2050, 4))
    collection = create(client, scheme)
    collection.upsert(None, rows[50:])
    collection.warm()
    results = collection.query_many(rows[:50])
    assert results[0].cost.rounds <= 2
    if results[0].exact:
        assert list(map(pairs, results)) == [pairs(collection.query(row)) for row in rows[:50]]


@all_but_oblivious
@folded_and_logged
def test_a_second_client_sees_a_write_at_its_next_query(services, key, client, scheme, tmp_path):
    collection = line(create(client, scheme), range(200))
    with Client(services.location, key, state_dir=tmp_path / "other") as other:
        seen = other.collection("c")
        seen.warm()
        collection.upsert(["new"], [[50.25, 0]])
        collection.delete(["50"])
        assert ids(seen.query([50, 0], k=1)) == ["new"]


@every_scheme
@pytest.mark.parametrize("bad", [[np.nan, 0], [np.inf, 0], [1, 2, 3], ["a", "b"], [1e200, 0], 7], ids=str)
def test_one_bad_row_refuses_the_batch(client, scheme, bad):
    collection = create(client, scheme)
    with pytest.raises(InvalidInput, match=r"row 1 \(id 'b'\)"):
        collection.upsert(["a", "b", "c"], [[1, 2], bad, [3, 4]])
    assert collection.count() == 0


@pytest.mark.parametrize("scheme", [scheme for scheme in ALL_VECTOR_SCHEMES if takes(scheme, "cosine")])
def test_cosine_refuses_a_zero_vector(client, scheme):
    collection = create(client, scheme, "cosine")
    with pytest.raises(InvalidInput, match=r"'nil'.*zero vector"):
        collection.upsert(["one", "nil"], [[1, 0], [0, 0]])
    with pytest.raises(InvalidInput, match="query is a zero vector"):
        collection.query([0, 0])


def own(distance, **settings):
    return Metric("own", distance, lambda n: str(n).encode(), int, **settings)


@pytest.mark.parametrize("scheme", [scheme for scheme in EXACT_SCHEMES if scheme != "brute"])
@pytest.mark.parametrize("one_by_one", [False, True])
@folded_and_logged
def test_a_distance_that_is_not_a_metric_is_refused(client, scheme, one_by_one):
    collection = create(client, scheme, own(lambda a, b: (a - b) ** 2))
    with pytest.raises(InvalidInput, match="triangle inequality"):
        for batch in [[0], [1], [2]] if one_by_one else [[0, 1, 2]]:
            collection.upsert(None, batch)


@pytest.mark.parametrize("scheme", [scheme for scheme in EXACT_SCHEMES if scheme != "brute"])
def test_a_small_write_that_shows_it_is_no_metric_does_not_enter_the_log(client, scheme):
    collection = create(client, scheme, own(lambda a, b: abs(a - b) * (2 if a < 0 else 1)))
    collection.upsert(None, range(100))
    with pytest.raises(InvalidInput, match="not symmetric"):
        collection.upsert(None, range(-12, 0))
    assert collection.count() == 100


def test_brute_takes_a_distance_that_is_not_a_metric(client):
    collection = create(client, "brute", own(lambda a, b: (a - b) ** 2))
    collection.upsert(None, [0, 1, 2])
    assert pairs(collection.query(0)) == [(0, "0"), (1, "1"), (4, "2")]


@pytest.mark.parametrize("scheme", EXACT_SCHEMES)
@pytest.mark.parametrize("batched", [False, True])
@folded_and_logged
def test_a_metric_of_ones_own(client, scheme, batched):
    def round_a_clock(a, b):
        return np.minimum(abs(a - np.array(b)), 1000 - abs(a - np.array(b)))

    metric = own(round_a_clock, batched=batched)
    create(client, scheme, metric).upsert(None, range(0, 1000, 5))
    collection = client.collection("c", metric)
    collection.upsert(["late"], [998])
    assert [(hit.object, hit.distance) for hit in collection.query(1, k=3)] == [(0, 1), (998, 3), (5, 4)]
    assert client.collection("c").count() == 201
    with pytest.raises(InvalidInput, match="open it with metric="):
        client.collection("c").query(1)
