"""What is written stays text in a spreadsheet, is never half done, and reads back unchanged."""

import csv
import zipfile
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from veilsearch.client.errors import InvalidInput
from veilsearch.client.files import read_objects, write_records, write_table
from veilsearch.client.files.cells import guard, unguard

Record = namedtuple("Record", "id object metadata")
FORMATS = [".jsonl", ".parquet", ".csv", ".xlsx"]
AWKWARD = [
    "001",
    "1e5",
    "=1+1",
    "'=1",
    "-5",
    "@a",
    " a ",
    "Total",
    "[1]",
    "a;b\r\n",
    "a;=1+1",
    "a;'=1\t@b\n-c;-5",
    "<r>&</r>",
    "_x000D_",
    "",
]

texts = st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=5)
values = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
metadata = st.dictionaries(texts, values | st.lists(values, max_size=2), max_size=2)


def triples(items):
    return st.lists(items, min_size=3, max_size=3)


def vectors(items, dtype):
    return triples(items).map(lambda row: np.array(row, dtype))


OBJECTS = {
    "float64": ("l2", vectors(st.floats(allow_nan=False, allow_infinity=False), np.float64)),
    "float32": ("l2", vectors(st.floats(allow_nan=False, allow_infinity=False, width=32), np.float32)),
    "int64": ("hamming", vectors(st.integers(-(2**63), 2**63 - 1), np.int64)),
    "bits": ("jaccard", vectors(st.booleans(), bool)),
    "text": ("edit", texts),
    "sets": ("jaccard", st.sets(texts, max_size=3)),
    "sets of numbers": ("jaccard", st.sets(st.integers(0, 3), max_size=3)),
    "categories": ("jaccard", triples(texts)),
    "hamming categories": ("hamming", triples(texts)),
}


def plain(objects):
    return [obj.tolist() if isinstance(obj, np.ndarray) else obj for obj in objects]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("case", OBJECTS)
@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_an_export_reads_back_unchanged(tmp_path, suffix, case, data):
    metric, objects = OBJECTS[case]
    records = data.draw(st.lists(st.builds(Record, texts, objects, metadata), min_size=1, max_size=4))
    columns = data.draw(st.sampled_from([None, ["a", "b c", "3"], ["a", "user_id", "=c"], ["word"]]))
    write_records(tmp_path / f"out{suffix}", iter(records), columns)
    dataset = read_objects(tmp_path / f"out{suffix}", metric=metric)
    assert dataset.ids == [record.id for record in records]
    assert plain(dataset.objects) == plain(record.object for record in records)
    assert dataset.metadata == [record.metadata for record in records]
    again = read_objects(tmp_path / f"out{suffix}", metric=metric, kind=dataset.kind)
    assert plain(again.objects) == plain(dataset.objects)


@pytest.mark.parametrize("suffix", FORMATS)
def test_an_export_keeps_awkward_text_and_column_names(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    write_records(path, [Record(text, ["x", text], {}) for text in AWKWARD], ["cap.a", 'the "ring"'])
    dataset = read_objects(path, metric="jaccard")
    assert (dataset.ids, dataset.columns) == (AWKWARD, ["cap.a", 'the "ring"'])
    assert dataset.objects == [["x", text] for text in AWKWARD]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("metric", ["l1", "edit", "jaccard"])
def test_an_empty_export(tmp_path, suffix, metric):
    write_records(tmp_path / f"out{suffix}", [])
    assert len(read_objects(tmp_path / f"out{suffix}", metric=metric)) == 0


def test_parquet_keeps_float32(tmp_path):
    write_records(tmp_path / "out.parquet", [Record("a", np.float32([0.1, 2]), None)])
    assert read_objects(tmp_path / "out.parquet", metric="l2").objects.dtype == np.float32


@pytest.mark.parametrize(
    ("name", "obj", "message"),
    [
        ("out.xlsx", "A" * 40_000, "32,767 characters"),
        ("out.csv", "a\0", "NUL"),
        ("out.parquet", {1, "a"}, "differ in type"),
        ("out.jsonl", object(), "cannot be exported"),
        ("out.txt", "a", "suffix"),
    ],
    ids=lambda value: str(value)[:12] if isinstance(value, str) else "",
)
def test_a_refused_export_leaves_the_old_file(tmp_path, name, obj, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(InvalidInput, match=message):
        write_records(tmp_path / name, [Record("a", obj, {})])
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "old")]


def test_xlsx_text_stays_text(tmp_path):
    write_table(tmp_path / "out.xlsx", ["=name", "n"], ([text, np.float32(1.5)] for text in AWKWARD))
    sheet = CalamineWorkbook.from_path(tmp_path / "out.xlsx").get_sheet_by_index(0, load_merged_cells=False)
    rows = sheet.to_python()
    assert rows == [["=name", "n"], *([text, 1.5] for text in AWKWARD)]
    with zipfile.ZipFile(tmp_path / "out.xlsx") as book:
        assert b"<f>" not in book.read("xl/worksheets/sheet1.xml")


def test_csv_guards_formulas_and_nothing_else(tmp_path):
    row = ["=1+1", " @a", "-1+2", "\tx", "-5", -5, "001", None, {"a": [1]}]
    write_table(tmp_path / "out.csv", list("abcdefghi"), [row])
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file))[1] == [
            "'=1+1",
            "' @a",
            "'-1+2",
            "'\tx",
            "-5",
            "-5",
            "001",
            "",
            '{"a":[1]}',
        ]
    assert (tmp_path / "out.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("text", ["a;=1+1", "a;=1+1;b", "a\t@b\t", "a\n+b;", 'a;"-b";', "a,=1", "a; =1"])
def test_no_separator_uncovers_a_formula(tmp_path, separator, text):
    write_table(tmp_path / "hits.csv", ["n", text], [[1, text], [text, {"key": text}]])
    write_records(tmp_path / "export.csv", [Record(text, text, {text: text})])
    for name in ("hits.csv", "export.csv"):
        with (tmp_path / name).open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))] == []
    assert (tmp_path / "hits.csv").read_text().splitlines()[0].split(",")[1].startswith('"')


@settings(max_examples=300, derandomize=True)
@given(st.text("';\t\n \"=-5a", max_size=8))
def test_the_guard_comes_off_exactly(text):
    assert unguard(guard(text)) == text


def test_a_folder_that_is_missing_is_named(tmp_path):
    with pytest.raises(InvalidInput, match=r"absent.*cannot be written"):
        write_table(tmp_path / "absent" / "out.csv", ["a"], [])


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs" / "files.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(manual.partition("```python")[2].partition("```")[0], names)
    assert names["queries"].ids == ["001", "002"]
