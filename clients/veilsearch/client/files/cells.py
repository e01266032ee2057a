"""What the text of a cell means: numbers as people write them, names, and the guard against formulas."""

import ast
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.files.chunks import Column, chunks_of, mapped

TEXT = np.dtypes.StringDType()
# The ways to write one bit, in lower case: 1, 1.0, 1e+00 and true, with up to numpy.savetxt's 18 decimals.
BITS = {
    spelling: bit
    for bit in (0, 1)
    for spelling in (
        str(bool(bit)).lower(),
        *(f"{bit:.{decimals}{form}}" for decimals in range(19) for form in "fe"),
    )
}
BIT_STRING = re.compile(r"[01]{8,}")
# How R, pandas, spreadsheets and databases write a number that is missing, in lower case.
MISSING = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", ".", "-", "–", "—"}
SHEET_ERROR = re.compile(r"#(N/A|NAME\?|GETTING_DATA|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|DATA)!)")
# A list of numbers as NumPy, torch or a database prints it. (1,234) is left out: it is an accountant's minus.
PRINTED_LIST = re.compile(
    r"(?:array|tensor)\(\[([^\]]*)\](?:,[^()]*)?\)|\[([^\]]*)\]|\{([^}:]+)\}|\(([^(),]*, [^()]*)\)"
)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")

_NOTATIONS = [
    # A number's pattern, and the translation that makes it one of Python's: decimal point, then comma.
    (
        re.compile(
            rf"[-+−]?(?=\{point}?\d)([1-9]\d{{0,2}}([{group} '’\xa0\u202f]\d{{3}})+|\d*)"
            rf"(\{point}\d*)?([eE][-+−]?\d+)?"
        ),
        str.maketrans(f"{point}−", ".-", f"{group} '’\xa0\u202f"),
    )
    for point, group in (".,", ",.")
]
_FORMULA = re.compile(r"'*\s*[-+=@－＋＝＠]|'*[\t\r]")
# A spreadsheet that expects semicolons or tabs begins a new cell at one, and at a line's end, even inside
# the quotes of a file with commas.
CELL_BREAK = re.compile(r"[;\t\r\n]")
_INNER_FORMULA = r"""(?='*[ "]*[-+=@－＋＝＠](?!(?<=[-+])[0-9.]+(?:[;\t\r\n]|\Z)))"""
_UNGUARDED, _GUARDED = (re.compile(f"(?<={CELL_BREAK.pattern}){mark}{_INNER_FORMULA}") for mark in ("", "'"))
_SIGNED_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class BadNumber(Exception):
    """A cell that is not one certain number. The table that catches this knows the cell's place."""

    def __init__(self, cell: str, reason: str) -> None:
        self.cell, self.reason = cell, reason


def tidy(cell: str) -> str:
    """Remove the differences that nobody can see: outer and no-break spaces, detached accents, and the
    byte-order mark that joining two files leaves at the start of a line.
    """
    return unicodedata.normalize("NFC", cell.removeprefix("\ufeff").strip().replace("\xa0", " "))


def count_filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def name_key(name: str) -> str:
    """What is left of a column's name when letter case and the marks between words do not matter."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell.strip()) for pattern, _ in _NOTATIONS)


def has_decimal_comma(cell: str) -> bool:
    """Whether a cell is a number only if its comma is a decimal one, as 12,5 is and 1,234 is not."""
    (point, _), (comma, _) = _NOTATIONS
    return "," in cell and bool(comma.fullmatch(cell.strip())) and not point.fullmatch(cell.strip())


def parse_numbers(cells: Column, *, trust_points: bool = True) -> Any:
    """Read arrays of text cells in the one notation that fits them all: int64 if all are whole, else float64.

    Without `trust_points`, 1.234 is ambiguous unless another cell shows that the point is a decimal one.
    """
    with suppress(ValueError):
        return _whole_if_possible(_plainly_written(cells, trust_points), cells)
    translation = _notation(cells)

    def parsed(chunk: NDArray[Any]) -> NDArray[np.float64]:
        flat = chunk.ravel().tolist()
        numbers = {cell: float(cell.translate(translation)) for cell in set(flat)}
        values = np.fromiter(map(numbers.__getitem__, flat), np.float64, len(flat))
        if not np.isfinite(values).all():
            raise BadNumber(flat[np.isfinite(values).argmin()], "is too large a number")
        return values.reshape(chunk.shape)

    return _whole_if_possible(mapped(parsed, cells), cells)


def _plainly_written(cells: Column, trust_points: bool) -> Any:
    """The numbers, converted by NumPy in bulk. Raises ValueError if each cell must be looked at."""
    sample = {cell.strip() for cell in np.ravel(cells[:50])[:1000].tolist()}
    point, comma = (all(map(pattern.fullmatch, sample)) for pattern, _ in _NOTATIONS)
    doubtful = "_" if point and (trust_points or not comma) else "_."  # Python would read 1_2 as 12

    def parsed(chunk: NDArray[Any]) -> NDArray[np.float64]:
        if any((np.strings.find(chunk, mark) >= 0).any() for mark in doubtful):
            raise ValueError
        values = (np.strings.replace(chunk, ",", ".") if comma and not point else chunk).astype(np.float64)
        if not np.isfinite(values).all():
            raise ValueError
        return values

    return mapped(parsed, cells)


def _notation(cells: Column) -> dict[int, int | None]:
    """The translation of the notation that fits most cells. It must fit all, and leave no doubt."""

    def distinct() -> Iterable[str]:
        return (cell for chunk in chunks_of(cells) for cell in dict.fromkeys(chunk.ravel().tolist()))

    fitting = [sum(1 for cell in distinct() if pattern.fullmatch(cell.strip())) for pattern, _ in _NOTATIONS]
    pattern, translation = _NOTATIONS[fitting.index(max(fitting))]
    (_, point), (comma_pattern, comma) = _NOTATIONS
    for cell in distinct():
        if not pattern.fullmatch(cell.strip()):
            mixed = "does not use the same decimal mark as the other numbers"
            raise BadNumber(
                cell, mixed if is_number(cell) else "is not a number. Correct it, or delete the row"
            )
        is_either = fitting[0] == fitting[1] and comma_pattern.fullmatch(cell.strip())
        if is_either and cell.translate(point) != cell.translate(comma):
            raise BadNumber(
                cell,
                "has a number such as 1.234, whose mark may stand for decimals or for thousands. "
                "Save the numbers without thousands marks, or as xlsx",
            )
    return translation


def _whole_if_possible(values: Column, cells: Column) -> Any:
    if not all((chunk == np.trunc(chunk)).all() for chunk in chunks_of(values)):
        return values
    is_exact = all(np.abs(chunk).max(initial=0) < 2**53 for chunk in chunks_of(values))
    try:  # larger numbers come from their digits, which a float would round
        return mapped(lambda chunk: chunk.astype(np.int64), values if is_exact else cells)
    except (ValueError, OverflowError):
        return values


def decoded(value: Any) -> Any:
    """What a cell spells as JSON, or the list that it spells as pandas, NumPy or a database prints one."""
    if not isinstance(value, str):
        return value
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(value)
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        if value.startswith(("['", '["')) and repr(items := ast.literal_eval(value)) == value:
            return items
        if match := PRINTED_LIST.fullmatch(_NUMPY_SCALAR.sub(r"\1", value.strip())):
            body = match[match.lastindex or 0]
            return list(map(_printed_number, body.split("," if "," in body else None)))
    return value


def _printed_number(text: str) -> Any:
    """NumPy prints three dots for the middle of a long array. They are kept, for the reader to refuse."""
    if (text := text.strip()) == "...":
        return text
    if "_" in text:  # Python would read 1_2 as 12
        raise ValueError
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula. `unguard` undoes it."""
    if text.isalnum():  # much text, and quicker to see than with the patterns
        return text
    is_formula = _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text)
    return _UNGUARDED.sub("'", "'" + text if is_formula else text)


def unguard(text: str) -> str:
    if "'" not in text:
        return text
    text = _GUARDED.sub("", text)
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
