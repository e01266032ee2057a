"""Transactions as two sparse matrices: their public items, and their sensitive ones."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from veilsearch.anonymize.columns import find_sensitive_columns
from veilsearch.anonymize.spellings import find_spellings
from veilsearch.client.errors import InvalidInput

Rows: TypeAlias = NDArray[np.intp]
Matrix: TypeAlias = "csr_array[np.int32, tuple[int, int]]"


@dataclass(frozen=True, repr=False)
class Transactions:
    """A 0/1 row for each transaction. Public columns run from the most frequent item to the rarest."""

    public: Matrix
    public_names: list[str]
    sensitive: Matrix
    sensitive_names: list[str]
    spellings: dict[str, str]  # each spelling of a sensitive item in the input, and its published name
    sensitive_columns: list[list[int]]  # the sensitive items, in lists of which a row has one at most
    withheld: dict[str, str]  # each other value of a column with a sensitive one, and that column

    @classmethod
    def from_baskets(cls, baskets: Sequence[Collection[str]], sensitive: Iterable[str]) -> Self:
        """Every spelling of a sensitive item is that item, so that none is published or counted apart.

        The other values of a sensitive item's column are in neither matrix.
        """
        items = list(chain.from_iterable(baskets))
        # Numbered by name, not by first appearance, which would tell of the input's order.
        names = sorted(set(items))
        spellings = find_spellings(names, sensitive, mostly_single=len(items) < 1.2 * len(baskets))
        sensitive_names = sorted(set(spellings.values()))
        sensitive_numbers = {name: number for number, name in enumerate(sensitive_names)}
        as_sensitive = np.array(
            [sensitive_numbers.get(spellings.get(name, ""), -1) for name in names], np.int32
        )
        numbers = {name: number for number, name in enumerate(names)}
        columns = np.fromiter(map(numbers.__getitem__, items), np.int32, len(items))
        rows = np.repeat(np.arange(len(baskets), dtype=np.int32), list(map(len, baskets)))

        column_names = find_sensitive_columns(names, spellings, rows, columns)
        withheld = {item: column for item, column in column_names.items() if item not in spellings}
        exclusive = defaultdict(list)
        for name, number in sensitive_numbers.items():
            exclusive[column_names.get(name, number)].append(number)

        secret = as_sensitive[columns] >= 0
        shown = ~secret & np.array([name not in withheld for name in names])[columns]
        public = _matrix(rows[shown], columns[shown], (len(baskets), len(names)))
        counts = column_counts(public)
        by_frequency = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return cls(
            with_columns(public, by_frequency),
            [names[column] for column in by_frequency],
            _matrix(rows[secret], as_sensitive[columns[secret]], (len(baskets), len(sensitive_names))),
            sensitive_names,
            spellings,
            list(exclusive.values()),
            withheld,
        )

    def __len__(self) -> int:
        return self.public.shape[0]

    def require_feasible(self, p: int) -> None:
        if p < 2:
            raise InvalidInput(f"p is {p}, which hides nothing; use 2 or more")
        counts = column_counts(self.sensitive)
        most = int(counts.max())
        if most * p > len(self):
            largest = len(self) // most
            step = f"use -p {largest} or less" if largest > 1 else "an item this common cannot be hidden"
            name = self.sensitive_names[counts.argmax()]
            if any(len(column) > 1 and counts.argmax() in column for column in self.sensitive_columns):
                step += ". To hide only a column's rarer values, name each: --sensitive-column COLUMN=VALUE"
            raise InvalidInput(
                f"p = {p} is infeasible: {name!r} is in {most} of "
                f"{len(self)} rows, so the largest feasible p is {largest}; {step}"
            )


def row_lengths(matrix: Matrix) -> Rows:
    return np.diff(matrix.indptr).astype(np.intp)


def column_counts(matrix: Matrix) -> Rows:
    return np.bincount(matrix.indices, minlength=matrix.shape[1])


def with_columns(matrix: Matrix, columns: Rows) -> Matrix:
    """These columns in this order, with each row's entries sorted to match."""
    return cast(Matrix, matrix[:, columns]).sorted_indices()


def sum_by_group(matrix: Matrix, groups: Rows) -> Matrix:
    """How many of each group's rows have each item, where `groups` is every row's group number."""
    members: Matrix = csr_array((np.ones(len(groups), np.int32), (groups, np.arange(len(groups)))))
    return members @ matrix


def _matrix(rows: NDArray[np.int32], columns: NDArray[np.int32], shape: tuple[int, int]) -> Matrix:
    matrix: Matrix = csr_array((np.ones(len(rows), np.int32), (rows, columns)), shape=shape)
    matrix.data[:] = 1  # an item listed twice in a basket was summed
    return matrix
