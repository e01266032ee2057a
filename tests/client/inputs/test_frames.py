import numpy as np
import pytest

from veilsearch.client import InvalidInput

pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")

TABLE = {"id": ["001", "002", "003"], "x": [0, 10, 0], "y": [0.0, 0.0, 10.5], "site": ["a", None, "b"]}


@pytest.fixture(params=["pandas", "nullable pandas", "arrow"])
def columns(request):
    def select(*names):
        part = {name: TABLE[name] for name in names}
        if request.param == "arrow":
            return pa.table(part)
        return pd.DataFrame(part) if request.param == "pandas" else pd.DataFrame(part).convert_dtypes()

    return select


def test_tables_are_matched_by_column_name(client, columns):
    collection = client.create_collection("c", "l1")
    collection.upsert(columns("id")["id"], columns("x", "y"), columns("site"))
    assert collection.info().columns == ["x", "y"]
    hits = [result[0] for result in collection.query_many(columns("y", "x"), k=1)]
    assert [(hit.id, hit.distance, hit.metadata) for hit in hits] == [
        ("001", 0, {"site": "a"}),
        ("002", 0, {}),
        ("003", 0, {"site": "b"}),
    ]
    collection.upsert(["a", "b", "c"], columns("y", "x"))
    assert collection.get(["c"])["c"].object.tolist() == [0, 10.5]
    assert collection.query(pd.Series({"y": 0, "x": 10}), k=1)[0].id == "002"
    with pytest.raises(InvalidInput, match="the collection's are 'x', 'y'"):
        collection.query_many(columns("x", "site"))


def test_a_column_of_vectors_or_strings(client):
    vectors, words = client.create_collection("v", "l2"), client.create_collection("w", "edit")
    for column in (pd.Series, pa.array):
        vectors.upsert(["a", "b"], column([[1.0, 2.0], [3.0, 4.0]]))
        words.upsert(["a", "b"], column(["one", "two"]))
        assert (vectors.query([3, 4], k=1)[0].id, words.query("too", k=1)[0].id) == ("b", "b")


def test_a_missing_value_is_refused(client):
    collection = client.create_collection("c", "l1")
    for rows in (
        pd.DataFrame({"x": [1, None]}),
        pd.DataFrame({"x": [1, None]}, dtype="Int64"),
        np.ma.masked_equal([[1], [-1]], -1),
    ):
        with pytest.raises(InvalidInput, match="row 1"):
            collection.upsert(None, rows)
