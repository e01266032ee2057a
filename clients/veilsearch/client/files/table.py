"""A table in memory, whatever its format: named columns, read as text, numbers or JSON values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, takewhile
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.errors import InvalidInput
from veilsearch.client.files.cells import (
    MISSING,
    SHEET_ERROR,
    TEXT,
    BadNumber,
    decoded,
    is_number,
    name_key,
    parse_numbers,
    tidy,
)
from veilsearch.client.files.source import Source
from veilsearch.client.support.wording import counted, listed

# An array of TEXT holds cells as someone typed them. Any other array holds a typed column of numbers, and
# a list holds JSON values, or arrays, which are taken exactly as they are.
Column = NDArray[Any] | list[Any]

FILL_OR_SKIP = "Fill it in, or leave such rows out with --skip-incomplete"
# Digits that are a code, and would be changed by becoming a number: 007, +4930123, a 16-digit account.
_CODE = re.compile(r"-?0\d|\+|-?\d{16,}$|\d+[eE]\d+$")


@dataclass(repr=False)
class Table:
    """Columns that have no name in the file are called column1, column2 and so on."""

    source: Source
    names: list[str]
    columns: list[Column]
    places: Sequence[int]  # each row's line or row number in the file
    unit: str = "line"
    has_header: bool = True
    trust_points: bool = True
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def summary(self) -> str:
        """One line on the table's size, and on how its file was read."""
        return ", ".join([counted(len(self), "row"), counted(len(self.names), "column"), *self.notes])

    def error(self, message: str, row: int) -> InvalidInput:
        """An error at a row. Messages name places and never quote records, since errors end up in logs."""
        return self.source.error(message, f"{self.unit} {self.places[row]}")

    def find(self, name: str) -> str | None:
        """The table's own spelling of a name, in which letter case and spaces do not matter."""
        if name in self._positions:
            return name
        matches = self._spellings.get(name_key(name), [])
        if len(matches) > 1:
            raise self.source.error(f"{name!r} could be any of {listed(matches)}. Spell it exactly")
        return matches[0] if matches else None

    def resolve(self, name: str) -> str:
        """Like `find`, for a column that must exist."""
        found = self.find(name)
        if found is None:
            known = f"The columns are {listed(self.names)}" if self.names else "The file is empty"
            raise self.source.error(f"there is no column {name!r}. {known}")
        return found

    def text(self, name: str, rows: int | None = None) -> list[str]:
        """A column, or its first `rows` cells, as text. An empty cell is the empty string."""
        column = self._column(name)[:rows]
        if isinstance(column, list):
            return list(map(_as_text, column))
        return self._tidied(name, column) if column.dtype == TEXT else list(map(str, column.tolist()))

    def is_numeric(self, name: str) -> bool:
        """Whether a column is meant to hold numbers, judged by its first cells. Some may still be bad."""
        cells = [cell for cell in self.text(name, 20) if cell.lower() not in MISSING]
        return 2 * sum(map(is_number, cells)) >= len(cells)

    def numbers(self, names: Sequence[str]) -> NDArray[Any]:
        """The columns as a matrix of finite numbers. Text that spells only whole numbers gives integers."""
        columns = [self._column(name) for name in names]
        if not columns:
            return np.empty((len(self), 0))
        typed = list(takewhile(lambda array: array.dtype.kind in "iuf", map(_as_array, columns)))
        if len(typed) == len(columns):
            matrix = np.column_stack(typed)
            if np.isfinite(matrix).all():
                return matrix
        # One call for all the columns, since one column's 12,5 settles what another's 1,234 means.
        cells = np.stack([_as_cells(column) for column in columns], axis=1)
        try:
            return parse_numbers(cells, trust_points=self.trust_points)
        except BadNumber as bad:
            row, position = np.argwhere(cells == bad.cell)[0]
            reason = _why_not_a_number(bad.cell, bad.reason)
            raise self.error(f"column {self.resolve(names[position])!r} {reason}", row) from None

    def values(self, name: str, *, as_text: bool = False) -> list[Any]:
        """A column as JSON values, with None for an empty cell.

        Typed text becomes numbers or booleans if the whole column does so without loss, and then a mark such
        as NA is an empty cell. A column that is mostly numbers, but not wholly, is refused unless `as_text`.
        """
        column = self._column(name)
        if isinstance(column, list) or column.dtype != TEXT:
            values = map(_as_json, as_list(column))
            return [_as_text(value) if as_text and value is not None else value for value in values]
        cells = self._tidied(name, np.where(column == "#N/A", "", column))
        meanings = {cell: cell for cell in cells if cell} if as_text else self._meanings(name, cells)
        return list(map(meanings.get, cells))

    def empty(self, name: str) -> NDArray[np.bool_]:
        """Which cells are empty. The empty string is a value where a typed format or an export spells it."""
        column = self._column(name)
        if isinstance(column, np.ndarray) and column.dtype == TEXT:
            return np.array([not tidy(cell) for cell in column.tolist()], bool)
        return np.array([value is None for value in as_list(column)], bool)

    def missing(self, name: str) -> NDArray[np.bool_]:
        """Which cells lack a number: they are empty, or hold a mark such as NA, or a list with a gap."""
        cells = as_list(self._column(name))
        verdicts = {cell: _is_missing(cell) for cell in {cell for cell in cells if isinstance(cell, str)}}
        return np.array(
            [verdicts[cell] if isinstance(cell, str) else _is_missing(cell) for cell in cells], bool
        )

    def spell_in_hex(self, name: str) -> None:
        """Make a column of hashes text. A typed number is refused: its digits would pass for hex."""
        column = self._column(name)
        if isinstance(column, np.ndarray) and column.dtype == TEXT:
            return
        cells = [cell.hex() if isinstance(cell, bytes | bytearray) else cell for cell in as_list(column)]
        if any(isinstance(cell, int | float) for cell in cells):
            raise self.source.error(
                f"column {name!r} holds numbers. Save hashes as hexadecimal text or as bytes"
            )
        self.columns[self._positions[name]] = cells

    def keep(self, rows: NDArray[np.bool_]) -> None:
        """Leave out every other row."""
        self.columns = [list(compress(c, rows)) if isinstance(c, list) else c[rows] for c in self.columns]
        self.places = list(compress(self.places, rows))

    def nested(self, name: str, shape: type[list[Any]] | type[dict[str, Any]]) -> list[Any] | None:
        """A column of lists or of JSON objects, which cells may spell as JSON; None if it is not one."""
        column = self._column(name)
        shapes = (list, np.ndarray) if shape is list else shape
        first = next((value for value in column if not _is_empty(value)), None)
        if not isinstance(decoded(first), shapes):
            return None
        values = [decoded(value) for value in column]
        for row, value in enumerate(values):
            if shape is dict and _is_empty(value):
                values[row] = {}
            elif isinstance(value, str | None) and _is_missing(value):
                raise self.error(f"column {name!r} is empty. {FILL_OR_SKIP}", row)
            elif not isinstance(value, shapes):
                what = "a list" if shape is list else "a JSON object"
                raise self.error(f"column {name!r} does not hold {what}, as it does in other rows", row)
        return values

    def __post_init__(self) -> None:
        self._positions = {name: position for position, name in enumerate(self.names)}
        self._spellings: dict[str, list[str]] = {}
        for name in self.names:
            self._spellings.setdefault(name_key(name), []).append(name)

    def _column(self, name: str) -> Column:
        return self.columns[self._positions[self.resolve(name)]]

    def _tidied(self, name: str, column: NDArray[Any]) -> list[str]:
        """Text cells without what cannot be seen. A sheet's error, such as #REF!, is no text."""
        cells = list(map(tidy, column.tolist()))
        for row in np.flatnonzero(np.strings.startswith(column, "#")) if self.unit == "row" else ():
            if SHEET_ERROR.fullmatch(cells[row]):
                raise self.error(f"column {name!r} {_why_not_a_number(cells[row], '')}", int(row))
        return cells

    def _meanings(self, name: str, cells: list[str]) -> dict[str, Any]:
        """The value of each distinct cell that has one."""
        present = [cell for cell in dict.fromkeys(cells) if cell.lower() not in MISSING]
        if present and all(cell.lower() in ("true", "false") for cell in present):
            return {cell: cell.lower() == "true" for cell in present}
        numbers = set(filter(is_number, present))
        are_most = 2 * sum(cell in numbers for cell in cells) > sum(
            cell.lower() not in MISSING for cell in cells
        )
        if not are_most or any(map(_CODE.match, numbers)):
            return {cell: cell for cell in cells if cell}
        try:
            values = parse_numbers(np.array(present, TEXT), trust_points=self.trust_points)
        except BadNumber as bad:
            advice = f"{bad.reason}. To keep the column as text, pass --text-columns"
            raise self.error(f"column {name!r} {advice}", cells.index(bad.cell)) from None
        return dict(zip(present, values.tolist(), strict=True))


def as_list(column: Column) -> list[Any]:
    """With None for NaN, which a typed column of numbers has in an empty cell."""
    return column if isinstance(column, list) else [v if v == v else None for v in column.tolist()]


def _why_not_a_number(cell: str, otherwise: str) -> str:
    if SHEET_ERROR.fullmatch(cell := cell.strip()):
        return f"holds the spreadsheet error {cell}. Correct it, or delete the row"
    if cell.lower() in MISSING:
        return f"{'is not a number but the mark of a missing one' if cell else 'is empty'}. {FILL_OR_SKIP}"
    return otherwise


def _is_missing(value: Any) -> bool:
    """Whether a number, or one in a list, is missing."""
    if isinstance(value := decoded(value), np.ndarray):
        return np.ma.is_masked(value) or bool(np.isnan(value).any())
    if isinstance(value, list):
        return any(item is None or item != item for item in value)
    return value is None or value != value or (isinstance(value, str) and value.strip().lower() in MISSING)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes | bytearray):  # some writers store text so
        return value.decode(errors="backslashreplace")
    return value if value == value else None


def _as_text(value: Any) -> str:
    if isinstance(value := _as_json(value), str):
        return value
    if isinstance(value, bool | list | dict):
        return msgspec.json.encode(value).decode()
    return "" if value is None else str(value)


def _as_array(column: Column) -> NDArray[Any]:
    """A column of JSON numbers as an array of numbers, and any other list as an array that is not."""
    if isinstance(column, np.ndarray):
        return column
    return np.array(column) if set(map(type, column)) <= {int, float} else np.empty(0, object)


def _as_cells(column: Column) -> NDArray[Any]:
    if isinstance(column, np.ndarray) and column.dtype == TEXT:
        return column
    return np.array(list(map(_as_text, column)), TEXT)
