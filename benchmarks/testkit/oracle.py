"""Brute force, written pair by pair and sharing no code with the product, and the real data sets."""

import math
from pathlib import Path

import numpy as np
import pytest

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the real data sets are not in ../shared/data")


def edit(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        previous, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(previous[j] + 1, row[-1] + 1, previous[j - 1] + (x != y)))
    return row[-1]


def jaccard(a, b):
    a, b = (item if isinstance(item, set) else set(enumerate(item)) for item in (a, b))
    return len(a ^ b) / len(a | b) if a | b else 0.0


def dot(a, b):
    return sum(float(x) * float(y) for x, y in zip(a, b, strict=True))


DISTANCES = {
    "l1": lambda a, b: sum(abs(float(x) - float(y)) for x, y in zip(a, b, strict=True)),
    "l2": lambda a, b: math.sqrt(sum((float(x) - float(y)) ** 2 for x, y in zip(a, b, strict=True))),
    "linf": lambda a, b: max(abs(float(x) - float(y)) for x, y in zip(a, b, strict=True)),
    "cosine": lambda a, b: 1 - dot(a, b) / math.sqrt(dot(a, a) * dot(b, b)),
    "dot": lambda a, b: -dot(a, b),
    "hamming": lambda a, b: sum(x != y for x, y in zip(a, b, strict=True)),
    "bits": lambda a, b: (int.from_bytes(a) ^ int.from_bytes(b)).bit_count(),
    "jaccard": jaccard,
    "edit": edit,
}


def ranked(metric, objects, query):
    """(distance, id) for each of {id: object}, nearest first."""
    return sorted((DISTANCES[metric](query, item), id) for id, item in objects.items())


def pairs(hits):
    return [(hit.distance, hit.id) for hit in hits]


def assert_same_up_to_rounding(hits, ranking, k):
    """For distances that two correct programs round differently, which lets near ties change places."""
    true_distance = {id: distance for distance, id in ranking}
    found = pairs(hits)
    assert found == sorted(set(found))
    assert [distance for distance, _ in found] == pytest.approx([d for d, _ in ranking[:k]], abs=1e-9)
    assert [distance for distance, _ in found] == pytest.approx(
        [true_distance[id] for _, id in found], abs=1e-9
    )


def real(name):
    """A real data set's metric and objects."""
    if name == "words":
        return "edit", np.array((DATA / "strings/words.txt").read_text().split(), dtype=object)
    file = {
        "yeast": "yeast/yeast.csv",
        "mush": "mush/mush.csv",
        "shuttle": "shuttle/shuttle.csv",
        "temps": "temps/temps.csv.gz",
    }[name]
    rows = np.loadtxt(DATA / file, delimiter=",", skiprows=1, dtype=str if name == "mush" else float)
    return "jaccard" if name == "mush" else "l1", rows
