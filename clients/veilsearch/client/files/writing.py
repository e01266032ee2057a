"""Writes tables as CSV or xlsx, a row at a time, so that users' text stays text and no file is half done."""

import csv
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.files.cells import CELL_BREAK, guard
from veilsearch.client.files.source import StrPath

Cell = str | int | float | bool | None

TABLE_SUFFIXES = (".csv", ".xlsx")
_NUMBERS = {int, float}


def write_table(path: StrPath, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write .csv or .xlsx, by suffix. Lists and dicts become JSON text, and None an empty cell."""
    suffix = output_suffix(path, TABLE_SUFFIXES)
    with replacing(path) as draft:
        (write_csv if suffix == ".csv" else write_xlsx)(draft, chain([names], rows))


def output_suffix(path: StrPath, known: Sequence[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in known:
        raise InvalidInput(f"{path}: the suffix chooses the format. Use one of {', '.join(known)}.")
    return suffix


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a path in a private folder. The file written there replaces `path` if the block succeeds."""
    target = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".veilsearch-", dir=target.parent) as folder:
            draft = Path(folder) / "draft"
            draft.touch(0o600)  # what we write is decrypted data
            yield draft
            draft.chmod(0o600)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be written ({error.strerror or error}).") from None
    except UnicodeEncodeError:
        raise InvalidInput(f"{path} cannot be written: some text is not valid Unicode.") from None


def write_csv(path: Path, rows: Iterable[Sequence[Any]], *, exact: bool = False) -> None:
    """Text is quoted in a row that another separator would split. With `exact` it always is, which keeps
    its outer spaces.
    """
    with path.open("w", encoding="utf-8", newline="") as file:
        plain, quoting = csv.writer(file), csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)

        def written(value: Any) -> Cell:
            cell = value if type(value) is str else _cell(value)
            return guard(cell) if isinstance(cell, str) else cell

        for row in rows:
            cells = [cell if type(cell) in _NUMBERS else written(cell) for cell in row]
            needs_quotes = exact or any(isinstance(cell, str) and CELL_BREAK.search(cell) for cell in cells)
            (quoting if needs_quotes else plain).writerow(cells)


def write_xlsx(path: Path, rows: Iterable[Sequence[Any]], *, exact: bool = False) -> None:
    """With `exact`, a number that a sheet would round is written as text."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    try:
        with Workbook(path, {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True}) as book:
            sheet = book.add_worksheet()
            as_text = book.add_format({"num_format": "@"})  # so that editing a cell does not convert it
            sheet.freeze_panes(1, 0)
            for row, cells in enumerate(rows):
                for column, cell in enumerate(map(_cell, cells)):
                    if cell is not None and _write_cell(sheet, (row, column), cell, as_text, exact):
                        raise InvalidInput(
                            f"Row {row + 1:,}, column {column + 1:,} does not fit in xlsx, which holds "
                            "1,048,576 rows, 16,384 columns and 32,767 characters a cell. Write .csv instead."
                        )
    except FileCreateError as error:
        raise OSError(str(error)) from None


def _write_cell(sheet: Any, place: tuple[int, int], cell: str | float, as_text: Any, exact: bool) -> Any:
    """Returns XlsxWriter's status, which is 0 unless the cell does not fit."""
    if isinstance(cell, bool):
        return sheet.write_boolean(*place, cell)
    if not isinstance(cell, str) and _fits_sheet(cell, exact):
        return sheet.write_number(*place, cell)
    text = str(cell)
    if text.startswith("<r>") and text.endswith("</r>"):  # write_string would copy this in as markup
        return sheet.write_rich_string(*place, text[0], text[1], text[2:], as_text)
    return sheet.write_string(*place, text, as_text)


def _fits_sheet(number: float, exact: bool) -> bool:
    if isinstance(number, int):
        return abs(number) < 10**15
    return math.isfinite(number) and (not exact or float(f"{number:.15g}") == number)


def _cell(value: Any) -> Cell:
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (list, dict, tuple, set, frozenset)):
        return _JSON.encode(value).decode()
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


_JSON = msgspec.json.Encoder(enc_hook=_cell)
