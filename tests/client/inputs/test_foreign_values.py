"""Whatever NumPy, pandas, Arrow or torch hands a public function works, or raises InvalidInput.

`.ci/torch` runs the cases that need torch.
"""

import random
import subprocess
import sys
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.sparse import csr_array

from veilsearch.client import AlreadyExists, Client, Graph, InvalidInput, NotFound, Signature

every_library = pytest.mark.parametrize(
    "library", ["numpy", "pandas", "arrow", pytest.param("torch", marks=pytest.mark.slow)]
)
SHAPES = [(), (0,), (1,), (2,), (2,), (2, 2), (2, 2), (1, 2), (2, 0), (2, 2, 2)]


@pytest.fixture
def client(tmp_path, key):
    with Client(tmp_path / "vault", key) as opened:
        yield opened


def counting(shape):
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)


def from_numpy():
    types = [
        "?",
        "u1",
        "i1",
        ">i4",
        "u8",
        "f2",
        "f4",
        "g",
        "c8",
        "U2",
        "S2",
        "O",
        "T",
        "M8[D]",
        "M8[ns]",
        "m8[ns]",
    ]
    for shape in SHAPES:
        for array in (counting(shape).astype(dtype) for dtype in [*types, "i4,f4"]):
            yield from (array, array[()], np.ma.masked_array(array, np.ones(shape, bool)))
        yield from (np.full(shape, value) for value in (np.nan, np.inf, None, np.datetime64("NaT", "s")))
    yield from (np.ma.masked, csr_array(np.eye(2)), np.datetime64(10**7, "Y"), np.datetime64(1, "ps"))
    yield from (np.str_("l2"), np.str_("ehi"), np.array("a"), np.float32(2), np.timedelta64(2))


def from_pandas():
    columns = [
        *(
            pd.Series([1, n], dtype=t)
            for t in ("Int64", "Float32", "category", "int64[pyarrow]")
            for n in (0, None)
        ),
        *(pd.Series(["a", text], dtype=t) for t in ("string", "category", object) for text in ("0f", None)),
        pd.Series([True, None], dtype="boolean"),
        pd.Series([1.0, 0.0], dtype="Sparse[float]"),
        pd.Series(pd.date_range("2026-03-01", periods=2, tz="Asia/Tokyo")),
        pd.Series([pd.Timestamp("2026-03-01"), pd.NaT]),
        pd.Series(pd.period_range("2026-03", periods=2, freq="M")),
        pd.Series(pd.to_timedelta([1, 2])),
        pd.Series(pd.interval_range(0, 2)),
        *map(pd.Series, ([[1, 2], [3, 4]], [[1], [2, 3]], [{1}, {2}], [{"a": 1}, None], [b"a", b"b"])),
    ]
    for column in columns:
        yield from (column, column.array, column.iloc[0], column.iloc[1], column[:0], column.to_frame())
        yield pd.DataFrame({"x": column, "y": [1.5, 2]})
    for name in ("columns", "column_names", "toarray", "tolist", "as_py", "read", "ndim", "mask", "names"):
        yield from (pd.DataFrame({name: [1, 2], "y": [3, 4]}), pd.Series({name: 1, "y": 2}))
    levels = pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])
    yield from (pd.DataFrame(np.eye(2), columns=labels) for labels in (levels, ["x", "x"], ["x", 1]))
    yield from (levels, pd.Index(["a", "b"]), pd.RangeIndex(2), pd.DataFrame(), pd.DataFrame(index=[0, 1]))


def from_arrow():
    cells = [1, 2**62, 1.5, True, "0f", b"a", [1, 2], [[1, 2]], {"a": 1}, Decimal("1.5"), None]
    cells += [date(2026, 3, 1), datetime(2026, 3, 1), time(12), timedelta(1)]
    columns = [
        *(pa.array([cell, other]) for cell in cells for other in (cell, None)),
        pa.array([2**62, 1], pa.timestamp("s")),
        pa.array([1, 2], pa.timestamp("ns", "UTC")),
        pa.array(np.ones(2, np.float16)),
        pa.array(["a", None]).dictionary_encode(),
        pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        pa.array([b"\xff", b"a"]).view(pa.string()),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(2)),
        pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]),
    ]
    for column in columns:
        yield from (column, column[0], column[1], column[:0], pa.chunked_array([column]))
        yield from (pa.table({"x": column, "y": [1.5, 2]}), pa.record_batch({"x": column}))
    yield from (pa.table([[1, 2], [3, 4]], ["x", "x"]), pa.table({}), pa.py_buffer(b"ab"))
    yield pa.Tensor.from_numpy(np.eye(2))


def from_torch():
    torch = pytest.importorskip("torch", reason="run .ci/torch")
    types = "bool uint8 int64 float16 bfloat16 float8_e4m3fn float32 complex64"
    for shape in SHAPES:
        tensor = torch.tensor(counting(shape)).float()
        yield from (tensor.to(getattr(torch, name)) for name in types.split())
        yield from (torch.nn.Parameter(tensor), tensor.to("meta"), tensor.to_sparse(), tensor / 0)
        yield from (tensor.bfloat16().requires_grad_() * 2, tensor.cfloat().conj())
    yield torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    yield torch.Size([1, 2])


VALUES = {"numpy": from_numpy, "pandas": from_pandas, "arrow": from_arrow, "torch": from_torch}
NESTINGS = [lambda v: v, lambda v: v, lambda v: [v, v], lambda v: [[v, v], [v, v]], lambda v: [[1, 2], v]]
SAMPLES = {
    "l2": [1, 2],
    "cosine": [1, 2],
    "hamming": ["a", "b"],
    "jaccard": [0, 1],
    "bits": "0f0f",
    "edit": "ab",
    "emd": Signature([[1, 2]], [1]),
    "graph": Graph(["a"], []),
}


def calls(client, key, folder):
    """Each place where a public function takes a value, as a function of that value."""
    names = map(str, range(sys.maxsize))

    def create(*settings, **options):
        client.create_collection(name := next(names), *settings, **options)
        client.drop_collection(name)

    for metric, sample in SAMPLES.items():
        filled = client.create_collection(metric, metric, columns=["x", "y"] if metric == "l2" else None)
        filled.upsert(["a", "b"], [sample, sample])
        empty = client.create_collection(f"empty {metric}", metric)
        yield from (filled.query, filled.query_many, empty.query, empty.query_many)
        yield lambda v, filled=filled: filled.upsert(["a", "b"], v)
        yield lambda v, metric=metric: client.create_collection(next(names), metric).upsert(None, v)
    emd, graph, c = map(client.collection, ["emd", "graph", "l2"])
    rows, photos = [[1, 2], [3, 4]], client.create_collection("photos", extractor="global")
    yield from (c.get, c.open_payload, c.count, c.iter_nearest, c.query_payloads, client.collection)
    yield from (
        photos.query,
        lambda v: photos.upsert(None, v),
        lambda v: emd.query(Signature(v, [1, 1])),
        lambda v: emd.query(Signature(rows, v)),
        lambda v: graph.query(Graph(v, [])),
        lambda v: graph.query(Graph(list("abcde"), v)),
        lambda v: c.upsert(v, rows),
        lambda v: c.upsert(["a", "b"], rows, v),
        lambda v: c.upsert(["a", "b"], rows, [{"key": v}, None]),
        lambda v: c.upsert(["a", "b"], rows, payloads=v),
        lambda v: c.update(["a", "b"], v),
        lambda v: c.update(v, [{}, {}]),
        lambda v: c.delete(v, {"key": "absent"}),
        lambda v: c.query(id=v),
        lambda v: c.query([1, 2], k=v),
        lambda v: c.query([1, 2], radius=v),
        lambda v: c.query([1, 2], nodes_per_round=v),
        lambda v: c.count({"key": v}),
        lambda v: c.count({"$or": v}),
        *(
            lambda v, name=name: c.count({"key": {name: v}})
            for name in ("$in", "$gt", "$contains", "$exists")
        ),
        lambda v: client.create_collection(v, "l2", exist_ok=True),
        lambda v: client.create_collection("l2", "l2", exist_ok=v),
        lambda v: client.create_collection("l2", "l2", exist_ok=True, pivots=v),
        lambda v: client.collection("l2", v),
        lambda v: client.collection("l2", extractor=v),
        lambda v: client.collection("l2", take_over=v),
        lambda v: create(v),
        lambda v: create("l2", v),
        lambda v: create(extractor=v),
        lambda v: create("l2", columns=v),
        lambda v: create("l2", pivots=v),
        lambda v: create("l2", "aspe", allow_leakage=v),
        lambda v: create("bits", "partial-hash", allow_leakage=True, pieces=v),
        lambda v: Client(folder, key, timeout_s=v).close(),
        lambda v: Client(folder, key, cache_bytes=v).close(),
    )


@pytest.mark.parametrize(
    ("libraries", "draws"),
    [
        ("numpy pandas arrow", 6),
        pytest.param("numpy pandas arrow", 100, marks=pytest.mark.slow),
        pytest.param("torch", 40, marks=pytest.mark.slow),
    ],
)
def test_no_other_librarys_error_escapes(client, key, tmp_path, request, libraries, draws):
    values = [value for library in libraries.split() for value in VALUES[library]()]
    draw = random.Random(request.config.getoption("seed")).choice
    for call in list(calls(client, key, tmp_path / "vault")):
        for _ in range(draws):
            with suppress(InvalidInput, NotFound, AlreadyExists):
                call(draw(NESTINGS)(draw(values)))
    for metric in SAMPLES:  # whatever was accepted can be read back
        collection = client.collection(metric)
        assert collection.verify().records == len(collection.get()) >= 2


def converter(library):
    """From a list of numbers, or of rows, to that library's form of it."""
    if library == "torch":
        torch = pytest.importorskip("torch", reason="run .ci/torch")
        return lambda values: torch.tensor(values, dtype=torch.bfloat16, requires_grad=True)
    return {"numpy": np.array, "pandas": pd.Series, "arrow": pa.array}[library]


@every_library
def test_each_librarys_values_mean_what_pythons_do(client, library):
    of, rows = converter(library), [[1.0, 2.0], [3.0, 4.5]]
    for name, objects in {
        "whole": of(rows),
        "rows": list(map(of, rows)),
        "cells": [list(of(r)) for r in rows],
    }.items():
        c = client.create_collection(name, "l1")
        c.upsert(["a", "b"], objects, [{"n": of(rows[0])[1]}, {"n": of(rows[1])}])
        assert [(r.object.tolist(), r.metadata["n"]) for r in c.get().values()] == [
            (rows[0], 2),
            (rows[1], rows[1]),
        ]
    assert [(hit.id, hit.distance) for hit in c.query(of([3.0, 4.0]), radius=of([0.5])[0])] == [("b", 0.5)]
    assert list(c.get(where={"n": {"$in": of([2.0, 7.0])}})) == ["a"]
    emd = client.create_collection("emd", "emd")
    emd.upsert(["a"], [Signature(of([0.0, 2.0]), of([1.0, 1.0]))])
    assert emd.query(Signature([0], [1]))[0].distance == pytest.approx(1)


@pytest.mark.slow
def test_a_torch_tensor_of_pixels_is_an_image(client):
    torch = pytest.importorskip("torch", reason="run .ci/torch")
    pixels = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    photos = client.create_collection("photos", extractor="global")
    photos.upsert(["a", "b"], list(torch.tensor(pixels)))
    assert [(hit.id, hit.distance) for hit in photos.query(pixels[1], k=1)] == [("b", 0)]


def test_names_and_options_may_be_a_librarys_scalars(client):
    name, metric, scheme = np.array(["c", "bits", "partial-hash"])
    c = client.create_collection(name, metric, scheme, allow_leakage=np.True_, pieces=np.array([8, 8]))
    c.upsert(list(pa.array(["a", "b"])), pa.array([b"\0\0", b"\0\1"]))
    assert c.info().options["pieces"] == [8, 8]
    assert [hit.id for hit in c.query("0001", k=pa.scalar(1), probe_radius=np.array(1))] == ["b"]


def test_a_row_of_a_table_is_a_row_of_categories(client):
    table, c = (
        pd.DataFrame({"cap": ["flat", "bell"], "odour": ["none", "foul"]}),
        client.create_collection("c", "hamming"),
    )
    c.upsert(None, table)
    assert [hit.distance for hit in c.query(table.iloc[1][::-1])] == [0, 2]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.upsert({"a", "b"}, np.eye(2)), "ids cannot be a set, which has no order"),
        (lambda c: c.update(frozenset("ab"), [{}, {}]), "ids cannot be a set, which has no order"),
        (lambda c: c.upsert(None, [np.array([2**53 + 1, 1]), np.ones(2)]), r"row 0 holds a value beyond"),
        (lambda c: c.query(np.ones((1, 2))), r"the shape \(1, 2\)"),
        (lambda c: c.upsert(["a"], [[1, 2]], pd.DataFrame([[1, 2]], columns=["x", "x"])), "two columns"),
        (lambda c: c.upsert(["a"], [[1, 2]], [{"took": np.timedelta64(5, "ns")}]), "holds a timedelta64"),
        (lambda c: c.upsert(["a"], [[1, 2]], [{"day": pd.NaT}]), "missing date"),
        (lambda c: c.upsert(["a"], [[1, 2]], [{"tags": {"x", "y"}}]), "holds a set"),
    ],
)
def test_a_refusal_names_the_cause(client, call, cause):
    c = client.create_collection("c", "l1")
    with pytest.raises(InvalidInput, match=cause):
        call(c)
    assert c.count() == 0


def test_ids_need_an_order_only_beside_rows(client):
    c, rows = client.create_collection("c", "l1"), {"b": [1], "a": [2]}
    c.upsert(rows.keys(), rows.values())
    assert c.get({"a"})["a"].object == [2]
    assert c.delete({"a", "b"}) == 2


@pytest.mark.slow
def test_the_library_imports_neither_torch_nor_pandas_nor_arrow(tmp_path):
    program = """if True:
        import sys
        from veilsearch.client import Client, Key
        with Client(sys.argv[1], Key.generate()) as client:
            client.create_collection("c", "l2").upsert(["a"], [[1, 2]], [{"n": 1}])
        print({"torch", "pandas", "pyarrow"} & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "set()\n"
