"""Hashes and binary embeddings, packed eight bits to a byte. In a batch, each is a row of uint8."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs import frames
from veilsearch.client.metrics.forms import Batch, Label
from veilsearch.client.metrics.vectors import Vectors


class Hashes(Vectors):
    """Its width is in bytes. It takes any spelling of a hash, and gives bytes back."""

    def prepare(self, objects: Sequence[Any], label: Label) -> Batch:
        if isinstance(objects, np.ndarray) and objects.ndim == 2 and objects.dtype == np.uint8:
            return super().prepare(objects, label)
        rows = [packed(objects, row, label(row)) for row in range(len(objects))]
        bits = 8 * (self.width or 0)
        for row, data in enumerate(rows):
            if 8 * len(data) != bits:
                raise InvalidInput(
                    f"{label(row)} has {8 * len(data)} bits, where the collection's have {bits}"
                )
        self.check_width(rows[0], label(0))
        return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)

    def export(self, item: Batch) -> Any:
        return item.tobytes()


class HexHashes(Hashes):
    def export(self, item: Batch) -> str:
        return item.tobytes().hex()


def packed(objects: Sequence[Any], row: int, label: str) -> bytes:
    """The bytes of one of a user's hashes."""
    if isinstance(objects, np.ndarray) and objects.dtype.kind == "S":
        return objects[row : row + 1].tobytes()  # indexing would drop the zero bytes at the end
    item = frames.plain(objects[row], label)
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    if isinstance(item, str):
        try:
            return bytes.fromhex(item)
        except ValueError:
            raise InvalidInput(
                f"{label} is not hexadecimal: give two digits for each byte, and no 0x"
            ) from None
    if isinstance(item, list | tuple):
        values = [frames.plain(value, label) for value in item]
        if all(type(value) in (int, float) and 0 <= value < 256 and value % 1 == 0 for value in values):
            return bytes(map(int, values))
    raise InvalidInput(
        f"{label} is not bytes, hexadecimal text or a row of numbers from 0 to 255;"
        " np.packbits packs single bits, and int.to_bytes an integer"
    )
