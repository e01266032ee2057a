"""Images and signatures on the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from veilsearch.cli import pictures
from veilsearch.cli.main import app
from veilsearch.client import AlreadyExists, Client, InvalidInput
from veilsearch.client.transport.remote import RemoteTransport


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def hits(*words):
    return [json.loads(line)["hits"] for line in run("query", *words, "--json").splitlines()]


@pytest.fixture(autouse=True)
def surroundings(services, key, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VEILSEARCH_AT", services.location)
    monkeypatch.setenv("VEILSEARCH_KEY", "owner.key")
    key.save("owner.key")


@pytest.mark.parametrize(
    ("flags", "extractor"),
    [
        ([], "global"),
        (["--extractor", "hash"], "hash"),
        (["--metric", "emd"], "clusters"),
        (["--scheme", "emd-lsh", "--solver", "remote", "--allow-leakage"], "clusters"),
    ],
)
def test_add_a_folder_and_query_by_picture(client, flags, extractor):
    Path("photos/notes.txt").write_text("no image")
    Path("photos/a/._0.jpg").write_text("left by macOS")
    Path("photos/a/2.jpg").rename("photos/a/2.JPG")
    assert "stored 12 records" in run("add", "c", "photos", *flags)
    assert client.collection("c").info().extractor == extractor
    assert hits("c", "--file", "photos/b/3.jpg")[0][0]["id"] == "b/3.jpg"
    assert [found[0]["distance"] for found in hits("c", "--file", "photos/a")] == pytest.approx(
        [0] * 6, abs=0.01
    )


def test_save_and_sheet(drawing):
    run("add", "c", "photos")
    run("query", "c", "--file", "photos/b/3.jpg", "-k", 7, "--save", "out", "--sheet", "sheet.png")
    assert len(list(Path("out").iterdir())) == 7
    assert Path("out/1-b_3.jpg").read_bytes() == Path("photos/b/3.jpg").read_bytes()
    sheet = np.asarray(Image.open("sheet.png"))
    assert np.array_equal(sheet[10:202, 10:202], sheet[10:202, 212:404])
    assert sheet[34:178, 10:202].mean(axis=(0, 1)) == pytest.approx(np.mean(drawing(3), axis=(0, 1)), abs=3)
    with pytest.raises(AlreadyExists, match="nothing was saved"):
        run("query", "c", "--file", "photos/b/3.jpg", "-k", 7, "--save", "out")


@pytest.mark.parametrize("flags", [[], ["--scheme", "partial-hash", "--anonymity", 4, "--allow-leakage"]])
def test_saving_the_hits_of_a_record(flags):
    Path("photos/copy.jpg").write_bytes(Path("photos/b/3.jpg").read_bytes())
    run("add", "c", "photos", *flags)
    run("query", "c", "--id", "b/3.jpg", "-k", 1, "--save", "out", "--sheet", "sheet.png")
    assert Path("out/1-copy.jpg").read_bytes() == Path("photos/copy.jpg").read_bytes()


@pytest.fixture
def fetches(monkeypatch):
    """The addresses in each request for payloads."""
    requests, send = [], RemoteTransport.get_blobs

    def tapped(transport, request):
        requests.append([span.address for span in request.ranges])
        return send(transport, request)

    monkeypatch.setattr(RemoteTransport, "get_blobs", tapped)
    return requests


@pytest.mark.parametrize(
    ("words", "count"),
    [
        (["query", "c", "--id", "a/0.jpg", "-k", 7, "--save", "out", "--sheet", "sheet.png"], 8),
        (["query", "c", "--file", "photos/a", "-k", 12, "--save", "out"], 12),
        (["export", "c", "all.jsonl", "--payloads", "out"], 12),
        (["add", "c", "photos"], 12),
    ],
)
def test_payloads_are_fetched_at_once_in_address_order(fetches, words, count):
    run("add", "c", "photos")
    run(*words)
    [addresses] = fetches
    assert addresses == sorted(set(addresses))
    assert len(addresses) == count


def test_stored_images_are_compared_in_batches_that_ignore_folders(monkeypatch):
    monkeypatch.setattr(pictures, "COMPARED_BYTES", 10)
    batches = list(pictures._shuffled_batches({f"{n // 100}/{n:04}": 1 for n in range(1005)}))
    assert sorted(map(len, batches)) == [5] + [10] * 100
    folders = np.array([int(id.partition("/")[0]) for batch in batches for id in batch])
    assert np.mean(folders[1:] == folders[:-1]) < 0.17  # chance is 0.1, give or take 0.01


def test_ids_stay_inside_the_folder(services, key, tmp_path):
    ids = [
        "../up.jpg",
        str(tmp_path / "absolute.jpg"),
        "..",
        "",
        "a\\..\\b",
        "a/b",
        "a_b",
        "\0\n\x1b",
        "𠀀" * 250,
    ]
    with Client(services.location, key) as client:
        stored = client.create_collection("c", extractor="global")
        stored.upsert(ids, ["photos/a/0.jpg"] * len(ids), payloads=[b"no image"] + [None] * 8)
    before = set(tmp_path.iterdir())
    run("query", "c", "--file", "photos/a/0.jpg", "--save", "out", "--sheet", "photos/sheet.jpg")
    assert set(tmp_path.iterdir()) - before == {tmp_path / "out"}
    assert [file.is_file() for file in Path("out").iterdir()] == [True] * len(ids)


def test_another_image_of_the_same_name_is_not_replaced_unasked(drawing):
    run("add", "c", "photos/a")
    assert "holds 6" in run("add", "c", "photos/a")
    drawing(99).save("photos/b/0.jpg")
    with pytest.raises(AlreadyExists, match=r"'0\.jpg'.*--overwrite"):
        run("add", "c", "photos/b")
    assert "holds 12" in run("add", "c", "photos/b", "--overwrite")


def test_a_corrupt_file_leaves_no_collection(client):
    Path("photos/b/7.jpg").write_bytes(b"<html>")
    with pytest.raises(InvalidInput, match=r"b/7\.jpg"):
        run("add", "c", "photos")
    assert client.collections() == []


def test_metadata_is_matched_by_id():
    rows = [f"{seed}.jpg,{seed * 10}\n" for seed in (10, 8, 6, 4, 2, 0)]
    Path("tags.csv").write_text("id,size\n" + "".join(rows[1:]))
    with pytest.raises(InvalidInput, match=r"no row for '10\.jpg'"):
        run("add", "c", "photos/a", "--metadata-file", "tags.csv")
    Path("tags.csv").write_text("id,size\n" + "".join(rows))
    run("add", "c", "photos/a", "--metadata-file", "tags.csv")
    assert hits("c", "--file", "photos/a/4.jpg")[0][0]["metadata"] == {"size": 40}


def test_images_are_refused_by_a_collection_that_is_not_for_them(client):
    client.create_collection("c", "l2")
    with pytest.raises(InvalidInput, match="not created for images"):
        run("add", "c", "photos")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "xlsx"])
@pytest.mark.parametrize("extractor", ["clusters", "global", "hash"])
def test_exported_features_are_read_back(extractor, suffix):
    run("add", "c", "photos", "--extractor", extractor)
    run("export", "c", f"all.{suffix}")
    run("add", "copy", f"all.{suffix}", "--extractor", extractor)
    [original], [copy] = (hits(name, "--file", "photos/a/0.jpg") for name in ("c", "copy"))
    assert [hit["id"] for hit in copy] == [hit["id"] for hit in original]
    assert [hit["distance"] for hit in copy] == pytest.approx([hit["distance"] for hit in original], abs=1e-5)


def test_signatures_from_a_table():
    Path("s.csv").write_text('id,points,weights,site\n001,"[0, 4]","[1, 3]",north\n002,[0],[1],south\n')
    run("add", "c", "s.csv", "--metric", "emd")
    assert hits("c", "--id", "002") == [[{"id": "001", "distance": 3, "metadata": {"site": "north"}}]]
