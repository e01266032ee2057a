"""Finds the table in the rows of a CSV file or a sheet: its names, its cells, and a total below them."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, filterfalse, islice

import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.files.cells import TEXT, count_filled, has_decimal_comma, is_number, tidy, unguard
from veilsearch.client.files.chunks import CELL_BYTES, Column, chunks_of, gathered, in_parts, mapped
from veilsearch.client.files.headers import after_titles, is_header, name_keys
from veilsearch.client.files.source import Row, Source
from veilsearch.client.files.table import Table
from veilsearch.client.support.wording import counted

SAMPLE_ROWS = 50
_TOTAL = re.compile(r"(((grand|sub)[ -]?)?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


def find_table(
    source: Source, rows: Iterable[Row], expected: Sequence[str], unit: str, *, needs_header: bool
) -> Table:
    """Lay out rows as a table. A row that holds one of the `expected` names is known to be a header."""
    rows = (row for row in rows if any(row[1]))
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        raise source.error("there is no table in it")
    keys = name_keys(expected)
    start = after_titles(sample, keys)
    place, first = sample[start]
    has_header = source.header
    if has_header is None:
        has_header = is_header(first, [cells for _, cells in sample[start + 1 :]], keys)
    if has_header is None and not needs_header:
        raise source.unclear_first_row(
            "this row may be a header or a record. Say which with --header or --no-header", f"{unit} {place}"
        )
    has_header = has_header is not False

    places = array("q")
    body: Iterator[Row] = chain(sample[start + has_header :], rows)
    # Files that were joined repeat their header. One name, or numbers, could also be a record.
    if has_header and count_filled(first) > 1 and not all(map(is_number, first)):
        body = filterfalse(lambda row: row[1] == first, body)
    parts = in_parts(_of_one_width(source, body, sample[start], places, unit), _row_bytes)
    # Arrays take a quarter of the memory of lists of strings.
    columns = gathered(
        (list(np.array(part, TEXT).reshape(-1, len(first)).T) for part in parts), source.scratch
    )
    header = [tidy(cell) if has_header else "" for cell in first]
    kept = [i for i, name in enumerate(header) if name or _has_cells(columns[i])]
    names = [header[i] or f"column{position}" for position, i in enumerate(kept, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise source.error(f"two columns are called {repeated[0]!r}. Rename one", f"{unit} {place}")

    table = Table(source, names, [columns[i] for i in kept], places, unit, has_header)
    table.trust_points = not any(has_decimal_comma(cell) for _, row in sample for cell in row)
    table.notes.append(f"header on {unit} {place}" if has_header else "no header")
    if start and not has_header:
        table.notes.append(f"titles above {unit} {place} left out")
    if _is_export(table):  # its text is exact: nothing is trimmed, and only our own guard is taken off
        table.columns = [mapped(_unguarded if unit == "line" else list, column) for column in table.columns]
    elif len(table) > 1 and len(names) > 1:
        _drop_total(table)
    return table


def _of_one_width(
    source: Source, rows: Iterator[Row], first: Row, places: "array[int]", unit: str
) -> Iterator[list[str]]:
    width = len(first[1])
    for place, cells in rows:
        if len(cells) != width:
            if not count_filled(cells):
                continue
            if len(cells) < width or count_filled(cells[width:]):
                raise source.error(
                    f"{counted(len(cells), 'cell')}, but {unit} {first[0]} has {width}. Delete what is not "
                    "part of the table, and quote cells that hold the separator",
                    f"{unit} {place}",
                )
            del cells[width:]
        places.append(place)
        yield cells


def _row_bytes(cells: list[str]) -> int:
    return len("".join(cells)) + CELL_BYTES * len(cells)


def _has_cells(column: Column) -> bool:
    return any((np.strings.strip(chunk) != "").any() for chunk in chunks_of(column))


def _is_export(table: Table) -> bool:
    is_framed = table.names[:1] == ["id"] and table.names[-1] == "metadata"
    return is_framed and all(
        np.strings.startswith(chunk, "{").all() for chunk in chunks_of(table.columns[-1])
    )


def _unguarded(cells: Iterable[str]) -> list[str]:
    return list(map(unguard, cells))


def _drop_total(table: Table) -> None:
    last = [column[-1].strip() for column in table.columns]
    label = next((cell for cell in last if cell), "")
    if not _TOTAL.fullmatch(label) or any(cell and cell != label and not is_number(cell) for cell in last):
        return
    if label in islice(table.columns[last.index(label)], len(table) - 1):
        return  # one of the column's categories
    if not any(cell and _ends_in_sum(table, name) for name, cell in zip(table.names, last, strict=True)):
        raise table.error(
            f"the last row is labelled {label!r}. Delete it if it is a footer, and move it up if not",
            -1,
        )
    table.notes.append(f"total on {table.unit} {table.places[-1]} left out")
    table.keep(np.arange(len(table)) < len(table) - 1)


def _ends_in_sum(table: Table, name: str) -> bool:
    try:
        values = table.values(name)
    except InvalidInput:  # not numbers throughout
        return False
    if any(value and isinstance(value, str) for value in values) or not (total := values[-1]):
        return False
    return bool(np.isclose(sum(value or 0 for value in islice(values, len(values) - 1)), total, rtol=1e-6))
