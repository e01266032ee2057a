"""The last release that wrote format 1 refuses format 2 and damages nothing. Its code comes from git."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from veilsearch.client import Client, Unavailable

RELEASE = "5d9c735924f1fc045576485e7d950aac9d89f558"
ROOT, PACKAGES = Path(__file__).parents[2], ["clients", "protos", "services", "simulator"]
IN_HISTORY = subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT, capture_output=True).returncode == 0

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not IN_HISTORY, reason="this checkout has no history")]

TRY_EVERYTHING = """
import sys
from veilsearch.client import Client, Key, VeilsearchError

for call in [
    lambda client: client.collection("c").query([0]),
    lambda client: client.collection("c").upsert(["x"], [[0]]),
    lambda client: client.collection("c").compact(),
    lambda client: client.create_collection("c", "l1", exist_ok=True),
    lambda client: client.drop_collection("c"),
]:
    try:
        with Client(sys.argv[1], Key.load(sys.argv[2])) as client:
            call(client)
        print("accepted")
    except VeilsearchError as error:
        print(error)
"""
SERVE = """
import sys
from veilsearch.client import Client, Key
from veilsearch.services import Services

with Services(sys.argv[1]) as services:
    with Client(services.location, Key.load(sys.argv[2])) as client:
        client.create_collection("old", "l1").upsert(["a"], [[1]])
    print(services.location, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A PYTHONPATH under which that release is imported."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASE, *PACKAGES], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    return os.pathsep.join(str(folder / package) for package in PACKAGES)


@pytest.fixture
def start(released, key, tmp_path):
    key.save(tmp_path / "key.json")
    environment = os.environ | {"PYTHONPATH": released, "VEILSEARCH_STATE_DIR": str(tmp_path / "old state")}
    return lambda script, location: subprocess.Popen(
        [sys.executable, "-c", script, location, tmp_path / "key.json"],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def fill(location, key):
    with Client(location, key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(None, [[n] for n in range(100)], [{"n": n} for n in range(100)])
        collection.upsert(["logged"], [[0]], payloads=[b"scan"])
        return collection.info().version, collection.verify()


def held(location, key):
    with Client(location, key) as client:
        return client.collection("c").info().version, client.collection("c").verify()


def test_as_a_client_and_on_a_vault(start, location, key):
    before = fill(location, key)
    with start(TRY_EVERYTHING, location) as old:
        answers = old.stdout.read().splitlines()
    assert len(answers) == 5
    assert all("format 2" in answer and "upgrade" in answer for answer in answers), answers
    assert held(location, key) == before


def test_as_a_server(start, key, tmp_path):
    before = fill(tmp_path / "data", key)
    with start(SERVE, tmp_path / "data") as server, Client(server.stdout.readline().strip(), key) as client:
        assert client.collection("old").query([0])[0].id == "a"
        for name in ("old", "c"):
            with pytest.raises(Unavailable, match="upgrade"):
                client.collection(name).upsert(["x"], [[0]], payloads=[b"scan"])
        assert client.collection("old").verify().records == 1
    assert held(tmp_path / "data", key) == before
