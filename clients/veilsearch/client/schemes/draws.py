"""Random numbers that a seed must give again in every later release.

They are read from SHAKE-256, because NumPy does not promise to keep its streams. Each call starts the
stream anew, so a seed serves for one draw.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from veilsearch.client.metrics import Matrix


def uniform(seed: bytes, count: int) -> Matrix:
    """Values strictly between 0 and 1."""
    words = np.frombuffer(hashlib.shake_256(seed).digest(4 * count), "<u4")
    return np.asarray((words + 0.5) / 2**32)


def normal(seed: bytes, count: int) -> Matrix:
    return np.asarray(ndtri(uniform(seed, count)))


def permutation(seed: bytes, count: int) -> NDArray[np.intp]:
    return np.argsort(uniform(seed, count), kind="stable")
