"""A table gives the clean file's result however it was saved, or a message that names the cause."""

import gzip
import json
import subprocess
import sys

import duckdb
import numpy as np
import pytest
from xlsxwriter import Workbook

from veilsearch.client.errors import InvalidInput, NotFound
from veilsearch.client.files import read_objects, read_table

CLEAN = "id,x,y\n001,1.5,-2\nZoë,1234.5,4\n003,0.25,6\n"
IDS = ["001", "Zoë", "003"]
POINTS = [[1.5, -2], [1234.5, 4], [0.25, 6]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")

SAVED_FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces": EUROPEAN.replace("1234", "1\xa0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "minus sign": CLEAN.replace("-", "−"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "detached accents": CLEAN.replace("ë", "e\u0308"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Survey\n\n" + CLEAN,
    "padded title": "Survey,,\n,,\n" + CLEAN,
    "export details": "Exported,2024\nBy,lab\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n  \n"),
    "empty columns": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", " , "),
    "letter case": CLEAN.replace("id,x,y", "ID,X,Y"),
    "two files joined": CLEAN.replace("\n003", "\nid,x,y\n003"),
    "total": CLEAN + "Total,1236.25,8\n",
}


def assert_clean(dataset):
    assert dataset.ids == IDS
    assert dataset.objects.tolist() == POINTS
    assert [name.lower() for name in dataset.columns] == ["x", "y"]


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize("name", ["data.csv", "DATA.CSV.gz"])
def test_saved_forms_read_like_the_clean_file(saved, form, name):
    assert_clean(read_objects(saved(SAVED_FORMS[form], name), metric="l1"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,2\n3,n/a\n", "line 3: column 'y' is not a number"),
        ("x,y\n1,2\n\n3,\n", "line 4: column 'y' is empty"),
        ("x,y\n1,2\n3,nan\n", "line 3: column 'y' is not"),
        ("x,y\n1,2\n3,1e999\n", "line 3: .* too large"),
        ("x,y\n" + "2,2\n" * 900 + "3,1_2\n", "line 902: column 'y' is not"),
        ("n/a,2\n3,4\n5,6\n", "line 1: column 'column1' is not"),
        ("(1.0),(2.0),3\n3,4,5\n5,6,7\n", "line 1: column 'column1' is not"),
        ("x,y\nm,kg\n1,2\n3,4\n", "line 2: column 'x' is not"),
        ("x,y\n1,2\n3\n", "line 3: 1 cell, but line 1 has 2"),
        ("x\n1,5\n2,5\n", "line 2: 2 cells, but line 1 has 1"),
        ('x,y\n1,"2\n3,4\n', "line 2: a quotation mark"),
        ("x;y\n1.234;2\n5;6\n", "line 2: column 'x' .* thousands"),
        ('x,y\n"1,234",2\n5,6\n', "line 2: column 'x' .* thousands"),
        ("x;y\n1,5;2,5\n3.5;4,5\n", "line 3: column 'x' .* decimal mark"),
        ("id,x\na,1\nb,2\nTotal,1.5\n", "line 4: the last row is labelled 'Total'"),
        ("id,x\na,1\n,2\n", "line 3: the id .* is empty"),
        ("x,x\n1,2\n", "line 1: two columns are called 'x'"),
        ("0,1,2\n5,6,7\n", "line 1: .* --header or --no-header"),
        ("2020,2021,2022\n1.5,2,3\n", "line 1: .* --header or --no-header"),
        ("id,x\na,1\nb,3\nAverage,2\n", "line 4: the last row is labelled 'Average'"),
        (CLEAN.encode("cp1252"), "line 3: .* --encoding"),
        ("x,y\n1,2\n".encode("utf-16-le"), "line 1: a NUL"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "gzip"),
        (" \n", "empty"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_faults_are_named(saved, content, message):
    with pytest.raises(InvalidInput, match=message):
        read_objects(saved(content), metric="l1")


def test_errors_and_repr_show_no_record(saved):
    with pytest.raises(InvalidInput) as raised:
        read_objects(saved("x,y\n1,secret\n"), metric="l1")
    assert "secret" not in str(raised.value)
    assert "secret" not in repr(read_objects(saved("id,text\nsecret,secret\n"), metric="edit"))


def test_a_windows_code_page_is_read_when_named(saved):
    assert_clean(read_objects(saved(CLEAN.encode("cp1252")), metric="l1", encoding="windows-1252"))


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("1.5,2.5,3.5,4.5\n5,6,7,8\n", None),
        ("1,5;2,5;3,5;4,5\n5;6;7;8\n", None),
        ("Survey\n1.5,2.5,3.5,4.5\n5,6,7,8\n", None),
        ("Survey,,,\n,,,\n1.5,2.5,3.5,4.5\n5,6,7,8\n", None),
        ("1.5e0 2.5e0  3.5 4.5\n5 6 7 8\n", None),
        ("0,1,2,3\n1.5,2.5,3.5,4.5\n5.0,6.0,7.0,8.0\n", ["0", "1", "2", "3"]),
        ("id,2020,2021,2022,2023\na,1.5,2.5,3.5,4.5\nb,5,6,7,8\n", ["2020", "2021", "2022", "2023"]),
    ],
)
def test_a_header_is_told_from_a_record(saved, content, columns):
    dataset = read_objects(saved(content), metric="l2")
    assert dataset.objects.tolist() == [[1.5, 2.5, 3.5, 4.5], [5, 6, 7, 8]]
    assert dataset.columns == columns


@pytest.mark.parametrize("title", ["", "Fruit,,\n"])
def test_a_first_row_of_text_is_never_guessed_at(saved, title):
    rows = [["red", "round", "sweet"], ["green", "long", "sour"], ["blue", "flat", "bitter"]]
    path = saved(title + "".join(",".join(row) + "\n" for row in rows))
    with pytest.raises(InvalidInput, match=f"line {2 if title else 1}: .* --header or --no-header"):
        read_objects(path, metric="hamming")
    assert read_objects(path, metric="hamming", header=False).objects == rows
    assert ("titles above line 2 left out" in read_table(path, header=False).summary) == bool(title)
    assert read_objects(path, metric="hamming", header=True).objects == rows[1:]
    assert read_objects(path, metric="hamming", columns=["red:sweet"]).objects == rows[1:]


def test_columns_asked_for_by_position_mean_no_header(saved):
    dataset = read_objects(saved("a,kitten\nb,mitten\n"), metric="edit", id_column="column1")
    assert (dataset.ids, dataset.objects) == (["a", "b"], ["kitten", "mitten"])


def test_repeating_categories_show_their_header(saved):
    part = "cap,odor\n" + "flat,none\nbell,foul\n" * 6
    table = read_table(saved(part + part))
    assert (table.names, len(table)) == (["cap", "odor"], 24)


def test_a_record_may_equal_a_header_of_numbers(saved):
    assert read_objects(saved("0,1,2\n0,1,2\n"), metric="l1", header=True).objects.tolist() == [[0, 1, 2]]


def test_whole_numbers_stay_exact_integers(saved):
    numbers = read_table(saved(f"x,y\n{2**62 + 1},2\n")).numbers(["x", "y"])
    assert numbers.dtype == np.int64
    assert numbers.tolist() == [[2**62 + 1, 2]]


def test_a_table_gives_text_numbers_and_a_summary(saved):
    table = read_table(saved('Survey\n\nzip,Age,note\n01234,30,"a, b\nc"\n99999,41,\n'))
    assert (table.names, len(table)) == (["zip", "Age", "note"], 2)
    assert table.text("zip") == ["01234", "99999"]
    assert table.text("note") == ["a, b\nc", ""]
    assert table.numbers(["age"]).tolist() == [[30], [41]]
    assert table.summary == "2 rows, 3 columns, header on line 3"


def write_book(path, sheets):
    with Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows, 1):
                sheet.write_row(number, 1, row)
    return path


def test_a_workbook_is_read_from_its_sheet_of_data(tmp_path):
    rows = [
        ["Survey"],
        [],
        ["id", "x", "y"],
        *([id_, *point] for id_, point in zip(IDS, POINTS, strict=True)),
    ]
    assert_clean(read_objects(write_book(tmp_path / "a.xlsx", {"Notes": [["Hi"]], "A": rows}), metric="l1"))
    with pytest.raises(InvalidInput, match="'A', 'B' all hold data"):
        read_table(write_book(tmp_path / "b.xlsx", {"A": rows, "B": rows}))
    with pytest.raises(InvalidInput, match="row 8: column 'x' is not"):
        read_objects(write_book(tmp_path / "c.xlsx", {"A": [*rows, ["d", "oops", 1]]}), metric="l1")


def test_json_lines_and_json_arrays(saved):
    rows = [{"id": id_, "x": x, "y": y} for id_, (x, y) in zip(IDS, POINTS, strict=True)]
    assert_clean(read_objects(saved("\n\n".join(map(json.dumps, rows)), "a.jsonl.gz"), metric="l1"))
    assert_clean(read_objects(saved(json.dumps(rows, indent=2), "a.json"), metric="l1"))
    assert read_objects(saved("[1, 2]\n[3, 4]\n", "b.jsonl"), metric="l1").objects.tolist() == [
        [1, 2],
        [3, 4],
    ]
    with pytest.raises(InvalidInput, match="line 2: this is not one whole JSON value"):
        read_table(saved('{"x": 1}\n{"x": \n', "c.jsonl"))
    with pytest.raises(InvalidInput, match="line 2: column 'v' has 1 value"):
        read_objects(saved('{"v": [1, 2]}\n{"v": [3]}\n', "d.jsonl"), metric="l1")


def write_parquet(path, sql):
    duckdb.sql(sql).write_parquet(str(path))
    return path


def test_parquet_keeps_types(tmp_path, saved):
    sql = """SELECT 7 AS id, [0.1, 2]::FLOAT[] AS v, DATE '2024-05-06' AS day,
        {'a': 1} AS "it""s", true AS ok"""
    path = write_parquet(tmp_path / "a[1].parquet", sql)
    write_parquet(tmp_path / "a1.parquet", "SELECT 1 AS other")
    for file in (path, saved(path.read_bytes(), "b.parquet.gz")):
        dataset = read_objects(file, metric="l2", metadata_columns=["day:ok"])
        assert dataset.objects.dtype == np.float32
        assert dataset.objects.tolist() == [[np.float32(0.1), 2]]
        assert dataset.ids == ["7"]
        assert dataset.metadata == [{"day": "2024-05-06", 'it"s': {"a": 1}, "ok": True}]


@pytest.mark.parametrize("bad", ["NULL", "'nan'::DOUBLE"])
@pytest.mark.parametrize("shape", ["{}", "[{}]"])
def test_parquet_gaps_are_named(tmp_path, bad, shape):
    sql = f"FROM (VALUES ({shape.format('1.5::DOUBLE')}), ({shape.format(bad)})) AS t(x)"
    with pytest.raises(InvalidInput, match=r"row 2: .*'x'"):
        read_objects(write_parquet(tmp_path / "a.parquet", sql), metric="l1")


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx", ".npy", ".fvecs", ".jsonl", ".fasta"])
def test_a_file_of_another_format_is_refused(saved, suffix):
    with pytest.raises(InvalidInput, match=f"data{suffix}"):
        read_objects(saved(CLEAN, "data" + suffix), metric="l1")


def test_folders_and_missing_files(tmp_path):
    with pytest.raises(InvalidInput, match="only folders of images or graphs"):
        read_objects(tmp_path, metric="l1")
    with pytest.raises(NotFound):
        read_table(tmp_path / "absent.csv")


def test_csv_loads_no_library_of_another_format(saved):
    script = (
        "import sys; from veilsearch.client.files import read_objects;"
        "read_objects(sys.argv[1], metric='l1');"
        "print({'duckdb', 'python_calamine', 'xlsxwriter'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, saved(CLEAN)], text=True).strip() == "set()"
