"""`aspe`: its transform, its recall, and the searches that must look beyond their cells."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from testkit.folding import always_folded, folded_and_logged
from testkit.oracle import DATA, assert_same_up_to_rounding, needs_data, ranked
from veilsearch.client import Client, IntegrityError, InvalidInput
from veilsearch.client.schemes.aspe.scheme import Aspe
from veilsearch.client.schemes.aspe.transform import Transform


def create(client, metric="l2", name="c", **options):
    return client.create_collection(name, metric, "aspe", allow_leakage=True, **options)


def clustered(count, seed=0):
    centres = np.random.default_rng(0).normal(size=(20, 12)) * 3
    rng = np.random.default_rng(seed + 1)
    return centres[rng.integers(20, size=count)] + rng.normal(size=(count, 12))


def recall_and_share(collection, rows, queries, metric="euclidean", k=10):
    results = collection.query_many(queries, k)
    nearest = np.argsort(cdist(queries, rows, metric))[:, :k]
    found = [
        np.isin([int(hit.id) for hit in hits], true) for hits, true in zip(results, nearest, strict=True)
    ]
    return np.mean(found), np.mean([result.examined for result in results]) / len(rows)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1), (0, 1e-80), (0, 1e80)])
def test_products_order_records_as_their_distances_do(offset, scale):
    rows = clustered(301) * scale + offset
    query, rows = rows[0], rows[1:]
    for_records, for_queries = (Transform.of_rows(side.rows()) for side in Transform.pair_for(rows))
    keys = np.frombuffer(b"".join(for_records.keys(rows)), "<f8").reshape(300, 13)
    first, second = for_queries.trapdoor(query), for_queries.trapdoor(query)
    assert (first != second).all()
    assert np.argsort(keys @ first).tolist() == np.argsort(cdist([query], rows)[0]).tolist()


def test_each_build_has_a_fresh_and_well_conditioned_matrix():
    first, second = (Transform.pair_for(clustered(50))[0].matrix for _ in range(2))
    assert not np.allclose(first, second)
    assert np.linalg.cond(first) <= 4


def test_it_needs_consent_a_euclidean_metric_and_a_matrix_that_fits(client):
    with pytest.raises(InvalidInput, match=r"pairwise distances.*allow_leakage"):
        client.create_collection("c", "l2", "aspe")
    for metric in ("l1", "dot", "edit"):
        with pytest.raises(InvalidInput, match=f"not {metric}"):
            create(client, metric)
    with pytest.raises(InvalidInput, match=r"2,048 dimensions, not 2,049.*sketch"):
        create(client).upsert(None, np.ones((1, 2049)))


@pytest.mark.parametrize(("metric", "name"), [("l2", "euclidean"), ("cosine", "cosine")])
def test_recall_is_as_planned_on_a_small_share_in_one_round(client, metric, name):
    collection, rows = create(client, metric), clustered(1500)
    collection.upsert(None, rows)
    collection.warm()
    recall, share = recall_and_share(collection, rows, clustered(200, seed=1), name)
    assert recall >= 0.87
    assert share < 0.1
    assert np.median([collection.query(row).cost.rounds for row in rows[:11]]) == 1


def test_a_lower_target_examines_less(client):
    rows, outcomes = clustered(1000), []
    for target in (0.9, 0.999):
        collection = create(client, name=str(target), recall=target, tables=16)
        collection.upsert(None, rows)
        outcomes.append(recall_and_share(collection, rows, rows[:200]))
    assert np.less(*outcomes).all()


@always_folded
def test_growth_from_empty_seldom_rebuilds_and_keeps_its_recall(client, monkeypatch):
    sizes, build = [], Aspe.build
    monkeypatch.setattr(Aspe, "build", lambda *given: sizes.append(len(given[2])) or build(*given))
    collection, rows = create(client, tables=16), clustered(900)
    for start in range(0, 900, 30):
        collection.upsert(None, rows[start : start + 30])
    collection.delete(list(map(str, range(880, 900))))
    assert sizes == [30, 60, 90, 120, 150, 330, 690]
    assert recall_and_share(collection, rows[:880], clustered(200, seed=1))[0] >= 0.87
    assert collection.verify().records == 880


def test_filters_radii_large_k_and_far_queries_equal_brute_force(client):
    collection, rows = create(client), clustered(600)
    collection.upsert(None, rows, [{"tag": n % 50} for n in range(600)])
    objects = dict(zip(map(str, range(600)), rows, strict=True))
    ranking = ranked("l2", objects, rows[0])
    assert_same_up_to_rounding(collection.query(rows[0], k=100), ranking, 100)
    assert_same_up_to_rounding(collection.query(rows[0], radius=ranking[70][0] + 1e-9), ranking, 71)
    tagged = [pair for pair in ranking if int(pair[1]) % 50 == 7]
    assert_same_up_to_rounding(collection.query(rows[0], k=5, where={"tag": 7}), tagged, 5)
    far = collection.query(rows[0] + 50)
    assert_same_up_to_rounding(far, ranked("l2", objects, rows[0] + 50), 10)
    assert far.examined == 600


def test_a_cluster_too_far_out_for_the_server_to_order_is_ordered_here(client):
    rows = clustered(400)
    rows[:60] += 1e10
    collection = create(client)
    collection.upsert(None, rows)
    ranking = ranked("l2", dict(zip(map(str, range(400)), rows, strict=True)), rows[0])
    assert_same_up_to_rounding(collection.query(rows[0], k=25), ranking, 25)


@folded_and_logged
def test_a_reader_with_a_matrix_of_several_pages(services, client, tmp_path):
    collection, rows = create(client, tables=4), np.random.default_rng(0).normal(size=(40, 300))
    collection.upsert(None, rows[:39])
    collection.upsert(None, rows[39:])
    with Client(services.location, collection.reader_key(), state_dir=tmp_path) as other:
        assert other.collection("c").query(rows[39], k=1)[0].id == "39"
        assert other.collection("c").verify().records == 40


def test_verify_finds_a_row_that_was_moved_out_of_its_cells(tmp_path, key):
    with Client(tmp_path / "vault", key) as client:
        collection = create(client, tables=4)
        collection.upsert(None, clustered(30))
        with closing(sqlite3.connect(next((tmp_path / "vault").rglob("index.sqlite")))) as db, db:
            db.execute("UPDATE rows SET tags = substr(tags, 17) WHERE number = 3")
        with pytest.raises(IntegrityError):
            collection.verify()


@pytest.mark.slow
@needs_data
def test_nine_in_ten_neighbours_from_about_a_third_of_the_photographs(client):
    from veilsearch.client.images import extract

    rows = np.array(extract(sorted((DATA / "corel1k").glob("*/*.jpg"))))
    collection = create(client)
    collection.upsert(None, rows)
    recall, share = recall_and_share(collection, rows, rows, k=11)
    assert (11 * recall - 1) / 10 >= 0.9  # leaving out the query's own image
    assert share <= 0.35
