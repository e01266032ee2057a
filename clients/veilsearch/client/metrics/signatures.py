"""Signatures: sets of weighted points, which the earth mover's distance compares.

In a batch, each is one float64 array with a row for each point: its weight as given, then its coordinates.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs import frames
from veilsearch.client.inputs.limits import MAX_MAGNITUDE, MAX_OBJECT_BYTES
from veilsearch.client.metrics.forms import Batch, Form, Label, boxed, spans
from veilsearch.client.metrics.vectors import Vectors
from veilsearch.v1.limits import MAX_TRANSPORT_SIDE

_decode = msgspec.msgpack.Decoder(tuple[list[int], bytes, bytes]).decode  # sizes, weights, points


class Signature(NamedTuple):
    """An object of the metric "emd": points, a row each, and their weights, whose sum does not matter."""

    points: Any
    weights: Any


def as_array(item: Any, label: str) -> NDArray[np.float64]:
    """A user's signature, as a batch holds it. Points on a line may be plain numbers."""
    item = frames.plain(item, label)
    try:
        pair = (item["points"], item["weights"]) if isinstance(item, Mapping) else item
        points, weights = (frames.as_array(part, "its points or weights") for part in pair)
        sound = {points.dtype.kind, weights.dtype.kind} <= set("biuf") and weights.ndim == 1
    except InvalidInput as error:
        raise InvalidInput(f"{label} is not a signature: {error}") from None
    except (TypeError, ValueError, KeyError):
        sound = False
    if not sound or points.ndim not in (1, 2):
        raise InvalidInput(f"{label} is not a signature; give Signature(points, weights), both of numbers")
    if len(points) != len(weights):
        raise InvalidInput(f"{label} has {len(points)} points but {len(weights)} weights")
    if not 1 <= len(points) <= MAX_TRANSPORT_SIDE:
        raise InvalidInput(
            f"{label} has {len(points):,} points; from 1 to {MAX_TRANSPORT_SIDE:,} are allowed"
        )
    if points.nbytes > MAX_OBJECT_BYTES:
        raise InvalidInput(f"{label} is larger than 1 MiB; cluster it into fewer points")
    array = np.column_stack([weights, points]).astype(np.float64)
    if not np.abs(array).max() <= MAX_MAGNITUDE:
        raise InvalidInput(f"{label} holds NaN, infinity or a value beyond ±{MAX_MAGNITUDE:.3g}")
    if weights.min() < 0 or weights.max() == 0:
        raise InvalidInput(f"{label} has a negative weight, or none above 0")
    return array


class Signatures(Form):
    def __init__(self, width: int | None) -> None:
        super().__init__(width)
        self._weights, self._points = Vectors(1), Vectors(width)

    def prepare(self, objects: Sequence[Any], label: Label) -> Batch:
        batch = boxed(as_array(item, label(row)) for row, item in enumerate(objects))
        for row, array in enumerate(batch):
            self.check_width(array[0, 1:], f"each point of {label(row)}")
        return batch

    def pack(self, batch: Batch, sizes: Iterable[int]) -> list[bytes]:
        runs = [list(map(len, batch[start:stop])) for start, stop in spans(sizes)]
        rows, totals = np.concatenate(batch.tolist()), list(map(sum, runs))
        weights, points = self._weights.pack(rows[:, :1], totals), self._points.pack(rows[:, 1:], totals)
        return list(map(msgspec.msgpack.encode, zip(runs, weights, points, strict=True)))

    def unpack(self, packed: Sequence[bytes]) -> Batch:
        runs, weights, points = zip(*map(_decode, packed), strict=True)
        rows = np.hstack([self._weights.unpack(weights), self._points.unpack(points)])
        # Copies, since a hit that was a view would keep every signature that its search had read.
        return boxed(rows[start:stop].copy() for start, stop in spans(size for run in runs for size in run))

    def nbytes(self, batch: Batch) -> NDArray[np.int64]:
        sample = np.concatenate(batch[:: len(batch) // 64 + 1].tolist())
        per_point = self._weights.nbytes(sample[:, :1])[0] + self._points.nbytes(sample[:, 1:])[0]
        return np.fromiter(map(len, batch), np.int64, len(batch)) * int(per_point) + 1

    def export(self, item: NDArray[np.float64]) -> Signature:
        return Signature(item[:, 1:].copy(), item[:, 0].copy())
