"""How a sketch is stored.

The root names a model page and the pages of a directory of blocks. A block has SLOTS slots for records of
one cell. Its inner page holds their codes and the addresses of their record pages. A record page takes a
fixed run of slots. A record's label is its slot's number among all slots, and is also its place.

In format 1, a place was the number of the page's run, and each block had a second page, of metadata.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.schemes.sketch.model import Codes, Integers
from veilsearch.client.store.addresses import ADDRESS
from veilsearch.client.store.snapshot import Snapshot
from veilsearch.client.store.steps import Steps

SLOTS = 256
DIRECTORY_ENTRIES = 256


class Root(msgspec.Struct, frozen=True):
    model: bytes
    directory: tuple[bytes, ...]
    page_records: int  # a power of two
    page_bytes: int  # the sealed length of every record page that fits it
    trained_on: int
    added: int = 0  # vectors since the training
    strays: int = 0  # vectors that the model codes badly: those added since, less those removed
    by_slot: bool = False  # whether places are labels


class Entry(NamedTuple):
    cell: int
    records: int = 0
    pages: int = 0
    codes: bytes = b""  # empty if the block is
    metadata: bytes = b""  # only in format 1


_decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode
_decode_block = msgspec.msgpack.Decoder(tuple[bytes, bytes, bytes]).decode


class Directory:
    def __init__(self, pages: tuple[bytes, ...], entries: list[Entry]) -> None:
        self.pages, self.entries = pages, entries
        self.blocks: dict[int, list[int]] = defaultdict(list)  # by cell
        for number, entry in enumerate(entries):
            self.blocks[entry.cell].append(number)

    @classmethod
    def load(cls, snapshot: Snapshot, root: Root) -> Steps[Self]:
        pages = yield from snapshot.index_pages(root.directory, _decode_entries)
        return cls(root.directory, [entry for page in pages for entry in page])

    def filled(self, cell: int) -> dict[int, bytes]:
        """The inner page of each of a cell's blocks that has one."""
        return {n: address for n in self.blocks.get(cell, ()) if (address := self.entries[n].codes)}

    def per_cell(self, per_block: Iterable[int], cells: int) -> Integers:
        return np.bincount([entry.cell for entry in self.entries], list(per_block), cells).astype(np.int64)


@dataclass
class Block:
    used: NDArray[np.bool_]  # by page, then by slot in the page
    addresses: NDArray[np.void]  # by page
    codes: Codes  # by slot

    @classmethod
    def empty(cls, page_records: int, code_bytes: int) -> Self:
        pages = SLOTS // page_records
        return cls(
            np.zeros((pages, page_records), bool),
            np.zeros(pages, ADDRESS),
            np.zeros((SLOTS, code_bytes), np.uint8),
        )

    @classmethod
    def decode(cls, plaintext: bytes, page_records: int) -> Self:
        bits, addresses, codes = _decode_block(plaintext)
        slots = np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))
        block = cls.empty(page_records, len(codes) // len(slots))
        block.used.ravel()[slots] = True
        block.addresses[block.pages] = np.frombuffer(addresses, ADDRESS)
        block.codes[slots] = np.frombuffer(codes, np.uint8).reshape(len(slots), -1)
        return block

    def encode(self) -> bytes:
        arrays = np.packbits(self.used), self.addresses[self.pages], self.codes[self.slots]
        return msgspec.msgpack.encode([array.tobytes() for array in arrays])

    @property
    def slots(self) -> Integers:
        return np.flatnonzero(self.used)

    @property
    def pages(self) -> Integers:
        return np.flatnonzero(self.used[:, 0])
