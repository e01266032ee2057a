"""The earth mover's distance in the exact schemes and in `emd-lsh`, against a scan with POT."""

import numpy as np
import ot
import pytest
from scipy.spatial.distance import cdist

from testkit.folding import always_folded, folded_and_logged
from testkit.oracle import assert_same_up_to_rounding, pairs
from veilsearch.client import Client, InvalidInput, Signature, Unavailable
from veilsearch.client.metrics import emd
from veilsearch.client.metrics.signatures import Signatures
from veilsearch.client.schemes import lsh
from veilsearch.v1.chain import split_addresses

REMOTE = {"solver": "remote", "allow_leakage": True}


def signatures(count, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    return [
        Signature(
            scale * rng.normal(rng.uniform(0, 20, 3), 1, (size, 3)),
            rng.integers(5, size=size) + (np.arange(size) == 0),
        )
        for size in rng.integers(1, 9, count)
    ]


def by_pot(a, b):
    return ot.emd2(a.weights / a.weights.sum(), b.weights / b.weights.sum(), cdist(a.points, b.points))


def scan(objects, query):
    return sorted((by_pot(query, item), id) for id, item in objects.items())


def filled(client, objects, scheme, **options):
    stored = client.create_collection("s", "emd", scheme, **options)
    ids = stored.upsert(None, objects, [{"n": row} for row in range(len(objects))])
    return stored, dict(zip(ids, objects, strict=True))


@pytest.mark.parametrize("scheme", ["ehi", "brute"])
@folded_and_logged
def test_exact_search_equals_a_scan(client, scheme):
    stored, objects = filled(client, signatures(250) + signatures(10), scheme)
    stored.delete(gone := [str(n) for n in range(20, 40)])
    stored.upsert(["new"], [added := signatures(1, 5)[0]], [{"n": 0}])
    objects = {id: item for id, item in objects.items() if id not in gone} | {"new": added}
    for query in [*signatures(4, 1), objects["0"]]:
        ranking = scan(objects, query)
        for k in (1, 10, 1000):
            assert_same_up_to_rounding(stored.query(query, k), ranking, k)
        assert_same_up_to_rounding(
            stored.query(query, radius=ranking[7][0] + 1e-7),
            ranking,
            sum(d <= ranking[7][0] + 1e-7 for d, _ in ranking),
        )
        late = [(distance, id) for distance, id in ranking if id.isdigit() and int(id) > 240]
        assert_same_up_to_rounding(stored.query(query, 5, {"n": {"$gt": 240}}), late, 5)
    for part, given in zip(stored.get(["7"])["7"].object, objects["7"], strict=True):
        assert np.array_equal(part, given)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_distances_keep_their_precision_and_bounds_stay_below(scale):
    batch, plain = (Signatures(3).prepare(signatures(40, scale=s), str) for s in (scale, 1))
    distances = emd.distances(batch, batch)
    assert distances / scale == pytest.approx(emd.distances(plain, plain), abs=1e-9)
    for row in range(len(batch)):
        assert (emd.lower_bounds(batch[row : row + 1], batch, np.inf) <= distances[row]).all()


def test_bounds_spare_most_solves(client, monkeypatch):
    stored, _ = filled(client, signatures(500), "brute")
    solved, solve = [], emd.solve
    monkeypatch.setattr(emd, "solve", lambda problem: solved.append(1) or solve(problem))
    stored.query_many(signatures(10, 1))
    assert 100 <= len(solved) < 300


@pytest.mark.parametrize("options", [{}, REMOTE, {**REMOTE, "disguise": "affine"}])
def test_float32_thirds(client, options):
    stored, _ = filled(client, [([0, 1, 2], np.full(3, 1 / 3, np.float32))], "emd-lsh", **options)
    assert stored.query({"points": [0], "weights": [1]})[0].distance == pytest.approx(1, abs=1e-6)


def test_a_solve_that_is_cut_short_is_never_a_distance(monkeypatch):
    monkeypatch.setattr(emd, "MAX_SIMPLEX_PIVOTS", 1)
    with pytest.raises(Unavailable, match="could not be solved"):
        emd.solve(
            emd.TransportProblem(
                np.full(9, 1 / 9), np.full(9, 1 / 9), np.random.default_rng(0).random((9, 9))
            )
        )


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("text", "not a signature"),
        ([1.0, 2.0], "not a signature"),
        (([[0, 0], [1]], [1, 1]), "not a signature"),
        (([[0, 0]], [1, 1]), "1 points but 2 weights"),
        (([], []), "0 points"),
        ((np.zeros((1025, 2)), np.ones(1025)), "1,025 points"),
        (([[0, np.nan]], [1]), "NaN"),
        (([[0, 0]], [0]), "none above 0"),
        (([[0, 0], [1, 1]], [2, -1]), "negative weight"),
        (([[0, 0, 0]], [1]), "3 values"),
    ],
)
def test_a_bad_signature_is_named(client, bad, message):
    stored = client.create_collection("s", "emd")
    with pytest.raises(InvalidInput, match=f"row 1.*{message}"):
        stored.upsert(None, [([[0, 0]], [1]), bad])
    assert stored.count() == 0


def test_lsh_reaches_its_recall_in_one_round_on_a_small_share(client):
    objects, queries = signatures(1500), signatures(100, 1)
    stored, _ = filled(client, objects, "emd-lsh")
    exact = client.create_collection("exact", "emd", "brute")
    exact.upsert(None, objects, [{"n": row} for row in range(len(objects))])
    truths = exact.query_many(queries)
    stored.warm()
    results = [stored.query(query) for query in queries]
    assert np.mean([len(set(pairs(a)) & set(pairs(b))) for a, b in zip(results, truths, strict=True)]) > 8.5
    assert np.median([result.cost.rounds for result in results]) == 1
    assert (
        np.median([result.cost.bytes_received for result in results]) < 0.15 * truths[0].cost.bytes_received
    )
    assert not results[0].exact


@pytest.mark.parametrize("options", [{}, REMOTE])
@folded_and_logged
def test_lsh_fills_k_for_outliers_and_filters_and_follows_edits(location, key, options):
    with Client(location, key) as client:
        stored, objects = filled(client, signatures(100), "emd-lsh", **options)
        stored.upsert(["far"], [far := Signature(np.full((1, 3), 1e6), np.ones(1))])
        assert len(stored.query(far)) == len(stored.query(id="far")) == 10
        assert {hit.id for hit in stored.query(objects["0"], 3, {"n": {"$gte": 97}})} == {"97", "98", "99"}
        stored.delete(["0"])
        stored.upsert(["1"], [objects["0"]])
        assert pairs(stored.query(objects["0"], radius=1e-6)) == [(0, "1")]
        assert len(stored.query(far, 500)) == stored.verify().records == 100


def test_lsh_reads_its_own_cells_for_a_narrow_radius_and_everything_for_a_wide_one(client):
    stored, objects = filled(client, signatures(150), "emd-lsh", tables=8)
    stored.warm()
    for k in (None, 10):
        narrow = stored.query(objects["0"], k, radius=1e-6)
        assert (pairs(narrow), narrow.cost.rounds) == ([(0, "0")], 1)
    ranking = scan(objects, objects["0"])
    assert_same_up_to_rounding(stored.query(objects["0"], radius=ranking[119][0] + 1e-7), ranking, 120)


@always_folded
def test_lsh_is_planned_again_when_small_deletes_have_taken_a_quarter(client, monkeypatch):
    sizes, plan = [], lsh.plan
    monkeypatch.setattr(lsh, "plan", lambda *given: sizes.append(len(given[0])) or plan(*given))
    stored, _ = filled(client, signatures(40), "emd-lsh", tables=8)
    for start in range(0, 24, 4):
        stored.delete(list(map(str, range(start, start + 4))))
    assert sizes == [40, 28, 20]


@pytest.mark.parametrize("copies", [1, 2, 30])
def test_lsh_on_identical_records(client, copies):
    stored, _ = filled(client, signatures(1) * copies, "emd-lsh")
    assert len(stored.query(signatures(1, 1)[0])) == min(copies, 10)


@pytest.mark.parametrize("disguise", ["transport", "affine"])
def test_the_solver_ranks_as_the_client_does_in_one_more_round(client, disguise):
    stored, objects = filled(client, signatures(200), "emd-lsh", disguise=disguise, **REMOTE)
    stored.warm()
    queries = list(objects.values())[:5]
    local, remote = stored.query_many(queries, 1, solver="local"), stored.query_many(queries, 1)
    assert (local[0].cost.rounds, remote[0].cost.rounds) == (1, 2)
    for here, there in zip(
        stored.query_many(queries, solver="local"), stored.query_many(queries), strict=True
    ):
        assert [hit.id for hit in there] == [hit.id for hit in here]
        assert [hit.distance for hit in there] == pytest.approx([hit.distance for hit in here], abs=1e-4)


def test_outsourcing_needs_consent(client):
    with pytest.raises(InvalidInput, match="allow_leakage"):
        client.create_collection("s", "emd", "emd-lsh", solver="remote")
    stored, objects = filled(client, signatures(5), "emd-lsh")
    with pytest.raises(InvalidInput, match="allow_leakage"):
        stored.query(objects["0"], solver="remote")


def test_vectors_meet_as_often_as_the_formula_says_and_tags_depend_on_the_key():
    rng = np.random.default_rng(0)
    vectors, steps = rng.normal(0, 50, (2, 3000, 40))
    moved = vectors + steps / np.linalg.norm(steps, axis=1, keepdims=True)
    plan = lsh.LshPlan(3.0, 6, 8, b"salt")
    functions = lsh.Lsh(b"k" * 32, plan, 40)
    here, there = (list(map(split_addresses, functions.tags(rows))) for rows in (vectors, moved))
    met = np.mean([bool(set(a) & set(b)) for a, b in zip(here, there, strict=True)])
    assert met == pytest.approx(lsh.chance_of_meeting(np.ones(1), 3.0, 6, 8)[0], abs=0.04)
    assert not set(here[0]) & set(split_addresses(lsh.Lsh(b"x" * 32, plan, 40).tags(vectors[:1])[0]))
