"""`veilsearch anonymize` on each kind of file, and its study, as real processes."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from veilsearch.anonymize import METHODS, anonymize, read_transactions
from veilsearch.client.errors import InvalidInput
from veilsearch.simulator.studies.report import Panel, StudyReport

BASKETS = [[f"a{row % 3}", f"b{row % 7}", *["hiv"] * (row % 10 == 0)] for row in range(40)]
PAIRS = "".join(f"{row},{item}\n" for row, basket in enumerate(BASKETS) for item in basket)
TABLE = "name,age,illness\n" + "".join(f"n{row},{20 + row % 7},ill{row % 4}\n" for row in range(40))


def veilsearch(folder, *args):
    command = [Path(sys.executable).with_name("veilsearch"), *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def column(path, name):
    return [line[name] for line in csv.DictReader(path.read_text().splitlines())]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("shop.dat", "\n".join(map(" ".join, BASKETS)), []),
        ("shop.csv", "\n".join(map(",".join, BASKETS)), []),
        ("long.csv", "order,product\n" + PAIRS, ["--pairs", "order,product"]),
    ],
    ids=["fimi", "baskets", "pairs"],
)
def test_baskets_of_each_kind(name, text, options, tmp_path):
    (tmp_path / name).write_text(text)
    done = veilsearch(
        tmp_path,
        "anonymize",
        name,
        "--sensitive",
        " HIV,",
        "-p",
        "5",
        "--seed",
        "0",
        "--out",
        "out",
        *options,
    )
    assert done.returncode == 0, done.stderr
    assert "Degree reached  5.00" in done.stdout
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["groups.csv", "rows.csv"]
    public = sorted(item for basket in BASKETS for item in basket[:2])
    assert sorted(column(tmp_path / "out/rows.csv", "item")) == public
    assert sum(map(int, column(tmp_path / "out/groups.csv", "count"))) == 4


def test_a_table_with_a_sensitive_column(tmp_path):
    (tmp_path / "ward.csv").write_text(TABLE)
    options = ["--sensitive-column", "Illness", "--drop", "name", "-p", "4", "--seed", "0", "--out", "out"]
    done = veilsearch(tmp_path, "anonymize", "ward.csv", *options)
    assert done.returncode == 0, done.stderr
    assert set(column(tmp_path / "out/rows.csv", "item")) == {f"age={age}" for age in range(20, 27)}
    assert set(column(tmp_path / "out/groups.csv", "item")) == {f"illness=ill{kind}" for kind in range(4)}


def test_a_refusal_is_one_line_and_writes_nothing(tmp_path):
    (tmp_path / "ward.csv").write_text(TABLE)
    done = veilsearch(tmp_path, "anonymize", "ward.csv", "--sensitive", "illness", "--out", "out")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "--sensitive-column" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "text",
    [TABLE, "Ward 3\n" + TABLE, "order,product\n" + PAIRS, PAIRS],
    ids=["table", "title", "long", "bare"],
)
def test_a_table_is_not_taken_for_baskets(text, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InvalidInput, match="looks like a table"):
        read_transactions(tmp_path / "table.csv")
    assert len(read_transactions(tmp_path / "table.csv", as_baskets=True).baskets) > 40


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ward 3\n" + "\n".join(map(",".join, BASKETS)), "a basket or a title"),
        (
            "\n".join(",".join([f"T{row}", *basket]) for row, basket in enumerate(BASKETS)),
            "start with its id",
        ),
        ("\n".join(f"{row},{row % 3},{row % 5 + 3}" for row in range(40)), "start with its id"),
    ],
    ids=["title", "codes", "numbers"],
)
def test_titles_and_ids_are_not_published_as_items(text, message, tmp_path):
    (tmp_path / "shop.csv").write_text(text)
    with pytest.raises(InvalidInput, match=f"{message}.*--baskets"):
        read_transactions(tmp_path / "shop.csv")
    assert len(read_transactions(tmp_path / "shop.csv", as_baskets=True).baskets) == text.count("\n") + 1


def test_identifiers_are_dropped_or_kept_by_name(tmp_path):
    rows = (f"n{row // 4},p{row // 4}@example.org,{row % 3},ill{row % 4}\n" for row in range(40))
    (tmp_path / "ward.csv").write_text("name,contact,bed,illness\n" + "".join(rows))
    command = ["anonymize", "ward.csv", "--sensitive-column", "illness", "-p", "4", "--out", "out"]
    refusal = veilsearch(tmp_path, *command).stderr
    assert "'contact' holds e-mail addresses; 'name' is named like an identifier" in refusal
    assert not (tmp_path / "out").exists()
    done = veilsearch(tmp_path, *command, "--drop", "contact", "--keep", "Name", "--seed", "0")
    assert done.returncode == 0, done.stderr
    assert {item.split("=")[0] for item in column(tmp_path / "out/rows.csv", "item")} == {"name", "bed"}


def test_a_yes_no_column_and_a_column_that_gives_it_away(tmp_path):
    rows = (f"{row % 7},{row % 5 == 0},{'no' if row % 5 else 'Yes'}\n" for row in range(100))
    (tmp_path / "ward.csv").write_text("age,treated,HIV status\n" + "".join(rows))
    command = ["anonymize", "ward.csv", "--sensitive-column", "hiv_status=yes", "-p", "4", "--out"]
    assert "given away by 'treated'" in veilsearch(tmp_path, *command, "refused").stderr
    assert veilsearch(tmp_path, *command, "accepted", "--max-guess", "1").returncode == 0
    done = veilsearch(tmp_path, *command, "out", "--drop", "treated", "--seed", "0")
    assert "the other values of 'HIV status'" in done.stdout
    assert set(column(tmp_path / "out/rows.csv", "item")) == {f"age={age}" for age in range(7)}
    assert set(column(tmp_path / "out/groups.csv", "item")) == {"HIV status=Yes"}


def test_items_are_dropped_from_baskets(tmp_path):
    (tmp_path / "shop.csv").write_text("tea,milk\nTea,jam,till=1\nmilk,till=2\njam,milk\n")
    reading = read_transactions(tmp_path / "shop.csv", drop=["tea", "till"])
    assert reading.baskets == [["milk"], ["jam"], ["milk"], ["jam", "milk"]]
    with pytest.raises(InvalidInput, match="'tee', which no basket holds"):
        read_transactions(tmp_path / "shop.csv", drop=["tee"])


@pytest.mark.parametrize("first", ["years,kg,", "(y),[kg],ICD-10", ",%,-"])
def test_a_row_of_units_is_not_made_a_record(first, tmp_path):
    (tmp_path / "ward.csv").write_text(
        f"age,weight,illness\n{first}\n" + "30,70,flu\n41,NA,-\n52,81,flu\n" * 3
    )
    with pytest.raises(InvalidInput, match=r"line 2: .* units"):
        read_transactions(tmp_path / "ward.csv", sensitive_columns=["illness"])


@pytest.mark.parametrize("first", ["?,?,flu", "unknown,64,gout", ",,gout", "NA,NA,gout"])
def test_a_first_record_may_lack_numbers(first, tmp_path):
    (tmp_path / "ward.csv").write_text(
        f"age,weight,illness\n{first}\n" + "30,70,flu\n41,NA,-\n52,81,flu\n" * 3
    )
    assert len(read_transactions(tmp_path / "ward.csv", sensitive_columns=["illness"]).baskets) == 10


def test_spellings_of_a_columns_number_are_counted_as_one(tmp_path):
    (tmp_path / "ward.csv").write_text("age,stage\n" + "30,4\n31,4.0\n32,1\n33,2\n" * 5)
    reading = read_transactions(tmp_path / "ward.csv", sensitive_columns=["stage"])
    with pytest.raises(InvalidInput, match="in 10 of 20 rows"):
        anonymize(reading.baskets, reading.sensitive, tmp_path / "out", p=4)


def test_a_json_cell_is_read_as_a_csv_cell_is(tmp_path):
    cells = ["flu", " flu", '"Flu"', " "]
    (tmp_path / "ward.jsonl").write_text(
        "\n".join(json.dumps({"town": "Ulm ", "ill": cell}) for cell in cells)
    )
    reading = read_transactions(tmp_path / "ward.jsonl", sensitive_columns=["ill"])
    assert reading.baskets[3] == ["town=Ulm"]
    with pytest.raises(InvalidInput, match="in 3 of 4 rows"):
        anonymize(reading.baskets, reading.sensitive, tmp_path / "out", p=2)


def test_help_names_every_method(tmp_path):
    text = "".join(veilsearch(tmp_path, "anonymize", "--help").stdout.split())
    assert [name for name in METHODS if name not in text] == []


def test_the_study_writes_tables_runs_settings_and_plots(tmp_path):
    (tmp_path / "shop.dat").write_text("\n".join(map(" ".join, BASKETS)))
    options = [
        "--draw",
        "2",
        "-p",
        "2,4",
        "--methods",
        "lsh",
        "--repeats",
        "2",
        "--seed",
        "7",
        "--out",
        "out",
    ]
    done = veilsearch(tmp_path, "study", "anonymize", "shop.dat", *options)
    assert done.returncode == 0, done.stderr
    out = tmp_path / "out"
    assert done.stdout == (out / "anonymize.md").read_text()
    assert json.loads((out / "anonymize.json").read_text())["seed"] == 7
    assert column(out / "anonymize-methods.csv", "method") == ["lsh", "random"] * 4
    assert column(out / "anonymize-indexes.csv", "recall@10")[-1] == "1.0"  # the exact scan
    assert [path.read_bytes()[:4] for path in out.glob("*.png")] == [b"\x89PNG"] * 2


def test_a_report_averages_repeats():
    report = StudyReport("demo", {}, None)
    runs = [{"scheme": "a|b", "k": 1, "KB": kb} for kb in (1000, 3000)]
    report.add("cost", "Cost", runs, ["scheme", "k"], [Panel("k", "KB")])
    assert str(report).splitlines()[-1].split() == ["|", r"a\|b", "|", "1", "|", "2,000", "|"]


def test_a_report_names_the_missing_extra_before_any_run(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(InvalidInput, match=r"veilsearch\[plots\]"):
        StudyReport("demo", {}, tmp_path)
