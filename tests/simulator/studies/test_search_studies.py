"""`study lambda`, `compare` and `paper` at a deployment, on bad arguments, and in their parts."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from testkit.results import rows
from testkit.samples import POINTS, write_table
from veilsearch.client import Client, InvalidInput, PermissionDenied, schemes
from veilsearch.client.schemes.brute import Brute
from veilsearch.simulator import Link
from veilsearch.simulator.studies import compare, testbed
from veilsearch.simulator.studies.workload import Workload

VEILSEARCH = Path(sys.executable).with_name("veilsearch")


@pytest.fixture
def folder(tmp_path, key, monkeypatch):
    monkeypatch.delenv("VEILSEARCH_AT", raising=False)
    write_table(tmp_path / "temps.csv", POINTS)
    key.save(tmp_path / "owner.key")
    return tmp_path


def study(folder, arguments):
    command = [VEILSEARCH, "study", *arguments.split()]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", ["lambda", "compare"])
@pytest.mark.slow
def test_a_study_at_a_deployment_leaves_only_what_was_there(folder, services, client, name):
    client.create_collection("mine", "l1")
    at = f"--at {services.location} --key owner.key"
    done = study(folder, f"{name} temps.csv --metric l1 -k 3 --queries 2 --repeats 1 {at}")
    assert done.returncode == 0, done.stderr
    assert "real" in done.stdout
    assert client.collections() == ["mine"]


def test_a_terminated_study_drops_its_collections(folder, services, client):
    arguments = f"study lambda temps.csv --metric l1 --repeats 20 --at {services.location} --key owner.key"
    with subprocess.Popen([VEILSEARCH, *arguments.split()], cwd=folder, stdout=subprocess.DEVNULL) as process:
        while len(client.collections()) < 2:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
    assert process.returncode != 0
    assert client.collections() == []


def test_a_reader_key_cannot_run_a_study(services, client):
    reader = client.create_collection("mine", "l1").reader_key()
    with pytest.raises(PermissionDenied), testbed.Testbed(testbed.Deployment(services.location, reader)):
        pass


class Leaky(Brute):
    leaky, server_learns = True, "everything"


@pytest.mark.parametrize("own_services", [True, False])
def test_compare_marks_leaky_schemes_and_keeps_them_off_a_deployment(
    tmp_path, key, monkeypatch, own_services
):
    monkeypatch.setattr(schemes.brute, "Leaky", Leaky, raising=False)
    monkeypatch.setitem(schemes.SCHEMES, "leaky", "brute:Leaky")
    monkeypatch.setitem(schemes.SCHEMES, "absent", "not_installed:Scheme")
    settings = compare.CompareSettings("d", "l1", 4, 2, 0, "no", Link(), ["ehi", "leaky", "absent"], False, 5)
    deployment = None if own_services else testbed.Deployment(str(tmp_path / "vault"), key)
    text = str(compare.run_study(settings.hold_out(POINTS), settings, deployment, tmp_path, lambda *_: None))
    runs = {run["scheme"]: run for run in rows(tmp_path / "compare-schemes.csv")}
    assert ("leaky (leaky)" in runs, "--allow-leakage" in text) == (own_services, not own_services)
    assert "not_installed, which is not installed" in text
    assert {float(run["recall"]) for run in runs.values()} == {1}
    assert float(runs["ehi"]["KB"]) < float(runs["brute (download everything)"]["KB"])
    assert text.splitlines()[-1].startswith(("Use ehi.", "Use brute."))
    with Client(tmp_path / "vault", key) as client:
        assert client.collections() == []


@pytest.mark.parametrize(
    ("times_ms", "fdh_recall", "chosen"),
    [
        ({"brute": 50, "ehi": 42, "mpt": 85, "fdh": 41}, 1, "brute"),
        ({"brute": 300, "ehi": 50, "mpt": 45, "fdh": 41}, 1, "ehi"),
        ({"brute": 300, "ehi": 150, "mpt": 90, "fdh": 60}, 1, "mpt"),
        ({"brute": 300, "ehi": 280, "mpt": 290, "fdh": 60}, 0.95, "fdh"),
        ({"brute": 300, "ehi": 280, "mpt": 290, "fdh": 60}, 0.8, "brute"),
    ],
)
@pytest.mark.slow
def test_a_scheme_that_shows_more_must_be_much_faster(times_ms, fdh_recall, chosen):
    runs = {
        name: [{"time (ms)": ms, "recall": fdh_recall if name == "fdh" else 1}]
        for name, ms in times_ms.items()
    }
    assert compare.recommend(runs).startswith(f"Use {chosen}.")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("lambda temps.csv --metric l7", "no metric 'l7'"),
        ("lambda temps.csv --metric l1 --profile moon", "no profile 'moon'"),
        ("lambda temps.csv --metric l1 --profile wan --at ./vault --key owner.key", "your real link"),
        ("lambda temps.csv --metric dot", "not a metric"),
        ("compare temps.csv --metric l1 --at ./vault", "--key"),
        ("compare temps.csv --metric l1 --profile lan,wan", "one link"),
        ("compare temps.csv --metric l1 --schemes magic", "no scheme 'magic'"),
        ("compare temps.csv --metric l1 --out temps.csv", "takes a folder"),
        ("paper temps.csv --metric dot", "not a metric"),
        ("paper temps.csv --sizes many", "whole numbers"),
        ("paper .", "holds none of"),
    ],
)
def test_a_bad_argument_is_named(folder, arguments, cause):
    done = study(folder, arguments)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_queries_are_held_out_and_follow_the_seed():
    first, again, other = (
        Workload.hold_out("d", "l1", np.arange(30)[:, None], 9, 2, seed) for seed in (1, 1, 2)
    )
    assert sorted(np.concatenate([first.records, first.warm_up, *first.repeats]).ravel()) == list(range(30))
    assert len(first.records) == 15
    assert np.array_equal(first.repeats, again.repeats)
    assert not np.array_equal(first.repeats, other.repeats)
    with pytest.raises(InvalidInput, match="use more data"):
        Workload.hold_out("d", "l1", POINTS[:5], 9, 2, 0)
