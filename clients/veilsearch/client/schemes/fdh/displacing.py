"""δ-`fdh` hashes a stand-in for each object, at least δ away. The object itself is sealed unchanged.

The move is drawn from the key, the id and the content. Were it fresh each time, the server could average it
away over uploads of one record.
"""

import hmac
import math
from collections.abc import Callable
from itertools import count
from typing import Any

import msgspec
import numpy as np

from veilsearch.client.inputs.limits import MAX_MAGNITUDE, MAX_OBJECT_BYTES
from veilsearch.client.metrics import Batch
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.schemes import draws
from veilsearch.client.schemes.gap import infeasible

Move = Callable[[Any, float, bytes], Any]

BEYOND = 1 + 1e-9  # so that rounding leaves no move short
SHORTEST_MOVE = 1 / MAX_MAGNITUDE  # a shorter one could round to none
FOREIGN = object()  # a category or an item that matches none that is stored


def _in_norm(order: float) -> Move:
    def move(vector: Batch, gap: float, seed: bytes) -> Batch:
        step = draws.normal(seed, len(vector))
        step *= max(gap, SHORTEST_MOVE) * BEYOND / np.linalg.norm(step, order)
        while np.linalg.norm(vector + step - vector, order) < gap:  # a large value can swallow a small step
            step *= 2
        return np.asarray(vector + step)

    return move


def _turn(vector: Batch, gap: float, seed: bytes) -> Batch:
    _require(gap, 2.0)
    unit: Batch = vector.astype(float) / np.linalg.norm(vector.astype(float))
    if len(unit) == 1:
        return -unit
    aside = draws.normal(seed, len(unit))
    aside -= (aside @ unit) * unit
    angle = 2 * math.asin(min(math.sqrt(gap / 2) * BEYOND, 1))
    return np.asarray(math.cos(angle) * unit + math.sin(angle) * aside / np.linalg.norm(aside))


def _blank(row: Batch, gap: float, seed: bytes) -> Batch:
    """Under Hamming distance NaN differs from every number, as FOREIGN does from every category."""
    _require(gap, len(row))
    moved = row.astype(object if row.dtype == object else float)
    moved[draws.permutation(seed, len(row))[: math.ceil(gap)]] = FOREIGN if row.dtype == object else np.nan
    return moved


def _blank_share(row: Batch, gap: float, seed: bytes) -> Batch:
    _require(gap, 1.0)
    return _blank(row, next(n for n in count() if 2 * n / (len(row) + n) >= gap), seed)


def _flip(row: Batch, gap: float, seed: bytes) -> Batch:
    bits = np.unpackbits(row)
    _require(gap, len(bits))
    bits[draws.permutation(seed, len(bits))[: math.ceil(gap)]] ^= 1
    return np.packbits(bits)


def _misspell(text: str, gap: float, seed: bytes) -> str:
    """Each character that the text lacks costs one edit, wherever it stands."""
    foreign = next(character for character in map(chr, count(0xE000)) if character not in text)
    characters = list(text.ljust(math.ceil(gap)))
    for position in draws.permutation(seed, len(characters))[: math.ceil(gap)]:
        characters[position] = foreign
    return "".join(characters)


def _misspell_in_place(text: str, gap: float, seed: bytes) -> str:
    _require(gap, len(text))
    return _misspell(text, gap, seed)


def _edit(text: str, gap: float, seed: bytes) -> str:
    _require(gap, MAX_OBJECT_BYTES)
    return _misspell(text, gap, seed)


def _thinned(items: list[Any], gap: float, seed: bytes) -> list[Any]:
    _require(gap, 1.0)
    dropped = next(n for n in count() if n / max(len(items), 1) >= gap)
    return [items[position] for position in draws.permutation(seed, len(items))[dropped:]]


def _thin_set(items: frozenset[Any], gap: float, seed: bytes) -> frozenset[Any]:
    kept = _thinned(sorted(items, key=repr), gap, seed)
    return frozenset(kept if items else [FOREIGN])


def _thin_bits(row: Batch, gap: float, seed: bytes) -> Batch:
    kept, moved = _thinned(np.flatnonzero(row).tolist(), gap, seed), np.zeros_like(row)
    moved[kept if row.any() else draws.permutation(seed, len(row))[0]] = 1
    return moved


MOVES: dict[tuple[str, str], Move] = {
    ("l1", "vectors"): _in_norm(1),
    ("l2", "vectors"): _in_norm(2),
    ("linf", "vectors"): _in_norm(math.inf),
    ("cosine", "vectors"): _turn,
    ("hamming", "vectors"): _blank,
    ("hamming", "categories"): _blank,
    ("hamming", "strings"): _misspell_in_place,
    ("bits", "bytes"): _flip,
    ("bits", "hex"): _flip,
    ("jaccard", "categories"): _blank_share,
    ("jaccard", "sets"): _thin_set,
    ("jaccard", "bits"): _thin_bits,
    ("edit", "strings"): _edit,
}


def displaced(move: Move, ids: Batch, objects: Batch, gap: float, secret: bytes) -> Batch:
    moved = []
    for id, item in zip(ids, objects, strict=True):
        seed = hmac.digest(secret, msgspec.msgpack.encode((id, _content(item))), "sha256")
        moved.append(move(item, gap, seed))
    return np.stack(moved) if objects.ndim == 2 else boxed(moved)


def _content(item: Any) -> Any:
    """The same for equal objects, whatever type or order they were stored in."""
    if isinstance(item, np.ndarray):
        return item.tolist() if item.dtype == object else (item.astype("<f8") + 0.0).tobytes()
    return sorted(item, key=repr) if isinstance(item, frozenset) else item


def _require(gap: float, largest: float) -> None:
    if gap > largest:
        raise infeasible(gap, largest)
