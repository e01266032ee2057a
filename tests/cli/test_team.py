"""The commands for members, copies and passphrases."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from veilsearch.cli.main import app
from veilsearch.client import AlreadyExists, InvalidInput, Key, PermissionDenied
from veilsearch.v1 import disk


def run(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VEILSEARCH_AT", "./vault")
    monkeypatch.setenv("VEILSEARCH_KEY", "owner.key")
    Path("points.csv").write_text("id,x,y\na,0,0\nb,1,5\n")
    run("keygen owner.key")
    run("add c points.csv --metric l1")


def test_grant_members_and_revoke():
    assert "reads and writes c" in run("grant c ingest ingest.key --write")
    run("grant c analyst analyst.key --no-payloads")
    assert list(map(json.loads, run("members c --json").splitlines())) == [
        {"name": "analyst", "write": False, "payloads": False},
        {"name": "ingest", "write": True, "payloads": True},
    ]
    run("add c points.csv --key ingest.key")
    run("revoke c ingest")
    with pytest.raises(PermissionDenied, match="revoked"):
        run("add c points.csv --key ingest.key")
    assert "2 records" in run("verify c --key analyst.key")
    assert "ingest" not in run("members c")


def test_a_key_that_cannot_be_saved_is_not_granted():
    with pytest.raises(AlreadyExists, match="never overwritten"):
        run("grant c analyst owner.key")
    with pytest.raises(InvalidInput, match="another folder"):
        run("grant c analyst missing/analyst.key")
    assert run("members c --json") == ""


def test_copy_to_another_key_and_to_a_server(services):
    with pytest.raises(InvalidInput, match="--to-key"):
        run("copy c")
    run("keygen new.key")
    assert "2 records" in run("copy c --to-key new.key")
    run(f"copy c --key new.key --to {services.location}")
    assert "2 records" in run(f"verify c --key new.key --at {services.location}")


def test_a_reader_key_rescues_a_collection_whose_owner_key_is_lost():
    run("share c reader.key")
    Path("owner.key").unlink()
    run("keygen owner.key")
    run("copy c --key reader.key --to-key owner.key")
    assert "2 records" in run("verify c")


def test_a_passphrase_is_set_and_removed_atomically(monkeypatch):
    plain = Path("owner.key").read_text()
    Path("link.key").symlink_to("owner.key")
    with pytest.raises(InvalidInput, match="VEILSEARCH_NEW_PASSPHRASE"):
        run("passphrase owner.key")
    monkeypatch.setenv("VEILSEARCH_NEW_PASSPHRASE", "first")
    run("passphrase link.key")
    assert Key.load("owner.key", "first").dumps() == plain.strip()
    assert Path("owner.key").stat().st_mode & 0o777 == 0o600 and Path("link.key").is_symlink()

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setenv("VEILSEARCH_PASSPHRASE", "first")
    locked, files = Path("owner.key").read_text(), set(Path().iterdir())
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(disk.os, "fsync", full_disk)
        run("passphrase owner.key --remove")
    assert (Path("owner.key").read_text(), set(Path().iterdir())) == (locked, files)
    run("passphrase owner.key --remove")
    assert Path("owner.key").read_text() == plain
