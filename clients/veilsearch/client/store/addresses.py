"""Addresses by the million, at 16 bytes each and not as Python objects."""

from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
from numpy.typing import NDArray

from veilsearch.v1.limits import ADDRESS_BYTES

ADDRESS = np.dtype(f"V{ADDRESS_BYTES}")


def in_order(addresses: Iterable[bytes]) -> NDArray[np.void]:
    array = np.fromiter(addresses, f"S{ADDRESS_BYTES}")  # which numpy sorts faster than raw bytes
    array.sort()
    return array.view(ADDRESS)


class AddressList:
    def __init__(self) -> None:
        self._joined = bytearray()

    def __len__(self) -> int:
        return len(self._joined) // ADDRESS_BYTES

    def __iter__(self) -> Iterator[bytes]:
        joined = self._joined
        return (bytes(joined[at : at + ADDRESS_BYTES]) for at in range(0, len(joined), ADDRESS_BYTES))

    def __iadd__(self, addresses: Iterable[bytes]) -> Self:
        self.extend(addresses)
        return self

    def extend(self, addresses: Iterable[bytes]) -> None:
        self._joined += b"".join(addresses)

    def append(self, address: bytes) -> None:
        self._joined += address

    def truncate(self, length: int) -> None:
        del self._joined[length * ADDRESS_BYTES :]
