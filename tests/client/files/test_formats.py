"""Files as NumPy, pandas, Arrow, databases and spreadsheets write them."""

import json
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from xlsxwriter import Workbook

from veilsearch.client.errors import InvalidInput
from veilsearch.client.files import read_baskets, read_objects

VECTOR = [0.1, -0.25, 3.0]
HALVES = np.float16([[0.5, 2], [3, 4]])


@pytest.mark.parametrize(
    "cell",
    [
        "[ 0.1  -0.25  3.  ]",
        "[ 1.0e-01 -2.5e-01\n  3.0e+00]",
        "[0.1,-0.25,3]",
        "{0.1,-0.25,3}",
        "(0.1, -0.25, 3)",
        "array([ 0.1 , -0.25,  3.  ], dtype=float32)",
        "tensor([ 0.1000, -0.2500,  3.0000])",
        "[np.float32(0.1), np.float32(-0.25), np.float32(3.0)]",
    ],
)
def test_an_embedding_as_it_is_printed(saved, cell):
    for content in (f'id,v\na,"{cell}"\n', f'embedding\n"{cell}"\n', f'"{cell}"\n'):
        assert read_objects(saved(content), metric="l2").objects.tolist() == [VECTOR]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (np.arange(2000.0), "middle left out"),
        (np.array([1, np.nan]), "finite numbers.*--skip-incomplete"),
        ("[0,1 0,2]", "text in 'v'"),
        ("(1,234)", "text in 'v'"),
    ],
    ids=["shortened", "nan", "decimal commas", "accountant's minus"],
)
def test_a_printed_embedding_in_doubt(saved, cell, message):
    with pytest.raises(InvalidInput, match=f"line 2: .*{message}"):
        read_objects(saved(f'id,v\na,"{cell}"\n'), metric="l2")


@pytest.mark.parametrize("counts", ["", "7 2\n"])
def test_labels_and_numbers_between_spaces(saved, counts):
    labels = ["id", ",", '"', "1990", "nan", "\x85", "total"]
    content = counts + "".join(f"{label} {n} -0.5 \n" for n, label in enumerate(labels))
    dataset = read_objects(saved(content + " \t\n", "glove.txt"), metric="cosine")
    assert (dataset.ids, dataset.objects.tolist()) == (labels, [[n, -0.5] for n in range(7)])


def test_labelled_numbers_in_doubt(saved):
    with pytest.raises(InvalidInput, match=r"line 2: .* 2 numbers"):
        read_objects(saved("a 1 2\nb 1 2 3\n", "v.txt"), metric="l2")
    with pytest.raises(InvalidInput, match=r"line 1: .* another size"):
        read_objects(saved("3 2\na 1 2\nb 3 4\n", "v.vec"), metric="l2")
    with pytest.raises(InvalidInput, match="line 1: column 'column1' is not a number"):
        read_objects(saved("nan 1 2\n3 4 5\n", "v.txt"), metric="l2")
    dataset = read_objects(saved("word x y\na 1 2\nb 3 4\n", "v.txt"), metric="l2", id_column="word")
    assert (dataset.ids, dataset.objects.tolist()) == (["a", "b"], [[1, 2], [3, 4]])


def test_fasta_under_another_suffix(saved):
    for comment in ("; from the lab\n", "# from the lab\n\n"):
        dataset = read_objects(saved(comment + ">p1\nMKV\nLAA\n", "p.txt"), metric="edit")
        assert (dataset.ids, dataset.objects) == (["p1"], ["MKVLAA"])
    for name in ("p.txt", "p.csv"):
        path = saved("Proteins\n>p1\nMKV\n", name)
        with pytest.raises(InvalidInput, match=r"line 2: .* FASTA .* --no-header"):
            read_objects(path, metric="edit")
        assert read_objects(path, metric="edit", header=False).objects == ["Proteins", ">p1", "MKV"]


def test_sheets_and_charts(tmp_path):
    with Workbook(path := tmp_path / "a.xlsx") as book:
        chart = book.add_chart({"type": "bar"})
        chart.add_series({"values": "=May!$A$2:$B$2"})
        book.add_chartsheet("Chart").set_chart(chart)
        for number, name in enumerate(["May", "June"]):
            sheet = book.add_worksheet(name)
            sheet.write_row(0, 0, ["x", "y"])
            sheet.write_row(1, 0, [number, 5])
    with pytest.raises(InvalidInput, match=r"sheets 'May', 'June' all .* --sheet-name"):
        read_objects(path, metric="l1")
    with pytest.raises(InvalidInput, match=r"no sheet 'Chart'\. The sheets are 'May', 'June'"):
        read_objects(path, metric="l1", sheet_name="Chart")
    dataset = read_objects(path, metric="l1", sheet_name="june")
    assert dataset.objects.tolist() == [[1, 5]]
    assert "sheet 'June'" in dataset.summary


def test_a_sheets_errors_and_dates(tmp_path):
    with Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["id", "x", "ratio", "found", "at"])
        sheet.write_row(1, 0, ["a", 1])
        sheet.write_formula(1, 2, "=1/0", None, "#DIV/0!")
        sheet.write_formula(1, 3, "=NA()", None, "#N/A")
        sheet.write_datetime(1, 4, datetime(2024, 5, 6, 7, 8), book.add_format({"num_format": "d.m.yy h:mm"}))
    for flags in ({"columns": ["ratio"]}, {"columns": ["x"], "metadata_columns": ["ratio"]}):
        with pytest.raises(InvalidInput, match="row 2: column 'ratio' holds the spreadsheet error #DIV/0!"):
            read_objects(path, metric="l1", **flags)
    with pytest.raises(InvalidInput, match=r"row 2: .* spreadsheet error"):
        read_baskets(path)
    dataset = read_objects(path, metric="l1", columns=["x"], metadata_columns=["found", "at"])
    assert dataset.metadata == [{"at": "2024-05-06T07:08:00"}]


def test_a_workbook_with_a_password():
    with pytest.raises(InvalidInput, match="has a password"):
        read_objects(Path(__file__).with_name("locked.xlsx"), metric="l1")


@pytest.mark.parametrize(
    "suffix", ["csv", "txt", "json", "xlsx", "parquet", "feather", "npy", "npz", "fvecs", "fasta", "npy.gz"]
)
def test_an_empty_file(saved, suffix):
    with pytest.raises(InvalidInput, match="the file is empty"):
        read_objects(saved(b"", f"a.{suffix}"), metric="l1")


def test_nan_in_json(saved):
    rows = [{"id": ", NaN", "x": 1}, {"id": "b", "x": float("nan")}]
    with pytest.raises(InvalidInput, match="line 2: NaN is not a value in JSON"):
        read_objects(saved("\n".join(map(json.dumps, rows)), "a.jsonl"), metric="l1")
    with pytest.raises(InvalidInput, match="line 8: NaN is not a value in JSON"):
        read_objects(saved(json.dumps(rows, indent=1), "a.json"), metric="l1")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize("columns", [["x", "y"], ["v"]])
def test_incomplete_rows_are_refused_or_skipped_and_counted(tmp_path, saved, suffix, columns):
    frame = pd.DataFrame({"x": [1, None, 3, 5], "y": [2, 2, None, 6], "v": [[1, 2], None, None, [5, 6]]})
    frame["n"], path = range(4), tmp_path / f"a.{suffix}"
    {
        "csv": lambda: frame.to_csv(path, index=False),
        "parquet": lambda: frame.to_parquet(path),
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
    }[suffix]()
    flags = {"metric": "l1", "columns": columns, "ids_file": saved("a\nb\nc\nd\n", "ids.txt")}
    with pytest.raises(InvalidInput, match=r"is empty.*--skip-incomplete"):
        read_objects(path, **flags)
    dataset = read_objects(path, **flags, metadata_columns=["n"], skip_incomplete=True)
    assert (dataset.ids, dataset.objects.tolist()) == (["a", "d"], [[1, 2], [5, 6]])
    assert dataset.metadata == [{"n": 0}, {"n": 3}]
    assert "2 incomplete rows left out" in dataset.summary


def test_only_missing_measurements_are_skipped(saved):
    assert len(read_objects(saved("x,y\n1,NA\n2,?\n3,4\n"), metric="l1", skip_incomplete=True)) == 1
    assert read_objects(saved("id,word\na,NA\nb,\n"), metric="edit", skip_incomplete=True).objects == ["NA"]
    with pytest.raises(InvalidInput, match="line 4: column 'y' is not a number"):
        read_objects(saved("x,y\n1,\n2,3\n3,4kg\n"), metric="l1", skip_incomplete=True)


@pytest.mark.parametrize("cell", ["", "NA", "about 0"])
def test_a_bad_cell_does_not_turn_fingerprints_into_categories(saved, cell):
    path = saved(f"a,b,c\n0,1,1\n1,{cell},0\n1,0,1\n")
    with pytest.raises(InvalidInput, match="line 3: column 'b' is neither 0 nor 1"):
        read_objects(path, metric="jaccard", columns=["a:c"])
    assert read_objects(path, metric="jaccard", kind="categories").objects[1] == ["1", cell, "0"]


def test_incomplete_fingerprints_are_skipped(saved):
    dataset = read_objects(saved("a,b,c\n0,1,1\n1,,0\n"), metric="jaccard", skip_incomplete=True)
    assert dataset.objects.tolist() == [[0, 1, 1]]


def test_a_point_beside_decimal_commas_may_mark_thousands(saved):
    with pytest.raises(InvalidInput, match=r"line 2: column 'n' .* thousands"):
        read_objects(saved("x\tn\n1,5\t1.200\n2\t7\n", "a.tsv"), metric="l1", metadata_columns=["n"])


def test_a_damaged_json_array_is_not_blamed_on_its_first_line(saved):
    with pytest.raises(InvalidInput, match=r"not one whole JSON array .*trailing comma"):
        read_objects(saved('[\n{"x": 1},\n]\n', "a.json"), metric="l1")


def test_metadata_that_is_mostly_numbers(saved):
    path = saved("x,age,country,ok\n1,40,NA,true\n2,<5,SE,NA\n3,9,DE,false\n")
    flags = {"metric": "l1", "metadata_columns": ["age:ok"]}
    with pytest.raises(InvalidInput, match=r"line 3: column 'age' is not a number.*--text-columns"):
        read_objects(path, **flags)
    assert read_objects(path, **flags, text_columns=["Age"]).metadata[:2] == [
        {"age": "40", "country": "NA", "ok": True},
        {"age": "<5", "country": "SE"},
    ]


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_float16_and_dates(tmp_path, suffix):
    moments = [datetime(2024, 5, 6, 7, 8, 9, 500_000), None]
    frame = pd.DataFrame({"x": HALVES[:, 0], "y": HALVES[:, 1], "v": list(HALVES), "at": moments})
    frame["zoned"] = datetime(2024, 5, 6, 2, tzinfo=timezone(timedelta(hours=2)))
    frame["nested"], frame["day"] = [{"at": moments[0]}] * 2, date(2024, 5, 6)
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"a.{suffix}")
    for columns in (["x", "y"], ["v"]):
        dataset = read_objects(path, metric="l2", columns=columns, metadata_columns=["at:day"])
        assert np.array_equal(dataset.objects, HALVES)
    at, zoned = moments[0].isoformat(), datetime(2024, 5, 6, tzinfo=UTC).isoformat()
    assert dataset.metadata[0] == {"at": at, "zoned": zoned, "nested": {"at": at}, "day": "2024-05-06"}
    assert "at" not in dataset.metadata[1]


def test_a_folder_of_parquet_files(tmp_path):
    table = pa.table({"id": ["a", "b"], "v": [[1.0, 2.0], [3.0, 4.5]], "zip": ["02134", "90210"]})
    pq.write_to_dataset(table, folder := tmp_path / "run=3" / "parts", partition_cols=["zip"])
    (folder / "_SUCCESS").touch()
    dataset = read_objects(folder, metric="l2", metadata_columns=["zip"])
    assert (dataset.ids, dataset.objects.tolist()) == (["a", "b"], [[1, 2], [3, 4.5]])
    assert dataset.metadata == [{"zip": "02134"}, {"zip": "90210"}]
    pq.write_table(table.drop_columns("id"), folder / "zz.parquet")
    with pytest.raises(InvalidInput, match=r"zz\.parquet: .* differ in 'id'"):
        read_objects(folder, metric="l2")
    (folder / "_delta_log").mkdir()
    with pytest.raises(InvalidInput, match="deleted rows"):
        read_objects(folder, metric="l2")


def test_npz(tmp_path):
    np.savez(path := tmp_path / "a.npz", HALVES)
    assert np.array_equal(read_objects(path, metric="l2").objects, HALVES)
    np.savez_compressed(path, id=["001", "b"], train=HALVES, label=[7, 8], test=HALVES[:1])
    with pytest.raises(InvalidInput, match=r"differ in length.*--columns"):
        read_objects(path, metric="l2")
    dataset = read_objects(path, metric="l2", columns=["train"], metadata_columns=["label"])
    assert (dataset.ids, dataset.metadata) == (["001", "b"], [{"label": 7}, {"label": 8}])
    assert (dataset.objects.dtype, dataset.objects.tolist()) == (np.float16, HALVES.tolist())
    np.savez(path, np.array([{}], object))
    with pytest.raises(InvalidInput, match="numbers and strings"):
        read_objects(path, metric="l2")
    scipy.sparse.save_npz(path, scipy.sparse.eye_array(2).tocsr())
    with pytest.raises(InvalidInput, match="sparse"):
        read_objects(path, metric="l2")


def test_hashes(tmp_path, saved):
    pq.write_table(pa.table({"blob": [b"\xff\0", b"12"], "n": [1234, 5678]}), path := tmp_path / "a.parquet")
    assert read_objects(path, metric="bits", columns=["blob"]).objects == ["ff00", "3132"]
    with pytest.raises(InvalidInput, match="'n' holds numbers"):
        read_objects(path, metric="bits", columns=["n"])
    assert read_objects(saved("a,b\n255,0\n"), metric="bits").objects.tolist() == [[255, 0]]
    with pytest.raises(InvalidInput, match="a header or a hash"):
        read_objects(saved("ff00\n0101\n"), metric="bits")
    assert read_objects(saved("ff00\n0101\n", "a.txt"), metric="bits").objects == ["ff00", "0101"]
