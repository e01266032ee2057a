"""Checks a written release against its input. It shares no code with the grouping, and trusts none of it."""

import csv
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from veilsearch.client.errors import IntegrityError
from veilsearch.client.files.cells import unguard


def check_release(
    folder: Path,
    baskets: Sequence[Collection[str]],
    sensitive: Mapping[str, str],
    origins: Sequence[int],
    p: int,
    withheld: Collection[str] = (),
) -> float:
    """The privacy degree of the files in `folder`, if they are a true release of degree p or more.

    `sensitive` maps every spelling of a sensitive item to its published name. `origins` claims which basket
    each published row is, in the order of their numbers; it is checked too.
    `withheld` items may be in neither file.
    """
    _require(sorted(origins) == list(range(len(baskets))), "an input row is left out or published twice")
    sizes: Counter[str] = Counter()
    true_counts: defaultdict[tuple[str, str], int] = defaultdict(int)
    hidden = {*sensitive, *withheld}
    as_given, item_of = cache(unguard), itemgetter(2)
    number = 0
    for (group, row), lines in groupby(_lines(folder / "rows.csv", "group,row,item"), itemgetter(0, 1)):
        number += 1
        _require(row == str(number) and number <= len(origins), "the rows are not numbered 1 to n")
        basket = baskets[origins[number - 1]]
        published = list(map(as_given, map(item_of, lines)))
        _require(hidden.isdisjoint(published), "rows.csv holds a sensitive item or a withheld one")
        expected = sorted(set(basket) - hidden) or [""]
        _require(published == expected, "a row is not its basket's public items in order of name")
        sizes[group] += 1
        for item in {sensitive[spelling] for spelling in basket if spelling in sensitive}:
            true_counts[group, item] += 1
    _require(number == len(baskets), "rows.csv lacks rows")

    stated = sorted(
        (group, unguard(item), count, size)
        for group, item, count, size in _lines(folder / "groups.csv", "group,item,count,size")
    )
    true = sorted(
        (group, item, str(count), str(sizes[group])) for (group, item), count in true_counts.items()
    )
    _require(stated == true, "groups.csv does not hold the true counts and sizes")
    _require(bool(true_counts), "it hides nothing")
    _require(min(sizes.values()) >= p, f"a group has fewer than {p} rows")
    degree = min(sizes[group] / count for (group, _), count in true_counts.items())
    _require(degree >= p, f"its degree is {degree:.2f}, below {p}")
    return degree


def _lines(path: Path, header: str) -> Iterator[list[str]]:
    csv.field_size_limit(2**31 - 1)  # the default would refuse a long item
    with path.open(encoding="utf-8", newline="") as file:
        lines = csv.reader(file)
        _require(next(lines, None) == header.split(","), f"{path.name} lacks its header")
        yield from lines


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise IntegrityError(f"the release failed its check and must not be published: {fault}")
