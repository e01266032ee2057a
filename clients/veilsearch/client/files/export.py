"""Writes records so that `read_objects` reads the same ids, objects and metadata back.

Every format has the columns `id`, the object's, and `metadata`. The object takes the collection's column
names if it has any, and otherwise one column named after its kind.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.files.cells import decoded, guard, is_number, name_key, tidy
from veilsearch.client.files.columnar import connect_duckdb, duckdb_path
from veilsearch.client.files.compound import COMPOUND_COLUMNS
from veilsearch.client.files.dataset import Kind
from veilsearch.client.files.roles import ID_NAME
from veilsearch.client.files.source import StrPath
from veilsearch.client.files.writing import output_suffix, replacing, write_csv, write_xlsx
from veilsearch.client.results import Record

_BATCH_ROWS = 64
_SQL_TYPES = {
    "bool": "UTINYINT",
    "int8": "TINYINT",
    "int16": "SMALLINT",
    "int32": "INTEGER",
    "int64": "BIGINT",
    "uint8": "UTINYINT",
    "uint16": "USMALLINT",
    "uint32": "UINTEGER",
    "uint64": "UBIGINT",
    "float16": "FLOAT",
    "float32": "FLOAT",
    "float64": "DOUBLE",
}


def write_records(path: StrPath, records: Iterable[Record], columns: Sequence[str] | None = None) -> None:
    """Write .jsonl, .parquet, .csv or .xlsx, by suffix, holding a few records in memory at a time."""
    suffix = output_suffix(path, (".jsonl", ".parquet", ".csv", ".xlsx"))
    records = iter(records)
    first = list(islice(records, 1))
    layout = _Layout(first[0] if first else None, columns)
    rows = map(layout.row, chain(first, records))
    with replacing(path) as draft:
        if suffix == ".jsonl":
            _write_json_lines(draft, layout.names, rows)
        elif suffix == ".parquet":
            _write_parquet(draft, layout, rows)
        else:
            write = write_csv if suffix == ".csv" else write_xlsx
            write(draft, chain([layout.names], map(_without_nul, rows)), exact=True)


class _Layout:
    """The columns of an export, chosen by its first record, and the types that its rows have held."""

    def __init__(self, first: Record | None, columns: Sequence[str] | None) -> None:
        self.kind: Kind = _kind(first) if first else "vector"
        columns = COMPOUND_COLUMNS.get(self.kind, columns)
        self.is_spread = bool(columns) and (first is None or self._can_spread(first.object, columns or ()))
        self.names = ["id", *(columns if columns and self.is_spread else [self.kind]), "metadata"]
        self.dtypes: set[np.dtype[Any]] = set()
        self.item_types: set[type] = set()
        self._plain_dtype: np.dtype[Any] | None = None

    def _can_spread(self, obj: Any, columns: Sequence[str]) -> bool:
        """Whether these names, and cells under them, would be read back as they are."""
        if any(not _is_plain_name(name) for name in columns):
            return False
        if self.kind == "text":
            return len(columns) == 1 and not isinstance(decoded(obj), list)
        if self.kind == "categories" and (len(obj) == 1 or all(is_number(cell) or not cell for cell in obj)):
            return False
        return self.kind != "set" and len(obj) == len(columns)

    def row(self, record: Record) -> list[Any]:
        value = record.object
        # Nearly every row of a large export is like the one before, and needs no second look.
        if type(value) is np.ndarray and value.dtype is self._plain_dtype and value.ndim == 1:
            value = value.tolist()
        else:
            value = self._checked(record)
        if self.is_spread and self.kind != "text":
            return [record.id, *value, record.metadata or {}]
        return [record.id, value, record.metadata or {}]

    def _checked(self, record: Record) -> Any:
        """The object as JSON values."""
        if _kind(record) != self.kind:
            raise InvalidInput(f"Record {record.id!r} is not of the kind {self.kind!r}, as the first one is.")
        value = record.object
        if self.kind == "vector":
            vector = np.asarray(value)
            self.dtypes.add(vector.dtype)
            self._plain_dtype = None if vector.dtype == bool else vector.dtype
            value = (vector.astype(np.uint8) if vector.dtype == bool else vector).tolist()
        elif isinstance(value, bytes):  # a hash, which `bits` also reads as hexadecimal text
            value = value.hex()
        elif self.kind == "signature":
            value = [np.asarray(part).tolist() for part in value]
        elif self.kind == "set":
            items = [item.item() if isinstance(item, np.generic) else item for item in value]
            self.item_types.update(map(type, items))
            if not self.item_types <= {str, int, float}:
                raise InvalidInput(f"Record {record.id!r} has an item that is neither text nor a number.")
            value = sorted(items, key=lambda item: (isinstance(item, str), item))
        return value

    def sql_type(self) -> str:
        """The type of each of the object's columns, once every row has been seen."""
        if self.kind == "vector":
            element = _SQL_TYPES[np.result_type(bool, *self.dtypes).name]
        elif len(self.item_types) > 1:
            raise InvalidInput("Parquet cannot hold sets whose items differ in type. Write .jsonl instead.")
        else:
            element = (
                "BIGINT" if int in self.item_types else "DOUBLE" if float in self.item_types else "VARCHAR"
            )
        return element if self.is_spread or self.kind == "text" else f"{element}[]"


def _is_plain_name(name: str) -> bool:
    is_reserved = name_key(name) in ("id", "metadata", "") or ID_NAME.fullmatch(name)
    return not is_reserved and guard(tidy(name)) == name


def _kind(record: Record) -> Kind:
    obj = record.object
    if isinstance(obj, str | bytes):
        return "text"
    for kind, columns in COMPOUND_COLUMNS.items():
        if getattr(obj, "_fields", None) == columns:
            return kind
    if isinstance(obj, set | frozenset):
        return "set"
    if isinstance(obj, list | tuple) and all(isinstance(cell, str) for cell in obj):
        return "categories"
    if isinstance(obj, np.ndarray | list | tuple):
        array = np.asarray(obj)
        if array.ndim == 1 and array.dtype.kind in "biuf":
            return "vector"
    raise InvalidInput(
        f"Record {record.id!r} cannot be exported: its object is of a kind that no file holds."
    )


def _without_nul(row: list[Any]) -> list[Any]:
    if "\0" in "".join([cell for cell in row if isinstance(cell, str)]):
        raise InvalidInput(f"Record {row[0]!r} has a NUL character, which a sheet cannot hold. Write .jsonl.")
    return row


def _write_json_lines(path: Path, names: Sequence[str], rows: Iterable[list[Any]]) -> None:
    encoder = msgspec.json.Encoder()
    objects = (dict(zip(names, row, strict=True)) for row in rows)
    with path.open("wb") as file:
        while batch := list(islice(objects, _BATCH_ROWS)):
            file.write(encoder.encode_lines(batch))


def _write_parquet(path: Path, layout: _Layout, rows: Iterator[list[Any]]) -> None:
    """DuckDB takes a stream only from a file, so the rows pass through one in the draft's private folder."""
    import duckdb

    stream = path.with_name("rows.jsonl")
    keys = [f"c{position}" for position in range(len(layout.names))]
    _write_json_lines(stream, keys, ([*row[:-1], msgspec.json.encode(row[-1]).decode()] for row in rows))
    types = ["VARCHAR", *[layout.sql_type()] * (len(keys) - 2), "VARCHAR"]
    renamed = [duckdb.ColumnExpression(key).alias(name) for key, name in zip(keys, layout.names, strict=True)]
    try:
        with connect_duckdb() as database:
            database.execute("SET threads = 1")  # others would hold their rows until it is their turn
            table = database.read_json(
                duckdb_path(stream),
                columns=dict(zip(keys, types, strict=True)),
                format="newline_delimited",
                hive_partitioning=False,
            )
            table.select(*renamed).write_parquet(str(path), row_group_size=16_384)
    except duckdb.Error as error:
        reason = type(error).__name__  # its text may quote the records
        raise InvalidInput(f"Parquet could not be written ({reason}). Write .jsonl instead.") from None
