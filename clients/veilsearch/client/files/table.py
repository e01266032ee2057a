"""A table, whatever its format: named columns, read as text, numbers or JSON values."""

import re
from array import array
from collections import Counter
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
from veilsearch.client.files.chunks import (
    Chunk,
    Chunked,
    Column,
    as_list,
    chunks_of,
    dtype_of,
    filtered,
    mapped,
    marked,
)
from veilsearch.client.files.source import Source
from veilsearch.client.support.wording import counted, listed

FILL_OR_SKIP = "Fill it in, or leave such rows out with --skip-incomplete"
# Digits that are a code, and would be changed by becoming a number: 007, +4930123, a 16-digit account.
_CODE = re.compile(r"-?0\d|\+|-?\d{16,}$|\d+[eE]\d+$")


@dataclass(repr=False)
class Table:
    """Columns that have no name in the file are called column1, column2 and so on.

    An array of TEXT holds cells as someone typed them. Any other array holds a typed column of numbers, and
    a list holds JSON values, or arrays, which are taken exactly as they are. If the columns are in chunks on
    disk, so is what the methods return for each row.
    """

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

    def text(self, name: str, rows: int | None = None) -> list[str] | Chunked:
        """A column, or its first `rows` cells, as text. An empty cell is the empty string."""
        column = self._column(name) if rows is None else self._column(name)[:rows]
        return self._tidied(name, column) if _is_typed_in(column) else mapped(_as_texts, column)

    def is_numeric(self, name: str) -> bool:
        """Whether a column is meant to hold numbers, judged by its first cells. Some may still be bad."""
        cells = [cell for cell in self.text(name, 20) if cell.lower() not in MISSING]
        return 2 * sum(map(is_number, cells)) >= len(cells)

    def numbers(self, names: Sequence[str]) -> Any:
        """The columns as a matrix of finite numbers. Text that spells only whole numbers gives integers."""
        columns = [self._column(name) for name in names]
        if not columns:
            return np.empty((len(self), 0))
        typed = list(takewhile(lambda array: array.dtype.kind in "iuf", map(_as_array, columns)))
        if len(typed) == len(columns):
            matrix = mapped(_side_by_side, *typed)
            if all(np.isfinite(chunk).all() for chunk in chunks_of(matrix)):
                return matrix
        # One call for all the columns, since one column's 12,5 settles what another's 1,234 means.
        cells = mapped(lambda *chunks: _side_by_side(*map(_as_cells, chunks)), *columns)
        try:
            return parse_numbers(cells, trust_points=self.trust_points)
        except BadNumber as bad:
            row = next(row for row, found in enumerate(cells) if bad.cell in found)
            position = list(cells[row]).index(bad.cell)
            reason = _why_not_a_number(bad.cell, bad.reason)
            raise self.error(f"column {self.resolve(names[position])!r} {reason}", row) from None

    def values(self, name: str, *, as_text: bool = False) -> Sequence[Any]:
        """A column as JSON values, with None for an empty cell.

        Typed text becomes numbers or booleans if the whole column does so without loss, and then a mark such
        as NA is an empty cell. A column that is mostly numbers, but not wholly, is refused unless `as_text`.
        """
        column = self._column(name)
        if not _is_typed_in(column):
            return mapped(lambda chunk: _as_values(chunk, as_text), column)
        cells = self._tidied(name, mapped(lambda chunk: np.where(chunk == "#N/A", "", chunk), column))
        if as_text or (meanings := self._meanings(name, cells)) is None:
            return mapped(lambda chunk: [cell or None for cell in chunk], cells)
        return mapped(lambda chunk, known: list(map(dict(known).get, chunk)), cells, meanings)

    def empty(self, name: str) -> NDArray[np.bool_]:
        """Which cells are empty. The empty string is a value where a typed format or an export spells it."""
        column = self._column(name)
        if _is_typed_in(column):
            return marked(lambda chunk: [not tidy(cell) for cell in chunk.tolist()], column)
        return marked(lambda chunk: [value is None for value in as_list(chunk)], column)

    def missing(self, name: str) -> NDArray[np.bool_]:
        """Which cells lack a number: they are empty, or hold a mark such as NA, or a list with a gap."""
        return marked(_are_missing, self._column(name))

    def spell_in_hex(self, name: str) -> None:
        """Make a column of hashes text. A typed number is refused: its digits would pass for hex."""
        column = self._column(name)
        if _is_typed_in(column):
            return
        cells = mapped(
            lambda chunk: [c.hex() if isinstance(c, bytes | bytearray) else c for c in as_list(chunk)], column
        )
        if any(isinstance(cell, int | float) for cell in cells):
            raise self.source.error(
                f"column {name!r} holds numbers. Save hashes as hexadecimal text or as bytes"
            )
        self.columns[self._positions[name]] = cells

    def keep(self, rows: NDArray[np.bool_]) -> None:
        """Leave out every other row."""
        self.columns = [filtered(column, rows) for column in self.columns]
        self.places = array("q", compress(self.places, rows))

    def nested(self, name: str, shape: type[list[Any]] | type[dict[str, Any]]) -> Sequence[Any] | None:
        """A column of lists or of JSON objects, which cells may spell as JSON; None if it is not one."""
        column = self._column(name)
        shapes = (list, np.ndarray) if shape is list else shape
        first = next((value for value in column if not _is_empty(value)), None)
        if not isinstance(decoded(first), shapes):
            return None

        def unpacked(value: Any) -> Any:
            value = decoded(value)
            return {} if shape is dict and _is_empty(value) else value

        values = mapped(lambda chunk: list(map(unpacked, chunk)), column)
        for row, value in enumerate(values):
            if isinstance(value, str | None) and _is_missing(value):
                raise self.error(f"column {name!r} is empty. {FILL_OR_SKIP}", row)
            if not isinstance(value, shapes):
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

    def _tidied(self, name: str, column: Column) -> list[str] | Chunked:
        """Text cells without what cannot be seen. A sheet's error, such as #REF!, is no text."""
        cells = mapped(lambda chunk: list(map(tidy, chunk.tolist())), column)
        is_sheet = self.unit == "row"
        for row in (
            np.flatnonzero(marked(lambda c: np.strings.startswith(c, "#"), column)) if is_sheet else ()
        ):
            if SHEET_ERROR.fullmatch(cells[row]):
                raise self.error(f"column {name!r} {_why_not_a_number(cells[row], '')}", int(row))
        return cells

    def _meanings(self, name: str, cells: Sequence[str]) -> Sequence[tuple[str, Any]] | None:
        """The value of each chunk's distinct cells that have one, or None if the column is text."""
        filled = numeric = booleans = 0
        for chunk in chunks_of(cells):
            for cell, count in Counter(chunk).items():
                if cell.lower() not in MISSING:
                    filled += count
                    booleans += count * (cell.lower() in ("true", "false"))
                    if is_number(cell):
                        if _CODE.match(cell):
                            return None
                        numeric += count
        if filled and booleans == filled:
            return mapped(lambda chunk: [(cell, cell.lower() == "true") for cell in _present(chunk)], cells)
        if 2 * numeric <= filled:
            return None
        present = mapped(lambda chunk: np.array(_present(chunk), TEXT), cells)
        try:
            values = parse_numbers(present, trust_points=self.trust_points)
        except BadNumber as bad:
            advice = f"{bad.reason}. To keep the column as text, pass --text-columns"
            raise self.error(f"column {name!r} {advice}", cells.index(bad.cell)) from None
        return mapped(
            lambda keys, numbers: list(zip(keys.tolist(), numbers.tolist(), strict=True)), present, values
        )


def _is_typed_in(column: Column) -> bool:
    return (dtype := dtype_of(column)) is not None and dtype == TEXT


def _present(cells: list[str]) -> list[str]:
    return [cell for cell in dict.fromkeys(cells) if cell.lower() not in MISSING]


def _side_by_side(*chunks: Chunk) -> NDArray[Any]:
    return np.stack(chunks, axis=1)


def _are_missing(chunk: Chunk) -> list[bool]:
    cells = as_list(chunk)
    verdicts = {cell: _is_missing(cell) for cell in {cell for cell in cells if isinstance(cell, str)}}
    return [verdicts[cell] if isinstance(cell, str) else _is_missing(cell) for cell in cells]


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


def _as_texts(chunk: Chunk) -> list[str]:
    return list(map(_as_text, chunk) if isinstance(chunk, list) else map(str, chunk.tolist()))


def _as_values(chunk: Chunk, as_text: bool) -> list[Any]:
    values = map(_as_json, as_list(chunk))
    return [_as_text(value) if as_text and value is not None else value for value in values]


def _as_array(column: Column) -> Any:
    """A column of JSON numbers as an array of numbers, and any other list as an array that is not."""
    if dtype_of(column) is not None:
        return column
    return mapped(np.array, column) if set(map(type, column)) <= {int, float} else np.empty(0, object)


def _as_cells(chunk: Chunk) -> Chunk:
    return chunk if _is_typed_in(chunk) else np.array(list(map(_as_text, chunk)), TEXT)
