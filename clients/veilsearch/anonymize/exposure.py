"""Scores the guesser against the truth, and holds a release to the bound on how often it may be right."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc, gammaln

from veilsearch.anonymize.columns import column_of
from veilsearch.anonymize.guesser import guess
from veilsearch.anonymize.transactions import Rows, Transactions, column_counts, sum_by_group
from veilsearch.client.errors import InvalidInput
from veilsearch.client.support.wording import listed

LUCK = 1 / 200  # what blind guessing achieves this often is no evidence of exposure
MERGES = (2, 4, 8, 16, 32)
# Merging hinders learning, and not a reader who already knows what the public items mean. So it is no cure
# where they all but state the sensitive ones, or where it leaves too few groups to learn anything from.
MOST_CURABLE_RATE = 0.75
FEWEST_MERGED_GROUPS = 100


@dataclass(frozen=True)
class GuesserRates:
    """How often naive Bayes, fitted to the release alone, is right. Chance scores 1/p at most.

    Each sensitive column is scored apart, lest a safe one mask another, and these are the worst one's rates.
    """

    column: str  # empty for the items of baskets, which are scored together
    guesses: int  # as many as the release counts
    overall: float
    surest_tenth: float


@dataclass(frozen=True, repr=False)
class Scored:
    """The guesses about one sensitive column, the surest first."""

    column: str
    rows: Rows
    items: Rows
    is_right: NDArray[np.bool_]

    @property
    def rates(self) -> GuesserRates:
        overall, surest = (float(self.is_right[:count].mean()) for count in self._spans)
        return GuesserRates(self.column, len(self.rows), overall, surest)

    def excess(self, p: int, bound: float) -> Rows:
        """The right guesses among all, or else among the surest tenth, if they pass the bound beyond luck."""
        for count in self._spans:
            right = np.flatnonzero(self.is_right[:count])
            if len(right) / count > bound and bdtrc(len(right) - 1, count, 1 / p) < LUCK:
                return right
        return np.empty(0, np.intp)

    @property
    def _spans(self) -> tuple[int, int]:
        return len(self.rows), math.ceil(len(self.rows) / 10)


@dataclass(frozen=True, repr=False)
class Exposure:
    groups: Rows
    merged: int  # how many of the method's groups make one of these
    columns: list[Scored]  # the most exposed first

    @property
    def rates(self) -> GuesserRates:
        return self.columns[0].rates

    def over(self, p: int, bound: float) -> list[Scored]:
        return [column for column in self.columns if len(column.excess(p, bound))]


def default_bound(p: int) -> float:
    """Halfway from a blind guess to certainty."""
    return (1 / p + 1) / 2


def measure_exposure(data: Transactions, groups: Rows, rng: np.random.Generator, merged: int = 1) -> Exposure:
    """Methods number their groups as they form them, so `merged` joins neighbours in the method's order."""
    groups = groups // merged
    found = guess(data.public, groups, sum_by_group(data.sensitive, groups), data.sensitive_columns, rng)
    order = np.lexsort((rng.random(len(found.rows)), -found.confidence))
    rows, items = found.rows[order], found.items[order]
    is_right = np.asarray(data.sensitive[rows, items]) > 0
    names = np.array([column_of(name) if "=" in name else "" for name in data.sensitive_names])
    columns, numbers = np.unique(names, return_inverse=True)
    parts = (numbers[items] == number for number in range(len(columns)))
    scored = [
        Scored(str(name), rows[at], items[at], is_right[at]) for name, at in zip(columns, parts, strict=True)
    ]
    scored.sort(key=lambda column: -max(column.rates.overall, column.rates.surest_tenth))
    return Exposure(groups, merged, scored)


def limit_exposure(
    data: Transactions, groups: Rows, p: int, bound: float, rng: np.random.Generator
) -> Exposure:
    """These groups, merged as little as keeps the guesser within the bound. Raises InvalidInput if none do.

    A union of groups of degree p has degree p, and tells nothing that its parts did not.
    """
    exposure = measure_exposure(data, groups, rng)
    over = exposure.over(p, bound)
    copy = _find_copy(data) if bound < 1 else None
    is_curable = not copy and all(column.rates.overall <= max(bound, MOST_CURABLE_RATE) for column in over)
    merges = (size for size in MERGES if is_curable and groups.max() // size >= FEWEST_MERGED_GROUPS)
    while still_over := exposure.over(p, bound):
        if not (merged := next(merges, None)):
            worst = next((column for column in over if column.column == still_over[0].column), over[0])
            rates, about = worst.rates, f" at {worst.column[:40]!r}" if worst.column else ""
            raise _refusal(
                f"a guesser that learns from it alone is right in {rates.overall:.2f} of its guesses{about} "
                f"and in {rates.surest_tenth:.2f} of its surest tenth, and the bound is {bound:.2f}",
                _giveaways(data, worst, worst.excess(p, bound)),
                "move the bound with --max-guess",
            )
        exposure = measure_exposure(data, groups, rng, merged)
    if copy:
        public, sensitive = copy
        raise _refusal(
            f"a public item is in just the rows that have {sensitive[:80]!r}, or just those that lack it",
            [column_of(public)],
            "accept that with --max-guess 1",
        )
    return exposure


def _refusal(cause: str, giveaways: list[str], last_resort: str) -> InvalidInput:
    return InvalidInput(
        f"the release would expose people: {cause}. It is given away by {listed(giveaways)}. "
        f"Leave that out with --drop, name it as sensitive too, or {last_resort}"
    )


def _giveaways(data: Transactions, scored: Scored, right: Rows) -> list[str]:
    """The public columns or items whose share among the rightly guessed rows is furthest from the usual."""
    _, items, sizes = np.unique(scored.items[right], return_inverse=True, return_counts=True)
    together = sum_by_group(data.public[scored.rows[right]], items).tocoo()
    usual = column_counts(data.public) / len(data)
    # The sum over sensitive items of size × (share − usual)², less what a single row adds by chance.
    counts = together.data.astype(np.float64)
    terms = counts * ((counts - 1) / sizes[together.row] - 2 * usual[together.col])
    scores = np.bincount(together.col, terms, len(usual)) + len(right) * usual**2
    totals: defaultdict[str, float] = defaultdict(float)
    for name, score in zip(data.public_names, scores.tolist(), strict=True):
        totals[column_of(name)] += score
    ranked = sorted(totals, key=totals.__getitem__, reverse=True)[:5]
    return ranked[:1] + [name for name in ranked[1:] if totals[name] > totals[ranked[0]] / 3]


def _find_copy(data: Transactions) -> tuple[str, str] | None:
    """A public item and a sensitive one that it repeats or negates, in more rows than chance explains.

    The guesser can miss these: where all groups have like counts, there is nothing to learn from.
    """
    size, public_counts = len(data), column_counts(data.public)
    together = (data.sensitive.T @ data.public).tocsr()
    counts = column_counts(data.sensitive)
    log_choices = gammaln(size + 1) - gammaln(counts + 1) - gammaln(size - counts + 1)
    pairs = max(1, len(counts) * len(public_counts))
    common = np.flatnonzero(2 * public_counts >= size)  # a sensitive item is in half of the rows at most
    for item in np.flatnonzero((counts > 2) & (log_choices > math.log(pairs / LUCK))):
        span, count = slice(*together.indptr[item : item + 2]), counts[item]
        beside = together.indices[span]
        repeats = beside[(together.data[span] == count) & (public_counts[beside] == count)]
        negates = np.setdiff1d(common[public_counts[common] == size - count], beside)
        for column in (*repeats, *negates):
            return data.public_names[column], data.sensitive_names[item]
    return None
