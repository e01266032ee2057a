"""What turns a vector into a cell and a short code, and how that is learnt from a sample.

A vector is centred, scaled, projected on its main directions and rotated. The nearest centroid is its cell,
and what is left is coded by product quantisation, 4 bits to each run of one to four coordinates. faiss does
the arithmetic, but a model is plain arrays, so nothing stored depends on its version.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import faiss
import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.metrics import Batch
from veilsearch.client.metrics.distances import unit

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Codes = NDArray[np.uint8]

METRICS = ("l2", "cosine", "dot")
CODE_BITS = 4
# A probe makes a table that costs as much as scanning 2,000 codes, so cells are large. They are smaller
# under short codes, which gain more from a near centroid.
CELL_RECORDS_PER_RUN = 16
CHUNK_VALUES = 1 << 20
SAMPLE_ROWS, SAMPLE_ROWS_PER_CELL, SAMPLE_VALUES = 8192, 40, 1 << 25
CODEBOOK_ROWS = 2048
PROJECTION_VALUES = 1 << 22  # so that the widest vectors still have a model that fits a page
ITERATIONS = 10
# In units of a typical vector's distance from the centre.
OUTLIER, LARGEST = 100.0, 1e4
STRAY_SHARE = 0.01
ROUNDING = 1e-5  # what float32 can lose of a coordinate on its way through the model


class Coded(NamedTuple):
    cells: Integers
    codes: Codes
    errors: Floats  # the squared distance from each vector to what its code stands for


@dataclass(frozen=True)
class Frame:
    """Brings vectors of any type and magnitude near the unit ball, where float32 serves."""

    metric: str
    centre: NDArray[np.float64]
    scale: float

    @classmethod
    def around(cls, metric: str, sample: Batch) -> Self:
        """Medians, so that one far outlier does not squash all the others into a point."""
        rows = _measured(metric, sample)
        centre = np.median(rows, axis=0)
        norms = np.linalg.norm(rows - centre, axis=1)
        return cls(metric, centre, float(np.median(norms) or norms.max() or 1))

    def records(self, objects: Batch) -> Floats:
        rows = _measured(self.metric, objects)
        rows -= self.centre
        rows /= self.scale
        return rows.clip(-LARGEST, LARGEST, out=rows).astype(np.float32)

    def queries(self, objects: Batch) -> Floats:
        if self.metric != "dot":
            return self.records(objects)
        # Moving all records, or stretching the query, keeps the order of inner products.
        rows = _measured(self.metric, objects)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-150)
        return rows.astype(np.float32)

    def chunks(self, objects: Batch) -> Iterator[tuple[slice, Floats]]:
        """A few megabytes at a time, so that a memory-mapped file is never loaded whole."""
        step = max(1, CHUNK_VALUES // 2 // objects.shape[1])
        for start in range(0, len(objects), step):
            rows = slice(start, min(start + step, len(objects)))
            yield rows, self.records(objects[rows])

    @property
    def faiss_metric(self) -> int:
        return faiss.METRIC_INNER_PRODUCT if self.metric == "dot" else faiss.METRIC_L2


@dataclass(frozen=True)
class Model:
    frame: Frame
    projection: Floats  # a row for each coordinate kept
    centroids: Floats
    codebooks: Floats  # by run of coordinates, code and coordinate
    stray_error: float = math.inf  # STRAY_SHARE of the records that it was made for are coded worse

    @property
    def code_bytes(self) -> int:
        return len(self.codebooks) * CODE_BITS // 8

    def points(self, queries: Batch) -> Floats:
        """Not a matrix product, which wakes BLAS's threads and rounds a row by its place in the batch."""
        points: Floats = np.vecdot(self.frame.queries(queries)[:, None], self.projection)
        return points

    def code(self, objects: Batch) -> Coded:
        count = len(objects)
        coded = Coded(
            np.empty(count, np.int64),
            np.empty((count, self.code_bytes), np.uint8),
            np.empty(count, np.float32),
        )
        for rows, framed in self.frame.chunks(objects):
            points = framed @ self.projection.T
            coded.cells[rows], residuals = _assigned(points, self.centroids)
            coded.codes[rows] = codes = self.quantizer.compute_codes(residuals)
            residuals -= self.quantizer.decode(codes)
            coded.errors[rows] = _squares(framed) - _squares(points) + _squares(residuals)
        return coded

    def strays(self, objects: Batch) -> int:
        """How many of them it codes badly."""
        return int((self.code(objects).errors > self.stray_error).sum()) if len(objects) else 0

    def holds(self, objects: Batch) -> NDArray[np.bool_]:
        """Whether the model has a copy of each, as its centre, as a centroid or in most of its codebooks.

        Those are medians and means, but a mean of one record is that record, and an outlier often gets one.
        """
        held = np.empty(len(objects), bool)
        for rows, framed in self.frame.chunks(objects):
            points = framed @ self.projection.T
            residuals = _assigned(points, self.centroids)[1]
            errors = residuals - self.quantizer.decode(self.quantizer.compute_codes(residuals))
            rounding = ROUNDING * (1 + np.abs(points).max(axis=1, keepdims=True))
            held[rows] = ~framed.any(axis=1)
            for offsets in (residuals, errors):
                by_run = np.abs(offsets).reshape(len(points), len(self.codebooks), -1).max(axis=2)
                held[rows] |= (by_run <= rounding).mean(axis=1) >= 1 / 2
        return held

    def knowing(self, errors: Floats) -> Self:
        """With the errors of records that it was not trained on, by which later ones are judged."""
        return replace(self, stray_error=1.1 * float(np.quantile(errors, 1 - STRAY_SHARE)) + 1e-5)

    @cached_property
    def quantizer(self) -> Any:
        quantizer = faiss.ProductQuantizer(len(self.projection), len(self.codebooks), CODE_BITS)
        faiss.copy_array_to_vector(self.codebooks.ravel(), quantizer.centroids)
        return quantizer

    def encode(self) -> bytes:
        frame, arrays = self.frame, (self.projection, self.centroids, self.codebooks)
        stored = [(array.shape, array.astype("<f4").tobytes()) for array in arrays]
        centre = frame.centre.astype("<f8").tobytes()
        return msgspec.msgpack.encode((frame.metric, centre, frame.scale, stored, self.stray_error))

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        metric, centre, scale, stored, stray_error = msgspec.msgpack.decode(encoded)
        projection, centroids, codebooks = (
            np.frombuffer(data, "<f4").reshape(shape) for shape, data in stored
        )
        frame = Frame(metric, np.frombuffer(centre, "<f8"), scale)
        return cls(frame, projection, centroids, codebooks, stray_error)


def train(
    metric: str, count: int, width: int, drawn: Callable[[int], Iterator[Batch]], rng: np.random.Generator
) -> Model:
    """A model for `count` vectors. `drawn(n)` gives n of them at random, or all of some hundreds or more."""
    frame = Frame.around(metric, np.concatenate(list(drawn(max(64, CHUNK_VALUES // width)))))

    def sample(size: int) -> Iterator[Floats]:
        chunks = (framed for objects in drawn(size) for _, framed in frame.chunks(objects))
        return (framed[_squares(framed) <= OUTLIER**2] for framed in chunks)

    runs = min(width + width % 2, 64 if width <= 128 else 128, PROJECTION_VALUES // width // 2 * 2)
    cells = max(1, min(count // (CELL_RECORDS_PER_RUN * max(runs, 64)), math.isqrt(count)))
    size = min(SAMPLE_ROWS, SAMPLE_VALUES // width)
    projection = _projection(np.concatenate(list(sample(size))), runs, rng)
    points = np.concatenate([part @ projection.T for part in sample(max(size, cells * SAMPLE_ROWS_PER_CELL))])

    seed = int(rng.integers(2**31))
    means: Any = faiss.Kmeans(len(projection), cells, niter=ITERATIONS, seed=seed, min_points_per_centroid=1)
    means.train(points)
    quantizer = faiss.ProductQuantizer(len(projection), runs, CODE_BITS)
    quantizer.cp.niter, quantizer.cp.seed, quantizer.cp.min_points_per_centroid = ITERATIONS, seed, 1
    with one_thread():  # the problems are tiny, and there are many
        quantizer.train(_assigned(points[:CODEBOOK_ROWS], means.centroids)[1])
    codebooks = faiss.vector_to_array(quantizer.centroids).reshape(runs, 1 << CODE_BITS, -1)
    return Model(frame, projection, means.centroids, codebooks)


class one_thread:
    """Keep faiss on the calling thread, for work that is shorter than waking another.

    OpenMP holds this setting for each thread, so the rest of the process never sees the change.
    """

    def __enter__(self) -> None:
        self._before = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        faiss.omp_set_num_threads(self._before)


def _projection(sample: Floats, runs: int, rng: np.random.Generator) -> Floats:
    """The main directions, as many as the code can pay for, and rotated so that all runs weigh alike."""
    sample -= sample.mean(axis=0)
    count, width = sample.shape
    if width <= count:
        variances, columns = np.linalg.eigh(sample.T @ sample)
        variances, directions = variances[::-1], columns.T[::-1]
    else:
        _, deviations, directions = np.linalg.svd(sample, full_matrices=False)
        variances = deviations**2

    def lost(run_length: int) -> float:
        """The variance cut off, and about what 4 bits a run lose of the rest if it is Gaussian."""
        kept = float(variances[: runs * run_length].sum())
        return float(variances.sum()) - kept + kept * 1.6 * 2 ** (-2 * CODE_BITS / run_length)

    size = runs * min((n for n in range(1, 5) if runs * n * width <= PROJECTION_VALUES), key=lost)
    rotation = np.linalg.qr(rng.standard_normal((size, size))).Q
    return np.ascontiguousarray(rotation[:, : len(directions)] @ directions[:size], np.float32)


def _assigned(points: Floats, centroids: Floats) -> tuple[Integers, Floats]:
    """Each point's cell, and its offset from that cell's centroid."""
    cells, halves = np.empty(len(points), np.int64), _squares(centroids) / 2
    for start in range(0, len(points), step := max(1, CHUNK_VALUES // len(centroids))):
        scores = points[start : start + step] @ centroids.T
        scores -= halves
        cells[start : start + step] = scores.argmax(axis=1)
    return cells, points - centroids[cells]


def _measured(metric: str, objects: Batch) -> NDArray[np.float64]:
    return unit(objects) if metric == "cosine" else np.array(objects, np.float64)


def _squares(rows: Floats) -> Any:
    return np.einsum("ij,ij->i", rows, rows)
