"""A build from many parts holds few at a time, leaves nothing readable on disk, and searches as well."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from testkit.streaming import STREAMING, shrink_parts
from veilsearch.client import Client
from veilsearch.client.store import scratch
from veilsearch.client.store.records import Records

COUNT = 4000


def clustered(count, width=16, seed=0):
    """In the order of their clusters, so that no stretch of them is a fair sample."""
    centres, random = np.random.default_rng(0).normal(size=(40, width)), np.random.default_rng([seed, 1])
    return (centres[np.arange(count) * 40 // count] + random.normal(size=(count, width)) / 3).astype("f")


@pytest.fixture
def client(tmp_path, key):
    with Client(tmp_path / "vault", key) as client:
        yield client


def recall(collection, rows, queries):
    tenth = np.sort(cdist(queries, rows))[:, 9] * (1 + 1e-6)
    results = collection.query_many(queries, 10)
    return np.mean([[hit.distance <= far for hit in hits] for hits, far in zip(results, tenth, strict=True)])


@pytest.mark.parametrize(
    ("scheme", "options"), [*((scheme, {}) for scheme in STREAMING), ("ehi", {"pivots": 0})]
)
def test_load_and_rotate_hold_a_part_at_a_time_and_lose_nothing(client, monkeypatch, scheme, options):
    shrink_parts(monkeypatch)
    held = []  # every batch of records is asked for its length
    monkeypatch.setattr(Records, "__len__", lambda records: held.append(len(records.ids)) or held[-1])
    monkeypatch.setattr("veilsearch.client.inputs.batches.ITERATED_ROWS", 256)
    monkeypatch.setattr("veilsearch.client.schemes.sketch.writer.SIZED_ON_RECORDS", 256)
    monkeypatch.setattr("veilsearch.client.engines.paged.indexes.SCAN_BYTES", 20_000)
    monkeypatch.setattr("veilsearch.client.engines.paged.indexes.SCAN_FIRST_PAGES", 1)
    collection, rows = client.create_collection("c", "l2", scheme, **options), clustered(COUNT)
    collection.upsert(None, iter(rows), ({"row": row} for row in range(COUNT)))
    collection.rotate()
    assert max(held) < COUNT / 2

    collection.verify()
    assert recall(collection, rows, clustered(100, seed=1)) >= (0.95 if scheme == "sketch" else 1)
    for record in collection.get(where={"row": {"$in": list(range(0, COUNT, 97))}}).values():
        assert np.array_equal(record.object, rows[record.metadata["row"]])


def test_a_tree_built_by_regions_prunes_as_well(client, monkeypatch):
    def examined(name):
        collection = client.create_collection(name, "l2", "ehi", nodes_per_round=1)
        collection.upsert(None, clustered(COUNT))
        return np.mean([result.examined for result in collection.query_many(clustered(80, seed=1), 10)])

    whole = examined("whole")
    shrink_parts(monkeypatch)
    assert examined("by regions") < 1.25 * whole


def test_copies_of_one_object_need_not_fit_a_region(client, monkeypatch):
    shrink_parts(monkeypatch)
    collection, rows = client.create_collection("c", "l2", "ehi"), clustered(COUNT)
    rows[100:] = rows[100]
    collection.upsert(None, rows)
    collection.verify()
    assert recall(collection, rows, rows[:100:10]) == 1


def test_the_scratch_files_show_no_record(client, monkeypatch, tmp_path):
    shrink_parts(monkeypatch)
    paths = []

    def named(dir):
        paths.append(tmp_path / f"scratch-{len(paths)}")
        return paths[-1].open("w+b")

    monkeypatch.setattr(scratch, "TemporaryFile", named)
    rows = clustered(COUNT)
    client.create_collection("c", "l2", "ehi").upsert([f"secret-{row}" for row in range(COUNT)], rows)
    written = b"".join(path.read_bytes() for path in paths)
    assert len(written) > 3 * rows.nbytes  # the spool, the regions and the pages
    assert b"secret-" not in written
    assert not any(row.tobytes() in written for row in rows[::100])
