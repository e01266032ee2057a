"""The metadata index: a table with a row for each record, stored by key so that a filter reads only its keys.

Rows are in groups. A group has a page of its records' places, and a column page for each key that any of them
has. A filter reads every page of the keys that it names, so the server learns nothing of the values in it.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import msgspec
import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from veilsearch.client.inputs.filters import And, Condition, Filter, Not, Or
from veilsearch.client.store.columns import (
    MAYBE,
    NO,
    YES,
    Column,
    Verdicts,
)
from veilsearch.client.store.snapshot import Snapshot
from veilsearch.client.store.steps import Steps, together

GROUP_ROWS = 2032  # with its overhead, a page of places just fits the 8 KiB size class
MOST_KEYS, LONGEST_KEY = 64, 128
PLACE = np.dtype("<u4")
FREE = (1 << 32) - 1  # the place of a row that has no record
MATCHES_KEPT_BYTES = 32 << 20

_remembering = threading.Lock()


class Root(msgspec.Struct, array_like=True):
    places: list[bytes] = []  # a page for each group
    free: list[int] = []  # how many rows each group has without a record
    keys: dict[str, list[bytes]] = {}  # a page or nothing for each group; the list may stop short
    overflowed: bool = False  # whether some record has had a key that is not indexed

    def pages(self, key: str) -> dict[int, bytes]:
        return {group: address for group, address in enumerate(self.keys.get(key, ())) if address}


@dataclass(frozen=True)
class Matches:
    """What the index knows of a filter. MAYBE stands for a value or a key that it leaves out."""

    verdicts: Verdicts  # by row
    places: NDArray[np.uint32]  # of the rows that may pass
    exact: bool  # whether they all do
    derived: dict[Any, Any] = field(default_factory=dict)  # what a scheme has made of them


class MetadataIndex:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._address = snapshot, snapshot.state.metadata

    def matching(self, where: Filter) -> Steps[Matches | None]:
        """None if there is no index."""
        if not self._address:
            return None
        with _remembering:
            kept: LRUCache[tuple[bytes, Filter], Matches] | None = self._snapshot.hints.get("matches")
            if kept is None:
                kept = self._snapshot.hints["matches"] = LRUCache(MATCHES_KEPT_BYTES, _size)
            if matches := kept.get((self._address, where)):
                return matches
        root = yield from self.root()
        places, by_key = yield from self._load(root, root.keys.keys() & set(_keys_of(where)))
        verdicts = _verdicts(where, root, by_key)
        verdicts[places == FREE] = NO
        matches = Matches(verdicts, places[verdicts > NO], not (verdicts == MAYBE).any())
        if _size(matches) <= MATCHES_KEPT_BYTES:
            with _remembering:
                kept[self._address, where] = matches
        return matches

    def warm(self) -> Steps[None]:
        if self._address and (root := (yield from self.root())).keys:
            yield from self._load(root, root.keys)

    def root(self) -> Steps[Root]:
        return (
            (yield from self._snapshot.index_pages([self._address], _decode_root))[0]
            if self._address
            else Root()
        )

    def _load(
        self, root: Root, keys: Iterable[str]
    ) -> Steps[tuple[NDArray[np.uint32], dict[str, dict[int, Column]]]]:
        """Every row's place, and these keys' columns by group, in one round."""
        pages = {key: root.pages(key) for key in keys}
        loads: list[Steps[Any]] = [self._snapshot.index_pages(root.places, decode_places)]
        loads += [self._snapshot.index_pages(list(groups.values()), Column) for groups in pages.values()]
        places, *loaded = yield from together(loads)
        by_key = {
            key: dict(zip(pages[key], its, strict=True)) for key, its in zip(pages, loaded, strict=True)
        }
        return np.concatenate(places), by_key


def _verdicts(where: Filter, root: Root, by_key: Mapping[str, Mapping[int, Column]]) -> Verdicts:
    if isinstance(where, And | Or):
        parts = (_verdicts(part, root, by_key) for part in where.parts)
        return reduce(np.minimum if isinstance(where, And) else np.maximum, parts)
    if isinstance(where, Not):
        return np.subtract(YES, _verdicts(where.part, root, by_key), dtype=np.int8)
    assert isinstance(where, Condition)
    verdicts = np.zeros((len(root.places), GROUP_ROWS), np.int8)
    if root.overflowed and not root.keys.keys() >= set(_keys_of(where)):
        return verdicts.ravel() + np.int8(MAYBE)
    keys = list(_keys_of(where))  # the whole key is last, since a record that has it is judged by it alone
    for key in keys:
        for group, column in by_key.get(key, {}).items():
            rows, found = verdicts[group, : len(column.codes)], column.verdicts(where, key).take(column.codes)
            if key not in where.spellings:
                np.maximum(rows, found, out=rows)
            else:
                np.copyto(rows, found, where=column.codes > 0 if len(keys) > 1 else True)
    return verdicts.ravel()


def _keys_of(where: Filter) -> Iterator[str]:
    """The keys of a record that a filter can depend on. A dotted one may be a path from any of its starts."""
    if isinstance(where, Condition):
        yield from (where.key[:at] for at, letter in enumerate(where.key[: LONGEST_KEY + 1]) if letter == ".")
        yield from reversed(where.spellings)
    elif isinstance(where, And | Or | Not):
        for part in [where.part] if isinstance(where, Not) else where.parts:
            yield from _keys_of(part)


def decode_places(page: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(page.ljust(GROUP_ROWS * PLACE.itemsize, b"\xff"), PLACE)


def _decode_root(page: bytes) -> Root:
    return msgspec.msgpack.decode(page, type=Root)


def _size(matches: Matches) -> int:
    return matches.verdicts.nbytes + matches.places.nbytes + 1000
