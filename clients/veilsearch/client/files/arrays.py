"""Reads vectors from .npy and TEXMEX files, memory-mapped where possible, and from GloVe's text form."""

import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.files.cells import MISSING, is_number
from veilsearch.client.files.dataset import Dataset
from veilsearch.client.files.source import LINE_END, Source
from veilsearch.client.support.wording import counted

_VECS = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
ARRAYS = {".npy", *_VECS}
_LABELLED = re.compile(r"([^ \t]+)( +[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?){2,} *")
_COUNTS = re.compile(r"(\d+) (\d+) *")  # word2vec's first line: how many vectors, and their dimension


def read_array(source: Source) -> Dataset:
    matrix = _npy(source) if source.suffix == ".npy" else _vecs(source)
    rows, columns = matrix.shape
    return Dataset(
        matrix, "vector", f"{counted(rows, 'row')}, {counted(columns, 'column')} of {matrix.dtype}"
    )


def holds_labelled_vectors(source: Source) -> bool:
    """Whether the first lines are each a label and then numbers, between spaces, with no header."""
    head = LINE_END.split(source.head.lstrip("\r\n"), maxsplit=20)
    lines = list(filter(str.strip, head[:-1] or head))
    has_counts = len(lines) > 1 and bool(_COUNTS.fullmatch(lines[0]))
    matches = [_LABELLED.fullmatch(line) for line in lines[has_counts:]]
    labels = [match[1] for match in matches if match]
    words = [label for label in labels if label.lower() not in MISSING and not is_number(label.rstrip(",;|"))]
    return not source.header and all(matches) and 2 * len(words) > len(labels)


def read_labelled_vectors(source: Source) -> Dataset:
    """The labels are the ids, exactly as they are: a vocabulary holds quotation marks and odd spaces."""
    lines = [(number, line) for number, line in enumerate(LINE_END.split(source.text), 1) if line.strip()]
    counts = _COUNTS.fullmatch(lines[0][1])
    lines = lines[1:] if counts else lines
    ids, matrix = [], np.empty((len(lines), len(lines[0][1].partition(" ")[2].split())))
    for row, (number, line) in enumerate(lines):
        label, _, numbers = line.partition(" ")
        ids.append(label)
        try:
            matrix[row] = np.array(numbers.split(), float).reshape(matrix.shape[1])
        except ValueError:
            expected = f"a label with no space in it, and then {counted(matrix.shape[1], 'number')}"
            raise source.error(f"each line must hold {expected}", f"line {number}") from None
    if counts and tuple(map(int, counts.groups())) != matrix.shape:
        raise source.error(
            f"it announces another size than its {len(ids):,} vectors have. Correct or delete this line",
            "line 1",
        )
    summary = f"{counted(len(ids), 'row')}, {counted(matrix.shape[1], 'number')} each, ids from the labels"
    return Dataset(matrix, "vector", summary, ids)


def _npy(source: Source) -> NDArray[Any]:
    try:
        if source.on_disk:
            array: NDArray[Any] = np.lib.format.open_memmap(source.path, mode="r")
        else:
            array = np.lib.format.read_array(io.BytesIO(source.content()), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise source.error(f"this is not a whole .npy array of numbers ({error})") from None
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2):
        raise source.error(
            f"the array has shape {array.shape} and type {array.dtype}. Save numbers, one row a record"
        )
    return np.atleast_2d(array)


def _vecs(source: Source) -> NDArray[Any]:
    """Each record is its dimension, as an int32, and then that many values."""
    data = (
        np.memmap(source.path, np.uint8, "r") if source.on_disk else np.frombuffer(source.content(), np.uint8)
    )
    dtype = np.dtype(_VECS[source.suffix])
    dimension = int.from_bytes(data[:4].tobytes(), "little")
    record_bytes = 4 + dimension * dtype.itemsize
    if not dimension or len(data) % record_bytes:
        raise source.error(f"{len(data):,} bytes are not whole vectors of dimension {dimension:,}")
    records = data.reshape(-1, record_bytes)
    differs = records[:, :4].view("<u4")[:, 0] != dimension
    if differs.any():
        raise source.error(f"the dimension is not {dimension}, as in row 1", f"row {differs.argmax() + 1}")
    return records[:, 4:].view(dtype)
