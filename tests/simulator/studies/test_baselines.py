import numpy as np
import pytest

from testkit.oracle import ranked
from veilsearch.client.metrics.forms import boxed
from veilsearch.simulator.studies.baselines import Anony, Dbh
from veilsearch.simulator.studies.workload import Workload

GENERATORS = {
    "l1": lambda rng: rng.integers(0, 9, (400, 3)).astype(np.uint8),
    "l2": lambda rng: rng.normal(size=(400, 3)),
    "linf": lambda rng: rng.integers(-20, 20, (400, 2)),
    "cosine": lambda rng: rng.normal(size=(400, 3)),
    "jaccard": lambda rng: [set(rng.choice(9, rng.integers(1, 6)).tolist()) for _ in range(400)],
    "hamming": lambda rng: rng.choice(list("abc"), (400, 5)).tolist(),
    "edit": lambda rng: ["".join(rng.choice(list("ab"), rng.integers(1, 9))) for _ in range(400)],
}


def workload_for(metric):
    return Workload.hold_out(metric, metric, GENERATORS[metric](np.random.default_rng(0)), 12, 1, 0)


@pytest.mark.parametrize("metric", GENERATORS)
@pytest.mark.parametrize("anonymity", [1, 8, 1000])
def test_anony_equals_brute_force(metric, anonymity):
    workload = workload_for(metric)
    anony = Anony(metric, workload.space, workload.prepared, anonymity, np.random.default_rng(0))
    records = {str(row): item for row, item in enumerate(workload.records)}
    assert min(map(len, anony.buckets)) >= min(anonymity, len(records))
    assert sorted(np.concatenate(anony.buckets)) == list(range(len(records)))
    for query in workload.repeats[0]:
        ranking = ranked(metric, records, query)
        for k in (1, 10, 500):
            distances, ids = zip(*anony.search(workload.prepare(boxed([query])), k).hits, strict=True)
            assert list(ids) == [id for _, id in ranking[:k]]
            assert distances == pytest.approx([distance for distance, _ in ranking[:k]], abs=1e-9)


@pytest.mark.parametrize("metric", ["l2", "cosine"], ids=["boxes", "spheres"])
def test_anony_leaves_far_buckets_on_the_server(metric):
    workload = Workload.hold_out(metric, metric, np.random.default_rng(0).normal(size=(4000, 3)), 12, 1, 0)
    anony = Anony(metric, workload.space, workload.prepared, 8, np.random.default_rng(0))
    crossed = [anony.search(workload.prepare(boxed([query])), 1).objects for query in workload.repeats[0]]
    assert np.mean(crossed) < len(workload.records) / 2


@pytest.mark.parametrize("metric", GENERATORS)
def test_dbh_finds_a_stored_object_in_its_own_bucket(metric):
    workload = workload_for(metric)
    dbh = Dbh(workload.space, workload.prepared, 12, np.random.default_rng(0))
    for row in range(20):
        answer = dbh.search(workload.prepared[row : row + 1], 1)
        assert answer.hits[0][0] == pytest.approx(0, abs=1e-12)
        assert answer.objects < len(workload.records) / 2


def test_more_bits_leave_dbh_with_empty_results():
    workload, empty = workload_for("l2"), []
    for bits in (2, 200):
        dbh = Dbh(workload.space, workload.prepared, bits, np.random.default_rng(0))
        empty.append(sum(not dbh.search(query[None], 1).hits for query in workload.repeats[0]))
    assert empty[0] == 0 < empty[1]


def test_dbh_on_equal_objects_has_one_bucket():
    workload = Workload.hold_out("same", "l1", np.ones((40, 2)), 1, 1, 0)
    dbh = Dbh(workload.space, workload.prepared, 8, np.random.default_rng(0))
    assert dbh.search(workload.prepared[:1], 1).objects == len(workload.records)
