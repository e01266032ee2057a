"""The rows of one version of a server table, as arrays, and the searches that run on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from veilsearch.services.errors import BadRequest
from veilsearch.services.storage.base import StoredRow
from veilsearch.services.tag_index import GONE, Positions, TagIndex, Words
from veilsearch.v1.index_pb2 import Row
from veilsearch.v1.limits import ADDRESS_BYTES, TAG_BYTES

WORD_BYTES = 8
BYTES_PER_TAG = TAG_BYTES + 3 * WORD_BYTES  # in its row, and in the index
BYTES_OBJECT = 48  # what Python adds to a string of bytes
ROWS_PER_BLOCK = 1 << 16  # a block's scratch arrays stay in the processor's cache


@dataclass(frozen=True)
class ServerTable:
    """Rows are in the order of their numbers, which breaks ties alike on every replica."""

    numbers: NDArray[np.int64]
    addresses: NDArray[np.void]
    key_bytes: int
    words: Words  # of the keys, a column for each row, so that a scan runs along contiguous memory
    tags: NDArray[np.object_]  # each row's, joined
    index: TagIndex

    @classmethod
    def of(cls, rows: Sequence[StoredRow]) -> Self:
        numbers, addresses, keys, tags = zip(*sorted(rows), strict=True) if rows else ((), (), (b"",), ())
        if len(set(map(len, keys))) > 1:
            raise _mixed_keys()
        return cls(
            np.array(numbers, np.int64),
            np.frombuffer(b"".join(addresses), f"V{ADDRESS_BYTES}"),
            len(keys[0]),
            np.ascontiguousarray(_words(keys)[: len(rows)].T),
            np.fromiter(tags, object, len(rows)),
            TagIndex.of(tags),
        )

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def nbytes(self) -> int:
        arrays = self.numbers.nbytes + self.addresses.nbytes + self.words.nbytes + self.tags.nbytes
        return arrays + BYTES_PER_TAG * len(self.index) + BYTES_OBJECT * min(len(self), len(self.index))

    def changed(self, retired: Sequence[int], born: Self) -> Self:
        kept = np.flatnonzero(~np.isin(self.numbers, retired))
        if not len(kept):
            return born
        if len(born) and born.key_bytes != self.key_bytes:
            raise _mixed_keys()
        numbers = np.concatenate([self.numbers, born.numbers])
        rows = np.concatenate([kept, np.arange(len(self), len(numbers))])
        rows = rows[np.argsort(numbers[rows], kind="stable")]
        moved_to = np.full(len(numbers), GONE)
        moved_to[rows] = np.arange(len(rows))
        return type(self)(
            numbers[rows],
            np.concatenate([self.addresses, born.addresses])[rows],
            self.key_bytes,
            (np.hstack([self.words, born.words]) if len(born) else self.words).take(rows, axis=1),
            np.concatenate([self.tags, born.tags])[rows],
            self.index.moved(moved_to).merged(born.index.moved(moved_to[len(self) :])),
        )

    def rows(self, positions: Positions) -> list[Row]:
        numbers, addresses = self.numbers[positions].tolist(), self.addresses[positions].tolist()
        keys = self.words.take(positions, axis=1).T
        return [
            Row(number=number, address=address, key=key.tobytes()[: self.key_bytes], tags=tags)
            for number, address, key, tags in zip(numbers, addresses, keys, self.tags[positions], strict=True)
        ]

    def numbered(self, numbers: Sequence[int]) -> Positions:
        return np.flatnonzero(np.isin(self.numbers, numbers))

    def cells(self, tags: bytes, limit: int) -> tuple[Positions, list[int]]:
        """The first rows under each tag in turn, and how many that is for each."""
        positions, cell = self.index.find(tags)
        cell, positions = np.divmod(np.sort(cell * len(self) + positions), max(len(self), 1))
        wanted = np.arange(len(cell)) - np.searchsorted(cell, cell) < limit
        return positions[wanted], np.bincount(cell[wanted], minlength=len(tags) // TAG_BYTES).tolist()

    def under_any(self, tags: bytes) -> Positions:
        found = np.zeros(len(self), bool)
        found[self.index.find(tags)[0]] = True
        return np.flatnonzero(found)

    def by_hamming(self, key: bytes, limit: int) -> Positions:
        return _smallest(_differing_bits(self.words, self._checked(key)), limit)

    def by_product(self, vector: bytes, among: Positions, limit: int) -> Positions:
        values = self._checked(vector).view("<f8")
        if len(vector) % WORD_BYTES or not np.isfinite(values).all():
            raise BadRequest("a vector is made of finite float64 values")
        with np.errstate(all="ignore"):
            products = np.einsum("i,ij->j", values, self.words.take(among, axis=1).view("<f8"))
        return among[_smallest(np.nan_to_num(products, nan=np.inf), limit)]

    def within(self, key: bytes, masks: Sequence[bytes], radius: int, limit: int) -> tuple[Positions, int]:
        """Of the rows that match, those nearest on the bits of all the masks; and how many match."""
        wanted, near = self._checked(key), np.zeros(len(self), bool)
        revealed = np.zeros_like(wanted)
        for mask in map(self._checked, masks):
            near |= _differing_bits(self.words, wanted, mask) <= min(radius, 8 * len(key))
            revealed |= mask
        among = np.flatnonzero(near)
        distances = _differing_bits(self.words.take(among, axis=1), wanted, revealed)
        return among[_smallest(distances, limit)], len(among)

    def _checked(self, key: bytes) -> Words:
        if len(self) and len(key) != self.key_bytes:
            raise BadRequest(f"this table's keys have {self.key_bytes} bytes, not {len(key)}")
        return _words([key]).ravel()[: len(self.words)]


def _words(keys: Sequence[bytes]) -> Words:
    """Keys of one length, each filled out with zeros to whole words."""
    padding = bytes(-len(keys[0]) % WORD_BYTES)
    return np.frombuffer(padding.join(keys) + padding, "<u8").reshape(len(keys), -1)


def _differing_bits(words: Words, key: Words, mask: Words | None = None) -> NDArray[Any]:
    """Between the key and each column."""
    totals: NDArray[Any] = np.zeros(words.shape[1], np.uint16 if key.nbytes < 8192 else np.uint32)
    used = range(len(key)) if mask is None else np.flatnonzero(mask).tolist()
    for start in range(0, len(totals), ROWS_PER_BLOCK):
        block = slice(start, start + ROWS_PER_BLOCK)
        for word in used:
            differing = words[word, block] ^ key[word]
            if mask is not None:
                differing &= mask[word]
            totals[block] += np.bitwise_count(differing)
    return totals


def _smallest(scores: NDArray[Any], limit: int) -> Positions:
    """In order, and the earlier of two that tie first."""
    if limit < len(scores):
        chosen = np.flatnonzero(scores <= np.partition(scores, limit)[limit])
        return chosen[np.argsort(scores[chosen], kind="stable")[:limit]]
    return np.argsort(scores, kind="stable")


def _mixed_keys() -> BadRequest:
    return BadRequest("the table's keys differ in length; `compact` rebuilds it")
