"""Columns that are too long for memory. They wait in chunks in a nameless file, sealed under a passing key.

The functions here take a list or an array as a column of one chunk. So each rule about a column is written
once, and sees the whole column whether it is short or long.
"""

import os
import pickle
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, chain, compress, islice, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.crypto.sealing import ChunkCipher
from veilsearch.client.errors import Unavailable
from veilsearch.v1.batches import by_size

T = TypeVar("T")
Chunk = NDArray[Any] | list[Any]

PART_BYTES = 8 << 20  # about how much memory the chunks of one run of rows take between them
CELL_BYTES = 64  # what a cell takes beyond its characters


class _SealedFile:
    """Only what this object sealed is ever unpickled."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._cipher = folder, ChunkCipher(os.urandom(32), b"", b"")
        with self._errors():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._file = TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, chunk: Chunk) -> tuple[int, int]:
        with self._errors():
            at = self._file.seek(0, os.SEEK_END)
            length = self._file.write(self._cipher.seal(at, False, pickle.dumps(chunk)))
            self._file.flush()
        return at, length

    def read(self, at: int, length: int) -> Any:
        with self._errors():
            self._file.seek(at)
            return pickle.loads(self._cipher.open(at, False, self._file.read(length)))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(
                f"cannot keep a sealed copy of the table in {self._folder}: {error.strerror}, and nothing"
                " was changed; make room there, or choose another folder with VEILSEARCH_STATE_DIR"
            ) from None


class Chunked(Sequence[Any]):
    """A column on disk, read like a list. If its chunks are arrays, they come in the type that fits all."""

    def __init__(self, file: _SealedFile, chunks: Iterable[Chunk] = ()) -> None:
        self.file = file
        self.dtypes: set[np.dtype[Any] | None] = set()  # None stands for a list
        self._places, self._lengths, self._sizes = array("q"), array("q"), array("q")
        self._last: tuple[int, Chunk] = -1, []
        for chunk in chunks:
            self.append(chunk)

    def append(self, chunk: Chunk) -> None:
        at, length = self.file.write(chunk)
        self._places.append(at)
        self._lengths.append(length)
        self._sizes.append(len(chunk))
        self.dtypes.add(dtype_of(chunk))

    @cached_property
    def dtype(self) -> np.dtype[Any] | None:
        dtypes = [dtype for dtype in self.dtypes if dtype is not None]
        return np.result_type(*dtypes) if len(dtypes) == len(self.dtypes) else None

    def chunks(self, *, as_written: bool = False) -> Iterator[Any]:
        return (self._chunk(number, as_written) for number in range(len(self._sizes)))

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.chunks())

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            rows = list(islice(self, *row.indices(len(self))))
            return rows if self.dtype is None else np.array(rows, self.dtype)
        row = range(len(self))[row]
        if (number := bisect_right(self._starts, row) - 1) != self._last[0]:
            self._last = number, self._chunk(number, as_written=False)
        return self._last[1][row - self._starts[number]]

    @cached_property
    def _starts(self) -> "array[int]":
        return array("q", accumulate(self._sizes, initial=0))

    def _chunk(self, number: int, as_written: bool) -> Any:
        chunk = self.file.read(self._places[number], self._lengths[number])
        return chunk if as_written or self.dtype is None else chunk.astype(self.dtype, copy=False)


Column = Chunk | Chunked


def dtype_of(column: Column) -> np.dtype[Any] | None:
    """None for a list, or for chunks that are lists."""
    return None if isinstance(column, list) else column.dtype


def chunks_of(column: Sequence[Any] | Column) -> Iterator[Any]:
    return column.chunks() if isinstance(column, Chunked) else iter([column])


@overload
def mapped(convert: Callable[..., list[T]], *columns: Sequence[Any] | Column) -> list[T] | Chunked: ...
@overload
def mapped(
    convert: Callable[..., NDArray[Any]], *columns: Sequence[Any] | Column
) -> NDArray[Any] | Chunked: ...
def mapped(convert: Callable[..., Any], *columns: Sequence[Any] | Column) -> Any:
    """The column that `convert` makes of each chunk, or of several columns' chunks side by side."""
    if not isinstance(columns[0], Chunked):
        return convert(*columns)
    return Chunked(columns[0].file, map(convert, *map(chunks_of, columns)))


def marked(test: Callable[[Any], Any], column: Column) -> NDArray[np.bool_]:
    """A verdict for each row, from a test that gives those of a chunk."""
    return np.concatenate([np.asarray(test(chunk), bool) for chunk in chunks_of(column)])


def filtered(column: Column, rows: NDArray[np.bool_]) -> Column:
    if not isinstance(column, Chunked):
        return list(compress(column, rows)) if isinstance(column, list) else column[rows]
    verdicts = (rows[start:stop] for start, stop in pairwise(column._starts))
    kept: Iterator[Any] = map(filtered, column.chunks(), verdicts)
    return Chunked(column.file, filter(len, kept))


def in_parts(rows: Iterable[T], nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of rows that fit in memory. There is always one, which may be empty."""
    parts = by_size(rows, nbytes, PART_BYTES)
    yield next(parts, [])
    yield from parts


def rows_in_part(sample: Sequence[Chunk]) -> int:
    """How many rows like these fit in memory."""
    row_bytes = len(pickle.dumps(sample)) // max(1, len(sample[0])) + CELL_BYTES * len(sample)
    return max(1, PART_BYTES // row_bytes)


def gathered(parts: Iterable[Sequence[Chunk]], scratch: Path | None) -> list[Column]:
    """Whole columns from one or more runs of rows. With a `scratch` folder, several runs go to disk."""
    parts = iter(parts)
    first = list(islice(parts, 2 if scratch else None))
    if scratch is None or len(first) == 1:
        return [_joined(chunks) for chunks in zip(*first, strict=True)]
    file = _SealedFile(scratch)
    columns = [Chunked(file) for _ in first[0]]
    for part in chain(first, parts):
        for column, chunk in zip(columns, part, strict=True):
            if len(chunk):
                column.append(chunk)
    return list(map(_of_one_type, columns))


def _of_one_type(column: Chunked) -> Column:
    if len(column.dtypes) > 1:
        return Chunked(column.file, map(as_list, column.chunks(as_written=True)))
    return column if column.dtypes else []


def as_list(chunk: Chunk) -> list[Any]:
    """With None for NaN, which a typed column of numbers has in an empty cell."""
    return chunk if isinstance(chunk, list) else [v if v == v else None for v in chunk.tolist()]


def _joined(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    if isinstance(chunks[0], np.ndarray) and len(set(map(dtype_of, chunks))) == 1:
        return np.concatenate(chunks)
    return [value for chunk in chunks for value in as_list(chunk)]
