"""Reads baskets: one set of items a line, a column of lists, or a long table of (transaction, item)."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, islice, pairwise

from veilsearch.client.files.cells import BIT_STRING, BITS, SHEET_ERROR, is_number, name_key, tidy
from veilsearch.client.files.layout import SAMPLE_ROWS
from veilsearch.client.files.source import Row, Source, StrPath
from veilsearch.client.files.table import Table
from veilsearch.client.files.table_formats import (
    TABLES,
    TYPED,
    delimited_rows,
    find_separator,
    load_table,
    separator_line,
)
from veilsearch.client.files.workbooks import WORKBOOKS, read_sheet

_ALWAYS_BASKETS = {".dat", ".basket"}
# Where more baskets than this share no item with another, a first one that does not is no surprise.
_RARE = 0.2
_HEAD_CHARACTERS = 1 << 16
_NUMBERED_ITEMS = re.compile(r"\d+( +\d+)+")


def read_baskets(
    path: StrPath,
    *,
    pairs: tuple[str, str] | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    sheet_name: str | None = None,
) -> list[list[str]]:
    """Each basket's distinct items, in the file's order. `pairs` names a long table's two columns."""
    source = Source(path, encoding, header, sheet_name)
    if pairs is not None:
        return _grouped(load_table(source, pairs, needs_header=True), *pairs)
    if source.suffix in TYPED:
        return _listed(load_table(source))
    return load_baskets(source)


def load_baskets(source: Source) -> list[list[str]]:
    filled = ((place, items) for place, cells in _rows(source) if (items := _distinct(cells)))
    rows = list(dropwhile(lambda row: _is_comment(row[1]), filled))
    baskets = [items for _, items in rows]
    if rows and (_is_item_header(baskets[0], baskets[1:]) if source.header is None else source.header):
        return baskets[1:]
    if source.header is None and (_stands_out(baskets) or _stands_apart(rows)):
        raise source.unclear_first_row(
            "this may be a basket or a title. Delete a title, or pass --no-header if it is a basket",
            f"line {rows[0][0]}",
        )
    return baskets


def _stands_out(baskets: list[list[str]]) -> bool:
    """Whether the first line has words above numbers, or unlike most shares no item with another line."""
    if len(baskets) < 2:
        return False
    first, rest = set(baskets[0]), baskets[1:]
    below = set(chain.from_iterable(rest[:SAMPLE_ROWS]))
    if not all(map(is_number, first)) and 2 * sum(map(is_number, below)) > len(below) + len(first):
        return not any(not is_number(item) and item in basket for item in first for basket in rest)
    if all(map(is_number, first)) or not all(map(first.isdisjoint, rest)):
        return False
    counts = Counter(chain.from_iterable(rest))
    loners = sum(all(counts[item] == 1 for item in basket) for basket in rest)
    return (loners + 1) / len(baskets) < _RARE


def _stands_apart(rows: list[Row]) -> bool:
    """Whether the first few lines are short, end at an empty line, and share no item with the rest."""
    for count, ((place, items), (next_place, _)) in enumerate(pairwise(rows[:6]), 1):
        if next_place > place + 1 and not all(map(is_number, items)):
            above = {item for _, items in rows[:count] for item in items}
            if len(above) <= 2 * count and all(above.isdisjoint(items) for _, items in rows[count:]):
                return True
    return False


def holds_baskets(source: Source, *, expected: bool) -> bool:
    """Whether a file's rows are baskets and not a table: they vary in length, padded or not.

    Where baskets are `expected`, only an id column or a column of lists makes a table.
    """
    if source.suffix in TYPED:
        return False
    if source.suffix in _ALWAYS_BASKETS:
        return True
    separator = None if source.suffix in WORKBOOKS else find_separator(source)
    numbered = delimited_rows(source, separator) if separator else _rows(source)
    rows = list(islice((cells for _, cells in numbered if any(cells)), SAMPLE_ROWS))
    has_lists = any(cell.startswith("[") and cell.endswith("]") for cell in chain(*rows[-1:]))
    if not rows or has_lists or "id" in map(name_key, rows[0]):
        return False
    if expected:
        return True
    if all(map(_is_fingerprint, rows[1:] or rows)):
        return False
    is_plain_text = separator in (None, " ") and source.suffix not in TABLES
    if is_plain_text or _is_item_header(rows[0], rows[1:]):
        return True
    if len(rows) == 1:
        return _is_lone_basket(source, rows[0])
    lengths = [max(i for i, cell in enumerate(row, 1) if cell) for row in rows]
    # Under a header, whose names never come again, short rows only lack their last cells.
    is_padded = len(set(map(len, rows))) == 1
    if is_padded and lengths[0] == max(lengths) and set(rows[0]).isdisjoint(chain(*rows[1:])):
        return False
    # Short rows at the top may be titles, so the table that they would head is judged without them.
    body = lengths[lengths.index(max(lengths)) :]
    body = body if len(body) > 2 else lengths
    return max(lengths) == 1 or max(Counter(body).values()) < 0.8 * len(body)


def _is_lone_basket(source: Source, cells: list[str]) -> bool:
    """In a table's format, one row of words may as well be the header of a table with no records."""
    if source.header is None and source.suffix in TABLES and not any(map(is_number, cells)):
        raise source.unclear_first_row(
            "its only row may be a header or a basket. Say which with --header or --no-header"
        )
    return not source.header


def _is_comment(cells: list[str]) -> bool:
    """A comment. Hashtags, which have no space after the mark, are items."""
    return cells[0] == "#" or cells[0].startswith("# ")


def _is_item_header(cells: list[str], below: Iterable[list[str]]) -> bool:
    """A header such as `Item 1, Item 2`, as opposed to a basket of items that are called so."""
    is_numbered = [name_key(cell) for cell in cells] == [f"item{i}" for i in range(1, len(cells) + 1)]
    return (
        is_numbered
        and len(cells) > 1
        and not any(name_key(item).startswith("item") for item in chain(*below))
    )


def _is_fingerprint(cells: list[str]) -> bool:
    if len(cells) == 1:
        return bool(BIT_STRING.fullmatch(cells[0].strip()))
    return len(cells) > 2 and all(cell.strip().lower() in BITS for cell in cells if cell)


def _rows(source: Source) -> Iterator[Row]:
    if source.suffix in WORKBOOKS:
        return (_without_errors(source, row) for row in read_sheet(source)[1])
    separator = separator_line(source) or _separator(source)
    if separator == " ":
        return ((number, line.split()) for number, line in source.lines())
    return delimited_rows(source, separator)


def _without_errors(source: Source, row: Row) -> Row:
    if error := next(filter(SHEET_ERROR.fullmatch, row[1]), None):
        raise source.error(f"a cell holds the spreadsheet error {error}. Correct it", f"row {row[0]}")
    return row


def _separator(source: Source) -> str:
    """Rows have no common width to go by, so it is the mark that most lines hold."""
    head = list(filter(None, map(str.strip, source.head[:_HEAD_CHARACTERS].splitlines())))
    if len(source.head) > _HEAD_CHARACTERS:
        head = head[:-1] or head  # the last line is cut short
    lines_with = {mark: sum(mark in line for line in head) for mark in "\t;,"}
    lines_with[" "] = sum(bool(_NUMBERED_ITEMS.fullmatch(line)) for line in head)
    mark = max(lines_with, key=lines_with.__getitem__)
    if not (most := lines_with[mark]):
        mark = "," if source.suffix in TABLES else " "
    return "|" if sum("|" in line for line in head) > most and not _items_hold_bars(head, mark) else mark


def _items_hold_bars(lines: list[str], mark: str) -> bool:
    """Whether `|` is part of names such as sp|P69905: the mark splits many lines, and each part has one."""
    rows = [list(filter(str.strip, line.split(mark))) for line in lines]
    return 3 * sum(len(row) > 1 for row in rows) > len(rows) and all("|" in item for item in chain(*rows))


def _distinct(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(tidy, items))))


def _grouped(table: Table, transaction_column: str, item_column: str) -> list[list[str]]:
    baskets: dict[str, list[str]] = {}
    for row, pair in enumerate(zip(table.text(transaction_column), table.text(item_column), strict=True)):
        if not all(pair):
            raise table.error("the transaction or the item is empty. Fill it in, or delete the row", row)
        baskets.setdefault(pair[0], []).append(pair[1])
    return list(map(_distinct, baskets.values()))


def _listed(table: Table) -> list[list[str]]:
    columns = [lists for name in table.names if (lists := table.nested(name, list)) is not None]
    if len(columns) != 1:
        raise table.source.error(
            "baskets need exactly one column of lists, or a transaction and an item column"
        )
    return [_distinct(map(str, items)) for items in columns[0]]
