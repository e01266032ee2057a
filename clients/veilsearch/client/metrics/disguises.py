"""Two ways to hand a transport problem to a solver that is not trusted, and to check what it answers.

Neither is encryption: the solver can recover the weights, and the costs up to scale. Every problem has
fresh secrets. A value is accepted only with a flow and duals that prove it optimal.
"""

import os
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.errors import IntegrityError, InvalidInput
from veilsearch.client.metrics.emd import TransportProblem
from veilsearch.client.metrics.space import Matrix
from veilsearch.v1.limits import MAX_PROGRAM_VARIABLES
from veilsearch.v1.solver_pb2 import Problem, Solution

MASS, LARGEST_COST, OFFSET_BITS = 1 << 20, 1 << 23, 28
LARGEST_DUAL = 1 << 41  # above any honest one, and small enough that sums over MASS fit in 63 bits
AFFINE_GAP = 1e-7  # as a share of the largest cost


class Disguise(Protocol):
    problem: Problem
    error: float  # how far `reveal` may be from the true distance

    def __init__(self, transport: TransportProblem) -> None: ...

    def reveal(self, solution: Solution) -> float:
        """The distance that the solver's answer proves. Raise IntegrityError if it proves none."""


class TransportDisguise:
    """Shuffled rows and columns of whole numbers, each with an offset. It is still a transport problem."""

    def __init__(self, transport: TransportProblem) -> None:
        supplies, demands, costs = transport
        self._unit = float(costs.max()) or 1.0
        self.error = self._unit * (len(supplies) + len(demands) + 1) / (2 * MASS)
        (rows, self._supplies, by_row), (columns, self._demands, by_column) = _side(supplies), _side(demands)
        whole = np.rint(costs[rows[:, None], columns] / self._unit * LARGEST_COST).astype(np.int64)
        self._costs = whole + by_row[:, None] + by_column
        self._offset = int(self._supplies @ by_row + self._demands @ by_column)
        self.problem = Problem(
            transport=Problem.Transport(
                supplies=_bytes(self._supplies, "<u4"),
                demands=_bytes(self._demands, "<u4"),
                costs=_bytes(self._costs, "<u4"),
            )
        )

    def reveal(self, solution: Solution) -> float:
        """The certificate, in exact integers: the flow and the duals are feasible, and cost the same."""
        height, width = self._costs.shape
        cells = _array(solution.flow.cells, "<u4", len(solution.flow.cells) // 4).astype(np.int64)
        amounts = _array(solution.flow.amounts, "<u4", len(cells)).astype(np.int64)
        duals = _array(solution.flow.duals, "<i8", height + width)
        _require(0 < len(cells) <= self._costs.size and cells.max() < self._costs.size)
        _require(duals.min() >= -LARGEST_DUAL and duals.max() <= LARGEST_DUAL)
        _require((np.bincount(cells // width, amounts, height) == self._supplies).all())
        _require((np.bincount(cells % width, amounts, width) == self._demands).all())
        _require((self._costs >= duals[:height, None] + duals[height:]).all())
        total = int(self._costs.ravel()[cells] @ amounts)
        _require(total == int(self._supplies @ duals[:height]) + int(self._demands @ duals[height:]))
        return (total - self._offset) / (MASS * LARGEST_COST) * self._unit


def _side(weights: Matrix) -> tuple[NDArray[np.intp], NDArray[np.int64], NDArray[np.int64]]:
    """The positions that keep a weight, shuffled; their weights, which sum to MASS; and their offsets."""
    scaled = weights * MASS
    whole = scaled.astype(np.int64)
    whole[np.argsort(whole - scaled)[: MASS - whole.sum()]] += 1  # the largest remainders
    kept = np.flatnonzero(whole)
    kept = kept[_shuffle(len(kept))]
    return kept, whole[kept], (_words(len(kept)) >> 64 - OFFSET_BITS).astype(np.int64)


class AffineDisguise:
    """The paper's transform: x = Λy − γ, with every constraint scaled and shuffled, x ≥ 0 among them.

    Λ is monomial, since a dense one hides no more and takes the solver far longer.
    """

    def __init__(self, transport: TransportProblem) -> None:
        (height, width), size = transport.costs.shape, transport.costs.size
        if size > MAX_PROGRAM_VARIABLES:
            raise InvalidInput(
                f"the affine disguise takes up to {MAX_PROGRAM_VARIABLES:,} pairs of points, not {size:,};"
                ' use disguise="transport"'
            )
        self._unit = float(transport.costs.max()) or 1.0
        self.error = self._unit * AFFINE_GAP
        self._transport = transport._replace(costs=transport.costs / self._unit)
        # A's rows: one for each supply, one for each demand, the total flow, and −x ≤ 0 for each cell.
        cell = np.arange(size)
        total_row, count = height + width, height + width + 1 + size
        rows = np.concatenate(
            [cell // width, height + cell % width, np.full(size, total_row), cell + count - size]
        )
        cells, signs = np.tile(cell, 4), np.repeat([1.0, 1.0, 1.0, -1.0], size)
        bounds = np.concatenate([transport.supplies, transport.demands, [1.0], np.zeros(size)])

        self._column_of, self._stretch = _shuffle(size), _uniform(size, 1, 4)  # Λ
        self._row_of, self._scale = _shuffle(count), _uniform(count, 1, 4)  # G and H
        self._shift, self._factor = _uniform(size, -1, 1) / size, _uniform(1, 1, 4)[0]  # γ and r

        costs, upper, lower = np.empty(size), np.empty(count), np.full(count, -np.inf)
        costs[self._column_of] = self._factor * self._transport.costs.ravel() * self._stretch
        upper[self._row_of] = self._scale * (bounds + np.bincount(rows, signs * self._shift[cells]))
        lower[self._row_of[total_row]] = upper[self._row_of[total_row]]
        values = signs * self._scale[rows] * self._stretch[cells]
        rows, columns = self._row_of[rows], self._column_of[cells]
        order = np.argsort(rows * size + columns)  # so that the order of the values undoes no shuffle
        self.problem = Problem(
            program=Problem.Program(
                costs=_bytes(costs, "<f8"),
                lower=_bytes(lower, "<f8"),
                upper=_bytes(upper, "<f8"),
                row_starts=_bytes(np.searchsorted(rows[order], np.arange(count + 1)), "<i4"),
                columns=_bytes(columns[order], "<i4"),
                values=_bytes(values[order], "<f8"),
            )
        )

    def reveal(self, solution: Solution) -> float:
        """Any flow bounds the distance from above and any duals from below. The two must nearly meet."""
        supplies, demands, costs = self._transport
        values = _array(solution.optimum.values, "<f8", costs.size)
        duals = _array(solution.optimum.duals, "<f8", len(self._row_of))
        _require((np.abs(np.concatenate([values, duals])) <= LARGEST_DUAL).all())
        flow = (values[self._column_of] * self._stretch - self._shift).clip(0).reshape(costs.shape)
        # Mending a flow costs at most the mass that is misplaced, since no cost is above 1.
        misplaced = np.abs(flow.sum(axis=1) - supplies).sum() + np.abs(flow.sum(axis=0) - demands).sum()
        above = np.vdot(flow, costs) + 2 * misplaced
        by_row = (duals[self._row_of] * self._scale)[: len(supplies)] / self._factor
        by_row = (by_row - by_row.max()).clip(-1)
        below = max(supplies @ by_row + demands @ (costs - by_row[:, None]).min(axis=0), 0.0)
        _require(above - below <= AFFINE_GAP)
        return float(below) * self._unit


DISGUISES: dict[str, type[Disguise]] = {"transport": TransportDisguise, "affine": AffineDisguise}


def _words(count: int) -> NDArray[np.uint64]:
    return np.frombuffer(os.urandom(8 * count), np.uint64)


def _shuffle(count: int) -> NDArray[np.intp]:
    return np.argsort(_words(count))


def _uniform(count: int, low: float, high: float) -> Matrix:
    return np.asarray(low + _words(count) * ((high - low) / 2.0**64), np.float64)


def _bytes(values: NDArray[Any], dtype: str) -> bytes:
    return values.astype(dtype).tobytes()


def _array(data: bytes, dtype: str, length: int) -> NDArray[Any]:
    _require(len(data) == length * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype)


def _require(holds: Any) -> None:
    if not holds:
        raise IntegrityError(
            'the solver\'s answer is not the optimum; do not trust it, and use solver="local"'
        )
