"""The manual's snippets and shell examples run as written.

Every block runs unless it is marked `text`: benchmarks in test_benchmarks.py, studies in
simulator/studies/test_documented.py, and the rest here. Servers on loopback stand in for any host.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from testkit.manual import BENCHMARK, PAGES, STUDY, blocks, lines, localised, run, serving
from veilsearch.client import Client, Key
from veilsearch.services.launcher import free_ports

INSTALL = "python3 -m venv "  # the README's lines, which `.ci/run` runs
# Each has a test of its own, which unpacks all of its blocks, so a new one cannot go unrun.
SERVING_PAGES = ("backups.md", "operations.md", "proxy.md", "storage.md")
VECTORS = np.random.default_rng(0).normal(size=(60, 16)).astype(np.float32)
IDS = [str(n) for n in range(len(VECTORS))]
PHOTOS = [f"photos/{n}.jpg" for n in range(24)]


def plain_shell(name):
    elsewhere = (STUDY, BENCHMARK, INSTALL) if name == "README.md" else (STUDY, BENCHMARK)
    return "\n".join(line for line in lines(name) if not line.startswith(elsewhere))


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """A working folder, which is also the home folder, with the files that the manual names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    rng = np.random.default_rng(0)
    for name in [*PHOTOS, "Pictures/holiday/sea.jpg", "beach.jpg", "hut.png", "picture.jpg", "suspect.jpg"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((64, 64)).save(name)
    np.save("vectors.npy", VECTORS)
    baskets = [[f"item {n}" for n in rng.choice(20, rng.integers(2, 6), replace=False)] for _ in range(100)]
    baskets[3].append("pregnancy test")
    baskets[40].append("insulin")
    Path("baskets.csv").write_text("".join(",".join(basket) + "\n" for basket in baskets))


@pytest.mark.parametrize("name", ["README.md", "python.md"])
def test_whole_programs(name, tmp_path):
    assert subprocess.check_output([sys.executable, "-c", "\n".join(blocks(name, python=True))], cwd=tmp_path)


@pytest.mark.parametrize(
    "name", [name for name in PAGES if blocks(name, python=True) and name not in ("README.md", "python.md")]
)
def test_python_snippets(name, inputs, services, client, key):
    """Snippets take an open client and the reader's own data as given."""
    given = {
        "Client": Client,
        "client": client,
        "location": services.location,
        "key": key,
        "ids": IDS,
        "rows": VECTORS,
        "vectors": VECTORS,
        "vector": VECTORS[0],
        "metadata": [{"year": 2023 + n % 2} for n in range(len(IDS))],
        "names": PHOTOS,
        "paths": PHOTOS,
        "embed": lambda image: np.asarray(image).mean(axis=(0, 1)),
    }
    for code in blocks(name, python=True):
        exec(code.replace("127.0.0.1:7400", services.address), given)


@pytest.mark.parametrize("name", [name for name in PAGES if plain_shell(name) and name not in SERVING_PAGES])
@pytest.mark.slow
def test_shell_examples(name, inputs, tmp_path):
    settings = {}
    if name != "cli.md":  # which shows this setup for the other pages
        Key.generate().save("owner.key")
        settings = {"VEILSEARCH_AT": "./data", "VEILSEARCH_KEY": "owner.key"}
        with Client("./data", Key.load("owner.key")) as client:
            client.create_collection("earlier", metric="l2").upsert(IDS, VECTORS)
    output = run(plain_shell(name), tmp_path, **settings)
    assert name != "cli.md" or "points is sound: 2 records" in output


def on_port(block, port):
    return f"{block.rstrip()} --port {port}"


def stored_words(client):
    words = client.create_collection("words", "edit")
    words.upsert(["a"], ["kitten"])
    return words


def test_tls_and_tokens(tmp_path, key):
    server, client = blocks("operations.md")
    port, own = free_ports(), tmp_path / "credentials/client"
    key.save(tmp_path / "owner.key")
    with serving(on_port(localised(server, {"0.0.0.0": "127.0.0.1"}), port), tmp_path):
        token = (own / "write.token").read_text().strip()
        with Client(f"grpcs://127.0.0.1:{port}", key, token=token, ca_file=own / "ca.crt") as owner:
            stored_words(owner)
        shutil.copytree(own, tmp_path / "client")
        printed = run(localised(client, {"search.example.org:7400": f"127.0.0.1:{port}"}), tmp_path)
    assert printed.split().count("SERVING") == 3
    assert "words" in printed


def test_proxy(tmp_path, services, key):
    [block], port = blocks("proxy.md"), free_ports()
    with (
        serving(
            localised(block, {"127.0.0.1:7400": services.address, "--listen 7500": f"--listen {port}"}),
            tmp_path,
        ) as proxy,
        Client(f"grpc://127.0.0.1:{port}", key) as client,
    ):
        assert stored_words(client).query("mitten")[0].distance == 1
    up, down, total = map(int, proxy.printed.split()[-3:])
    assert 0 < up < up + down == total


def test_backup_restore_and_serving_from_postgresql_and_s3(tmp_path, key, running_backends):
    postgres, s3 = running_backends
    [serve], (back_up, restore) = blocks("storage.md"), blocks("backups.md")
    key.save(tmp_path / "owner.key")
    with Client(tmp_path / "data", key) as client:
        words = stored_words(client)
        label = run(back_up, tmp_path).splitlines()[-1].split()[0]
        words.upsert(["b"], ["mitten"])

        database, objects = postgres.new_database(), s3.new_prefix()
        given = {"postgresql://...": database, "s3://...": objects, "LABEL": label, "NAME": "words"}
        settings = {"VEILSEARCH_AT": "./data", "VEILSEARCH_KEY": "owner.key", **s3.environment}
        run(localised(restore, given), tmp_path, **settings)
        with Client(tmp_path / "data", key) as accepting:
            assert list(accepting.collection("words").get(["a", "b"])) == ["a"]

        given = {
            "postgresql://veilsearch@db.internal/veilsearch": database.replace(f":{postgres.password}", ""),
            "PGPASSWORD=...": f"PGPASSWORD={postgres.password}",
            "s3://my-bucket/veilsearch": objects,
            "KEY_ID=...": f"KEY_ID={s3.key}",
            "ACCESS_KEY=...": f"ACCESS_KEY={s3.secret}",
            "https://s3.example.org": s3.environment["AWS_ENDPOINT_URL"],
        }
        port = free_ports()
        with (
            serving(on_port(localised(serve, given), port), tmp_path),
            Client(f"grpc://127.0.0.1:{port}", key) as moved,
        ):
            moved.accept("words")  # this machine has seen later versions at ./data
            assert [hit.object for hit in moved.collection("words").query("mitten")] == ["kitten"]
