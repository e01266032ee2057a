"""Turns a user's file into baskets, and refuses a table that would be mistaken for a list of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from veilsearch.anonymize.arguments import as_names
from veilsearch.anonymize.columns import column_of, splits
from veilsearch.anonymize.spellings import fold
from veilsearch.client.errors import InvalidInput
from veilsearch.client.files import read_baskets
from veilsearch.client.files.cells import is_number, tidy
from veilsearch.client.files.roles import DISTINCT_ROWS, count_up
from veilsearch.client.files.source import Source, UnclearFirstRow
from veilsearch.client.files.table import Table
from veilsearch.client.files.table_formats import load_table
from veilsearch.client.support.wording import listed

HEADER_SEARCH_ROWS = 10  # titles may stand above a header


@dataclass(frozen=True, repr=False)
class Reading:
    """A file's contents, as `anonymize` takes them."""

    baskets: list[list[str]]
    sensitive: list[str]  # the values of a table's sensitive columns, as items
    summary: str


def read_transactions(
    path: str | Path,
    *,
    pairs: tuple[str, str] | None = None,
    sensitive_columns: Sequence[str] = (),
    drop: Sequence[str] = (),
    as_baskets: bool = False,
    encoding: str | None = None,
    sheet_name: str | None = None,
) -> Reading:
    """Read baskets, a long table whose two columns `pairs` names, or a table with `sensitive_columns`.

    A sensitive column is `"column"` to hide all of its values, or `"column=value"` to hide that one. `drop`
    leaves out a table's columns, or items of baskets. `as_baskets` reads every line as a basket, whatever it
    looks like. `sheet_name` chooses a workbook's sheet. Raises InvalidInput if the file is malformed or could
    be read in two ways.
    """
    sensitive_columns, drop = as_names(sensitive_columns, "the sensitive columns"), as_names(drop, "drop")
    if sum(map(bool, (pairs, sensitive_columns, as_baskets))) > 1:
        raise InvalidInput("--pairs, --sensitive-column and --baskets each describe the file; give only one")
    if sensitive_columns:
        return _read_records(Source(path, encoding, sheet=sheet_name), sensitive_columns, drop)
    if pairs or as_baskets:
        header = False if as_baskets else None
        baskets = read_baskets(path, pairs=pairs, encoding=encoding, header=header, sheet_name=sheet_name)
    else:
        baskets = _read_unless_table(path, encoding, sheet_name)
    return Reading(_without(baskets, drop) if drop else baskets, [], f"{len(baskets):,} baskets")


def _without(baskets: list[list[str]], drop: Sequence[str]) -> list[list[str]]:
    """Every spelling goes, as for a sensitive item, and `name` also takes every `name=value`."""
    keys = {item: {fold(item), fold(column_of(item))} for item in set(chain.from_iterable(baskets))}
    dropped, present = set(map(fold, drop)), set(chain.from_iterable(keys.values()))
    if missing := [item for item in drop if fold(item) not in present]:
        raise InvalidInput(
            f"--drop names {listed(missing)}, which no basket holds. To drop a table's column, "
            "read the file as a table with --sensitive-column"
        )
    return [[item for item in basket if dropped.isdisjoint(keys[item])] for basket in baskets]


def _read_unless_table(path: str | Path, encoding: str | None, sheet_name: str | None) -> list[list[str]]:
    """A table's header also looks like a title. It is refused as a table, lest its user only delete it."""
    has_title = False
    try:
        baskets = read_baskets(path, encoding=encoding, sheet_name=sheet_name)
    except UnclearFirstRow:
        baskets, has_title = read_baskets(path, encoding=encoding, header=False, sheet_name=sheet_name), True
    is_fimi = ".dat" in map(str.lower, Path(path).suffixes)
    if not is_fimi and (sign := _sign_of_table(baskets)):
        raise InvalidInput(
            f"{path} looks like a table: {sign}. Name its sensitive column with --sensitive-column, or its "
            "transaction and item columns with --pairs. If each line is a basket, delete any header line, "
            "or say so with --baskets"
        )
    if has_title:
        raise InvalidInput(
            f"the first line of {path} may be a basket or a title. Delete a title, or pass --baskets"
        )
    if _start_with_ids(baskets):
        raise InvalidInput(
            f"each line of {path} seems to start with its id, which would be published. Delete the ids, "
            "or pass --baskets if they are items"
        )
    return baskets


def _read_records(source: Source, sensitive_columns: Sequence[str], drop: Sequence[str]) -> Reading:
    """Each filled cell becomes the item `column=value`."""
    prefixes = [column for name in sensitive_columns for column, _ in splits(name)]
    table = load_table(source, [*sensitive_columns, *prefixes, *drop], needs_header=True)
    named = [_column_and_value(table, name) for name in sensitive_columns]
    secret, dropped = {column for column, value in named if value is None}, set(map(table.resolve, drop))
    if both := dropped.intersection(column for column, _ in named):
        raise InvalidInput(f"the column {min(both)!r} is both sensitive and dropped; choose one")
    if _starts_with_units(table):
        raise table.error(
            "this row has no number, unlike those below it. Delete a row of units, or move a record down", 0
        )
    columns = []
    sensitive = [f"{column}={value}" for column, value in named if value is not None]
    for name in table.names:
        if name in dropped:
            continue
        cells = table.text(name)
        items = {cell: f"{name}={value}" for cell in set(cells) if (value := tidy(cell))}
        columns.append(map(items.get, cells))
        if name in secret:
            if not items:
                raise InvalidInput(f"the sensitive column {name!r} of {source.path} is empty; name another")
            sensitive += items.values()
    baskets = [list(filter(None, row)) for row in zip(*columns, strict=True)]
    return Reading(baskets, sensitive, table.summary)


def _column_and_value(table: Table, name: str) -> tuple[str, str | None]:
    """The table's spelling of `column` or `column=value`, where no value stands for all of them."""
    for column, value in () if table.find(name) else splits(name):
        if found := table.find(column):
            return found, value.strip()
    return table.resolve(name), None


def _starts_with_units(table: Table) -> bool:
    """Whether the first row has text above numbers, no number, and no word that its column has again."""
    firsts = {name: cell for name in table.names for cell in table.text(name, 1) if cell}
    if len(table) < 2 or any(map(is_number, firsts.values())) or not any(map(table.is_numeric, firsts)):
        return False
    words = {name: cell for name, cell in firsts.items() if any(map(str.isalpha, cell))}
    return not any(cell in table.text(name)[1:] for name, cell in words.items())


def _sign_of_table(baskets: list[list[str]]) -> str | None:
    """Read as baskets, a table hides the name of a column and publishes its values, or publishes its ids."""
    if len(baskets) < 3:
        return None
    counts = Counter(chain.from_iterable(baskets))
    # Empty and repeated cells make a table's rows shorter than its header, but never longer.
    width = max(map(len, baskets))
    for basket in baskets[:HEADER_SEARCH_ROWS]:
        if len(basket) == width > 1 and all(counts[item] == 1 for item in basket):
            return f"the line that starts with {basket[0][:40]!r} reads as a header"
    twos = [basket for basket in baskets if len(basket) == 2]
    if len(twos) > 0.9 * len(baskets) and {one for one, _ in twos}.isdisjoint(other for _, other in twos):
        return "it has two columns with no value in common"
    return None


def _start_with_ids(baskets: list[list[str]]) -> bool:
    """Whether the lines' first items count up, or each is in no other line."""
    firsts = [basket[0] for basket in baskets if len(basket) > 1]
    if len(baskets) < DISTINCT_ROWS or len(set(firsts)) < len(baskets):
        return False
    return count_up(firsts) or set(firsts).isdisjoint(item for basket in baskets for item in basket[1:])
