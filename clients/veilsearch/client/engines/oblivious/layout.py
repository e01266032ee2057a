"""What is stored, and how large. Every size here follows from the options and the Shape, never from use."""

from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.engines.oblivious.tree import Tree
from veilsearch.client.metrics.forms import Form
from veilsearch.client.schemes.oblivious import ObliviousOptions
from veilsearch.client.store.records import DecodedPages, Records, encode_pages
from veilsearch.client.store.state import State

Blocks = NDArray[np.void]  # each is a number, and a record page that holds one record

NO_BLOCK = 2**32 - 1
FRAMING_BYTES = 20  # the most that a record page adds to one record's vector, id and metadata
ROOT_BYTES = 256  # bounds an encoded Root, count and id counter, less the intent and the counter's digits


class Shape(msgspec.Struct, frozen=True, array_like=True):
    """The sizes of a tree, which stay the same until it is rebuilt."""

    capacity: int
    trained_on: int  # 0 in a collection so small that the stash holds it all, which needs no sketch
    tree: Tree
    record_bytes: int
    code_bytes: int

    @property
    def block(self) -> np.dtype[np.void]:
        # NumPy's S type drops trailing zeros, which is safe because a record page never ends in one.
        return np.dtype([("number", "<u4"), ("record", f"S{self.record_bytes}")])

    def has_room_for(self, form: Form, records: Records) -> bool:
        return all(len(record) <= self.record_bytes for record in _encoded(form, records))

    def blocks(self, form: Form, numbers: NDArray[Any], records: Records) -> Blocks:
        blocks = np.empty(len(records), self.block)
        blocks["number"], blocks["record"] = numbers, _encoded(form, records)
        return blocks

    def vacant(self, slots: int) -> Blocks:
        blocks = np.zeros(slots, self.block)
        blocks["number"] = NO_BLOCK
        return blocks

    def blocks_in(self, plaintexts: list[bytes]) -> Blocks:
        slots = np.frombuffer(b"".join(plaintexts), self.block)
        blocks: Blocks = slots[slots["number"] != NO_BLOCK]
        return blocks


class Root(msgspec.Struct, frozen=True, array_like=True):
    """The scheme's part of the manifest."""

    holder: bytes = b""  # a random token of the client that has the collection open
    shape: Shape | None = None  # None until the first record is stored
    model: bytes = b""
    stash: bytes = b""  # the page with the stash and the list of the journal's pages
    intent: bytes = b""  # the numbers whose paths are being read, until they are written back
    exposed: bool = False  # the server may have seen any of the leaves, so no path may be read

    @property
    def has_paths(self) -> bool:
        """False while the collection is so small that the stash holds every record."""
        return bool(self.shape and self.shape.tree.levels)

    @classmethod
    def of(cls, state: State) -> Self:
        if not state.index:
            return cls()
        return msgspec.msgpack.decode(state.index[2 : 2 + int.from_bytes(state.index[:2])], type=cls)

    def within(self, state: State) -> State:
        """The state with this root, padded so that its length is the same after every operation."""
        options, root = msgspec.convert(state.options, ObliviousOptions), msgspec.msgpack.encode(self)
        varying = len(msgspec.msgpack.encode((state.count, state.next_id)))
        size = ROOT_BYTES + 4 * options.candidates + options.metadata_bytes - varying
        return msgspec.structs.replace(state, index=(len(root).to_bytes(2) + root).ljust(size, b"\0"))


def _encoded(form: Form, records: Records) -> list[bytes]:
    return list(encode_pages(form, records, [1] * len(records))) if len(records) else []


def as_pages(form: Form, blocks: Blocks) -> DecodedPages:
    return DecodedPages(form, blocks["record"].tolist())
