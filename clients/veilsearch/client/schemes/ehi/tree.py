"""The stored tree: its root, its pivots, and the way from a page's number to the page."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.metrics import Batch, Matrix
from veilsearch.client.schemes.ehi import entries
from veilsearch.client.schemes.ehi.entries import Entries, addresses_of, numbers_of
from veilsearch.client.store.sealed_map import SealedMap
from veilsearch.client.store.snapshot import Snapshot
from veilsearch.client.store.steps import Steps, together


class Root(msgspec.Struct, array_like=True):
    """The scheme's state. The root is always an inner page, so that no cached page holds a record."""

    address: bytes = b""
    number: int = 0
    level: int = 1
    pivots: bytes = b""  # the address of their page; empty in a tree of balls alone
    parents: bytes = b""  # the root of the map from a page's number to its parent's
    next_number: int = 1
    built_on: int = 0  # how many records there were to draw the pivots from


@dataclass(frozen=True)
class Top:
    """What every search and every write starts from."""

    entries: Entries
    pivots: Batch


@dataclass(frozen=True)
class Visited:
    address: bytes
    entries: Entries


class Tree:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.space = snapshot, snapshot.space
        self.root = (
            msgspec.msgpack.decode(snapshot.state.index, type=Root) if snapshot.state.index else Root()
        )

    @property
    def parents(self) -> SealedMap:
        return SealedMap(self.snapshot, self.root.parents, Kind.INDEX)

    def coordinates(self, objects: Batch, pivots: Batch) -> Matrix:
        return self.space.distances(objects, pivots) if len(pivots) else np.empty((len(objects), 0))

    def top(self) -> Steps[Top]:
        both: list[Steps[Any]] = [self.pages([self.root.address]), self._pivots()]
        [root], pivots = yield from together(both)
        return Top(root, pivots)

    def pages(self, addresses: Sequence[bytes]) -> Steps[list[Entries]]:
        return self.snapshot.index_pages(addresses, self._decode)

    def is_cached(self, address: bytes) -> bool:
        return self.snapshot.cache.load(address, self._decode) is not None

    def warm(self) -> Steps[None]:
        addresses = [self.root.address]
        for _ in range(self.root.level):
            addresses = addresses_of(
                np.concatenate([page.links for page in (yield from self.pages(addresses))])
            )

    def all_leaves(self) -> Steps[dict[int, bytes]]:
        """It keeps no page decoded, since a scan needs only the links, which are a twentieth of one."""
        level = {self.root.number: self.root.address}

        def take(page: bytes) -> None:
            links = self._decode(page).links
            level.update(zip(numbers_of(links), addresses_of(links), strict=True))

        for _ in range(self.root.level):
            addresses = list(level.values())
            level.clear()
            yield from self.snapshot.visit_index_pages(addresses, take)
        return level

    def paths(self, leaves: Collection[int]) -> Steps[tuple[list[dict[int, Visited]], dict[int, bytes]]]:
        """The inner pages above these leaves, lowest level first, and the leaves' addresses."""
        wanted = [set(leaves)]
        for _ in range(self.root.level - 1):
            wanted.append(set((yield from self.parents.get(map(str, wanted[-1]))).values()))
        levels, addresses = [], {self.root.number: self.root.address}
        for children in reversed(wanted):
            pages = yield from self.pages(list(addresses.values()))
            levels.append(
                {n: Visited(a, page) for (n, a), page in zip(addresses.items(), pages, strict=True)}
            )
            below = (zip(numbers_of(page.links), addresses_of(page.links), strict=True) for page in pages)
            addresses = {number: address for page in below for number, address in page if number in children}
        return levels[::-1], addresses

    def _pivots(self) -> Steps[Batch]:
        if not self.root.pivots:
            return np.empty(0)
        unpack = self.space.form.unpack
        return (yield from self.snapshot.index_pages([self.root.pivots], lambda packed: unpack([packed])))[0]

    def _decode(self, plaintext: bytes) -> Entries:
        return entries.decode(self.space.form, plaintext)
