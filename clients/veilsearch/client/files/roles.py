"""Decides which of a table's columns are the id, the object and the metadata, or asks for the flag."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from veilsearch.client.files.table import Table
from veilsearch.client.support.wording import counted, listed

ID_NAME = re.compile(
    r"(?i:(.*[\W_])?id|index|idx|key|row|no\.?|nr\.?|#|unnamed: \d+|__index_level_\d+__)|.*[a-z](Id|ID)"
)
_COUNTER_ROWS = 5  # fewer rows may count up by chance
DISTINCT_ROWS = 20  # in fewer rows, values may all differ by chance


@dataclass(frozen=True)
class Choice:
    """The user's flags, and the names that the collection remembers."""

    id_column: str | None
    columns: Sequence[str]
    metadata_columns: Sequence[str]
    match_columns: Sequence[str]
    text_columns: Sequence[str] = ()
    skip_incomplete: bool = False

    @property
    def has_flags(self) -> bool:
        return bool(self.id_column or self.columns or self.metadata_columns)

    @property
    def names(self) -> list[str]:
        return [*self.columns, *filter(None, [self.id_column]), *self.metadata_columns, *self.match_columns]


@dataclass(frozen=True)
class Roles:
    id: str | None
    object: list[str]
    metadata: list[str]
    packed_metadata: str | None  # a column called `metadata` that holds each record's whole JSON object
    ignored: list[str]
    is_chosen: bool  # the object's columns were named, and not just left over


def assign_roles(table: Table, choice: Choice) -> Roles:
    metadata = expand(table, choice.metadata_columns)
    chosen = expand(table, choice.columns)
    id_name = table.resolve(choice.id_column) if choice.id_column else table.find("id")
    packed = table.find("metadata")
    if packed in chosen or (packed and table.nested(packed, dict) is None):
        packed = None
    taken = {id_name, packed, *metadata}
    rest = chosen or [name for name in table.names if name not in taken]
    names = _matched(table, rest, choice) if choice.match_columns and table.names else rest
    if not names and table.names:
        raise table.source.error("no column is left for the object. Name it with --columns")
    if not choice.id_column and id_name in [*names, *metadata]:
        id_name = None
    used = {*taken, *names}
    return Roles(
        id_name,
        names,
        [name for name in metadata if name != packed],
        packed,
        [name for name in table.names if name not in used],
        is_chosen=bool(chosen or choice.match_columns),
    )


def expand(table: Table, names: Sequence[str]) -> list[str]:
    """The table's spellings of these names, where `first:last` stands for a run of columns."""
    found = []
    for name in names:
        first, colon, last = name.partition(":")
        if colon and table.find(name) is None:
            start, end = sorted(table.names.index(table.resolve(edge)) for edge in (first, last))
            found += table.names[start : end + 1]
        else:
            found.append(table.resolve(name))
    return list(dict.fromkeys(found))


def refuse_hidden_ids(table: Table, names: list[str]) -> None:
    """Stop at a column that nobody chose and that seems to number the rows: it would distort distances."""
    for name in names if len(names) > 1 else []:
        is_first = name == table.names[0]
        is_unnamed = is_first and table.has_header and name == "column1"
        if is_unnamed or ID_NAME.fullmatch(name) or (is_first and _counts_rows(table, name)):
            raise table.source.error(
                f"column {name!r} looks like an id or a row index. Say what it is with --id-column or "
                "--metadata-columns, or list the object's columns with --columns (FIRST:LAST for a run)"
            )


def count_up(cells: Sequence[str]) -> bool:
    start = int(cells[0][:18]) if cells[0].isdecimal() else 0
    return all(cell == str(number) for number, cell in enumerate(cells, start))


def _counts_rows(table: Table, name: str) -> bool:
    is_likely = len(table) >= _COUNTER_ROWS and count_up(table.text(name, _COUNTER_ROWS))
    return is_likely and count_up(table.text(name))


def _matched(table: Table, available: list[str], choice: Choice) -> list[str]:
    """The columns that stand for the collection's, in the collection's order."""
    wanted = choice.match_columns
    found = [table.find(name) if table.has_header else None for name in wanted]
    names = [name for name in found if name is not None]
    if len(set(names)) == len(wanted) and (not choice.columns or set(names) == set(available)):
        return names
    if len(available) == 1 and (available == ["text"] or table.nested(available[0], list) is not None):
        return available  # whole objects, whose length the caller checks
    if table.has_header and not choice.columns:
        missing = [name for name, match in zip(wanted, found, strict=True) if match is None]
        raise table.source.error(
            f"it lacks the collection's {listed(missing or wanted)}. Its columns are {listed(table.names)}. "
            "Rename them, or list them in the collection's order with --columns"
        )
    if len(available) != len(wanted):
        raise table.source.error(
            f"{counted(len(available), 'column')} cannot be matched by position to the collection's "
            f"{len(wanted)}. Add a header, or choose with --id-column or --columns"
        )
    return available
