"""Small generated stand-ins for the data sets in the manual's folder `DATA`, under the same names."""

import gzip

import numpy as np
from PIL import Image

POINTS = np.random.default_rng(0).normal(size=(1200, 4)).cumsum(axis=1).round(2)


def placed(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_table(path, rows):
    np.savetxt(placed(path), rows, "%s", ",", header="a,b,c,d", comments="")


def write_baskets(data):
    rng = np.random.default_rng(0)
    baskets = [list(map(str, rng.choice(150, rng.integers(2, 6), replace=False))) for _ in range(300)]
    for name, separator in (("bms1.dat", " "), ("bms2.dat.gz", " "), ("groceries.csv", ",")):
        text = "\n".join(map(separator.join, baskets)).encode()
        placed(data / "transactions" / name).write_bytes(gzip.compress(text) if ".gz" in name else text)


def write_adult(data):
    rows = "".join(f"{20 + row % 13},job{row % 7}\n" for row in range(300))
    placed(data / "adult" / "adult.csv.gz").write_bytes(gzip.compress(f"age,occupation\n{rows}".encode()))


def write_pictures(folder, suffix=".png"):
    """Blotches, in which one channel is the brightest for each category."""
    rng = np.random.default_rng(0)
    for channel, category in enumerate(["red", "green", "blue"]):
        for number in range(15):
            pixels = rng.integers(80, size=(12, 16, 3)) + 110 * (np.arange(3) == channel)
            image = Image.fromarray(pixels.astype(np.uint8)).resize((160, 120))
            image.save(placed(folder / category / f"{number}{suffix}"))
