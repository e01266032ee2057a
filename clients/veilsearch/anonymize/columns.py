"""Finds a table's columns among items of the form `column=value`, whoever made the items."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from veilsearch.anonymize.spellings import fold

_SINGLE_VALUED = 0.9  # the share of a column's rows with one value; a few spoilt rows must not unhide it


def column_of(item: str) -> str:
    """The column of a `column=value` item, and any other item itself."""
    return item.partition("=")[0] or item


def splits(item: str) -> Iterator[tuple[str, str]]:
    """Each way to read an item as a column and a value, either of which may hold `=` itself."""
    parts = item.split("=")
    return (("=".join(parts[:at]), "=".join(parts[at:])) for at in range(1, len(parts)) if parts[0])


def find_sensitive_columns(
    names: list[str], spellings: Mapping[str, str], rows: NDArray[np.int32], numbers: NDArray[np.int32]
) -> dict[str, str]:
    """Every item of a column that has a sensitive value, with that column's name.

    Row `rows[i]` has the item `names[numbers[i]]`. Items that rows hold several of, like tags, are no column.
    """
    wanted = {fold(column) for item in spellings for column, _ in splits(item)}
    families: defaultdict[str, list[int]] = defaultdict(list)
    for number, name in enumerate(names if wanted else ()):
        for column, _ in splits(name):
            families[column].append(number)
    found: dict[str, str] = {}
    for column in sorted(families, key=len):
        family = families[column]
        if fold(column) in wanted and names[family[0]] not in found:
            is_value = np.isin(numbers, family)
            distinct = np.unique(rows[is_value].astype(np.int64) * len(names) + numbers[is_value])
            _, per_row = np.unique(distinct // len(names), return_counts=True)
            if np.mean(per_row == 1) >= _SINGLE_VALUED:
                found |= {names[number]: column for number in family}
    return found
