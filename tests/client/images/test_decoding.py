"""Images load as a person sees them, and those that cannot are named."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from testkit.oracle import DATA, needs_data
from veilsearch.client import InvalidInput, NotFound
from veilsearch.client.images import extract
from veilsearch.client.images.decoding import decode


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def difference(a, b):
    assert a.size == b.size
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(drawing, kind, orientation):
    stored = drawing(0)
    stored.getexif()[0x0112] = orientation
    file, upright = saved(stored, kind, exif=stored.getexif()), ImageOps.exif_transpose(stored)
    assert difference(decode(file, "it"), upright) < 8
    assert difference(decode(file, "it", 1200), decode(upright, "it", 1200)) < 8


def test_cmyk_sixteen_bits_and_floats(drawing):
    image = drawing(0)
    assert difference(decode(saved(image.convert("CMYK"), "JPEG", quality=95), "it"), image) < 4
    grey = np.array(image.convert("L"))
    grey[0, 0] = 255
    expected = Image.fromarray(grey).convert("RGB")
    for values, kind in [
        (grey * np.uint16(257), "PNG"),
        (grey * np.uint16(16), "TIFF"),
        (grey / 255, "TIFF"),
    ]:
        assert difference(decode(saved(Image.fromarray(values), kind), "it"), expected) < 1


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP")]
)
def test_what_is_transparent_is_white(mode, kind):
    image = Image.new("RGBA", (32, 32), (200, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 16, 32))
    seen = decode(saved(image.convert(mode), kind, lossless=True), "it")
    assert (seen.getpixel((2, 2)), seen.getpixel((30, 2))) == ((0, 0, 0), (255, 255, 255))


@pytest.mark.parametrize("kind", ["GIF", "TIFF", "PNG", "WEBP"])
def test_the_first_frame(drawing, kind):
    file = saved(drawing(0), kind, save_all=True, append_images=[drawing(1)], lossless=True)
    assert difference(decode(file, "it"), drawing(0)) < 1


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    red = Image.new("RGB", (20, 20), "red")
    assert (
        difference(decode(saved(red, "PNG", icc_profile=swapped), "it"), Image.new("RGB", (20, 20), "blue"))
        < 2
    )
    assert difference(decode(saved(red, "PNG", icc_profile=b"broken"), "it"), red) == 0


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 2)])
@pytest.mark.parametrize("extractor", ["global", "clusters", "hash"])
def test_any_shape_has_features(size, extractor):
    [features] = extract([Image.new("RGB", size, "teal")], extractor)
    assert all(np.isfinite(part).all() for part in features)


def claiming(width, height):
    file = saved(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_files_are_named(drawing, tmp_path):
    for content, message in [
        (b"", "is damaged"),
        (saved(drawing(0), "EPS"), "not an image in one of these formats"),
        (saved(drawing(0), "JPEG")[:1500], "truncated"),
        (claiming(10_001, 10_000), "100 megapixels"),
        (claiming(100_000, 100_000), "100 megapixels"),
    ]:
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(InvalidInput, match=rf"bad\.jpg.*{message}"):
            extract([tmp_path / "bad.jpg"])
    with pytest.raises(NotFound, match=r"absent\.jpg"):
        extract([tmp_path / "absent.jpg"])


@needs_data
def test_the_odd_images():
    files = [file for file in (DATA / "odd_images").iterdir() if file.suffix != ".txt"]
    seen = {file.name: decode(file, file.name, 2500) for file in files}
    for a, b in [
        ("Landscape_1.jpg", "Landscape_6.jpg"),
        ("Portrait_1.jpg", "Portrait_5.jpg"),
        ("flower.jpg", "flower.webp"),
        ("hopper.jpg", "hopper_orientation_3.jpg"),
        ("hopper.jpg", "hopper_orientation_6.webp"),
        ("hopper.jpg", "hopper_orientation_8.jpg"),
        ("iss634.gif", "iss634.webp"),
        ("pil123p.png", "pil123rgba.png"),
        ("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg"),
        ("16bit.cropped.tif", "16bit.MM.cropped.tif"),
    ]:
        assert difference(seen[a], seen[b]) < 8, b
    assert np.ptp(seen["16bit.cropped.tif"]) > 50
    assert seen["transparent.webp"].getpixel((0, 0)) == seen["i_trns.png"].getpixel((25, 25)) == (255,) * 3
    assert seen["multipage.tiff"].getpixel((0, 0)) == (0, 128, 0)
