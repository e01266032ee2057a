"""Finds the image files in a folder. They are decoded later, by the collection's extractor."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from veilsearch.client.errors import InvalidInput, NotFound
from veilsearch.client.files.dataset import Dataset
from veilsearch.client.files.roles import expand
from veilsearch.client.files.source import Source, StrPath, parquet_parts
from veilsearch.client.files.table_formats import load_table
from veilsearch.client.files.table_objects import table_ids, table_metadata
from veilsearch.client.support.wording import counted, listed

PICTURES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".webp", ".gif", ".avif"),
    *(".tif", ".tiff", ".bmp", ".ppm", ".pgm", ".pbm"),
}


def read_pictures(
    path: StrPath,
    *,
    metadata_file: StrPath | None = None,
    id_column: str | None = None,
    metadata_columns: Sequence[str] | None = None,
    text_columns: Sequence[str] | None = None,
    encoding: str | None = None,
    sheet_name: str | None = None,
) -> Dataset:
    """The paths of one image, or of all those in a folder and below. An id is a path within the folder.

    A metadata file is matched by id, since the rows of a folder have no order that its owner could know.
    """
    path = Path(path)
    if not path.exists():
        raise NotFound(f"{path} does not exist. Check the path.")
    found, skipped = {path.name: path}, []
    if path.is_dir():
        found = {}
        for file in _visible(path):
            if file.suffix.lower() in PICTURES and file.is_file():
                found[file.relative_to(path).as_posix()] = file
            else:
                skipped.append(file.suffix.lower() or file.name)
    others = (
        f"skipped {counted(len(skipped), 'other file')} ({listed(sorted(set(skipped)))})" if skipped else ""
    )
    if not found:
        raise InvalidInput(f"{path} holds no image ({listed(sorted(PICTURES), 15)}). {others}".rstrip())
    ids = sorted(found)
    for id_ in ids:
        if any("\ud800" <= character <= "\udfff" for character in id_):
            raise InvalidInput(f"the name of {str(found[id_])!r} is not UTF-8. Rename the file.")
    summary = ", ".join(filter(None, [counted(len(ids), "image"), others]))
    dataset = Dataset([found[id_] for id_ in ids], "image", summary, ids)
    if metadata_file is not None:
        source = Source(metadata_file, encoding, sheet=sheet_name)
        dataset.metadata = _metadata_of(
            ids, source, id_column or "id", metadata_columns or (), text_columns or ()
        )
        dataset.summary += f", metadata from {source.path.name}"
    return dataset


def holds_pictures(path: Path) -> bool:
    """Whether a path is for `read_pictures`: an image, or a folder that holds neither graphs nor a table."""
    if not path.is_dir():
        return path.suffix.lower() in PICTURES
    if any(path.glob("*_graph_indicator.txt*")):
        return False
    return any(file.suffix.lower() in PICTURES for file in _visible(path)) or not parquet_parts(path)


def _visible(folder: Path) -> Iterator[Path]:
    """Leaves out hidden files, such as the `._` twins that macOS adds. A link to a folder is not followed."""
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not entry.name.startswith(".")]
    except OSError as error:
        raise InvalidInput(f"{folder} cannot be read ({error.strerror}).") from None
    for entry in entries:
        yield from _visible(Path(entry)) if entry.is_dir(follow_symlinks=False) else [Path(entry)]


def _metadata_of(
    ids: list[str], source: Source, id_column: str, names: Sequence[str], text_columns: Sequence[str]
) -> list[dict[str, Any]]:
    table = load_table(source, [id_column, *names], needs_header=True)
    id_column = table.resolve(id_column)
    fields = expand(table, names) if names else [name for name in table.names if name != id_column]
    documents = table_metadata(table, fields, None, text_columns) or [{}] * len(table)
    by_id: dict[str, dict[str, Any]] = {}
    for row, id_ in enumerate(table_ids(table, id_column)):
        if id_ in by_id:
            raise table.error(f"the id {id_!r} comes twice", row)
        by_id[id_] = documents[row]
    if missing := [id_ for id_ in ids if id_ not in by_id]:
        raise source.error(
            f"it has no row for {listed(missing)}. An id is the image's path within the folder"
        )
    return [by_id[id_] for id_ in ids]
