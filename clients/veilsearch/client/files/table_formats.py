"""Reads a table in the format that its suffix names. CSV and JSON are read here."""

import csv
import io
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import msgspec

from veilsearch.client.files.cells import is_number
from veilsearch.client.files.chunks import CELL_BYTES, Column, chunks_of, gathered, in_parts
from veilsearch.client.files.columnar import COLUMNAR, columnar_table
from veilsearch.client.files.layout import SAMPLE_ROWS, find_table
from veilsearch.client.files.source import Row, Source, StrPath, line_after
from veilsearch.client.files.table import Table
from veilsearch.client.files.workbooks import WORKBOOKS, read_sheet

JSON_LINES = {".jsonl", ".ndjson", ".json"}
DELIMITED = {".csv", ".tsv", ".tab"}
TYPED = JSON_LINES | COLUMNAR
TABLES = WORKBOOKS | TYPED | DELIMITED

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*[\r\n]', re.IGNORECASE)
_STRING_OR_NAN = re.compile(r'"(?:[^"\\\n]|\\.)*+"|[:,\[]\s*-?(NaN|Infinity)\b')


def read_table(
    path: StrPath, *, encoding: str | None = None, header: bool | None = None, sheet_name: str | None = None
) -> Table:
    """Read a table in the format that its suffix names. An unknown suffix is read as CSV."""
    return load_table(Source(path, encoding, header, sheet_name))


def load_table(source: Source, expected: Sequence[str] = (), *, needs_header: bool = False) -> Table:
    """`expected` are the column names that the caller will ask for; they help to tell a header.

    With `needs_header`, a first row in doubt is the header: the caller would notice if it were not.
    """
    if source.suffix in JSON_LINES:
        return _json_table(source)
    if source.suffix in COLUMNAR:
        return columnar_table(source, expected)
    if source.suffix in WORKBOOKS:
        name, rows = read_sheet(source)
        table = find_table(source, rows, expected, "row", needs_header=needs_header)
        table.notes.insert(0, f"sheet {name!r}")
        return table
    separator = find_separator(source) or ("\t" if source.suffix == ".tsv" else ",")
    table = find_table(source, delimited_rows(source, separator), expected, "line", needs_header=needs_header)
    table.trust_points &= separator != ";"  # semicolons come from countries where 1.234 is over a thousand
    return table


def separator_line(source: Source) -> str | None:
    """The separator that a first line such as `sep=;` declares to Excel."""
    declared = _SEPARATOR_LINE.match(source.head)
    return declared[1] if declared else None


def find_separator(source: Source) -> str | None:
    """The separator that splits most of the first lines alike, or None if they have one cell each."""
    if declared := separator_line(source):
        return declared
    head = source.head

    def agreement(separator: str) -> int:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):
            rows = filter(None, _reader([head], separator))
            widths.update(len(cells) for cells in islice(rows, SAMPLE_ROWS))
        single = widths.pop(1, 0)
        return max(widths.values()) if widths and widths.total() >= single / 2 else 0

    best = max("\t;|,", key=agreement)  # the comma loses a tie, as it may be a decimal one
    if agreement(best):
        return best
    words = head[:4096].strip().rpartition("\n")[2].split()
    numbers = list(map(is_number, words))  # a label may end the line, or begin a longer one
    are_numbers = (len(words) > 1 and all(numbers[:-1])) or (len(words) > 2 and all(numbers[1:]))
    return " " if are_numbers and agreement(" ") else None


def delimited_rows(source: Source, separator: str) -> Iterator[Row]:
    reader = _reader((block for _, block in source.blocks()), separator)
    if separator_line(source):
        next(reader)
    line = reader.line_num
    try:
        for cells in reader:
            yield line + 1, cells
            line = reader.line_num
    except csv.Error as error:
        message = (
            f"a quotation mark is not closed at the end of its cell ({error}). Double those inside a cell"
        )
        raise source.error(message, f"line {line + 1}") from None


def _reader(blocks: Iterable[str], separator: str) -> Any:
    csv.field_size_limit(2**31 - 1)  # the default is smaller than one object may be
    # Each of these takes a quarter of a StringIO's memory.
    files = (io.TextIOWrapper(io.BytesIO(block.encode()), "utf-8", newline="") for block in blocks)
    return csv.reader(chain.from_iterable(files), delimiter=separator, skipinitialspace=True, strict=True)


def _json_table(source: Source) -> Table:
    if source.is_empty:
        return Table(source, [], [], [], has_header=False)
    places, rows, unit = _json_rows(source)
    if not all(isinstance(row, dict) for row in rows):
        return Table(source, ["column1"], [rows], places, unit, has_header=False)
    names = list(dict.fromkeys(name for row in rows for name in row))
    parts = ([[row.get(name) for row in chunk] for name in names] for chunk in chunks_of(rows))
    return Table(source, names, gathered(parts, source.scratch), places, unit)


def _json_rows(source: Source) -> tuple[Sequence[int], Column, str]:
    if re.match(r'\s*\[\s*([\[{]|"|\n)', source.head) and not _has_list_a_line(source):
        try:
            rows = msgspec.json.decode(source.text)
        except (msgspec.DecodeError, RecursionError) as error:
            if not next(source.lines())[1].endswith("]"):  # otherwise it may be one list a line
                _refuse_nan(source)
                raise source.error(f"this is not one whole JSON array ({error})") from None
        else:
            if source.suffix == ".json" or all(isinstance(row, dict | list) for row in rows):
                return range(1, len(rows) + 1), rows, "item"
    places = array("q")

    def decoded(number: int, line: str) -> Any:
        places.append(number)
        try:
            return msgspec.json.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            _refuse_nan(source)
            raise source.error(f"this is not one whole JSON value ({error})", f"line {number}") from None

    parts = in_parts(source.lines(), lambda line: len(line[1]) + CELL_BYTES * (line[1].count(",") + 1))
    [rows] = gathered(([[decoded(*line) for line in part]] for part in parts), source.scratch)
    return places, rows, "line"


def _has_list_a_line(source: Source) -> bool:
    """Whether the first line is a whole value and more follow, so that the file cannot be one array."""
    first, *others = islice(source.lines(), 2)
    with suppress(msgspec.DecodeError, RecursionError):
        return bool(others) and isinstance(msgspec.json.decode(first[1]), list)
    return False


def _refuse_nan(source: Source) -> None:
    """Python's json module writes these words, although JSON lacks them."""
    for first, block in source.blocks():
        for match in _STRING_OR_NAN.finditer(block):
            if match[1]:
                place = line_after(block[: match.end()], first)
                raise source.error(f"{match[1]} is not a value in JSON. Write null in its place", place)
