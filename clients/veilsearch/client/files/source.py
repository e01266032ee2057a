"""A user's file as bytes or text, gzipped or not, and errors that point into it."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path

import webencodings

from veilsearch.client.errors import InvalidInput, NotFound

StrPath = str | os.PathLike[str]
Row = tuple[int, list[str]]  # a line or row number, and the cells

PARQUET = {".parquet", ".pq"}
HEAD_CHARACTERS = BLOCK_BYTES = 1 << 20
GZIP_MAGIC = b"\x1f\x8b\x08"
# str.splitlines would also break at form feeds and Unicode separators, which belong to the text.
LINE_END = re.compile(r"\r\n|\r|\n")


class UnclearFirstRow(InvalidInput):
    """A file's first row may or may not be a record, and its user has not said which."""


class Source:
    """One input file. `encoding` applies to text that has no byte-order mark; the default is UTF-8.

    `header` is the user's word on whether the first row is a header. With None, the rows have to show it.
    `sheet` names a workbook's sheet. A folder of Parquet files counts as one file. With a `scratch` folder, a
    long table is read in parts and kept there, unless it comes from a pipe, which cannot be read twice.
    """

    def __init__(
        self,
        path: StrPath,
        encoding: str | None = None,
        header: bool | None = None,
        sheet: str | None = None,
        scratch: Path | None = None,
    ) -> None:
        self.path = Path(path)
        self.scratch = scratch if self.path.is_file() or self.path.is_dir() else None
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
        with self._read_errors():
            data = gzip.decompress(data) if data.startswith(GZIP_MAGIC) else data
        if not data:
            raise self.error("the file is empty")
        return data

    @cached_property
    def text(self) -> str:
        return "".join(block for _, block in self._decoded(iter([self.content()])))

    @cached_property
    def head(self) -> str:
        """The start of the text. All of it has been checked, so a wrong encoding is the first error."""
        head = ""
        for _, block in self.blocks():
            head += block[: HEAD_CHARACTERS - len(head)]
        return head

    def blocks(self) -> Iterator[tuple[int, str]]:
        """The text in runs of whole lines, each with the number of its first."""
        return self._decoded(self._streamed()) if self.scratch else iter([(1, self.text)])

    def lines(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, trimmed, each with its number."""
        for first, block in self.blocks():
            trimmed = map(str.strip, LINE_END.split(block))
            yield from ((number, line) for number, line in enumerate(trimmed, first) if line)

    def _decoded(self, pieces: Iterator[bytes]) -> Iterator[tuple[int, str]]:
        try:
            decoder = webencodings.IncrementalDecoder(self.encoding, errors="strict")
        except LookupError:
            raise self.error(f"{self.encoding!r} is not a known encoding. Try windows-1252") from None
        line, first_nul, is_blank = 1, None, True
        pending: list[str] = []
        for data in chain(pieces, [b""]):
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                pending.append(error.object[: error.start].decode(error.encoding, "replace"))
                raise self.error(
                    f"this is not {error.encoding} text. Save the file as UTF-8, or name its code page "
                    "with --encoding (Western European Windows uses windows-1252)",
                    line_after("".join(pending), line),
                ) from None
            # A carriage return at the very end may be half of a line's end.
            end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1 if data else len(text)
            if data and not end:
                pending.append(text)
                continue
            block, pending = "".join([*pending, text[:end]]), [text[end:]]
            if first_nul is None and "\0" in block:
                first_nul = line_after(block[: block.index("\0")], line)
            is_blank = is_blank and (not block or block.isspace())
            yield line, block
            line += _count_line_ends(block)
        if first_nul:
            raise self.error(
                "a NUL character, so this is binary data or UTF-16 without a byte-order mark. "
                "Save the file as UTF-8",
                first_nul,
            )
        if is_blank:
            raise self.error("the file is empty")

    def _streamed(self) -> Iterator[bytes]:
        with self._read_errors(), self.path.open("rb") if self.on_disk else gzip.open(self.path) as file:
            while data := file.read(BLOCK_BYTES):
                yield data

    def _read(self, size: int = -1) -> bytes:
        with self._read_errors(), self.path.open("rb") as file:
            return file.read(size)

    @contextmanager
    def _read_errors(self) -> Iterator[None]:
        try:
            yield
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self.error(f"the gzip data is damaged or cut short ({error})") from None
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


def line_after(text: str, first: int = 1) -> str:
    return f"line {first + _count_line_ends(text)}"


def _count_line_ends(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")
