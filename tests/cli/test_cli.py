"""The command line, as a user runs it."""

import csv
import gc
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from veilsearch.cli.main import app, main
from veilsearch.client import (
    AlreadyExists,
    Client,
    IntegrityError,
    InvalidInput,
    Key,
    NotFound,
    PermissionDenied,
)

VEILSEARCH = Path(sys.executable).with_name("veilsearch")
TABLE = "id,x,y,site\n001,0,0,north\n002,1.5,0,=1+1\n003,5,5,\x1b[31mred\n"


def run(*words):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def lines(output):
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(autouse=True)
def stored(services, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VEILSEARCH_AT", services.location)
    monkeypatch.setenv("VEILSEARCH_KEY", "owner.key")
    Path("points.csv").write_text(TABLE)
    run("keygen", "owner.key")
    assert "stored 3 records" in run("add", "c", "points.csv", "--metric", "l1", "--metadata-columns", "site")


def test_a_query_file_is_matched_by_column_name():
    Path("q.csv").write_text("Y,X\n0,1\n5,4\n")
    first, second = lines(run("query", "c", "--file", "q.csv", "-k", "1", "--json"))
    assert first["hits"] == [{"id": "002", "distance": 0.5, "metadata": {"site": "=1+1"}}]
    assert (list(first), first["exact"], second["query"]) == (["query", "hits", "exact", "cost"], True, 1)
    assert list(first["cost"]) == ["rounds", "bytes_sent", "bytes_received", "seconds"]


def test_queries_by_id_vector_filter_and_radius():
    def found(*words):
        return [hit["id"] for hit in lines(run("query", "c", "--json", *words))[0]["hits"]]

    assert found("--id", "001") == ["002", "003"]
    assert found("--vector", "5,5", "--where", '{"site": "north"}') == ["001"]
    assert found("--vector", "0,0", "--radius", "2", "--nodes-per-round", "1") == ["001", "002"]


def test_stored_text_stays_text_on_a_terminal_and_in_a_spreadsheet():
    assert r"\x1b[31mred" in run("query", "c", "--id", "001")
    assert "\x1b" not in run("get", "c", "003") + run("get", "c", "003", "--json")
    run("query", "c", "--id", "001", "-k", "1", "--out", "hits.csv")
    assert list(csv.reader(Path("hits.csv").read_text().splitlines()))[1] == [
        "001",
        "1",
        "002",
        "1.5",
        "'=1+1",
    ]


def test_arrays_get_counted_ids_and_metadata_by_row():
    np.save("rows.npy", np.eye(3, dtype=np.float32))
    Path("labels.csv").write_text("label\na\nb\nc\n")
    assert "ids 0 to 2" in run("add", "v", "rows.npy", "--metric", "cosine", "--metadata-file", "labels.csv")
    assert "ids 3 to 5" in run("add", "v", "rows.npy")
    assert lines(run("get", "v", "1", "--json")) == [
        {"id": "1", "object": [0, 1, 0], "metadata": {"label": "b"}}
    ]


def test_nothing_is_lost_without_being_asked():
    Path("more.csv").write_text("id,x,y,site\n004,1,1,north\n")
    with pytest.raises(InvalidInput, match="'site' would not be stored"):
        run("add", "c", "more.csv")
    assert "holds 4" in run("add", "c", "more.csv", "--columns", "x,y")
    with pytest.raises(InvalidInput, match="overwrite the queries"):
        run("query", "c", "--file", "more.csv", "--out", "./more.csv")


def test_a_missing_store_is_named_and_not_made():
    for words in (["list"], ["get", "c", "001"]):
        with pytest.raises(NotFound, match=r"no store at \./typo"):
            run(*words, "--at", "./typo")
    assert not Path("typo").exists()


def test_a_vanished_store_is_no_slip_of_the_hand(monkeypatch):
    monkeypatch.setenv("VEILSEARCH_AT", "./vault")
    add = ["add", "c", "points.csv", "--metric", "l1", "--columns", "x,y"]
    run(*add)
    shutil.rmtree("vault")
    with pytest.raises(IntegrityError):
        run("list")
    run("accept", "--all")
    assert "holds 3" in run(*add)


def test_a_wrong_flag_is_not_blamed_on_the_file():
    Path("words.csv").write_text("kitten\nmitten\n")
    with pytest.raises(InvalidInput, match="no metric 'levenshtein'"):
        run("add", "w", "words.csv", "--metric", "levenshtein")
    assert "holds 2" in run("add", "w", "words.csv", "--metric", "edit", "--no-header")
    with pytest.raises(AlreadyExists, match="scheme='ehi'"):
        run("add", "w", "words.csv", "--scheme", "brute", "--no-header")
    Path("graphs").mkdir()
    Path("graphs/G_graph_indicator.txt").write_text("1\n")
    with pytest.raises(InvalidInput, match="give --metric"):
        run("add", "g", "graphs")


def test_a_terminal_that_lacks_a_character():
    Path("more.csv").write_text("id,x,y\nZoë,9,9\n", encoding="utf-8")
    run("add", "c", "more.csv")
    command, ascii_only = [VEILSEARCH, "query", "c", "--id", "003"], {"PYTHONIOENCODING": "ascii"}
    assert rb"Zo\xeb" in subprocess.check_output(command, env=os.environ | ascii_only)


def test_a_refused_file_leaves_no_collection():
    np.save("rows.npy", np.array([[1.0], [np.nan]]))
    with pytest.raises(InvalidInput, match="NaN"):
        run("add", "v", "rows.npy", "--metric", "l2")
    assert [each["name"] for each in lines(run("list", "--json"))] == ["c"]
    with pytest.raises(AlreadyExists, match="metric='l1'"):
        run("add", "c", "rows.npy", "--metric", "l2")


@pytest.mark.parametrize("file", ["out.jsonl", "out.csv", "out.parquet", "out.xlsx"])
def test_add_reads_back_an_export(file):
    run("export", "c", file)
    run("add", "copy", file, "--metric", "l1", "--scheme", "brute")
    assert lines(run("get", "copy", "--where", "{}", "--json")) == lines(
        run("get", "c", "--where", "{}", "--json")
    )


def test_upkeep():
    assert "which pages are touched" in run("info", "c")
    assert "is warm" in run("warm", "c")
    assert run("delete", "c", "001", "absent") == "deleted 1 record\n"
    run("compact", "c")
    run("accept", "--all")
    assert "sound: 2 records" in run("verify", "c")
    run("drop", "c")
    assert run("list", "--json") == ""


def test_a_shared_key_reads_a_payload_and_cannot_write(services):
    with Client(services.location, Key.load("owner.key")) as client:
        client.collection("c").upsert(["001"], [[0, 0]], payloads=[b"scan"])
    run("share", "c", "reader.key")
    run("get", "c", "001", "--save-payload", "scan.bin", "--key", "reader.key")
    assert Path("scan.bin").read_bytes() == b"scan"
    with pytest.raises(PermissionDenied, match="reader key"):
        run("delete", "c", "001", "--key", "reader.key")


def test_an_id_cannot_steer_where_its_payload_is_exported(services):
    payloads = {"../escape": b"one", ".._escape": b"two", "": b""}
    with Client(services.location, Key.load("owner.key")) as client:
        client.collection("c").upsert(list(payloads), np.ones((3, 2)), payloads=list(payloads.values()))
    run("export", "c", "out.jsonl", "--payloads", "files")
    index = list(csv.DictReader(Path("files/index.csv").read_text().splitlines()))
    assert {row["id"]: Path("files", row["file"]).read_bytes() for row in index} == payloads
    assert len(list(Path("files").iterdir())) == 4


def test_a_locked_key(monkeypatch):
    monkeypatch.setenv("VEILSEARCH_PASSPHRASE", "correct horse")
    run("keygen", "locked.key", "--passphrase")
    assert run("list", "--json", "--key", "locked.key") == ""
    monkeypatch.delenv("VEILSEARCH_PASSPHRASE")
    with pytest.raises(PermissionDenied, match="VEILSEARCH_PASSPHRASE"):
        run("list", "--key", "locked.key")


def test_an_error_is_one_line_on_stderr():
    done = subprocess.run([VEILSEARCH, "info", "absent"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith("error: this key has no collection 'absent'")


def test_help_imports_nothing_heavy():
    code = "import sys, veilsearch.cli.main; print(*{'numpy', 'grpc', 'rich', 'duckdb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_opening_a_client_does_not_import_scipy():
    code = "import sys; from veilsearch.client import Client; print('scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.slow
def test_demo():
    output = subprocess.check_output([VEILSEARCH, "demo", "--records", "2000"], text=True)
    assert "equal those of a scan" in output
    assert "appear 0 times" in output


def test_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run("--version") == f"veilsearch {project['version']}\n"


def test_the_key_may_be_given_as_its_text(monkeypatch):
    key = Key.load("owner.key")
    monkeypatch.setenv("VEILSEARCH_KEY", Path("owner.key").read_text())
    assert lines(run("list", "--json"))[0]["count"] == 3
    with pytest.raises(PermissionDenied, match=r"^the key is locked; set VEILSEARCH_PASSPHRASE$"):
        run("list", "--key", key.dumps("horse"))
    monkeypatch.setenv("VEILSEARCH_PASSPHRASE", "horse")
    assert lines(run("list", "--json", "--key", key.dumps("horse")))[0]["count"] == 3


@pytest.mark.parametrize(
    "line",
    [
        "KEY",
        "--KEY",
        "list KEY",
        "info KEY",
        "keygen KEY",
        "add c KEY",
        "list --at KEY",
        "list --ca-file KEY",
        "list --timeout-s KEY",
        "list --key CUT",
        "list --key TOKEN",
        "list --at TOKEN",
        "info TOKEN",
        "study TOKEN",
        "query c -k TOKEN",
        "query c --id 001 --option hunter2",
        "keygen new.key --passphrase hunter2",
        "list --passphrase=hunter2",
        "info PASSPHRASE",
        "list --at postgresql://ann:hunter2@127.0.0.1/db",
        "add c postgresql://ann:hunter2@127.0.0.1/db",
        "add c https://127.0.0.1/a.csv?password=hunter2",
        "list --timeout-s postgresql://ann:hunter2@127.0.0.1/db",
    ],
)
def test_no_error_repeats_a_secret(line, monkeypatch, capsys):
    text = Path("owner.key").read_text().strip()
    master = json.loads(text)["secrets"]["master"]
    given = {"KEY": text, "--KEY": f"--{text}", "CUT": text[:-9], "TOKEN": "vsw_" + "hunter2" * 6}
    given["PASSPHRASE"] = "my hunter2"
    monkeypatch.setenv("VEILSEARCH_PASSPHRASE", given["PASSPHRASE"])
    monkeypatch.setattr(sys, "argv", ["veilsearch", *(given.get(word, word) for word in line.split())])
    monkeypatch.setattr(gc, "set_threshold", lambda threshold: None)
    with pytest.raises(SystemExit) as stopped:
        main()
    printed = "".join(capsys.readouterr())
    assert stopped.value.code in (1, 2)
    assert "rror: " in printed
    assert "hunter2" not in printed
    assert master[:20] not in printed


@pytest.mark.parametrize("metric", ["edit", "hamming"])
@pytest.mark.parametrize("file", ["towns.csv", "towns.jsonl"])
def test_decomposed_text_is_found_by_the_same_bytes(file, metric):
    town, key = "Malmo\u0308", "La\u0308n"
    Path("towns.csv").write_text(f"id,text,{key}\n{town},{town},{town}\nb,Lunde\u0308,Lund\n", "utf-8")
    rows = [{"id": town, "text": town, key: town}, {"id": "b", "text": "Lunde\u0308", key: "Lund"}]
    Path("towns.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("add", "t", file, "--metric", metric, "--metadata-columns", key)
    assert lines(run("query", "t", "--text", town, "--json"))[0]["hits"][0]["distance"] == 0
    assert lines(run("query", "t", "--id", town, "--json"))[0]["hits"][0]["id"] == "b"
    [record] = lines(run("get", "t", town, "--json"))
    for condition in (town, {"$in": [town]}, {"$contains": town[2:]}):
        assert lines(run("get", "t", "--json", "--where", json.dumps({key: condition}))) == [record]
    assert run("delete", "t", "--where", json.dumps({key: {"$ne": town}})) == "deleted 1 record\n"
    assert run("delete", "t", town) == "deleted 1 record\n"


def test_under_oblivious_add_takes_the_rounds_of_a_query(monkeypatch):
    from veilsearch.client.transport.remote import RemoteTransport

    def calls_of(*words):
        calls = []
        with monkeypatch.context() as patch:
            for kind in ("read", "write"):
                send = getattr(RemoteTransport, kind)
                patch.setattr(
                    RemoteTransport, kind, lambda *a, kind=kind, send=send: calls.append(kind) or send(*a)
                )
            run(*words)
        return calls

    np.save("rows.npy", np.random.default_rng(0).normal(size=(200, 2)))
    Path("one.csv").write_text("id,x,y\nnew,1,1\n")
    settings = ["--metric", "l2", "--scheme", "oblivious", "--candidates", "16"]
    run("add", "o", "rows.npy", *settings)
    run("warm", "o")
    query = calls_of("query", "o", "--vector", "0,0")
    assert "write" in query
    assert calls_of("add", "o", "one.csv") == query
    assert calls_of("add", "o", "one.csv", *settings) == query
    assert calls_of("delete", "o", "new") == query


def where(name, condition):
    return [record["id"] for record in lines(run("get", name, "--json", "--where", json.dumps(condition)))]


@pytest.mark.parametrize("mark", ["NA", "?"])
def test_a_missing_number_gives_no_key(mark):
    Path("ages.csv").write_text(f"id,x,age\na,1,40\nb,2,{mark}\nc,3,9\n")
    run("add", "p", "ages.csv", "--metric", "l1", "--metadata-columns", "age")
    assert where("p", {"age": {"$gte": 18}}) == ["a"]
    assert where("p", {"age": {"$exists": False}}) == ["b"]


@pytest.mark.parametrize("scheme", [[], ["--scheme", "oblivious", "--option", "filters=true"]])
@pytest.mark.parametrize("files", [("plain.csv", "codes.csv"), ("codes.csv", "plain.csv")])
def test_a_key_keeps_one_type_across_files(files, scheme):
    Path("plain.csv").write_text("id,x,zip\na,1,90210\n")
    Path("codes.csv").write_text("id,x,zip\nb,2,90210\nc,3,02134\n")
    first, second = (["add", "z", file, "--metric", "l2", "--metadata-columns", "zip"] for file in files)
    run(*first, *scheme)
    stored = where("z", {})
    with pytest.raises(InvalidInput, match=r"'zip' holds .* in this file and .* --text-columns zip"):
        run(*second)
    assert where("z", {}) == stored
    run(*second, "--text-columns", "zip")
    assert where("z", {"zip": "90210"}) == ["a", "b"]


def test_a_file_may_change_the_type_of_the_records_that_it_replaces():
    Path("points.csv").write_text("id,x,y,site\n001,0,0,1\n002,1,0,2\n003,5,5,3\n")
    run("add", "c", "points.csv", "--metadata-columns", "site")
    assert where("c", {"site": 2}) == ["002"]


def test_skipped_queries_keep_the_others_row_numbers():
    Path("q.csv").write_text("x,y\n0,\n5,5\n")
    [line] = lines(run("query", "c", "--file", "q.csv", "--skip-incomplete", "--json"))
    assert (line["query"], line["hits"][0]["id"]) == (1, "003")


def test_a_named_column_of_sequences_under_hamming():
    Path("s.csv").write_text("id,sequence\na,ACGT\n")
    run("add", "s", "s.csv", "--metric", "hamming")
    assert "holds 1" in run("add", "s", "s.csv")
    assert lines(run("query", "s", "--text", "ACGA", "--json"))[0]["hits"][0]["distance"] == 1


def test_a_folder_of_parquet_files_and_a_named_sheet():
    Path("parts").mkdir()
    run("export", "c", "parts/0.parquet")
    assert "holds 3" in run("add", "p", "parts", "--metric", "l1")
    run("export", "c", "c.xlsx")
    assert "holds 3" in run("add", "p", "c.xlsx", "--sheet-name", "sheet1")


@pytest.mark.parametrize("export", ["out.jsonl", "out.csv", "out.parquet", "out.xlsx"])
@pytest.mark.parametrize("file", ["hashes.csv", "hashes.npy"])
def test_hashes_under_bits(file, export):
    Path("hashes.csv").write_text("id,hash\n0,ff00\n1,0101\n")
    np.save("hashes.npy", np.uint8([[255, 0], [1, 1]]))
    run("add", "h", file, "--metric", "bits")
    run("export", "h", export)
    run("add", "copy", export, "--metric", "bits")
    for name, query in (("h", ["--vector", "0,0"]), ("copy", ["--text", "0000"])):
        hits = lines(run("query", name, *query, "--json"))[0]["hits"]
        assert [(hit["id"], hit["distance"]) for hit in hits] == [("1", 2), ("0", 8)]


def test_a_rare_key_keeps_its_type_and_a_list_has_none(services):
    metadata = [{"tags": ["a"]}] * 11_999 + [{"zip": "02134"}]
    with Client(services.location, Key.load("owner.key")) as client:
        client.create_collection("many", "l1", "brute").upsert(None, np.ones((12_000, 1)), metadata)
    Path("one.csv").write_text("id,x,zip,tags,$price\na,1,90210,7,1\n")
    with pytest.raises(InvalidInput, match="'zip' holds numbers in this file and text"):
        run("add", "many", "one.csv", "--metadata-columns", "zip,tags,$price")
    assert "holds 12,001" in run(
        "add", "many", "one.csv", "--columns", "x", "--metadata-columns", "tags,$price"
    )


@pytest.mark.parametrize("flags", [["--sensitive-column", "ill=yes"], ["--baskets", "--sensitive", "yes"]])
def test_anonymize_reads_the_named_sheet(flags):
    from xlsxwriter import Workbook

    with Workbook("two.xlsx") as book:
        for sheet, count in ((book.add_worksheet("few"), 3), (book.add_worksheet("many"), 40)):
            sheet.write_row(0, 0, ["town", "ill"])
            for row in range(1, count):
                sheet.write_row(row, 0, ["ab"[row % 2], "yes" if row < 3 else "no"])
    words = ["anonymize", "two.xlsx", "--out", "release", "-p", "2", *flags]
    with pytest.raises(InvalidInput, match="--sheet-name"):
        run(*words)
    run(*words, "--sheet-name", "many")
    assert len(Path("release/rows.csv").read_text().splitlines()) >= 40


@pytest.mark.parametrize(
    ("words", "count"),
    [
        (["add", "c", "points.csv", "--columns", "x,y"], 43),
        (["update", "c", "001", "--metadata", '{"seen": true}'], 43),
        (["delete", "c", "001"], 42),
    ],
)
def test_a_command_finishes_its_fold_before_it_ends(words, count, services, monkeypatch):
    from veilsearch.client.engines.paged import engine
    from veilsearch.client.store.log import entry_count
    from veilsearch.client.transport.driver import Meter

    def entries():
        with Client(services.location, Key.load("owner.key")) as client:
            return entry_count(client.collection("c")._engine.head(Meter(), refresh=True).contents.state.log)

    np.save("rows.npy", np.ones((40, 2)))  # in a tiny collection every write rebuilds the index
    run("add", "c", "rows.npy")
    run("update", "c", "002", "--metadata", '{"seen": false}')
    assert entries() == 1
    monkeypatch.setattr(engine, "FOLDED_ENTRIES", 2)
    run(*words)
    assert entries() == 0
    assert lines(run("info", "c", "--json"))[0]["count"] == count
