"""Guesses which rows have the sensitive items, by naive Bayes that EM fits to a release alone.

It is given what a reader of the files has: the public items, the groups and their counts. The E step shares
each count among the group's rows, and the M step learns from those shares which public items go with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from veilsearch.anonymize.orders import length_classes
from veilsearch.anonymize.transactions import Matrix, Rows, column_counts, with_columns

Floats: TypeAlias = NDArray[np.float64]

# For each round of EM, the imagined sightings that pull a public item towards saying nothing. Begun with few,
# EM locks on to any cluster of the right size; ended with many, it is not sure where it could be.
PRIOR_SIGHTINGS = np.geomspace(12, 3, 20)
SCALING_STEPS = 3  # each round starts from the last one's scales, so a few are enough
VALUES_PER_FIT = 16  # a fit holds a dense matrix of rows by values
_LEAST_LOG_LIKELIHOOD = -50.0  # so that a group's count always has a row to go to


@dataclass(frozen=True, repr=False)
class Guesses:
    """As many claims that a row has an item as the release counts sensitive items."""

    rows: Rows
    items: Rows
    confidence: Floats


def guess(
    public: Matrix, groups: Rows, counts: Matrix, columns: list[list[int]], rng: np.random.Generator
) -> Guesses:
    """`counts` is groups by sensitive items. A row has at most one item of each list in `columns`."""
    features = _features(public)
    frequencies = column_counts(features)
    members = csr_array((np.ones(len(groups), np.int32), (groups, np.arange(len(groups)))))
    by_item = counts.tocsc()
    found = []
    for items in _fits(columns, column_counts(counts)):
        stated = by_item[:, items].tocsc()
        at_risk = np.unique(stated.indices)
        candidates = members[at_risk]
        rows, sizes = candidates.indices, np.diff(candidates.indptr)
        held = stated.tocsr()[at_risk].toarray().T
        quotas = np.vstack([held, np.maximum(sizes - held.sum(axis=0), 0)])
        posterior = _posterior(features[rows], frequencies, len(groups), sizes, quotas)[:-1]

        # A group names as many rows as it counts items, the surest first, each with its likeliest item.
        confidence, group = posterior.max(axis=0), np.repeat(np.arange(len(sizes)), sizes)
        order = np.lexsort((rng.random(len(rows)), -confidence, group))
        named = order[np.arange(len(rows)) - candidates.indptr[group] < held.sum(axis=0)[group]]
        found.append((rows[named], items[posterior[:, named].argmax(axis=0)], confidence[named]))
    return Guesses(*map(np.concatenate, zip(*found, strict=True)))


def _features(public: Matrix) -> Matrix:
    """The public items that two rows or more share, and each row's class of length."""
    shared = with_columns(public, np.flatnonzero(column_counts(public) > 1))
    classes = shared.shape[1] + length_classes(public)
    columns = np.insert(shared.indices, shared.indptr[1:], classes)
    return csr_array((np.ones(len(columns), np.int32), columns, shared.indptr + np.arange(len(classes) + 1)))


def _fits(columns: list[list[int]], spread: Rows) -> Iterator[Rows]:
    """The items to fit together: those of one column, and of those the ones in about as many groups."""
    for column in map(np.array, columns):
        ordered = column[np.argsort(-spread[column], kind="stable")]
        yield from np.split(ordered, range(VALUES_PER_FIT, len(ordered), VALUES_PER_FIT))


def _posterior(candidates: Matrix, frequencies: Rows, row_count: int, sizes: Rows, quotas: Rows) -> Floats:
    """For each class and candidate, the chance that the row is of the class.

    The candidates come group by group, and `quotas` is classes by groups. The last class is "none of these
    items", which every row of the release that is not a candidate is known to be.
    """
    seen, columns = np.unique(candidates.indices, return_inverse=True)
    present = csr_array((np.ones(len(columns)), columns, candidates.indptr))
    elsewhere = frequencies[seen] - np.bincount(columns)
    base_rates = frequencies[seen, None] / (row_count + 1)
    starts = np.cumsum(sizes) - sizes

    scales = quotas / sizes
    posterior: Floats = np.repeat(scales, sizes, axis=1)
    for prior in PRIOR_SIGHTINGS:
        sightings, class_sizes = np.asarray(present.T @ posterior.T), posterior.sum(axis=1)
        sightings[:, -1] += elsewhere
        class_sizes[-1] += row_count - sizes.sum()
        rates = (sightings + prior) / (class_sizes + prior / base_rates)
        if_absent = np.log1p(-rates)
        scores = np.ascontiguousarray((present @ (np.log(rates) - if_absent) + if_absent.sum(axis=0)).T)
        likelihoods = np.exp(np.maximum(scores - scores.max(axis=0), _LEAST_LOG_LIKELIHOOD))

        # Sinkhorn scaling, until each row's chances sum to 1 and each group's to its quotas.
        for _ in range(SCALING_STEPS):
            totals = np.einsum("cr,cr->r", likelihoods, np.repeat(scales, sizes, axis=1))
            scales = quotas / np.add.reduceat(likelihoods / totals, starts, axis=1)
            scales /= scales.max(axis=0)
        posterior = likelihoods * np.repeat(scales, sizes, axis=1)
        posterior /= posterior.sum(axis=0)
    return posterior
