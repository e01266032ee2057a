"""The metric `bits`. The suite over all schemes compares it with brute force."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from testkit.oracle import pairs
from veilsearch.cli.main import app
from veilsearch.client import InvalidInput

PACKED = [b"\xff\x00", b"\x01\x01"]


@pytest.mark.parametrize(
    ("hashes", "stored"),
    [
        (["FF00", "0101"], "ff00"),
        (PACKED, PACKED[0]),
        (np.array(PACKED), PACKED[0]),
        (np.array([[255, 0], [1, 1]], np.uint8), PACKED[0]),
        ([[255, 0], [1, 1]], PACKED[0]),
    ],
    ids=str,
)
def test_every_spelling_is_the_same_hash(client, hashes, stored):
    collection = client.create_collection("c", "bits")
    collection.upsert(["a", "b"], hashes)
    for zero in ("0000", bytes(2), np.zeros(2, np.uint8)):
        assert pairs(collection.query(zero)) == [(2, "b"), (8, "a")]
    assert collection.get(["a"])["a"].object == stored


@pytest.mark.parametrize("width", [1, 3, 12, 32])
@pytest.mark.parametrize("scheme", ["brute", "partial-hash"])
def test_it_equals_hamming_on_the_single_bits(client, scheme, width):
    hashes = np.random.default_rng(0).integers(256, size=(100, width), dtype=np.uint8)
    hashes[:5] = np.arange(5)[:, None] * (np.arange(width) == 0)  # near enough for any piece to find
    found = []
    for metric, objects in {"bits": hashes, "hamming": np.unpackbits(hashes, axis=1)}.items():
        collection = client.create_collection(metric, metric, scheme, allow_leakage=True)
        collection.upsert(None, objects[:-1])
        collection.upsert(None, objects[-1:])
        found.append([pairs(hits) for hits in collection.query_many(objects[[0, -1]], radius=1)])
    assert found[0] == found[1]
    assert {(0, "0"), (1, "1"), (1, "2"), (1, "4")} <= set(found[0][0])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("ff", "has 8 bits, where the collection's have 16"),
        ("0xff", "not hexadecimal"),
        ("fff", "not hexadecimal"),
        (255, "to_bytes"),
        ([-1, 0], "0 to 255"),
        ([0.5, 0], "0 to 255"),
        ([True, False], "packbits"),
    ],
)
def test_what_is_no_hash_is_refused(client, bad, cause):
    with pytest.raises(InvalidInput, match=f"row 1 .*{cause}"):
        client.create_collection("c", "bits").upsert(None, ["ff00", bad])


def test_the_command_line_reads_and_writes_hexadecimal(tmp_path, monkeypatch, key):
    def run(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(tmp_path)
    key.save("owner.key")
    monkeypatch.setenv("VEILSEARCH_KEY", "owner.key")
    np.save("hashes.npy", np.array([[0, 16], [1, 1]], np.uint8))
    run("add packed hashes.npy --metric bits --at vault")
    assert json.loads(run("get packed 1 --json --at vault"))["object"] == "0101"
    for file in ("out.csv", "out.jsonl", "out.parquet"):
        run(f"export packed {file} --at vault")
        run(f"add {file} {file} --metric bits --at vault")
        hits = json.loads(run(f"query {file} --text 0000 --json --at vault"))["hits"]
        assert [(hit["distance"], hit["id"]) for hit in hits] == [(1, "0"), (2, "1")]
