"""Reads strings from word lists and FASTA files."""

import re

from veilsearch.client.files.cells import tidy
from veilsearch.client.files.dataset import Dataset
from veilsearch.client.files.source import LINE_END, Source, line_after
from veilsearch.client.support.wording import counted

FASTA = {".fasta", ".fa", ".faa", ".fna", ".fas"}
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.\-\s]")
_COMMENT = (";", "#")
_FASTA_RECORD = re.compile(r"(?<![^\r\n])>[^\r\n]+[\r\n]+[A-Za-z*.\-]+ *(?![^\r\n])")
_HEAD_CHARACTERS = 1 << 16


def read_words(source: Source) -> Dataset:
    words = [tidy(line) for _, line in source.lines()]
    if _is_fastq(words):
        raise source.error("this is FASTQ, which is not read. Convert it to FASTA")
    if source.header:
        del words[0]
    return Dataset(words, "text", f"{counted(len(words), 'row')} of text, {source.header_note}")


def _is_fastq(lines: list[str]) -> bool:
    return len(lines) >= 4 and (lines[0][:1], lines[2][:1], len(lines[1])) == ("@", "+", len(lines[3]))


def holds_fasta(source: Source, *, is_table: bool) -> bool:
    """For a file that is not called FASTA. --header or --no-header makes one in doubt a list or a table."""
    head = source.head[:_HEAD_CHARACTERS]
    lines = list(filter(None, map(str.strip, LINE_END.split(head))))
    if not is_table and next((line for line in lines if not line.startswith(_COMMENT)), "").startswith(">"):
        return True
    if source.header is None and not _is_fastq(lines) and (record := _FASTA_RECORD.search(head)):
        raise source.unclear_first_row(
            "this looks like a FASTA header. If it is one, name the file .fasta and delete any title. "
            "If not, say with --header or --no-header whether the first line is a header",
            line_after(head[: record.start()]),
        )
    return False


def read_fasta(source: Source) -> Dataset:
    """A header's first word is the id, and the rest is the metadata's `description`."""
    records: list[tuple[int, list[str], list[str]]] = []
    for number, line in source.lines():
        if line.startswith(">"):
            records.append((number, tidy(line[1:]).split(maxsplit=1), []))
        elif line.startswith(_COMMENT):
            continue
        elif not records:
            raise source.error("a FASTA file starts with a header, such as >name", f"line {number}")
        elif stray := _NOT_A_RESIDUE.search(line):
            raise source.error(f"character {stray.end()} cannot be part of a sequence", f"line {number}")
        else:
            records[-1][2].extend(line.split())
    for number, header, parts in records:
        if not header or not parts:
            raise source.error("a FASTA header needs a name, and a sequence below it", f"line {number}")
    descriptions = [{"description": header[1]} if header[1:] else {} for _, header, _ in records]
    return Dataset(
        ["".join(parts).upper() for _, _, parts in records],  # lower case only marks repeats
        "text",
        f"{counted(len(records), 'sequence')}, ids from the headers",
        ids=[header[0] for _, header, _ in records],
        metadata=descriptions if any(descriptions) else None,
    )
