"""Keyed p-stable LSH: which cells of a server table a vector lies in, under Euclidean distance.

A table's hash joins e values ⌊(a·x + b)/w⌋. Its cell's tag is a keyed hash of that, so the server learns
which records share a cell and nothing about where the cell is.
"""

import os
from collections.abc import Iterator
from functools import lru_cache

import msgspec
import numpy as np
from scipy.special import ndtr, ndtri

from veilsearch.client.crypto import sealing
from veilsearch.client.metrics import Matrix
from veilsearch.client.schemes import draws
from veilsearch.v1.chain import split_addresses
from veilsearch.v1.limits import TAG_BYTES

NEIGHBOURS = 10  # of a query, which a plan's recall is for
TABLES = (8, 16, 32, 64)
HASHES = (2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24)
TABLE_PRICE = 2e-4  # one more table must spare each query this share of the records
RANDOM_PAIRS = 4096
VALUES_AT_ONCE = 1 << 22
PROBES, PROBE_REACHES = 4, (0.25, 0.5, 1.0)  # points around a query, and how far they go, as shares of w


class LshPlan(msgspec.Struct, frozen=True, array_like=True):
    width: float  # the paper's w
    hashes: int  # e
    tables: int  # λ
    salt: bytes  # so that each build has functions and tags of its own


def chance_of_meeting(distances: Matrix, width: float, hashes: int, tables: int) -> Matrix:
    """The probability that two vectors this far apart share a cell in some table."""
    c = width / np.clip(distances, width * 1e-12, width * 1e6)
    collision = 1 - 2 * ndtr(-c) + 2 * np.expm1(-c * c / 2) / (c * np.sqrt(2 * np.pi))
    return np.asarray(1 - (1 - collision**hashes) ** tables)


def plan(vectors: Matrix, near: Matrix, recall: float, tables: int | None = None) -> LshPlan:
    """The plan that reaches `recall` and examines least.

    `near` holds the distances from a sample of the vectors to those of their true neighbours.
    """
    pairs = np.random.default_rng().integers(len(vectors), size=(RANDOM_PAIRS, 2))
    far = np.array([np.linalg.norm(np.subtract(vectors[a], vectors[b], dtype=float)) for a, b in pairs])
    if not near.any():  # every record has its duplicates, and only a new query will be at any distance
        near = far[far > 0][:1] if far.any() else np.ones(1)
    near = np.quantile(near, (np.arange(256) + 0.5) / 256) if np.count_nonzero(near) > 256 else near

    def fitted(hashes: int, tables: int) -> tuple[float, LshPlan]:
        low, high = float(near[near > 0].min()) / 2, float(near.max()) * 1e4
        while high > low * 1.002:
            middle = low * (high / low) ** 0.5
            enough = chance_of_meeting(near, middle, hashes, tables).mean() >= recall
            low, high = (low, middle) if enough else (middle, high)
        share = float(chance_of_meeting(far, high, hashes, tables).mean())
        return share + TABLE_PRICE * tables, LshPlan(high, hashes, tables, os.urandom(16))

    choices = (fitted(hashes, count) for count in ([tables] if tables else TABLES) for hashes in HASHES)
    return min(choices, key=lambda choice: choice[0])[1]


class Lsh:
    def __init__(self, secret: bytes, plan: LshPlan, dimensions: int) -> None:
        self._plan = plan
        self._keys, self._directions, self._offsets = _functions(secret, plan, dimensions)

    def tags(self, vectors: Matrix) -> list[bytes]:
        """For each vector, the tags of its cells, joined in an order that does not show their tables."""
        width, hashes, tables = self._plan.width, self._plan.hashes, self._plan.tables
        vectors = np.asarray(vectors, float)
        by_table: list[bytes] = []
        # A few tables at a time, but all the vectors, so that no cell's tag is worked out twice.
        step = max(1, VALUES_AT_ONCE // (len(vectors) * hashes))
        for start in range(0, tables, step):
            columns = slice(start * hashes, (start + step) * hashes)
            scaled = vectors @ self._directions[:, columns] / width + self._offsets[columns]
            # Adding 0 turns −0.0 into 0.0, which has other bytes.
            cells = (np.floor(scaled) + 0.0).astype("<f8", order="C").view(f"V{8 * hashes}")
            by_table += map(_tagged, self._keys[start : start + step], cells.T.tolist())
        tags = np.frombuffer(b"".join(by_table), f"V{TAG_BYTES}").reshape(tables, -1)
        order = np.argsort(tags.view("<u8")[:, ::2].T)
        return [row.tobytes() for row in np.take_along_axis(tags.T, order, axis=1)]

    def widening(self, vector: Matrix) -> Iterator[set[bytes]]:
        """A query's tags and then, should it find too little, those of points ever further around it."""
        seen = set(split_addresses(self.tags(vector[None])[0]))
        yield set(seen)
        for number, reach in enumerate(PROBE_REACHES):
            # The seed is no secret: it only makes a repeated query find the same.
            steps = draws.normal(bytes([number]), PROBES * len(vector)).reshape(PROBES, -1)
            steps *= reach * self._plan.width / np.linalg.norm(steps, axis=1, keepdims=True)
            new = set(split_addresses(b"".join(self.tags(vector + steps)))) - seen
            seen |= new
            yield new


def _tagged(key: bytes, cells: list[bytes]) -> bytes:
    tag_of = {cell: sealing.keyed_tag(key, cell) for cell in set(cells)}
    return b"".join(map(tag_of.__getitem__, cells))


@lru_cache(4)
def _functions(secret: bytes, plan: LshPlan, dimensions: int) -> tuple[list[bytes], Matrix, Matrix]:
    count = plan.tables * plan.hashes
    seed = sealing.derive(secret, "lsh functions", plan.salt)
    uniform = draws.uniform(seed, (dimensions + 1) * count).reshape(-1, count)
    keys = [sealing.derive(secret, f"lsh table {table}", plan.salt) for table in range(plan.tables)]
    return keys, ndtri(uniform[1:]), uniform[0]
