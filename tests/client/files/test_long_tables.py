"""A table that is read in parts gives the records, or the refusal, that it gives when it is read whole."""

import csv
import gzip
import io
import json
import random
import tracemalloc
from pathlib import Path

import duckdb
import numpy as np
import pytest
from typer.testing import CliRunner

from veilsearch.cli.main import app
from veilsearch.client import Client, InvalidInput, Unavailable
from veilsearch.client.files import chunks, columnar, read_objects, source

USUAL = {
    "whole": lambda draw: draw.randrange(100),
    "fraction": lambda draw: draw.randrange(1000) / 8,
    "comma": lambda draw: f"{draw.randrange(9)},{draw.randrange(9)}",
    "thousands": lambda draw: f"1,{draw.randrange(100, 999)}",
    "bit": lambda draw: draw.randrange(2),
    "flag": lambda draw: draw.random() < 0.5,
    "word": lambda draw: draw.choice(["ab", "cd", "é\nf", " gh"]),
    "hash": lambda draw: f"{draw.randrange(256):08b}",
    "list": lambda draw: [draw.randrange(2) for _ in range(3)],
    "object": lambda draw: {"k": draw.randrange(3)},
    "nothing": lambda draw: None,
}
ODD = [
    None,
    "NA",
    "007",
    "<5",
    0.5,
    "2,5",
    2**60,
    "1_2",
    "1e999",
    True,
    [1],
    [0.5, 1, 2],
    "{}",
    "#N/A",
    "Total",
]
SHAPES = {  # the kinds of column that make sense under a metric, and how many
    "l2": [("whole", 2), ("fraction", 3), ("comma", 2), ("thousands", 1), ("list", 1)],
    "hamming": [("whole", 2), ("word", 3), ("hash", 1), ("list", 1)],
    "jaccard": [("bit", 4), ("word", 3), ("hash", 1), ("list", 1), ("flag", 3)],
    "edit": [("word", 1)],
    "bits": [("hash", 1), ("whole", 2)],
    "emd": [("list", 2)],
}


@pytest.fixture
def tiny_parts(monkeypatch):
    monkeypatch.setattr(chunks, "PART_BYTES", 900)
    monkeypatch.setattr(source, "BLOCK_BYTES", 7)
    monkeypatch.setattr(columnar, "_FIRST_ROWS", 2)


def outcome(path, **flags):
    try:
        data = read_objects(path, **flags)
    except InvalidInput as error:
        return str(error)
    objects = [
        (o.dtype, o.tolist()) if isinstance(o, np.ndarray) else repr(o) if type(o) is tuple else o
        for o in data.objects
    ]
    ids, metadata = list(data.ids or ()), json.dumps(list(data.metadata or ()))
    return objects, ids, metadata, data.kind, data.summary, data.columns, data.ignored


def random_table(draw, folder):
    metric = draw.choice(list(SHAPES))
    kind, width = draw.choice(SHAPES[metric])
    names = ["points", "weights"] if metric == "emd" else [f"x{n}" for n in range(width)]
    kinds = dict.fromkeys(names, kind) | {"m": draw.choice(list(USUAL))}
    kinds |= {"metadata": "object"} if draw.random() < 0.3 else {}
    rows = [{"id": f"r{n}"} | {name: USUAL[kind](draw) for name, kind in kinds.items()} for n in range(17)]
    for _ in range(draw.randrange(3)):
        draw.choice(rows)[draw.choice(list(rows[0]))] = draw.choice(ODD)
    if draw.random() < 0.1:
        sums = {name: sum(r[name] for r in rows if type(r[name]) is int) for name in kinds}
        rows.append({"id": "Total"} | sums)

    path = folder / draw.choice(["t.csv", "t.csv.gz", "t.jsonl", "t.parquet"])
    if ".csv" in path.name:
        writer = csv.writer(text := io.StringIO(), delimiter=draw.choice(",;"))
        writer.writerow(rows[0])
        writer.writerows([json.dumps(c) if type(c) is dict else c for c in row.values()] for row in rows)
        data = text.getvalue().encode(draw.choice(["utf-8", "utf-16"]))
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    else:
        filled = ({name: cell for name, cell in row.items() if cell is not None} for row in rows)
        (folder / "t.jsonl").write_text("\n".join(map(json.dumps, filled)))
        if path.suffix == ".parquet":
            duckdb.read_json(str(folder / "t.jsonl")).write_parquet(str(path))
    flags = {"skip_incomplete": draw.random() < 0.4, "text_columns": ["m"] if draw.random() < 0.2 else None}
    return path, {"metric": metric, "metadata_columns": ["m"], **flags}


def test_random_tables(tmp_path, tiny_parts):
    draw, refused = random.Random(0), []
    for _ in range(100):
        path, flags = random_table(draw, tmp_path)
        whole = outcome(path, **flags)
        assert outcome(path, scratch=tmp_path, **flags) == whole
        refused.append(isinstance(whole, str))
    assert 20 < sum(refused) < 80


@pytest.mark.parametrize("ending", [b"\n", b"\r", b"\r\n"])
@pytest.mark.parametrize(
    ("name", "last", "message"),
    [
        ("t.csv", b"\xe9,1", "line 42: this is not utf-8"),
        ("t.csv", b"\0,1", "line 42: a NUL"),
        ("t.csv", b'"1,1', "line 42: a quotation mark"),
        ("t.csv", b"1", "line 42: 1 cell"),
        ("t.jsonl", b"[1, NaN]", "line 42: NaN is not"),
        ("t.jsonl", b"[1, 2", "line 42: this is not one whole JSON value"),
    ],
)
def test_damage_at_the_end_is_placed(saved, tmp_path, tiny_parts, name, last, message, ending):
    first, row = (b"x,y", b"5,2") if name == "t.csv" else (b"[1,2]", b"[3,4]")
    path = saved(ending.join([first, *[row] * 40, last]), name)
    assert message in outcome(path, metric="l2", scratch=tmp_path) == outcome(path, metric="l2")


def test_a_folder_whose_files_differ_in_type(tmp_path, tiny_parts):
    for folder, kind, rows in (("site=1", "INT", 30), ("site=2", "FLOAT", 0), ("site=x", "DOUBLE", 9)):
        (tmp_path / "t" / folder).mkdir(parents=True)
        table = duckdb.sql(f"SELECT (range * 7)::{kind} AS x, 5 AS file_row_number FROM range({rows})")
        table.write_parquet(str(tmp_path / "t" / folder / "0.parquet"))
    flags = {"metric": "l2", "metadata_columns": ["site"], "text_columns": ["site"]}
    whole = outcome(tmp_path / "t", **flags)
    assert len(whole[0]) == 39
    assert outcome(tmp_path / "t", scratch=tmp_path, **flags) == whole


def test_memory_does_not_hold_the_table(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "PART_BYTES", 1 << 16)
    monkeypatch.setattr(source, "BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(source, "HEAD_CHARACTERS", 1 << 16)
    path = saved("id,x,note\n" + "".join(f"r{n},{n % 7},{'word ' * 800}\n" for n in range(2000)))
    tracemalloc.start()
    try:
        data = read_objects(path, metric="l2", metadata_columns=["note"], scratch=tmp_path)
        assert sum(len(fields["note"]) for fields in data.metadata) == 2000 * 3999
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_what_waits_on_disk_is_sealed_and_nameless(saved, tmp_path, tiny_parts):
    path = saved("id,x\n" + "".join(f"secret{n},1\n" for n in range(50)))
    data = read_objects(path, metric="l2", scratch=tmp_path / "scratch")
    file = data.ids.file._file
    file.seek(0)
    assert len(sealed := file.read()) > 500
    assert b"secret" not in sealed
    assert not list((tmp_path / "scratch").iterdir())
    with pytest.raises(Unavailable, match="VEILSEARCH_STATE_DIR"):
        read_objects(path, metric="l2", scratch=path)


def test_add_stores_a_long_table_whole_or_not_at_all(saved, tmp_path, key, monkeypatch):
    def add(last):
        path = saved("id,x,y,zip\n" + "".join(f"r{n},{n % 9},{n},90210\n" for n in range(2500)) + last)
        words = ["add", "c", str(path), "--metric", "l2", "--scheme", "brute", "--metadata-columns", "zip"]
        given = {"VEILSEARCH_AT": str(vault), "VEILSEARCH_KEY": key.dumps()}
        return CliRunner().invoke(app, words, env=given, catch_exceptions=False).stdout

    monkeypatch.setattr(chunks, "PART_BYTES", 1 << 16)
    vault = Path(tmp_path, "vault")
    for last, message in (("z,1,oops,1", "line 2502"), ("r0,1,1,1", "'r0' is in")):
        with pytest.raises(InvalidInput, match=message):
            add(last)
        with Client(vault, key) as client:
            assert client.collections() == []
    assert "holds 2,501" in add("z,0.1,1,02134")
    with Client(vault, key) as client:
        first, last = client.collection("c").get(["r1", "z"]).values()
    assert (first.object.tolist(), first.metadata, last.object.tolist()) == (
        [1, 1],
        {"zip": "90210"},
        [0.1, 1],
    )
