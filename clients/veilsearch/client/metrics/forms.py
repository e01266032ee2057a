"""The forms that objects take: how each is checked, held in a batch, and turned into bytes.

A batch is always a NumPy array with an object on each row, so schemes slice and join batches without
knowing what they hold. Vectors have a module of their own.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from itertools import accumulate, chain, pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs import frames
from veilsearch.client.inputs.limits import MAX_DIMENSIONS, MAX_OBJECT_BYTES

Batch = NDArray[Any]
Label = Callable[[int], str]  # names a row in an error message

RAW_DEFLATE = -15


class Layout(msgspec.Struct, frozen=True):
    """The form and width of a collection's objects, which the first object stored fixes for all."""

    form: str
    width: int | None = None


def boxed(items: Iterable[Any]) -> Batch:
    """A batch of Python objects, which NumPy must not look into."""
    return np.fromiter(items, dtype=object)


def spans(sizes: Iterable[int]) -> Iterable[tuple[int, int]]:
    return pairwise(accumulate(sizes, initial=0))


class Form(ABC):
    def __init__(self, width: int | None) -> None:
        self.width = width

    @abstractmethod
    def prepare(self, objects: Sequence[Any], label: Label) -> Batch:
        """Check one or more of a user's objects, and give them as they will be read back."""

    @abstractmethod
    def pack(self, batch: Batch, sizes: Iterable[int]) -> list[bytes]:
        """Encode consecutive runs of a batch, each by itself."""

    @abstractmethod
    def unpack(self, packed: Sequence[bytes]) -> Batch:
        """Decode one or more runs into one batch."""

    @abstractmethod
    def nbytes(self, batch: Batch) -> NDArray[np.int64]:
        """About how many bytes each object packs into."""

    @abstractmethod
    def export(self, item: Any) -> Any:
        """A row of a batch as users get it, sharing no memory with the batch."""

    def check_width(self, item: Collection[Any], label: str) -> None:
        if self.width is None:
            return
        if not 1 <= len(item) <= MAX_DIMENSIONS:
            raise InvalidInput(f"{label} has {len(item):,} values; from 1 to {MAX_DIMENSIONS:,} are allowed")
        if len(item) != self.width:
            raise InvalidInput(f"{label} has {len(item)} values, where the collection's have {self.width}")


class Packable(Form):
    """A form whose objects are checked one by one and stored as MessagePack."""

    @abstractmethod
    def checked(self, item: Any, label: str) -> Any:
        """A user's object as plain values, or InvalidInput."""

    def batch_of(self, plain: Iterable[Any]) -> Batch:
        return boxed(plain)

    def plain(self, batch: Batch) -> list[Any]:
        return list(batch.tolist())

    def prepare(self, objects: Sequence[Any], label: Label) -> Batch:
        plain = []
        for row, item in enumerate(objects):
            plain.append(self.checked(item, label(row)))
            try:
                size = len(msgspec.msgpack.encode(plain[-1]))
            except (UnicodeEncodeError, OverflowError):
                raise InvalidInput(f"{label(row)} holds invalid Unicode or an integer over 64 bits") from None
            if size > MAX_OBJECT_BYTES + 5:  # MessagePack's own header
                raise InvalidInput(f"{label(row)} is larger than 1 MiB; large things belong in a payload")
        return self.batch_of(plain)

    def pack(self, batch: Batch, sizes: Iterable[int]) -> list[bytes]:
        plain = self.plain(batch)
        return [msgspec.msgpack.encode(plain[start:stop]) for start, stop in spans(sizes)]

    def unpack(self, packed: Sequence[bytes]) -> Batch:
        return self.batch_of(chain.from_iterable(map(msgspec.msgpack.decode, packed)))

    def nbytes(self, batch: Batch) -> NDArray[np.int64]:
        return np.fromiter(map(len, map(msgspec.msgpack.encode, self.plain(batch))), np.int64)


class Text(Packable):
    def checked(self, item: Any, label: str) -> str:
        if not isinstance(item := frames.plain(item, label), str):
            raise InvalidInput(f"{label} is a {type(item).__name__}, where the collection holds strings")
        self.check_width(item, label)
        return item

    def export(self, item: str) -> str:
        return item


class Sets(Packable):
    def checked(self, item: Any, label: str) -> list[Any]:
        if not isinstance(item, Set):
            raise InvalidInput(f"{label} is a {type(item).__name__}, where the collection holds sets")
        return tokens(item, label)

    def batch_of(self, plain: Iterable[Any]) -> Batch:
        return boxed(map(frozenset, plain))

    def export(self, item: frozenset[Any]) -> set[Any]:
        return set(item)


class Categories(Packable):
    """Rows of a table. Two values match when they are equal and in the same column."""

    def checked(self, item: Any, label: str) -> list[Any]:
        if not isinstance(item := frames.plain(item, label), list | tuple):
            raise InvalidInput(f"{label} is a {type(item).__name__}, where the collection holds table rows")
        try:
            self.check_width(item, label)
        except InvalidInput as error:
            raise InvalidInput(
                f"{error}; a list is a table row, so pass a basket of items as a set"
            ) from None
        return tokens(item, label)

    def batch_of(self, plain: Iterable[Any]) -> Batch:
        return boxed(chain.from_iterable(plain)).reshape(-1, self.width or 1)

    def pack(self, batch: Batch, sizes: Iterable[int]) -> list[bytes]:
        """Neighbouring rows repeat each other. Only the page's size class shows by how much."""
        return [zlib.compress(run, wbits=RAW_DEFLATE) for run in super().pack(batch, sizes)]

    def unpack(self, packed: Sequence[bytes]) -> Batch:
        return super().unpack([zlib.decompress(run, RAW_DEFLATE) for run in packed])

    def export(self, item: Batch) -> list[Any]:
        return list(item)


def tokens(items: Iterable[Any], label: str) -> list[Any]:
    plain = [item if type(item) is str else _base_value(item, label) for item in items]
    for token in plain:
        if not (token is None or isinstance(token, str | bytes | int | float)):
            raise InvalidInput(f"{label} holds a {type(token).__name__}; use strings or numbers")
        if token != token:
            raise InvalidInput(f"{label} holds NaN; use None or a string for a missing value")
    return plain


def _base_value(item: Any, label: str) -> Any:
    return float(item) if isinstance(item, float) else frames.plain(item, label)
