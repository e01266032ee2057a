"""An index is built again when its vectors have really changed, however small the steps."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from testkit.folding import always_folded
from veilsearch.client import Client
from veilsearch.client.engines.paged.writer import PagedWriter

pytestmark = always_folded


def clustered(count, seed=0, spread=1.0):
    centres, random = np.random.default_rng(0).normal(size=(20, 12)) * 3, np.random.default_rng([seed, 1])
    return centres[random.integers(20, size=count)] + spread * random.normal(size=(count, 12))


@pytest.fixture
def create(tmp_path, key):
    with Client(tmp_path / "vault", key) as client:
        yield lambda scheme: client.create_collection("c", "l2", scheme, allow_leakage=True)


@pytest.fixture
def builds(monkeypatch):
    sizes, build = [], PagedWriter._build
    monkeypatch.setattr(PagedWriter, "_build", lambda *given: sizes.append(given[1].count) or build(*given))
    return sizes


@pytest.mark.parametrize(
    ("scheme", "count", "updates"),
    [
        ("sketch", 510, 5),
        ("sketch", 520, 30),
        ("aspe", 60, 30),
        pytest.param("sketch", 520, 400, marks=pytest.mark.slow),
    ],
)
def test_new_metadata_for_an_unusual_record_rebuilds_nothing(create, builds, scheme, count, updates):
    collection, unusual = create(scheme), np.full((1, 12), 50.0)
    collection.upsert(None, clustered(count))
    for version in range(updates):
        collection.upsert(["unusual"], unusual, [{"version": version}])
    assert builds == [count]
    assert collection.query(unusual[0], 1)[0].metadata == {"version": updates - 1}


def test_one_record_that_keeps_moving_is_one_stray(create, builds):
    collection = create("sketch")
    collection.upsert(None, clustered(520))
    for step in range(30):
        collection.upsert(["unusual"], np.full((1, 12), 50.0 + step))
    assert builds == [520]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["aspe", "fdh"])
@pytest.mark.parametrize("change", ["delete", "replace", "add"])
def test_recall_outlasts_many_small_changes(create, builds, scheme, change):
    collection, rows = create(scheme), dict(enumerate(clustered(2000)))
    collection.upsert(None, np.array(list(rows.values())))
    for start in range(0, 960 if change != "add" else 1920, 120):
        ids = range(start, start + 120) if change != "add" else range(2000 + start, 2120 + start)
        if change == "delete":
            collection.delete(list(map(str, ids)))
            rows = {id: row for id, row in rows.items() if id not in ids}
        else:
            collection.upsert(list(map(str, ids)), wider := clustered(120, start + 1, spread=1.7))
            rows.update(zip(ids, wider, strict=True))

    # As many of the queries are of the new kind as of the records.
    new = {"delete": 0, "replace": 192, "add": 196}[change]
    queries = np.vstack([clustered(400 - new, 9000), clustered(new, 9001, spread=1.7)])
    tenth = np.sort(cdist(queries, np.array(list(rows.values()))))[:, 9] * (1 + 1e-9)
    results = zip(collection.query_many(queries, 10), tenth, strict=True)
    recall = np.mean([sum(hit.distance <= far for hit in hits) / 10 for hits, far in results])
    print(f"{scheme} after {change}: {recall:.3f}")
    assert recall >= 0.88
    if scheme == "aspe":  # the recall scatters too much to show this alone
        assert 2 <= len(builds) <= 10  # of 17 at most; the keyed hash functions make their number vary
