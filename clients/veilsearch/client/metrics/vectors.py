"""Numeric rows, stored in the narrowest type that gives back every value.

A packed run is three bytes (the type as given, the type as stored, decimal places), then the rows.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs.frames import as_array
from veilsearch.client.inputs.limits import LARGEST_EXACT_INTEGER, MAX_MAGNITUDE
from veilsearch.client.metrics.forms import Batch, Form, Label, spans

# Positions in this list are stored. Booleans are stored eight to a byte.
TYPES = list(map(np.dtype, ["?", "u1", "i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8", "<f2", "<f4", "<f8"]))
BOOL, INTEGERS, FLOATS = TYPES[0], TYPES[1:9], TYPES[9:]
HEADER_BYTES = 3
POWERS = 10.0 ** np.arange(7)  # of the decimal places that are tried
VALUES_PER_CHECK = 1 << 20  # so that a memory-mapped file is checked without being loaded whole


class Vectors(Form):
    def prepare(self, objects: Sequence[Any], label: Label) -> Batch:
        batch = self._as_array(objects, label)
        self._check(batch, label)
        return batch

    def problems(self, rows: Batch) -> Iterable[tuple[Any, str]]:
        """Each way in which a row can be unfit, with the rows that are."""
        limit = MAX_MAGNITUDE if rows.dtype.kind == "f" else LARGEST_EXACT_INTEGER
        if not -limit <= rows.min().item() <= rows.max().item() <= limit:
            yield ~np.isfinite(rows).all(axis=1), "holds NaN or infinity"
            too_large = ((rows > limit) | (rows < -limit)).any(axis=1)
            yield too_large, f"holds a value beyond ±{limit:.3g}, where distances lose their precision"

    def pack(self, batch: Batch, sizes: Iterable[int]) -> list[bytes]:
        header, rows = _narrow(batch)
        return [header + rows[start:stop].tobytes() for start, stop in spans(sizes)]

    def unpack(self, packed: Sequence[bytes]) -> Batch:
        headers = [run[:HEADER_BYTES] for run in packed]
        if len(distinct := set(headers)) == 1:
            return self._widen(headers[0], b"".join([run[HEADER_BYTES:] for run in packed]))
        # Decoding all the runs of one type at once is many times faster than run by run.
        alike = {header: [run for run in packed if run.startswith(header)] for header in distinct}
        decoded = {header: self.unpack(runs) for header, runs in alike.items()}
        row_bytes = {header: self._row_bytes(TYPES[header[1]]) for header in distinct}
        sizes = [(len(run) - HEADER_BYTES) // row_bytes[run[:HEADER_BYTES]] for run in packed]
        header_of_row = np.repeat([int.from_bytes(header) for header in headers], sizes)
        batch = np.empty((len(header_of_row), self.width or 0), np.result_type(*decoded.values()))
        for header, rows in decoded.items():
            batch[header_of_row == int.from_bytes(header)] = rows
        return batch

    def nbytes(self, batch: Batch) -> NDArray[np.int64]:
        _, sample = _narrow(batch[:: len(batch) // 64 + 1])
        return np.full(len(batch), sample[0].nbytes)

    def export(self, item: Batch) -> Any:
        return item.copy()

    def _check(self, batch: Batch, label: Label) -> None:
        step = max(1, VALUES_PER_CHECK // batch.shape[1])
        for start in range(0, len(batch), step):
            for bad, problem in self.problems(batch[start : start + step]):
                if bad.any():
                    raise InvalidInput(f"{label(start + int(bad.argmax()))} {problem}")

    def _as_array(self, objects: Sequence[Any], label: Label) -> Batch:
        with suppress(InvalidInput):  # row by row, the error can name the row
            if (batch := _numeric(objects, "the objects")) is not None and batch.ndim == 2:
                self.check_width(batch[0], label(0))
                return batch
        return np.stack([self._as_row(item, label(row)) for row, item in enumerate(objects)])

    def _as_row(self, item: Any, label: str) -> Batch:
        if (values := _numeric(item, label)) is None or values.ndim == 0:
            raise InvalidInput(f"{label} is not a row of floats, or of integers up to ±2^53")
        if values.ndim > 1:
            raise InvalidInput(f"{label} has the shape {values.shape}; a vector has one axis, so flatten it")
        self.check_width(values, label)
        self._check(values[None], lambda _: label)  # before a row of floats beside it rounds its integers
        return values

    def _row_bytes(self, stored: np.dtype[Any]) -> int:
        width = self.width or 0
        return -(-width // 8) if stored == BOOL else width * stored.itemsize

    def _widen(self, header: bytes, data: bytes) -> Batch:
        given, stored, decimals = TYPES[header[0]], TYPES[header[1]], header[2]
        rows = np.frombuffer(data, np.uint8).reshape(-1, self._row_bytes(stored))
        values = np.unpackbits(rows, axis=1, count=self.width) if stored == BOOL else rows.view(stored)
        return (values / 10.0**decimals if decimals else values).astype(given, copy=False)


class Directions(Vectors):
    """Vectors under cosine, which must point somewhere."""

    def problems(self, rows: Batch) -> Iterable[tuple[Any, str]]:
        yield from super().problems(rows)
        # Only float64 has values so small that their squares vanish.
        pointing = np.abs(rows) >= 1 / MAX_MAGNITUDE if rows.dtype == np.float64 else rows
        yield ~pointing.any(axis=1), "is a zero vector, which has no direction for cosine to compare"


class Bits(Vectors):
    """Fingerprints: each row is the set of its positions that hold 1."""

    def problems(self, rows: Batch) -> Iterable[tuple[Any, str]]:
        yield ((rows != 0) & (rows != 1)).any(axis=1), "holds a value other than 0 and 1, among fingerprints"


def _numeric(values: Any, what: str) -> Batch | None:
    array = as_array(values, what)
    if array.dtype == object:  # as from pandas' nullable types, or a column of vectors
        array = as_array(array.tolist(), what)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        return None
    return array.astype(array.dtype.newbyteorder("<"), copy=False)


def _narrow(batch: Batch) -> tuple[bytes, Batch]:
    stored, decimals = _encode(batch)
    header = bytes([TYPES.index(batch.dtype), TYPES.index(stored.dtype), decimals])
    return header, np.packbits(stored, axis=1) if stored.dtype == BOOL else stored


def _encode(batch: Batch) -> tuple[Batch, int]:
    if batch.dtype.kind != "f":
        return _smallest_integers(batch), 0
    head = batch[:1, :64]  # most candidates fail here, which spares a pass over the batch
    best, places = batch, 0
    for decimals in np.flatnonzero(_scaled(head, POWERS[:, None])[1].all(axis=1)).tolist():
        whole, fits = _scaled(batch, POWERS[decimals])
        if fits.all():
            if (integers := _smallest_integers(whole)).itemsize < best.itemsize:
                best, places = integers, decimals
            break
    with np.errstate(over="ignore"):
        for narrow in FLOATS:
            if narrow.itemsize < best.itemsize and all(
                (part.astype(narrow) == part).all() for part in (head, batch)
            ):
                return batch.astype(narrow), 0
    return best, places


def _scaled(batch: Batch, power: Any) -> tuple[Batch, Batch]:
    """The values times a power of ten and rounded, and for which of them dividing gives the value back."""
    whole = np.rint(batch.astype(float) * power)
    return whole, (np.abs(whole) < 2**31) & ((whole / power).astype(batch.dtype) == batch)


def _smallest_integers(whole: Batch) -> Batch:
    low, high = int(whole.min()), int(whole.max())
    if 0 <= low <= high <= 1:
        return whole.astype(BOOL)
    return whole.astype(next(t for t in INTEGERS if np.iinfo(t).min <= low and high <= np.iinfo(t).max))
