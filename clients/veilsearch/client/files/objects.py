"""`read_objects`: picks the reader for a file and a metric, and joins ids and metadata from other files."""

import re
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from veilsearch.client.files.arrays import ARRAYS, holds_labelled_vectors, read_array, read_labelled_vectors
from veilsearch.client.files.baskets import holds_baskets, load_baskets
from veilsearch.client.files.cells import name_key
from veilsearch.client.files.chunks import dtype_of, marked
from veilsearch.client.files.compound import COMPOUND_COLUMNS, read_compound
from veilsearch.client.files.dataset import Dataset, Kind, kinds_for
from veilsearch.client.files.graphs import read_graph_folder
from veilsearch.client.files.roles import Choice, expand
from veilsearch.client.files.source import LINE_END, Source, StrPath, parquet_parts
from veilsearch.client.files.strings import FASTA, holds_fasta, read_fasta, read_words
from veilsearch.client.files.table_formats import DELIMITED, TABLES, find_separator, load_table
from veilsearch.client.files.table_objects import table_dataset, table_ids, table_metadata
from veilsearch.client.files.workbooks import WORKBOOKS
from veilsearch.client.support.wording import counted, listed


def read_objects(
    path: StrPath,
    *,
    metric: str,
    id_column: str | None = None,
    columns: Sequence[str] | None = None,
    metadata_columns: Sequence[str] | None = None,
    ids_file: StrPath | None = None,
    metadata_file: StrPath | None = None,
    match_columns: Sequence[str] | None = None,
    kind: Kind | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    sheet_name: str | None = None,
    text_columns: Sequence[str] | None = None,
    skip_incomplete: bool = False,
    scratch: Path | None = None,
) -> Dataset:
    """Read a file's records as objects that `metric` takes.

    `match_columns` and `kind` are the `columns` and `kind` of the collection's first file. They make a
    later file, which may be too short to speak for itself, read the same way. `header` says whether
    the first row is a header, where the file does not show it. `sheet_name` chooses a workbook's
    sheet. `text_columns` are metadata that stays text, whatever it looks like. `skip_incomplete` leaves
    out, and counts in the summary, a table's rows that lack a part of the object.

    With a `scratch` folder, a long CSV, JSON Lines or Parquet table waits there, sealed, and not in memory.
    Its objects, ids and metadata are then sequences that are best read in order.
    """
    if metric == "graph" and Path(path).is_dir() and not parquet_parts(Path(path)):
        dataset = read_graph_folder(Path(path), encoding)
    else:
        source = Source(path, encoding, header, sheet_name, scratch)
        if source.suffix in WORKBOOKS:
            sheet_name = None  # otherwise it is meant for the file of ids or of metadata
        # With a metadata file beside a file that has no columns, --metadata-columns chooses from the former.
        own_metadata = None if metadata_file and source.suffix not in TABLES else metadata_columns
        choice = Choice(
            id_column,
            columns or (),
            own_metadata or (),
            match_columns or (),
            text_columns or (),
            skip_incomplete,
        )
        kinds = (kind,) if kind else kinds_for(metric)
        dataset = _read(source, metric, kinds, choice)
        _check(source, dataset, metric, kinds, choice)
        metadata_columns = None if own_metadata else metadata_columns
    if ids_file is not None:
        dataset.ids = _by_row(Source(ids_file, encoding, sheet=sheet_name), _read_ids, dataset, "ids")
    if metadata_file is not None:
        side = Source(metadata_file, encoding, sheet=sheet_name)
        extra = _by_row(
            side,
            lambda side, _: _read_metadata(side, metadata_columns, text_columns or ()),
            dataset,
            "metadata",
        )
        own = dataset.metadata or [{}] * len(dataset)
        dataset.metadata = [first | second for first, second in zip(own, extra, strict=True)]
    if dataset.ids is None:
        dataset.summary += ", no ids"
    return dataset


def _read(source: Source, metric: str, kinds: Sequence[Kind], choice: Choice) -> Dataset:
    if source.suffix in ARRAYS | FASTA:
        if choice.has_flags:
            raise source.error("it has no named columns to choose from. Use --ids-file and --metadata-file")
        return read_array(source) if source.suffix in ARRAYS else read_fasta(source)
    if kinds[0] in COMPOUND_COLUMNS:
        return read_compound(source, kinds[0], choice)
    if not choice.has_flags:
        is_table = source.suffix in TABLES
        if "text" in kinds and (not is_table or source.suffix in DELIMITED):
            if holds_fasta(source, is_table=is_table):
                return read_fasta(source)
            if not is_table and _is_word_list(source, kinds):
                return read_words(source)
        if kinds == ("vector",) and not is_table and holds_labelled_vectors(source):
            return read_labelled_vectors(source)
        if "set" in kinds and not choice.match_columns and holds_baskets(source, expected=len(kinds) == 1):
            baskets = load_baskets(source)
            summary = f"{counted(len(baskets), 'basket')}, {source.header_note}"
            return Dataset(list(map(set, baskets)), "set", summary)
    return table_dataset(load_table(source, choice.names), kinds, choice, metric)


def _is_word_list(source: Source, kinds: Sequence[Kind]) -> bool:
    """Phrases may hold commas, but tabs or an `id` column make a table, as any separator does for hamming."""
    if (separator := find_separator(source)) is None:
        return True
    first_line = LINE_END.split(source.head.lstrip(), maxsplit=1)[0]
    return kinds == ("text",) and separator != "\t" and "id" not in map(name_key, first_line.split(separator))


def _check(source: Source, dataset: Dataset, metric: str, kinds: Sequence[Kind], choice: Choice) -> None:
    objects = dataset.objects
    if dataset.kind not in kinds:
        raise source.error(
            f"its objects are of the kind {dataset.kind!r}, and {metric} needs {listed(kinds)}"
        )
    if not len(objects):
        return
    if choice.match_columns:
        if dataset.kind in ("vector", "categories") and len(objects[0]) != len(choice.match_columns):
            widths = (
                f"{counted(len(objects[0]), 'column')}, and the collection has {len(choice.match_columns)}"
            )
            raise source.error(f"it has {widths}")
        dataset.columns = list(choice.match_columns)
    if metric == "jaccard" and dtype_of(objects) is not None:
        are_bits = marked(lambda chunk: ((chunk == 0) | (chunk == 1)).all(axis=1), objects)
        if not are_bits.all():
            raise source.error("jaccard takes vectors of 0 and 1 only", f"record {are_bits.argmin() + 1}")
    if metric in ("hamming", "bits") and dataset.kind == "text":
        name, dataset.columns = (
            "".join(dataset.columns or ()),
            None,
        )  # a name is for one position in an object
        if (
            metric == "bits"
            and source.header is None
            and re.fullmatch(f"(?i:[0-9a-f]){{{len(objects[0]) or 1}}}", name)
        ):
            raise source.unclear_first_row(
                "its first row may be a header or a hash. Say which with --header or --no-header"
            )
        first = len(objects[0])
        for number, text in enumerate(objects, 1):
            if len(text) != first:
                lengths = f"{counted(len(text), 'character')}, and the first has {first}"
                raise source.error(f"{lengths}. The metric {metric} needs equal lengths", f"record {number}")


def _by_row(
    source: Source, read: Callable[[Source, int], Sequence[Any]], dataset: Dataset, what: str
) -> Sequence[Any]:
    rows = len(dataset if dataset.kept is None else dataset.kept)
    values = read(source, rows)
    if len(values) != rows:
        raise source.error(
            f"{counted(len(values), 'row')} of {what} for {counted(rows, 'object')}. "
            "They are matched by row, so the numbers must be equal"
        )
    dataset.summary += f", {what} from {source.path.name}"
    return values if dataset.kept is None else list(compress(values, dataset.kept))


def _read_ids(source: Source, count: int) -> Sequence[str]:
    if source.suffix == ".npy":
        return [str(value) for value in read_array(source).objects[0]]
    if source.suffix not in TABLES:
        ids: Sequence[str] = list(read_words(source).objects)
        return ids[1:] if len(ids) == count + 1 and name_key(ids[0]) == "id" else ids
    table = load_table(source, needs_header=True)
    name = table.names[0] if len(table.names) == 1 else table.resolve("id")
    ids = table_ids(table, name)
    if table.has_header and table.names == [name] and len(ids) == count - 1 and source.suffix in DELIMITED:
        # A bare list's first id reads like a header. Without a digit in it, it may as well be one.
        if re.search(r"\d", name):
            return [name, *ids]
        raise source.error(
            "its first row is either a header, and then an id is missing, or the first id. "
            "Add the header id, or give a bare list the suffix .txt"
        )
    return ids


def _read_metadata(
    source: Source, names: Sequence[str] | None, text_columns: Sequence[str]
) -> Sequence[dict[str, Any]]:
    table = load_table(source, names or (), needs_header=True)
    if not table.has_header:
        raise source.error("metadata needs a header, or JSON objects, to name its fields")
    return table_metadata(table, expand(table, names or table.names), None, text_columns) or [
        {} for _ in range(len(table))
    ]
