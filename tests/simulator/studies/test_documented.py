"""The manual's study commands, with options added that make them small. Counts are checked, never times."""

import json
import shlex

import numpy as np
import pytest

from testkit import samples
from testkit.manual import STUDY, commands, run
from testkit.results import rows
from veilsearch.cli.main import STUDIES


def documented(study):
    """The manual's commands for a study. All but the first are slow trials."""
    first, *others = commands(f"{STUDY}{study} ")
    slow = [pytest.param(command, marks=pytest.mark.slow) for command in others]
    return pytest.mark.parametrize("command", [first, *slow])


def study(command, options, folder):
    """Run it, and return the folder of its results."""
    printed, out = run(f"{command} {options} --out DIR", folder), folder / "DIR"
    assert printed == (out / f"{shlex.split(command)[2]}.md").read_text()
    return out


def test_every_study_has_a_command_in_the_manual_and_a_test_here():
    assert {command.split()[2] for command in commands(STUDY)} == STUDIES.keys()
    assert STUDIES.keys() == {"lambda", "compare", "paper", "images", "anonymize"}


@documented("lambda")
@pytest.mark.slow
def test_lambda_sweeps_a_link_of_the_users_own(command, tmp_path):
    samples.write_table(tmp_path / "DATA/temps/temps.csv.gz", samples.POINTS)
    out = study(command, "--rtt-ms 8 -k 5 --queries 4 --repeats 2", tmp_path)
    assert json.loads((out / "lambda.json").read_text())["links"]["custom"]["rtt_ms"] == 8
    assert (out / "lambda-sweep.png").read_bytes().startswith(b"\x89PNG")
    [summary], runs = rows(out / "lambda-summary.csv"), rows(out / "lambda-sweep.csv")
    assert int(summary["formula λ"]) == np.ceil(float(summary["τ_rtl (ms)"]) / float(summary["τ_node (ms)"]))
    assert {summary["formula λ"], summary["best λ"], "auto"} <= {run["λ"] for run in runs}
    # The paper's client has no cache, so it spends a round on the root.
    assert [float(run["rounds"]) >= 2 for run in runs if run["plan"] == "paper's EHI"] == [True, True]


@documented("compare")
@pytest.mark.slow
def test_compare_takes_every_scheme_for_vectors(command, tmp_path):
    samples.write_table(tmp_path / "DATA/temps/temps.csv.gz", samples.POINTS)
    out = study(command, "--metric l2 --profile lan --queries 3 --repeats 1", tmp_path)
    compared = {row["scheme"].split()[0] for row in rows(out / "compare-schemes.csv")}
    assert compared == {"ehi", "sketch", "oblivious", "brute", "mpt", "fdh", "aspe"}


@documented("paper")
@pytest.mark.slow
def test_paper_counts_as_the_paper_does(command, tmp_path):
    samples.write_table(tmp_path / "DATA/temps/temps.csv.gz", samples.POINTS)
    out = study(command, "--sizes 600 --queries 5 --repeats 2", tmp_path)
    table = {row["method"]: row for row in rows(out / "paper-table5.csv")}
    counted = {method: float(row["KB, paper's count"]) * 1024 / 20 for method, row in table.items()}
    assert counted["BRUTE"] == len(samples.POINTS) - 15
    assert counted["FDH"] == 500
    assert 0 < counted["ehi, our defaults"] < min(counted["EHI"], counted["BRUTE"])
    # So few records make about ten disk blocks. EHI may read them all in its first round, and their anchors.
    assert counted["EHI"] <= counted["BRUTE"] + 20
    assert {float(row["rank"]) for method, row in table.items() if "fdh" not in method.lower()} == {1}
    assert (table["MPT"]["published KB"], table["mpt, our defaults"]["published KB"]) == ("315.94", "")
    assert rows(out / "paper-table7.csv", method="DBH", A="500")[0]["published KB"] == "122.06"
    for number in range(8, 13):
        assert f"## Figure {number}:" in (out / "paper.md").read_text()
        assert (out / f"paper-figure{number}.png").exists()


@documented("images")
@pytest.mark.slow
def test_images_runs_every_part(command, tmp_path):
    samples.write_pictures(tmp_path / "DATA/corel1k")
    out = study(command, "--sizes 45,160 --points 3 --queries 15 --repeats 2 --profile lan", tmp_path)
    assert len(list(out.glob("images-*.png"))) == 6

    def column(table, name, **setting):
        return [float(run[name]) for run in rows(out / f"images-{table}.csv", **setting)]

    for scan in ("scan, l2", "scan, emd"):
        assert (
            column("growth", "recall", search=scan)
            == column("growth", "share examined", search=scan)
            == [1] * 4
        )
    assert min(column("growth", "precision")) > 0.8
    for scheme in ("aspe", "emd-lsh"):
        assert np.mean(column("growth", "recall", search=scheme)) > 0.75
        assert np.mean(column("growth", "share examined", search=scheme)) < 0.8
    assert min(column("solver-bytes", "rounds", solver="remote, affine")) >= 2
    assert max(column("solver-bytes", "difference from local")) < 0.01
    assert column("copies", "halved", policy="no bits omitted") == [1, 1]
    guess = "best guess of the image"
    assert column("privacy", guess, policy="omitted bits, radius 1", setting="8") == [1, 1]
    assert max(column("privacy", guess, policy="anonymity, radius 1", setting="10")) < 0.15


@documented("anonymize")
def test_anonymize_reaches_each_degree(command, tmp_path):
    samples.write_baskets(tmp_path / "DATA")
    samples.write_adult(tmp_path / "DATA")
    out = study(command, "--repeats 1", tmp_path)
    runs = rows(out / "anonymize-methods.csv")
    assert {float(run["degree"]) >= int(run["p"]) for run in runs} == {True}
    assert ("peak memory (MB)" in runs[0]) == ("--no-memory" not in command)
    assert (out / "anonymize-indexes.png").exists() == ("--no-indexes" not in command)
