"""Reads tables that are stored by column and keep their types: Parquet, Feather and .npz."""

import glob
import io
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import msgspec
import numpy as np

from veilsearch.client.files.cells import TEXT, name_key
from veilsearch.client.files.chunks import Chunk, gathered, rows_in_part
from veilsearch.client.files.source import PARQUET, Source, parquet_parts
from veilsearch.client.files.table import Table
from veilsearch.client.inputs.json_values import iso_text
from veilsearch.client.support.extras import needs_extra
from veilsearch.client.support.wording import listed

if TYPE_CHECKING:
    import duckdb

FEATHER = {".feather", ".arrow"}
COLUMNAR = PARQUET | FEATHER | {".npz"}

_FETCHED_AS_IS = re.compile(r"(U?(TINYINT|SMALLINT|INTEGER|BIGINT)|FLOAT|DOUBLE)(\[\d*\])?|BLOB")
_SQL_TIMESTAMP = re.compile(r'(?<=")\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?(\+00)?(?=")')
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_FIRST_ROWS = 2048  # which show how large a row is

Columns = dict[str, Chunk]


def columnar_table(source: Source, expected: Sequence[str]) -> Table:
    if source.suffix == ".npz":
        parts = iter([_npz(source, expected)])
    else:
        parts = _parquet_folder(source) if source.path.is_dir() else _parquet(source)
    names = list(first := next(parts))
    columns = gathered(([part[name] for name in names] for part in chain([first], parts)), source.scratch)
    return Table(source, names, columns, range(1, len(columns[0]) + 1), "row")


def connect_duckdb() -> "duckdb.DuckDBPyConnection":
    """A database in memory that downloads nothing and spills nothing to disk."""
    import duckdb

    return duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": "",
        }
    )


def duckdb_path(path: Path) -> str:
    """A path that DuckDB takes for neither a pattern nor a URL."""
    return glob.escape(str(path.absolute()))


def _parquet_folder(source: Source) -> Iterator[Columns]:
    """The files' rows in order of name. A subfolder called `key=value` gives its files that column."""
    if any((source.path / log).exists() for log in ("_delta_log", ".hoodie", "metadata/version-hint.text")):
        raise source.error("the files of a versioned table include deleted rows. Export it to plain Parquet")
    names = None
    for path in parquet_parts(source.path):
        folders = [name.split("=", 1) for name in path.relative_to(source.path).parent.parts if "=" in name]
        for columns in _parquet(file := Source(path, scratch=source.scratch)):
            rows = len(next(iter(columns.values())))
            for key, value in folders:
                cell = "" if value == _NO_PARTITION else unquote(value)
                columns.setdefault(unquote(key), np.full(rows, cell, TEXT))
            names = names or set(columns)
            if odd := sorted(columns.keys() ^ names):
                raise file.error(f"it and the first file differ in {listed(odd)}. Add them one at a time")
            yield columns


def _parquet(source: Source) -> Iterator[Columns]:
    """The file in one or more runs of rows."""
    import duckdb

    with tempfile.TemporaryDirectory() as folder, connect_duckdb() as database:
        path = Path(folder) / "table.parquet"
        if source.suffix in FEATHER:
            _feather_to_parquet(source, path)
        elif source.on_disk:
            path = source.path
        else:
            path.write_bytes(source.content())
        try:
            database.execute("SET TimeZone = 'UTC'")
            yield from _parquet_runs(source, database, duckdb_path(path))
        except duckdb.Error as error:
            reason = str(error).splitlines()[0]
            raise source.error(f"this is not a readable Parquet file ({reason})") from None


def _parquet_runs(source: Source, database: "duckdb.DuckDBPyConnection", path: str) -> Iterator[Columns]:
    file = database.read_parquet(path, hive_partitioning=False)
    types = list(map(str, file.types))
    # Columns are renamed by position, so that no name enters the SQL or hides DuckDB's `file_row_number`.
    aliases = [f"c{position}" for position in range(len(types))]
    select = [
        alias if _FETCHED_AS_IS.fullmatch(kind) else f"coalesce(to_json({alias})::VARCHAR, 'null') AS {alias}"
        for alias, kind in zip(aliases, types, strict=True)
    ]
    query = (
        f"SELECT {', '.join(select)} FROM read_parquet(?, hive_partitioning = false) t({', '.join(aliases)})"
        " WHERE file_row_number >= ? AND file_row_number < ?"
    )

    def run(start: int, rows: int) -> Columns:
        arrays, columns = database.execute(query, [path, start, start + rows]).fetchnumpy().values(), {}
        for name, kind, values in zip(file.columns, types, arrays, strict=True):
            try:
                columns[name] = _parquet_column(values, kind)
            except msgspec.DecodeError:
                raise source.error(
                    f"column {name!r} holds NaN or infinity. Write null in its place"
                ) from None
        return columns

    total = len(file)
    step = total
    if source.scratch and total > _FIRST_ROWS:
        step = rows_in_part(list(run(0, _FIRST_ROWS).values()))
    return (run(start, step) for start in range(0, total or 1, step or 1))


def _parquet_column(values: Any, kind: str) -> Chunk:
    if _FETCHED_AS_IS.fullmatch(kind):
        is_plain = values.dtype != object and not np.ma.is_masked(values)
        return np.asarray(values) if is_plain else list(values.tolist())
    if "TIMESTAMP" in kind:
        values = (_SQL_TIMESTAMP.sub(_in_iso_form, value) for value in values)
    return list(map(msgspec.json.decode, values))


def _in_iso_form(timestamp: re.Match[str]) -> str:
    has_nanoseconds = len(timestamp[1] or "") > len(".123456")
    return iso_text(
        np.datetime64(timestamp[0], "ns") if has_nanoseconds else datetime.fromisoformat(timestamp[0])
    )


def _feather_to_parquet(source: Source, path: Path) -> None:
    """Both formats then follow one set of rules. DuckDB cannot take Arrow's float16 directly."""
    with needs_extra("arrow", "a Feather file"):
        import pyarrow
        import pyarrow.parquet

    try:
        pyarrow.parquet.write_table(pyarrow.ipc.open_file(source.content()).read_all(), path)
    except (pyarrow.ArrowException, OSError) as error:
        raise source.error(f"this is not a readable Feather file of version 2 ({error})") from None


def _npz(source: Source, expected: Sequence[str]) -> Columns:
    """Each array is a column. If their lengths differ, the first one that was asked for sets the length."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(source.content()), allow_pickle=False) as archive:
            arrays = {name: np.atleast_1d(array) for name, array in archive.items()}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise source.error(f"this is not a whole .npz file of numbers and strings ({error})") from None
    if not arrays:
        raise source.error("it holds no array")
    if {"format", "shape", "data"} <= arrays.keys():
        raise source.error("it holds a sparse matrix. Save the matrix's .toarray() with numpy.save")
    if len(arrays) == 1:  # as in .npy, a lone row of fractions is one vector
        arrays = {name: np.atleast_2d(a) if a.dtype.kind == "f" else a for name, a in arrays.items()}
    lengths = {name_key(name): len(array) for name, array in arrays.items()}
    asked = [lengths[key] for key in map(name_key, expected) if key in lengths]
    if not asked and len(set(lengths.values())) > 1:
        raise source.error(f"the arrays {listed(list(arrays))} differ in length. Choose with --columns")
    return {name: _npz_column(array) for name, array in arrays.items() if not asked or len(array) == asked[0]}


def _npz_column(array: np.ndarray[Any, Any]) -> Chunk:
    if array.dtype.kind in "iuf" and array.ndim <= 2:
        return array if array.ndim == 1 else list(array)
    if array.dtype.kind == "M" and array.ndim == 1:
        return [None if np.isnat(moment) else iso_text(moment) for moment in array]
    return list(array.tolist())
