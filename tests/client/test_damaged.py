"""One damaged collection is named and can be dropped, and the others are served."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from veilsearch.client import Client, IntegrityError
from veilsearch.services import Services


def garble(database):
    database.write_bytes(b"not a database" * 1000)


def setting_the_head(value):
    def damage(database):
        with closing(sqlite3.connect(database)) as db, db:
            db.execute(f"UPDATE head SET signed = {value}")

    return damage


DAMAGE = {
    "file": garble,
    "unreadable head": setting_the_head("x'ff'"),
    "altered head": setting_the_head("CAST(substr(signed, 1, length(signed) - 8) || zeroblob(8) AS BLOB)"),
}


@pytest.fixture(params=DAMAGE)
def vault(request, tmp_path, key):
    with Client(tmp_path / "vault", key) as client:
        for name in ("bad", "good"):
            client.create_collection(name, "l1").upsert(["a"], [[1]], payloads=[b"scan"])
        folder = tmp_path / "vault" / key.owner.hex() / client.label("bad")
    DAMAGE[request.param](folder / "index.sqlite")
    return tmp_path / "vault"


def test_it_is_named_and_can_be_dropped(vault, key, tmp_path, caplog):
    with Client(vault, key, state_dir=tmp_path / "other") as stranger:
        assert stranger.damaged_collections() == [stranger.label("bad")]
    with Client(vault, key) as client:
        assert (client.collections(), client.damaged_collections()) == (["good"], ["bad"])
        assert "'bad' is damaged" in caplog.text
        with pytest.raises(IntegrityError):
            client.collection("bad")
        client.drop_collection("bad")
        assert (client.collections(), client.damaged_collections()) == (["good"], [])
        assert len([file for file in vault.rglob("blobs/*") if file.is_file()]) == 1
        assert client.create_collection("bad", "l2").count() == 0
        assert client.collection("good").verify().payloads == 1


@pytest.mark.parametrize("vault", ["file"], indirect=True)
def test_list_shows_the_others_and_fails(vault, key, tmp_path):
    key.save(tmp_path / "key")
    with Services(vault) as services:

        def run(*words):
            command = [Path(sys.executable).with_name("veilsearch"), *words]
            options = ["--at", services.location, "--key", tmp_path / "key"]
            return subprocess.run([*command, *options], capture_output=True, text=True, check=False)

        listed, label = run("list"), run("label", "bad").stdout.strip()
        assert listed.returncode == 1 and "good" in listed.stdout
        assert f"damaged on the server: {label}" in listed.stderr
        assert run("drop", "bad").returncode == run("list").returncode == 0
