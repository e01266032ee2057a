import numpy as np
import pytest
from PIL import Image, ImageDraw


def _drawing(seed, size=(160, 120)):
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", size, tuple(rng.integers(256, size=3).tolist()))
    pen = ImageDraw.Draw(image)
    for _ in range(14):
        corner = rng.random(2) * size * 0.8
        box = [*corner, *(corner + rng.uniform(0.1, 0.4, 2) * size)]
        (pen.ellipse if rng.random() < 0.5 else pen.rectangle)(box, tuple(rng.integers(256, size=3).tolist()))
    return image


@pytest.fixture
def drawing():
    """Makes a picture of coloured shapes from a seed."""
    return _drawing


@pytest.fixture
def photos(tmp_path):
    """A folder of twelve JPEGs, in two subfolders."""
    for seed in range(12):
        path = tmp_path / "photos" / "ab"[seed % 2] / f"{seed}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        _drawing(seed).save(path, quality=90)
    return tmp_path / "photos"
