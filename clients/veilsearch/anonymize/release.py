"""Makes a release: group the rows, try the guesser, shuffle, write the files, and keep them if they check."""

import os
import random
import tempfile
from collections.abc import Collection, Iterable
from itertools import chain
from pathlib import Path

import numpy as np

from veilsearch.anonymize.arguments import as_baskets, as_bound, as_names, as_whole_number
from veilsearch.anonymize.check import check_release
from veilsearch.anonymize.exposure import default_bound, limit_exposure
from veilsearch.anonymize.identifiers import refuse_identifiers
from veilsearch.anonymize.measures import guess_rates, kl_divergence
from veilsearch.anonymize.methods import DEFAULT_METHOD, find_method
from veilsearch.anonymize.report import Report
from veilsearch.anonymize.transactions import Rows, Transactions, row_lengths, sum_by_group, with_columns
from veilsearch.client.errors import AlreadyExists, InvalidInput
from veilsearch.client.files import write_table

FILES = ("groups.csv", "rows.csv")
_ROWS_PER_CHUNK = 1 << 14


def anonymize(
    baskets: Iterable[Collection[str]],
    sensitive: Iterable[str],
    out: str | Path,
    *,
    p: int = 10,
    method: str = DEFAULT_METHOD,
    keep: Iterable[str] = (),
    max_guess: float | None = None,
    seed: int | None = None,
) -> Report:
    """Write groups.csv and rows.csv, a release of privacy degree p or more, into the folder `out`.

    Items of the form `column=value` are a table's cells. Where one is sensitive, its column's other values
    are withheld, and a column that seems to identify people must be named in `keep`.

    `max_guess` bounds how often a guesser that learns from the release may be right; by default it is halfway
    from 1/p to 1. A seed makes the release repeatable, for tests: whoever guesses it can undo the shuffles.

    Returns a report, which is not for publication. Raises InvalidInput, and writes nothing, if p cannot be
    reached or the release would expose people, and AlreadyExists if `out` holds a release.
    """
    out, chosen = _unused_folder(out), find_method(method)
    baskets = as_baskets(baskets)
    p = as_whole_number(p, "p")
    source = random.SystemRandom() if seed is None else random.Random(as_whole_number(seed, "seed"))
    data = Transactions.from_baskets(baskets, as_names(sensitive, "the sensitive items"))
    data.require_feasible(p)
    bound = default_bound(p) if max_guess is None else as_bound(max_guess, p)
    refuse_identifiers(data, as_names(keep, "the columns to keep"))

    def generator() -> np.random.Generator:
        return np.random.default_rng(source.getrandbits(128))

    groups, ranks = chosen.group(data, p, generator())
    exposure = limit_exposure(data, groups, p, bound, generator())

    # Methods form groups in sorted order, or round their sensitive rows. Neither may show in the files.
    groups = _shuffled(int(exposure.groups.max()) + 1, source)[exposure.groups]
    origins = np.lexsort((_shuffled(len(data), source), groups))

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".veilsearch-", dir=out) as scratch:
        draft = Path(scratch)
        write_table(draft / "groups.csv", ("group", "item", "count", "size"), _count_lines(data, groups))
        write_table(draft / "rows.csv", ("group", "row", "item"), _row_lines(data, groups, origins))
        sizes = np.bincount(groups)
        report = Report(
            method=method,
            p=p,
            degree=check_release(draft, baskets, data.spellings, origins.tolist(), p, data.withheld),
            rows=len(data),
            groups=len(sizes),
            largest_group=int(sizes.max()),
            public_items=len(data.public_names),
            sensitive_items=len(data.sensitive_names),
            kl=kl_divergence(data, groups, generator()),
            guesses=guess_rates(data, groups, ranks),
            guesser=exposure.rates,
            max_guess=bound,
            merged=exposure.merged,
            withheld_columns=tuple(sorted(set(data.withheld.values()))),
        )
        for name in FILES:
            (draft / name).replace(out / name)
    return report


def _unused_folder(path: str | Path) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidInput(f"the release's folder must be a path, not {type(path).__name__}")
    out = Path(path)
    if out.exists() and not out.is_dir():
        raise InvalidInput(f"{out} is a file, and a release is a folder; choose another path")
    if taken := [name for name in FILES if (out / name).exists()]:
        raise AlreadyExists(f"{out / taken[0]} exists; delete the old release, or choose another folder")
    if (out / "report.txt").exists():
        raise AlreadyExists(f"{out / 'report.txt'} would be published with the release; keep it elsewhere")
    return out


def _shuffled(count: int, source: random.Random) -> Rows:
    """A permutation drawn from `source` itself, since NumPy's generators are not made to keep secrets."""
    return np.argsort(np.frombuffer(source.randbytes(8 * count), np.uint64))


def _count_lines(data: Transactions, groups: Rows) -> Iterable[tuple[int, str, int, int]]:
    counts = sum_by_group(data.sensitive, groups).sorted_indices().tocoo()
    names = map(data.sensitive_names.__getitem__, counts.col)
    sizes = np.bincount(groups)[counts.row]
    return zip((counts.row + 1).tolist(), names, counts.data.tolist(), sizes.tolist(), strict=True)


def _row_lines(data: Transactions, groups: Rows, origins: Rows) -> Iterable[tuple[int, int, str]]:
    """A row's items go in order of name: their order in the input could tell where one was taken out."""
    names = np.array(data.public_names, object)
    by_name = np.argsort(names)
    public, names = with_columns(data.public, by_name), names[by_name]

    def chunk(start: int) -> Iterable[tuple[int, int, str]]:
        sources = origins[start : start + _ROWS_PER_CHUNK]
        rows = public[sources]
        lengths = row_lengths(rows)
        items = np.insert(names[rows.indices], rows.indptr[:-1][lengths == 0], "")
        places = np.repeat(np.arange(len(sources)), np.maximum(lengths, 1))
        return zip((groups[sources][places] + 1).tolist(), (places + start + 1).tolist(), items, strict=True)

    return chain.from_iterable(map(chunk, range(0, len(origins), _ROWS_PER_CHUNK)))
