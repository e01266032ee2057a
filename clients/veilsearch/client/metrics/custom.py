"""A user's own distance, and the spot check that keeps one that is not a metric from pruning wrongly."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.metrics.forms import Batch, Packable, boxed
from veilsearch.client.metrics.space import Matrix, Space

SLACK = 1e-6  # wide enough for a distance that is computed in float32
CHECKED_OBJECTS = 40  # which make 64,000 triangles


@dataclass(frozen=True)
class Metric:
    """A distance of your own. Only its name is stored, so pass it again when you open the collection.

    `distance(a, b)` gives one number; with `batched=True`, `distance(a, others)` gives one for each of a
    list. `encode` turns an object into bytes and `decode` turns them back.
    """

    name: str
    distance: Callable[[Any, Any], Any]
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]
    batched: bool = False


class _Encoded(Packable):
    """A batch holds (bytes, the object decoded from them), so distances are between objects as stored."""

    def __init__(self, metric: Metric) -> None:
        super().__init__(None)
        self._metric = metric

    def checked(self, item: Any, label: str) -> bytes:
        with _failures_named(self._metric, f"encode {label}"):
            encoded = self._metric.encode(item)
        if not isinstance(encoded, bytes):
            raise InvalidInput(f"the metric {self._metric.name!r} must encode {label} as bytes")
        return encoded

    def batch_of(self, plain: Iterable[Any]) -> Batch:
        with _failures_named(self._metric, "decode an object"):
            return boxed((encoded, self._metric.decode(encoded)) for encoded in plain)

    def plain(self, batch: Batch) -> list[Any]:
        return [encoded for encoded, _ in batch]

    def export(self, item: tuple[bytes, Any]) -> Any:
        return self._metric.decode(item[0])


def custom_space(metric: Metric) -> Space:
    def distances(a: Batch, b: Batch) -> Matrix:
        others = [item for _, item in b]
        with _failures_named(metric, "compute a distance"):
            rows = [
                metric.distance(one, others) if metric.batched else [metric.distance(one, o) for o in others]
                for _, one in a
            ]
            matrix = np.array(rows, np.float64).reshape(len(a), len(b))
        if not np.isfinite(matrix).all():
            raise InvalidInput(f"the metric {metric.name!r} gave NaN or infinity as a distance")
        return matrix

    def spot_check(objects: Batch) -> None:
        sample = objects[np.random.default_rng().permutation(len(objects))[:CHECKED_OBJECTS]]
        if broken := _broken_axiom(distances(sample, sample)):
            raise InvalidInput(
                f"{metric.name!r} is not a metric on this data: {broken}. An index would miss neighbours;"
                ' fix the distance, or use scheme="brute"'
            )

    return Space(_Encoded(metric), distances, relative_slack=SLACK, spot_check=spot_check)


def _broken_axiom(matrix: Matrix) -> str | None:
    loose = matrix * (1 + SLACK)
    if (matrix < 0).any():
        return "a distance is negative"
    if matrix.diagonal().any():
        return "an object's distance to itself is not 0"
    if (matrix > loose.T).any():
        return "it is not symmetric"
    if (matrix[:, None, :] > loose[:, :, None] + loose[None, :, :]).any():
        return "it breaks the triangle inequality"
    return None


@contextmanager
def _failures_named(metric: Metric, doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InvalidInput(f"the metric {metric.name!r} failed to {doing}: {type(error).__name__}") from error
