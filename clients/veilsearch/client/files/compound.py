"""Reads objects that are two lists, which is signatures and graphs, from a table with a column for each."""

from veilsearch.client.files.chunks import mapped
from veilsearch.client.files.dataset import Dataset, Kind
from veilsearch.client.files.roles import Choice, expand
from veilsearch.client.files.source import Source
from veilsearch.client.files.table_formats import load_table
from veilsearch.client.files.table_objects import table_ids, table_metadata
from veilsearch.client.support.wording import counted

COMPOUND_COLUMNS: dict[Kind, tuple[str, str]] = {
    "signature": ("points", "weights"),
    "graph": ("nodes", "edges"),
}
EXAMPLES = {"signature": "[[0, 0], [3, 4]] and [2, 1]", "graph": '["C", "O"] and [[0, 1]]'}


def read_compound(source: Source, kind: Kind, choice: Choice) -> Dataset:
    first, second = columns = COMPOUND_COLUMNS[kind]
    table = load_table(source, columns)
    if len(names := expand(table, choice.columns or columns)) != 2:
        raise source.error(f"a {kind} is two columns: its {first}, then its {second}")
    firsts, seconds = (table.nested(name, list) if len(table) else [] for name in names)
    if firsts is None or seconds is None:
        raise source.error(f"{first} and {second} must be lists, such as {EXAMPLES[kind]}")
    id_column = table.resolve(choice.id_column) if choice.id_column else table.find("id")
    packed = table.find("metadata")
    others = [name for name in table.names if name not in (*names, id_column, packed)]
    return Dataset(
        mapped(lambda *chunks: list(zip(*chunks, strict=True)), firsts, seconds),
        kind,
        counted(len(table), kind),
        table_ids(table, id_column) if id_column else None,
        table_metadata(table, expand(table, choice.metadata_columns) or others, packed, choice.text_columns),
    )
