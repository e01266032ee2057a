"""What a scheme works on: one version of a collection to read, and a draft of the next to write."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from veilsearch.client.crypto import sealing
from veilsearch.client.crypto.keys import Secrets
from veilsearch.client.crypto.sealing import Kind, PageCipher
from veilsearch.client.metrics import Metric, Space, open_space
from veilsearch.client.store.addresses import AddressList
from veilsearch.client.store.cache import Section
from veilsearch.client.store.state import State
from veilsearch.client.store.steps import Steps, fetch
from veilsearch.client.transport.meter import LinkTimes
from veilsearch.v1.chain import address_of
from veilsearch.v1.index_pb2 import Row

T = TypeVar("T")

VISITED_PAGES = 2048  # in a round

Progress = Callable[[str, int, int], None]  # a stage, how much of it is done, and out of how much


def no_progress(stage: str, done: int, total: int) -> None:
    pass


def shuffled(items: Sequence[T]) -> list[T]:
    """The items in a fresh random order, as `Draft.flush` needs of the pages that are made from them."""
    return [items[position] for position in np.random.default_rng().permutation(len(items)).tolist()]


@dataclass
class Snapshot:
    state: State
    secrets: Secrets
    cache: Section
    times: LinkTimes
    hints: dict[Any, Any]  # what a scheme has learnt from earlier queries; it must not affect answers
    metric: Metric | None  # the user's own, if the collection has one

    @cached_property
    def space(self) -> Space:
        assert self.state.layout, "only a collection that has held an object has a space"
        return open_space(self.metric or self.state.metric, self.state.layout)

    def secret(self, purpose: str) -> bytes:
        """A secret that the owner and readers share for as long as the epoch lasts."""
        return sealing.derive(self.secrets.search, purpose)

    def index_pages(self, addresses: Sequence[bytes], decode: Callable[[bytes], T]) -> Steps[list[T]]:
        """Inner pages, decoded. Those in the cache cost no round. Nothing may change what it is given."""
        found = [self.cache.load(address, decode) for address in addresses]
        if missing := [position for position, page in enumerate(found) if page is None]:
            pages = yield {addresses[position]: Kind.INDEX for position in missing}
            for position in missing:
                found[position] = self.cache.keep(addresses[position], pages[addresses[position]], decode)
        return cast(list[T], found)

    def index_plaintexts(self, addresses: Sequence[bytes]) -> Steps[list[bytes]]:
        """Inner pages for a caller that holds them in a form of its own. Those on disk cost no round."""
        found = {address: self.cache.read(address) for address in addresses}
        missing = [address for address, page in found.items() if page is None]
        found.update(zip(missing, (yield from fetch(missing, Kind.INDEX)), strict=True))
        return cast(list[bytes], [found[address] for address in addresses])

    def visit_index_pages(self, addresses: Iterable[bytes], visit: Callable[[bytes], object]) -> Steps[None]:
        """Give `visit` each of more inner pages than memory should hold, in the order of their addresses."""
        ordered = sorted(addresses)
        for start in range(0, len(ordered), VISITED_PAGES):
            for page in (yield from self.index_plaintexts(ordered[start : start + VISITED_PAGES])):
                visit(page)


class Draft:
    """The pages that a write adds and retires. It changes its snapshot's state in place."""

    def __init__(self, snapshot: Snapshot, cipher: PageCipher, progress: Progress, scratch: Path) -> None:
        self.snapshot, self.state, self.progress = snapshot, snapshot.state, progress
        self.scratch = scratch  # the folder for what does not fit in memory
        self.added = AddressList()
        self.retired: list[bytes] = []
        self.rows: list[Row] = []  # for the server table; each is retired with its page
        self.rebuilt = False  # every older page is retired, listed or not
        self.purge = False
        self.unsent: dict[Kind, dict[bytes, bytes]] = {kind: {} for kind in Kind}
        self.unsent_bytes = 0
        self.idle = False
        self._cipher, self._salt = cipher, os.urandom(sealing.SALT_BYTES)

    @property
    def changed(self) -> bool:
        return bool(self.added or self.retired or self.rebuilt)

    def put(self, kind: Kind, plaintext: bytes, size: int | None = None) -> bytes:
        """Seal a page and return its address. It can be fetched only once it is uploaded."""
        return self.add(kind, self._cipher.seal(kind, plaintext, self._salt, size))

    def add(self, kind: Kind, page: bytes) -> bytes:
        """Add a page as it is to be stored."""
        address = address_of(page)
        self.added.append(address)
        self.unsent[kind][address] = page
        self.unsent_bytes += len(page)
        return address

    def retire(self, addresses: Iterable[bytes]) -> None:
        self.retired.extend(addresses)

    def flush(self, *, idle: bool = False) -> Steps[None]:
        """Let the pages made so far be uploaded if there are many, which bounds a long build's memory.

        The server sees which pages are uploaded together. So a write that flushes, or asks for a page, while
        it makes its record pages must make them in `shuffled` order.

        A build that is `idle`, waiting for another thread, has time to upload even a few.
        """
        self.idle = idle
        yield {}
        self.idle = False
