"""The built-in distances, each from one batch to another, in float64."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import Hamming, Levenshtein

from veilsearch.client.metrics.forms import Batch
from veilsearch.client.metrics.space import Matrix


def _floats(batch: Batch) -> Matrix:
    return np.asarray(batch, np.float64)


def cdist(a: Batch, b: Batch, name: Any) -> Matrix:
    from scipy.spatial import distance  # slower to import than most commands are to run

    return _floats(distance.cdist(_floats(a), _floats(b), name))


l1, l2, linf = (partial(cdist, name=name) for name in ("cityblock", "euclidean", "chebyshev"))


def unit(batch: Batch) -> Matrix:
    rows = _floats(batch)
    return _floats(rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None])


def chord(a: Batch, b: Batch) -> Matrix:
    """1 − cos is not a metric, but it is half the square of this one."""
    return l2(unit(a), unit(b))


def chord_to_cosine(chords: Matrix) -> Matrix:
    return chords * chords / 2


def cosine_to_chord(distances: Matrix) -> Matrix:
    return _floats(np.sqrt(np.maximum(distances, 0) * 2))


def negative_dot(a: Batch, b: Batch) -> Matrix:
    # Not a BLAS product, whose rounding depends on where in the batch a row lies.
    return _floats(0.0 - np.einsum("ik,jk->ij", _floats(a), _floats(b)))


def differing_numbers(a: Batch, b: Batch) -> Matrix:
    return _floats(np.rint(cdist(a, b, "hamming") * a.shape[1]))


def differing_bits(a: Batch, b: Batch) -> Matrix:
    word = f"u{math.gcd(a.shape[1], 8)}"  # the widest that the rows divide into
    a, b = (np.ascontiguousarray(batch).view(word) for batch in (a, b))
    return _one_to_many(a, b, lambda row, rows: np.bitwise_count(rows ^ row).sum(axis=1))


def _between_strings(a: Batch, b: Batch, scorer: Any) -> Matrix:
    return _floats(process.cdist(a.tolist(), b.tolist(), scorer=scorer, dtype=np.int32))


differing_characters = partial(_between_strings, scorer=Hamming.distance)
edits = partial(_between_strings, scorer=Levenshtein.distance)


def differing_categories(a: Batch, b: Batch) -> Matrix:
    return _one_to_many(a, b, lambda row, rows: (rows != row).sum(axis=1))


def jaccard_categories(a: Batch, b: Batch) -> Matrix:
    """A row is the set of its (column, value) pairs, so each differing column adds two unshared ones."""
    differing = differing_categories(a, b)
    return _floats(2 * differing / (a.shape[1] + differing))


def jaccard_sets(a: Batch, b: Batch) -> Matrix:
    shared = _one_to_many(a, b, lambda one, many: np.fromiter(map(len, map(one.intersection, many)), float))
    return _jaccard(shared, np.fromiter(map(len, a), float), np.fromiter(map(len, b), float))


def jaccard_bits(a: Batch, b: Batch) -> Matrix:
    # Counts of up to 65,536 are exact in float32.
    shared = _floats(a.astype(np.float32) @ b.astype(np.float32).T)
    return _jaccard(shared, np.count_nonzero(a, axis=1), np.count_nonzero(b, axis=1))


def _jaccard(shared: Matrix, sizes_a: Batch, sizes_b: Batch) -> Matrix:
    union = sizes_a[:, None] + sizes_b - shared
    return _floats((union - shared) / np.maximum(union, 1))  # two empty sets are at distance 0


def _one_to_many(a: Batch, b: Batch, measure: Callable[[Any, Batch], Batch]) -> Matrix:
    """Apply a symmetric measure, looping in Python over the shorter batch only."""
    if len(a) > len(b):
        return _one_to_many(b, a, measure).T
    return np.array([measure(one, b) for one in a], np.float64).reshape(len(a), len(b))
