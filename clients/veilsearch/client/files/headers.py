"""Tells a table's header from the titles above it and from its first record."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from veilsearch.client.files.cells import BITS, count_filled, decoded, is_number, name_key
from veilsearch.client.files.source import Row

_MOST_TITLE_ROWS = 19
# A first row that records would match less often than this is taken for a header.
_UNLIKELY = 0.01
# A name has a letter, and is neither a number nor one of the words that stand for a missing number.
_NAME = re.compile(
    r"(?!(nan|n/?a|null|none|[-+]?inf|#.*[!?]|#n/a|[-+\d.,]+e[-+]?\d+)$).*[^\W\d_]", re.I | re.S
)
_USUAL_NAME = re.compile(
    r"(word|text|string|name|title|seq|sequence|smiles|hash|item|label)s?|query|queries|class"
)
_POSITIONAL_NAME = re.compile(r"column\d+")
_YEAR = re.compile(r"(19|20)\d\d")


def name_keys(expected: Sequence[str]) -> set[str]:
    """The names that give a header away: `id`, those asked for, and the ends of a run `first:last`."""
    names = [part for name in expected for part in (name, *name.split(":"))]
    return {"id", *(name_key(name) for name in names if name and not is_number(name))}


def after_titles(sample: list[Row], keys: set[str]) -> int:
    """The position of the table's first row, below any titles or export details."""
    rows = [cells for _, cells in sample]
    filled = list(map(count_filled, rows))
    widest = max(filled)
    for position in range(1, min(len(rows), _MOST_TITLE_ROWS + 1)):
        above = [cell for cell in rows[position - 1] if cell.strip()]
        if len(above) > max(2, widest // 2) or all(map(is_number, above)):
            break
        cells, below = rows[position], rows[position + 1 :]
        if filled[position] + (not cells[0].strip()) < widest:  # pandas leaves its index unnamed
            continue
        verdict = is_header(cells, below, keys)
        if verdict is False or (verdict is None and all(map(is_number, cells))):
            if _are_titles_over_numbers(rows[:position], cells):
                return position
            continue
        if max(filled[:position]) < min(filled[position], widest):
            return position
        # In a narrow table a title fills a row, so it takes a gap and a header beyond doubt to tell.
        after_gap = sample[position][0] > sample[position - 1][0] + 1
        if after_gap and not any(map(is_number, cells)) and _names_over_values(cells, below):
            return position
    return 0


def is_header(cells: list[str], below: list[list[str]], keys: set[str]) -> bool | None:
    """Whether a row names the columns, or None if it may as well be a record."""
    if any(name_key(cell) in keys for cell in cells):
        return True
    if _counts_from_zero(cells[1:]) and not cells[0].strip():  # pandas, with its index
        return True
    if _counts_from_zero(cells):  # pandas, without it
        has_fractions = bool(below) and all(re.search("[.,]", cell) for cell in below[0])
        if has_fractions and len(cells) > 3:
            return True
        return None if below and len(cells) > (1 if has_fractions else 2) else False
    if below and _are_years(cells) and not _are_years(below[0]):
        return None
    values, names = sum(map(_is_value, cells)), _names_over_values(cells, below)
    if values or names:
        return names > values
    return _is_header_of_text(cells, below, keys)


def _is_header_of_text(cells: list[str], below: list[list[str]], keys: set[str]) -> bool | None:
    """Categories come again further down their column, and names do not."""
    others = [row for row in below if row != cells]  # files that were joined repeat their header
    if not _count_recurring(cells, others):
        is_usual = any(_USUAL_NAME.fullmatch(name_key(cell)) for cell in cells)
        if (is_usual and (below or keys == {"id"})) or _chance_of_new_cells(len(cells), others) < _UNLIKELY:
            return True
    is_lone_query = not below and keys != {"id"}
    is_asked_by_position = count_filled(cells) == len(cells) and any(map(_POSITIONAL_NAME.fullmatch, keys))
    if is_lone_query or is_asked_by_position or 2 * _count_recurring(cells, below) > len(cells):
        return False
    return None


def _count_recurring(cells: list[str], below: list[list[str]]) -> int:
    return sum(any(row[i : i + 1] == [cell] for row in below) for i, cell in enumerate(cells) if cell)


def _chance_of_new_cells(width: int, rows: list[list[str]]) -> float:
    """The Good-Turing chance that one more record shares no cell with these, for independent columns."""
    columns = (Counter(row[i] for row in rows if i < len(row)) for i in range(width))
    return math.prod((list(counts.values()).count(1) + 1) / (counts.total() + 1) for counts in columns)


def _are_titles_over_numbers(titles: list[list[str]], cells: list[str]) -> bool:
    """One cell above two may be the header of numbers with decimal commas, so it takes three."""
    are_titles = all(count_filled(row) == 1 and _NAME.match(row[0].strip()) for row in titles)
    return are_titles and count_filled(cells) > 2 and all(is_number(cell) for cell in cells if cell.strip())


def _is_value(cell: str) -> bool:
    """A number, true or false, or a list: what no column is called."""
    cell = cell.strip()
    return is_number(cell) or cell.lower() in BITS or _is_list(cell)


def _is_list(cell: str) -> bool:
    return (cell.startswith("[") and cell.endswith("]")) or isinstance(decoded(cell), list)


def _names_over_values(cells: list[str], below: list[list[str]]) -> int:
    def holds_values(position: int) -> bool:
        column = [row[position] for row in below[:5] if position < len(row)]
        return 2 * sum(map(_is_value, column)) > len(column)

    names = (i for i, cell in enumerate(cells) if _NAME.match(cell.strip()) and not _is_value(cell))
    return sum(map(holds_values, names))


def _counts_from_zero(cells: list[str]) -> bool:
    return bool(cells) and all(cell.strip() == str(i) for i, cell in enumerate(cells))


def _are_years(cells: list[str]) -> bool:
    """Whether a row's numbers are three or more years at even steps."""
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    if len(numbers) < 3 or not all(map(_YEAR.fullmatch, numbers)):
        return False
    steps = {int(later) - int(earlier) for earlier, later in pairwise(numbers)}
    return len(steps) == 1 and steps != {0}
