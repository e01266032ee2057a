"""A user's file as bytes or text, gzipped or not, and errors that point into it."""

import gzip
import os
import re
import zlib
from functools import cached_property
from pathlib import Path

import webencodings

from veilsearch.client.errors import InvalidInput, NotFound

StrPath = str | os.PathLike[str]
Row = tuple[int, list[str]]  # a line or row number, and the cells

PARQUET = {".parquet", ".pq"}
GZIP_MAGIC = b"\x1f\x8b\x08"
# str.splitlines would also break at form feeds and Unicode separators, which belong to the text.
LINE_END = re.compile(r"\r\n|\r|\n")


class UnclearFirstRow(InvalidInput):
    """A file's first row may or may not be a record, and its user has not said which."""


class Source:
    """One input file. `encoding` applies to text that has no byte-order mark; the default is UTF-8.

    `header` is the user's word on whether the first row is a header. With None, the rows have to show it.
    `sheet` names a workbook's sheet. A folder of Parquet files counts as one file.
    """

    def __init__(
        self, path: StrPath, encoding: str | None = None, header: bool | None = None, sheet: str | None = None
    ) -> None:
        self.path = Path(path)
        self.suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        self.encoding, self.header, self.sheet = encoding or "utf-8", header, sheet
        if not self.path.exists():
            raise NotFound(f"{self.path} does not exist. Check the path.")
        if self.path.is_dir():
            if not parquet_parts(self.path):
                raise self.error(
                    "only folders of images or graphs, or of Parquet files, are read. Name a file"
                )
            self.suffix = ".parquet"
        elif self.suffix != ".jsonl" and self.is_empty:  # that is the export of an empty collection
            raise self.error("the file is empty")

    def error(self, message: str, place: str | None = None) -> InvalidInput:
        return InvalidInput(f"{self.path}, {place}: {message}." if place else f"{self.path}: {message}.")

    def unclear_first_row(self, message: str, place: str | None = None) -> UnclearFirstRow:
        return UnclearFirstRow(str(self.error(message, place)))

    @property
    def header_note(self) -> str:
        """For a file that is no table, and so has a header only on its user's word."""
        return "first line left out" if self.header else "no header"

    @property
    def is_empty(self) -> bool:
        return self.path.is_file() and not self.path.stat().st_size

    @property
    def on_disk(self) -> bool:
        """Whether a library can open the path itself: it is neither a pipe nor gzipped."""
        return self.path.is_file() and self._read(len(GZIP_MAGIC)) != GZIP_MAGIC

    def content(self) -> bytes:
        data = self._read()
        try:
            data = gzip.decompress(data) if data.startswith(GZIP_MAGIC) else data
        except (OSError, EOFError, zlib.error) as error:
            raise self.error(f"the gzip data is damaged or cut short ({error})") from None
        if not data:
            raise self.error("the file is empty")
        return data

    @cached_property
    def text(self) -> str:
        try:
            text: str = webencodings.decode(self.content(), self.encoding, errors="strict")[0]
        except LookupError:
            raise self.error(f"{self.encoding!r} is not a known encoding. Try windows-1252") from None
        except UnicodeDecodeError as error:
            raise self.error(
                f"this is not {error.encoding} text. Save the file as UTF-8, or name its code page "
                "with --encoding (Western European Windows uses windows-1252)",
                line_after(error.object[: error.start].decode(error.encoding, "replace")),
            ) from None
        if "\0" in text:
            raise self.error(
                "a NUL character, so this is binary data or UTF-16 without a byte-order mark. "
                "Save the file as UTF-8",
                line_after(text[: text.index("\0")]),
            )
        if not text or text.isspace():
            raise self.error("the file is empty")
        return text

    def lines(self) -> list[tuple[int, str]]:
        """The lines that are not blank, trimmed, each with its number."""
        trimmed = map(str.strip, LINE_END.split(self.text))
        return [(number, line) for number, line in enumerate(trimmed, 1) if line]

    def _read(self, size: int = -1) -> bytes:
        try:
            with self.path.open("rb") as file:
                return file.read(size)
        except OSError as error:
            raise self.error(f"it cannot be read ({error.strerror})") from None


def parquet_parts(folder: Path) -> list[Path]:
    """The Parquet files in a folder and below. Their writers begin other files' names with `.` or `_`."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in PARQUET
        and path.is_file()
        and not any(name.startswith((".", "_")) for name in path.relative_to(folder).parts)
    )


def line_after(text: str) -> str:
    return f"line {len(LINE_END.findall(text)) + 1}"
