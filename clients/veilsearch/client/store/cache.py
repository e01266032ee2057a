"""The cache of inner pages: decoded in memory, and sealed on disk so that it outlives the process.

A page is named by its hash, so nothing here is ever stale. Record pages are never cached, but the entries of
the log are.
"""

import shutil
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from cachetools import LRUCache

from veilsearch.client.crypto.sealing import Kind, PageCipher
from veilsearch.v1.chain import address_of

T = TypeVar("T")

DECODED_PER_BYTE = 8  # the estimate for a decoded page that does not give its own `nbytes`


class _Decoded(NamedTuple):
    value: Any
    size_bytes: int
    section: Path


class Cache:
    """One client's cache. Memory and disk each hold at most `limit_bytes`."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self._decoded: LRUCache[bytes, _Decoded] = LRUCache(limit_bytes, attrgetter("size_bytes"))
        self._disk_bytes: int | None = None
        self.scratch = folder.parent  # for the nameless, sealed files of a write that does not fit in memory
        self._lock = threading.Lock()

    def section(self, place: str, generation: bytes, cipher: PageCipher) -> "Section":
        return Section(self, self._folder / place / generation.hex(), cipher)

    def purge(self, place: str, but: bytes = b"") -> None:
        """Erase a collection's pages of every other generation: they may hold copies of deleted objects."""
        folder = self._folder / place
        current = folder / but.hex()
        for section in folder.glob("*"):
            if section != current:
                shutil.rmtree(section, ignore_errors=True)
        with self._lock:
            for address, page in list(self._decoded.items()):
                if page.section != current and page.section.parent == folder:
                    del self._decoded[address]

    def recall(self, address: bytes) -> Any:
        """A decoded page from memory, or None."""
        with self._lock:
            try:  # `get` would look the address up twice
                return self._decoded[address].value
            except KeyError:
                return None

    def hold(self, address: bytes, value: object, size: int, section: Path) -> None:
        """Keep a decoded page in memory, unless it alone is over the limit."""
        if size <= self._limit_bytes:
            with self._lock:
                self._decoded[address] = _Decoded(value, size, section)

    def read(self, section: Path, address: bytes) -> bytes | None:
        with suppress(OSError):
            # Checked like a page from the server, so a torn or altered file is only a miss.
            if self._limit_bytes and address_of(page := (section / address.hex()).read_bytes()) == address:
                return page
        return None

    def write(self, section: Path, pages: dict[bytes, bytes]) -> None:
        if not pages or not self._limit_bytes:
            return
        with suppress(OSError):  # a cache that cannot be written costs rounds, not answers
            section.mkdir(parents=True, exist_ok=True)
            for address, page in pages.items():
                (section / address.hex()).write_bytes(page)
            if self._disk_bytes is not None:
                self._disk_bytes += sum(map(len, pages.values()))
            if self._disk_bytes is None or self._disk_bytes > self._limit_bytes:
                self._disk_bytes = self._trim()

    def discard(self, section: Path, addresses: Iterable[bytes]) -> None:
        for address in addresses:
            with self._lock:
                self._decoded.pop(address, None)
            with suppress(OSError):
                (section / address.hex()).unlink()

    def _trim(self) -> int:
        """If the folder is over its limit, cut it to three quarters, oldest first. Return its size."""
        files = [(file.stat(), file) for file in self._folder.glob("*/*/*")]
        total = sum(status.st_size for status, _ in files)
        if total > self._limit_bytes:
            files.sort(key=lambda entry: entry[0].st_mtime, reverse=True)
            while total > self._limit_bytes * 3 // 4:
                status, file = files.pop()
                file.unlink(missing_ok=True)
                total -= status.st_size
        return total


class Section:
    """The part of the cache that belongs to one generation of one collection."""

    def __init__(self, cache: Cache, folder: Path, cipher: PageCipher) -> None:
        self._cache, self._folder, self._cipher = cache, folder, cipher

    def load(self, address: bytes, decode: Callable[[bytes], T]) -> T | None:
        if (value := self._cache.recall(address)) is not None:
            return cast(T, value)
        plaintext = self.read(address)
        return None if plaintext is None else self.keep(address, plaintext, decode)

    def read(self, address: bytes) -> bytes | None:
        """A page's plaintext from the disk, without holding it in memory."""
        page = self._cache.read(self._folder, address)
        return self._cipher.open(Kind.INDEX, page) if page else None

    def sealed(self, addresses: Iterable[bytes]) -> dict[bytes, bytes]:
        """Those of these pages that are on the disk."""
        return {address: page for address in addresses if (page := self._cache.read(self._folder, address))}

    def keep(self, address: bytes, plaintext: bytes, decode: Callable[[bytes], T]) -> T:
        if (value := self._cache.recall(address)) is None:
            value = decode(plaintext)
            size = getattr(value, "nbytes", DECODED_PER_BYTE * len(plaintext))
            self._cache.hold(address, value, size, self._folder)
        return cast(T, value)

    def save(self, sealed: dict[bytes, bytes]) -> None:
        self._cache.write(self._folder, sealed)

    def discard(self, addresses: Iterable[bytes]) -> None:
        self._cache.discard(self._folder, addresses)
