"""The public interface, the same on a folder and over gRPC."""

import io
import os

import numpy as np
import pytest

from veilsearch.client import AlreadyExists, Client, InvalidInput, Key, NotFound, PermissionDenied


@pytest.fixture
def client(location, key):
    with Client(location, key) as opened:
        yield opened


@pytest.fixture
def points(client):
    collection = client.create_collection("points", "l1")
    collection.upsert(
        [f"p{n}" for n in range(100)], [[n, 0] for n in range(100)], [{"n": n} for n in range(100)]
    )
    return collection


def test_collections_are_created_listed_and_dropped(client, location):
    first = client.create_collection("a/ü'; --", "l2")
    client.create_collection("b", "edit", "brute")
    assert client.collections() == ["a/ü'; --", "b"]
    with Client(location, Key.generate()) as stranger:
        assert stranger.collections() == []
        with pytest.raises(NotFound):
            stranger.drop_collection("b")

    with pytest.raises(AlreadyExists):
        client.create_collection("b", "edit")
    with pytest.raises(AlreadyExists, match="metric='edit'"):
        client.create_collection("b", "l1", exist_ok=True)
    assert client.create_collection("b", "edit", exist_ok=True).info().scheme == "brute"

    first.upsert(["x"], [[1]])
    client.drop_collection(first.name)
    assert client.collections() == ["b"]
    again = client.create_collection(first.name, "l2")
    assert (again.count(), again.info().version) == (0, 4)
    with pytest.raises(NotFound, match="dropped"):
        first.upsert(["y"], [[1]])


@pytest.mark.parametrize(
    "rows",
    [
        np.array([[0.1, -2.5], [1e-3, 37.125]], np.float32),
        np.array([[21.4, -0.3], [99.9, 0.0]]),
        np.array([[1 / 3, 1e-300], [np.pi, -1e99]]),
        np.array([[2**53, -(2**53)], [0, 1]]),
        np.array([[0, 255], [7, 1]], np.uint8),
        np.array([[True, False], [False, False]]),
        np.array([[0.5, 65504], [0.1, 1]], np.float16),
        np.array([[0.25, 3], [1, 2]], ">f8"),
    ],
    ids=lambda rows: str(rows.dtype),
)
def test_vectors_come_back_unchanged(client, rows):
    collection = client.create_collection("c", "l2")
    found = collection.get(collection.upsert(None, rows))
    returned = np.array([record.object for record in found.values()])
    assert returned.tolist() == rows.tolist()
    assert returned.dtype == rows.dtype.newbyteorder("=")


def test_later_vectors_may_need_a_wider_type(points):
    points.upsert(["wide"], [[50.123456789, 1e-9]])
    assert [hit.object.tolist() for hit in points.query([50, 0], k=3)] == [
        [50, 0],
        [50.123456789, 1e-9],
        [49, 0],
    ]


def test_an_upsert_keeps_what_it_omits(points):
    points.upsert(["p1"], [[1, 1]], payloads=[b"scan"])
    points.upsert(["p1", "p2"], [[1, 2], [2, 2]], [None, {}])
    found = points.get(["p2", "absent", "p1"])
    assert [(id, record.metadata, record.payload_size) for id, record in found.items()] == [
        ("p2", {}, None),
        ("p1", {"n": 1}, 4),
    ]
    assert found["p1"].object.tolist() == [1, 2]
    assert points.open_payload("p1").read() == b"scan"


def test_update_merges_metadata(points):
    points.update(["p1", "p2"], [{"site": "a"}, {"n": None, "tags": [np.int64(1)]}])
    assert [record.metadata for record in points.get(["p1", "p2"]).values()] == [
        {"n": 1, "site": "a"},
        {"tags": [1]},
    ]
    with pytest.raises(NotFound, match="'absent'"):
        points.update(["p3", "absent"], [{"n": 0}, {}])
    assert points.get(["p3"])["p3"].metadata == {"n": 3}


def test_get_count_and_delete_take_ids_and_filters(points):
    low = {"n": {"$lt": 3}}
    assert list(points.get(where=low)) == ["p0", "p1", "p2"]
    assert points.count(low) == 3
    assert points.delete(["p2", "p3"], where=low) == 1
    assert points.delete(where=low) == 2
    assert points.delete([]) == 0
    for everything in ({}, {"where": {}}, {"ids": ["p5"], "where": {}}, {"where": {"$and": []}}):
        with pytest.raises(InvalidInput):
            points.delete(**everything)
    assert points.count() == 97


def test_replace_where_reingests_a_document(points):
    def passages(count):
        return [f"doc-{n}" for n in range(count)], np.ones((count, 2)), [{"doc": "d"}] * count

    points.upsert(*passages(9))
    version = points.info().version
    points.upsert(*passages(3), replace_where={"doc": "d"})
    assert list(points.get(where={"doc": "d"})) == ["doc-0", "doc-1", "doc-2"]
    assert (points.info().version, points.count()) == (version + 1, 103)
    with pytest.raises(InvalidInput, match="replace_where is empty"):
        points.upsert(*passages(1), replace_where={})


def test_counted_ids_never_repeat_or_overwrite(client):
    collection = client.create_collection("c", "l1")
    assert collection.upsert(None, [[1], [2]]) == ["0", "1"]
    collection.delete(["0", "1"])
    collection.compact()
    assert collection.upsert(None, [[3]]) == ["2"]
    collection.upsert(["3", "²"], [[4], [5]])
    assert collection.upsert(None, [[6]]) == ["4"]


def test_k_is_ten_unless_there_is_a_radius(points):
    assert len(points.query([0, 0])) == 10
    assert len(points.query([0, 0], radius=30)) == 31
    assert len(points.query([0, 0], radius=30, k=4)) == 4
    assert len(points.query([0, 0], radius=-1)) == 0


@pytest.mark.parametrize("size", [0, 1, 65_535, 65_536, 65_537, 5_000_000, 9_000_000])
def test_payloads_come_back_whole(points, size):
    data = os.urandom(size)
    points.upsert(["p0"], [[0, 0]], payloads=[io.BytesIO(data)])
    with points.open_payload("p0") as payload:
        assert payload.read() == data
        payload.seek(size // 2)
        assert payload.read(100) == data[size // 2 : size // 2 + 100]
    assert points.verify().payloads == 1


def test_a_payload_that_cannot_be_read_changes_nothing(points, tmp_path):
    class Failing(io.RawIOBase):
        def read(self, size):
            raise OSError("the disk is gone")

    for bad in (Failing(), tmp_path / "absent", "text", io.StringIO("text")):
        with pytest.raises(InvalidInput, match="payload of row 1"):
            points.upsert(["a", "b"], [[0, 0], [0, 0]], payloads=[b"fine", bad])
    assert points.count() == 100
    with pytest.raises(NotFound, match="has no payload"):
        points.open_payload("p0")


@pytest.mark.slow
def test_replies_and_writes_far_over_4_mb_work(client):
    rows = np.random.default_rng(0).normal(size=(100, 65_536))
    collection = client.create_collection("wide", "l2")
    collection.upsert(None, rows)
    result = collection.query(rows[7], k=100)
    assert result.cost.bytes_received > 50e6
    assert np.array_equal(result[0].object, rows[7])


def nested(depth):
    return {"a": nested(depth - 1)} if depth > 1 else {"a": 1}


def test_input_past_a_limit_is_refused(client, points, tmp_path):
    words, huge = client.create_collection("words", "jaccard"), tmp_path / "sparse"
    with huge.open("wb") as file:
        file.truncate((5 << 30) + 1)
    points.upsert(["i" * 1024], [[0, 0]], [nested(32)])
    words.upsert(["largest"], [{"x" * ((1 << 20) - 1)}])
    refusals = {
        "longer than 1024": lambda: points.upsert(["i" * 1025], [[0, 0]]),
        "32 levels": lambda: points.upsert(["a"], [[0, 0]], [nested(33)]),
        "64 KiB": lambda: points.upsert(["a"], [[0, 0]], [{"text": "x" * 65_536}]),
        "filter is nested": lambda: points.query([0, 0], where=nested(33)),
        "100,000": lambda: points.query([0, 0], k=100_001),
        "1 MiB": lambda: words.upsert(["a"], [{"x" * ((1 << 20) + 1)}]),
        "65,536": lambda: client.create_collection("wide", "l2").upsert(None, np.ones((1, 65_537))),
        "5 GiB": lambda: points.upsert(["a"], [[0, 0]], payloads=[huge]),
        "both row 0 and row 1": lambda: points.upsert(["a", "a"], [[0, 0], [1, 1]]),
        "must be a string": lambda: points.upsert([1], [[0, 0]]),
        "valid Unicode": lambda: points.upsert(["\ud800"], [[0, 0]]),
        "2 records but 1 metadata": lambda: points.upsert(None, [[0, 0], [1, 1]], [{}]),
        "NaN": lambda: points.upsert(["a"], [[0, 0]], [{"x": float("nan")}]),
        "not a string": lambda: points.upsert(["a"], [[0, 0]], [{1: 2}]),
        "not a str": lambda: words.upsert(None, "word"),
        "3 values": lambda: points.query([1, 2, 3]),
        "either an object or id": lambda: points.query(),
        "not an option": lambda: points.query([0, 0], pivots=3),
        "bad option": lambda: client.create_collection("c", "l1", nodes_per_round=0),
        "no metric 'l3'": lambda: client.create_collection("c", "l3"),
        "not a metric": lambda: client.create_collection("c", "dot"),
        "basket of items as a set": lambda: client.create_collection("j", "jaccard").upsert(
            None, [["a"], ["a", "b"]]
        ),
        "a location is": lambda: Client("localhost:7400", Key.generate()),
    }
    for message, call in refusals.items():
        with pytest.raises(InvalidInput, match=message):
            call()
    assert (points.count(), words.count()) == (101, 1)


def test_a_reader_key_reads_one_collection_and_changes_nothing(client, points, location, tmp_path):
    points.upsert(["p0"], [[0, 0]], payloads=[b"scan"])
    client.create_collection("other", "l1")
    points.reader_key().save(tmp_path / "reader.key")
    with Client(location, Key.load(tmp_path / "reader.key")) as reader:
        seen = reader.collection("points")
        assert reader.collections() == ["points"]
        assert (seen.query([7, 0])[0].id, seen.open_payload("p0").read()) == ("p7", b"scan")
        for change in (seen.compact, lambda: seen.delete(["p0"]), lambda: reader.drop_collection("points")):
            with pytest.raises(PermissionDenied, match="reader key"):
                change()
        with pytest.raises(PermissionDenied, match="only the collection 'points'"):
            reader.collection("other")
    with Client(location, points.reader_key(payloads=False)) as reader:
        seen = reader.collection("points")
        with pytest.raises(PermissionDenied, match="cannot open payloads"):
            seen.open_payload("p0")
        client.drop_collection("points")
        client.create_collection("points", "l1")
        with pytest.raises(PermissionDenied, match="revoked"):
            seen.query([0, 0])


def test_reprs_hold_no_plaintext(client, key):
    collection = client.create_collection("c", "edit")
    collection.upsert(["a"], ["confidential"], [{"note": "confidential"}])
    shown = repr(
        [collection.query("x"), collection.get(["a"]), collection.info(), collection.reader_key(), key]
    )
    assert "confidential" not in shown
    assert "id='a'" in shown


def test_info_without_a_round_describes_the_version_last_seen(client, location, key):
    collection = client.create_collection("c", "l1")
    with Client(location, key) as other:
        other.collection("c").upsert(None, [[1], [2]])
    assert collection.info(refresh=False).count == 0
    assert collection.info().count == 2
    assert collection.info(refresh=False).count == 2
