"""Collections of images, from Python."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy.spatial.distance import cdist

from testkit.oracle import DATA, needs_data
from veilsearch.client import AsyncClient, Client, Extractor, InvalidInput
from veilsearch.client.images import EXTRACTORS, extract


def listed(photos):
    files = sorted(photos.rglob("*.jpg"))
    return [file.stem for file in files], files


@pytest.mark.parametrize("extractor", EXTRACTORS)
def test_a_reader_finds_a_rotated_copy_and_opens_the_original(client, services, photos, drawing, extractor):
    stored = client.create_collection("photos", extractor=extractor)
    assert len(stored.query(drawing(0))) == 0
    ids, files = listed(photos)
    stored.upsert(ids[:9], files[:9])
    stored.upsert(ids[9:], list(map(str, files[9:])))
    stored.compact()
    exif = Image.Exif()
    exif[0x0112] = 6
    drawing(3).rotate(90, expand=True).save(photos / "turned.jpg", exif=exif, quality=90)

    with Client(services.location, stored.reader_key()) as reader:
        opened = reader.collection("photos")
        assert (opened.info().extractor, opened.info().metric) == (extractor, EXTRACTORS[extractor].metric)
        assert opened.query(photos / "turned.jpg")[0].id == "3"
        exact = opened.query_many(files, k=1)
        assert [(result[0].id, result[0].distance) for result in exact] == [(id, 0) for id in ids]
        assert opened.open_payload("3").read() == (photos / "b/3.jpg").read_bytes()


def test_images_come_in_any_form_and_features_pass_through(client, photos):
    file = photos / "a/0.jpg"
    stored = client.create_collection("photos", "l1", extractor="global")
    forms = [file, file.read_bytes(), Image.open(file), np.asarray(Image.open(file)), *extract([file]), file]
    stored.upsert(None, forms, payloads=[None] * 5 + [b"own"])
    assert [stored.open_payload(id).read() for id in "015"] == [file.read_bytes()] * 2 + [b"own"]
    for id in "23":
        assert np.array_equal(Image.open(stored.open_payload(id)), Image.open(file))
    assert stored.get(["4"])["4"].payload_size is None
    assert [hit.distance for hit in stored.iter_nearest(file)] == [0] * 6


def test_a_corrupt_file_is_named_and_nothing_is_stored(tmp_path, key, photos):
    ids, files = listed(photos)
    files[-1].write_bytes(files[-1].read_bytes()[:2000])
    with Client(tmp_path / "vault", key) as client:
        stored = client.create_collection("photos", extractor="global")
        before = set((tmp_path / "vault").rglob("*"))
        with pytest.raises(InvalidInput, match=files[-1].name):
            stored.upsert(ids, files)
        assert stored.count() == 0
        assert set((tmp_path / "vault").rglob("*")) == before


def test_two_writers_end_up_with_one_vocabulary(client, services, key, photos):
    ids, files = listed(photos)
    first = client.create_collection("photos", extractor="sift")
    with Client(services.location, key) as other:
        behind = other.collection("photos")
        first.upsert(ids[:6], files[:6])
        behind.upsert(ids[6:], files[6:])
    assert [result[0].distance for result in first.query_many(files, k=1)] == [0] * 12


def mean_colour(image):
    return np.asarray(image).mean(axis=(0, 1))


@pytest.mark.parametrize(
    "own",
    [
        Extractor("mean", mean_colour, "l2"),
        Extractor("mean", lambda images: np.array(list(map(mean_colour, images))), pixels=400, batched=True),
    ],
)
def test_an_extractor_of_your_own(client, photos, own):
    ids, files = listed(photos)
    client.create_collection("photos", extractor=own).upsert(None, files * 3)
    assert client.collection("photos", extractor=own).query(files[5])[0].id in {"5", "17", "29"}
    bare = client.collection("photos")
    assert len(bare.query(id="0", k=len(ids))) == len(ids)
    with pytest.raises(InvalidInput, match="extractor of its own, 'mean'"):
        bare.query(files[0])
    with pytest.raises(InvalidInput, match="extractor is 'mean', not 'other'"):
        client.collection("photos", extractor=Extractor("other", mean_colour))
    with pytest.raises(InvalidInput, match=r"failed on .*0\.jpg.*ZeroDivisionError"):
        client.collection("photos", extractor=Extractor("mean", lambda _: 1 / 0)).query(files[0])
    with pytest.raises(InvalidInput, match="one object for each image"):
        client.collection("photos", extractor=Extractor("mean", lambda _: [], batched=True)).query(files[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs a metric"),
        ({"extractor": "edges"}, "choose from global"),
        ({"extractor": "global", "metric": "emd"}, "is for l2"),
        ({"extractor": Extractor("hash", mean_colour)}, "no built-in extractor has"),
    ],
)
def test_bad_settings(client, settings, message):
    with pytest.raises(InvalidInput, match=message):
        client.create_collection("photos", **settings)


async def test_async(services, key, photos):
    async with AsyncClient(services.location, key) as client:
        stored = await client.create_collection("photos", extractor="hash")
        await stored.upsert(*listed(photos))
        assert (await stored.query(photos / "a/2.jpg"))[0].id == "2"


def test_the_hash_survives_rescaling_brightening_and_recompression(drawing, tmp_path):
    originals = [drawing(seed) for seed in range(30)]
    for seed, image in enumerate(originals):
        ImageEnhance.Brightness(image.reduce(2)).enhance(1.1).save(tmp_path / f"{seed}.jpg", quality=20)
    copies = extract([tmp_path / f"{seed}.jpg" for seed in range(30)], "hash")
    assert cdist(copies, extract(originals, "hash"), "hamming").argmin(axis=1).tolist() == list(range(30))


@pytest.mark.parametrize(
    ("missing", "call", "extra"),
    [
        ("PIL", "c.create_collection('p', extractor='global').query(b'')", "images"),
        ("ot", "c.create_collection('p', 'emd').upsert(None, [([0], [1]), ([1], [1])])", "emd"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, missing, call, extra):
    script = (
        f"import sys; sys.modules[{missing!r}] = None; from veilsearch.client import Client, Key;"
        f"c = Client(sys.argv[1], Key.generate()); {call}"
    )
    run = subprocess.run([sys.executable, "-c", script, tmp_path / "vault"], capture_output=True, text=True)
    assert f"pip install 'veilsearch[{extra}]'" in run.stderr.splitlines()[-1]


@needs_data
def test_precision_on_corel():
    vectors = extract(sorted((DATA / "corel1k").glob("*/*.jpg")))
    nearest = (cdist(vectors, vectors) + np.diag([np.inf] * 1000)).argsort(axis=1)[:, :10]
    assert (nearest // 100 == np.arange(1000)[:, None] // 100).mean() >= 0.79
