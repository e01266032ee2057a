"""Turns the rows of a table into records: objects of a kind that the metric takes, ids and metadata."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.files.cells import BIT_STRING, BITS, is_number, name_key
from veilsearch.client.files.chunks import Column, chunks_of, mapped
from veilsearch.client.files.dataset import Dataset, Kind
from veilsearch.client.files.roles import DISTINCT_ROWS, Choice, Roles, assign_roles, refuse_hidden_ids
from veilsearch.client.files.table import FILL_OR_SKIP, Table
from veilsearch.client.support.wording import counted, listed

_ITEM_NAME = re.compile(r"item\d+")


def table_dataset(table: Table, kinds: Sequence[Kind], choice: Choice, metric: str) -> Dataset:
    roles = assign_roles(table, choice)
    names = roles.object
    is_text = kinds == ("text",) or (names == ["text"] and "text" in kinds)
    if metric == "bits" and len(names) == 1:
        table.spell_in_hex(names[0])
    kept = None
    if choice.skip_incomplete and len(table) and not ("set" in kinds and _item_columns(names)):
        kept = _skip_incomplete(table, names, is_text=len(names) == 1 and "text" in kinds)
    lists = table.nested(names[0], list) if len(names) == 1 and not is_text else None
    if not len(table):
        kind, objects = kinds[0], _no_objects(kinds[0], len(names))
    elif lists is not None:
        kind, objects = _from_lists(table, names[0], lists, kinds)
    else:
        if not roles.is_chosen and not is_text:
            refuse_hidden_ids(table, names)
        kind, objects = _from_cells(table, roles, kinds, is_binary=metric == "jaccard")

    notes = [table.summary]
    notes += ["read as categories"] if kind == "categories" else []
    notes += [f"ids from column {roles.id!r}"] if roles.id else []
    notes += [f"metadata from {listed(roles.metadata)}"] if roles.metadata else []
    notes += [f"ignoring {listed(roles.ignored)}"] if roles.ignored else []
    # A column that holds whole objects, or is only called by their kind, names no part of them.
    is_bit_string = kind == "vector" and len(objects) > 0 and len(objects[0]) != len(names)
    is_whole = lists is not None or names == [kind] or kind == "set" or is_bit_string
    is_named = table.has_header and not is_whole
    return Dataset(
        objects,
        kind,
        ", ".join(notes),
        ids=table_ids(table, roles.id) if roles.id else None,
        metadata=table_metadata(table, roles.metadata, roles.packed_metadata, choice.text_columns),
        columns=names if is_named and names else None,
        ignored=roles.ignored,
        kept=kept,
    )


def table_ids(table: Table, name: str) -> Sequence[str]:
    ids = table.text(name)
    if "" in ids and (empty := table.empty(name)).any():
        raise table.error(
            f"the id in column {name!r} is empty. Fill it in, or delete the row", int(empty.argmax())
        )
    return ids


def table_metadata(
    table: Table, names: list[str], packed: str | None, text_columns: Sequence[str]
) -> Sequence[dict[str, Any]] | None:
    """One JSON object a row. An empty cell gives no key."""
    if not names and not packed:
        return None
    as_text = set(map(name_key, text_columns))
    packs = table.nested(packed, dict) if packed else None
    columns = [table.values(name, as_text=name_key(name) in as_text) for name in names]

    def documents(metadata: list[dict[str, Any]], *chunks: list[Any]) -> list[dict[str, Any]]:
        for name, chunk in zip(names, chunks, strict=True):
            for fields, value in zip(metadata, chunk, strict=True):
                if value is not None:
                    fields[name] = value
        return metadata

    return mapped(documents, packs or mapped(lambda chunk: [{} for _ in chunk], table.columns[0]), *columns)


def _skip_incomplete(table: Table, names: list[str], *, is_text: bool) -> NDArray[np.bool_]:
    """Leave out the rows that lack a part of the object, and return which were kept."""
    kept: NDArray[np.bool_] = ~reduce(np.logical_or, map(table.empty if is_text else table.missing, names))
    if not kept.any():
        raise table.source.error("every row is incomplete. Leave out the empty columns with --columns")
    table.notes.append(f"{counted(len(table) - int(kept.sum()), 'incomplete row')} left out")
    table.keep(kept)
    return kept


def _no_objects(kind: Kind, width: int) -> Column:
    return np.empty((0, width)) if kind == "vector" else []


def _from_cells(table: Table, roles: Roles, kinds: Sequence[Kind], is_binary: bool) -> tuple[Kind, Column]:
    """`is_binary` says that the metric takes vectors only as bits."""
    names = roles.object
    if len(names) == 1 and "text" in kinds:
        return "text", _strings(table, names[0])
    if "vector" in kinds and is_binary and (bits := _bits(table, names)) is not None:
        return "vector", bits
    if "vector" in kinds and "categories" not in kinds:
        if not roles.is_chosen:
            _refuse_text_columns(table, names)
        return "vector", table.numbers(names)
    if "set" in kinds and not roles.packed_metadata and (baskets := _baskets(table, roles, kinds)):
        return "set", baskets
    if "categories" not in kinds:
        raise table.source.error(
            f"the object is one column of {'text' if 'text' in kinds else 'lists'}, and {listed(names)} "
            "were found. Choose with --columns, and keep the others with --id-column or --metadata-columns"
        )
    columns = [table.text(name) for name in names]
    is_hamming = "vector" in kinds and "set" not in kinds  # to jaccard, numbers beyond bits are categories
    if is_hamming and all(map(is_number, filter(None, _distinct(*columns)))):
        return "vector", table.numbers(names)
    if "set" in kinds and len(names) == 1:
        raise table.source.error(f'column {names[0]!r} does not hold lists of items, written as ["a", "b"]')
    if "vector" in kinds and is_binary and not roles.packed_metadata:
        _refuse_damaged_bits(table, names, columns)
    if not (roles.is_chosen or roles.packed_metadata):
        if "set" in kinds and not table.has_header:
            raise table.source.error(
                "rows of equal length and no header may be baskets or categories. Pass --columns "
                f"{names[0]}:{names[-1]} for categories, or give the file the suffix .basket for baskets"
            )
        _refuse_text_columns(table, [name for name in names if table.nested(name, list) is not None])
        _refuse_labels(table, names, columns)
    return "categories", mapped(lambda *chunks: list(map(list, zip(*chunks, strict=True))), *columns)


def _distinct(*columns: Sequence[str]) -> Iterator[str]:
    """Each cell at least once."""
    return (cell for column in columns for chunk in chunks_of(column) for cell in set(chunk))


def _item_columns(names: list[str]) -> list[str]:
    return [name for name in names if _ITEM_NAME.fullmatch(name_key(name))]


def _baskets(table: Table, roles: Roles, kinds: Sequence[Kind]) -> Column | None:
    """Columns called Item 1, Item 2 and so on hold baskets, if some rows leave the last one empty."""
    items = _item_columns(roles.object)
    if len(items) < 2 or ("categories" in kinds and all(table.text(items[-1]))):
        return None
    if others := [name for name in roles.object if name not in items]:
        if roles.is_chosen:
            return None
        raise table.source.error(
            f"beside the items there is {listed(others)}. Set it aside with --id-column or "
            "--metadata-columns, or list the object's columns with --columns"
        )
    return mapped(
        lambda *chunks: [set(row) - {""} for row in zip(*chunks, strict=True)], *map(table.text, items)
    )


def _bits(table: Table, names: list[str]) -> Column | None:
    """Fingerprints, from columns of bits or from one column of strings such as 01101000."""
    columns = []
    for name in names:
        columns.append(cells := table.text(name))
        if len(names) == 1 and all(map(BIT_STRING.fullmatch, cells)):
            _refuse_ragged(table, name, cells)
            return mapped(_digits, cells)
        if not _are_bits(cells):
            return None
    return mapped(lambda *chunks: np.stack(list(map(_as_bits, chunks)), axis=1), *columns)


def _digits(cells: list[str]) -> NDArray[np.uint8]:
    return np.frombuffer("".join(cells).encode(), np.uint8).reshape(len(cells), -1) - np.uint8(ord("0"))


def _as_bits(cells: list[str]) -> NDArray[np.uint8]:
    bits = {cell: BITS[cell.lower()] for cell in set(cells)}
    return np.fromiter(map(bits.__getitem__, cells), np.uint8, len(cells))


def _strings(table: Table, name: str) -> Column:
    strings = table.text(name)
    if "" in strings and (empty := table.empty(name)).any():
        raise table.error(f"column {name!r} is empty. {FILL_OR_SKIP}", int(empty.argmax()))
    return strings


def _refuse_text_columns(table: Table, names: list[str]) -> None:
    text = [name for name in names if not table.is_numeric(name)]
    if lists := [name for name in text if table.nested(name, list) is not None]:
        raise table.source.error(
            f"column {lists[0]!r} holds lists, and there are other columns. Choose it with --columns, "
            "and keep the others with --id-column or --metadata-columns"
        )
    if text:
        row = next(row for row, cell in enumerate(table.text(text[0])) if cell)
        raise table.error(
            f"there is text in {listed(text)}, and this metric needs numbers. Keep it with --id-column or "
            "--metadata-columns, or choose the numbers with --columns",
            row,
        )


def _refuse_labels(table: Table, names: list[str], columns: Sequence[Sequence[str]]) -> None:
    """Stop at text beside a fingerprint, or at a first column that is different in every row."""
    labels = [name for name, column in zip(names, columns, strict=True) if not _are_bits(column)]
    if 4 * len(labels) >= len(names):
        labels = names[:1] if len(set(columns[0])) == len(table) >= DISTINCT_ROWS else []
    if labels:
        raise table.source.error(
            f"the cells of {listed(labels)} look more like labels than parts of the object. Set them aside "
            "with --id-column or --metadata-columns, or list the object's columns with --columns"
        )


def _refuse_damaged_bits(table: Table, names: list[str], columns: Sequence[Sequence[str]]) -> None:
    """One bad cell would turn fingerprints into categories, whose zeros count as shared."""
    if any(2 * sum(not cell or cell.lower() in BITS for cell in column) <= len(table) for column in columns):
        return
    for name, column in zip(names, columns, strict=True):
        for row, cell in enumerate(column):
            if cell.lower() not in BITS and not re.fullmatch(r"-?[0-9]+(\.0)?", cell):
                fix = FILL_OR_SKIP if table.missing(name)[row] else "Correct it"
                raise table.error(
                    f"column {name!r} is neither 0 nor 1, unlike most cells. {fix}. If the rows are "
                    "categories, use the metric hamming",
                    row,
                )


def _are_bits(cells: Sequence[str]) -> bool:
    return all(cell.lower() in BITS for cell in _distinct(cells))


def _refuse_ragged(table: Table, name: str, objects: Sequence[Any]) -> None:
    first = len(objects[0])
    for row, items in enumerate(objects):
        if len(items) != first:
            lengths = f"{counted(len(items), 'value')}, and the first row has {first}"
            raise table.error(f"column {name!r} has {lengths}", row)


def _from_lists(table: Table, name: str, lists: Sequence[Any], kinds: Sequence[Kind]) -> tuple[Kind, Column]:
    kind = _kind_of_lists(name, lists, kinds)
    for row, items in enumerate(lists) if "vector" in kinds and "set" not in kinds else ():
        if isinstance(items, list) and "..." in items and len(set(map(type, items))) > 1:
            raise table.error(
                f"column {name!r} holds an array that was printed with its middle left out. Save the arrays "
                "again as lists (.tolist()), or as Parquet or .npy",
                row,
            )
    if kind == "set":
        sets = mapped(lambda chunk: [i.tolist() if isinstance(i, np.ndarray) else i for i in chunk], lists)
        for row, items in enumerate(sets):
            if not all(isinstance(item, str | int | float) for item in items):
                raise table.error(f"an item in column {name!r} is neither text nor a number", row)
        return kind, mapped(lambda chunk: list(map(set, chunk)), sets)
    _refuse_ragged(table, name, lists)
    if kind == "categories":
        return kind, mapped(lambda chunk: [list(map(str, items)) for items in chunk], lists)
    for row, items in enumerate(lists):
        if not _is_vector(items):
            fix = FILL_OR_SKIP if table.missing(name)[row] else "Correct it, or delete the row"
            raise table.error(f"column {name!r} holds something other than finite numbers. {fix}", row)
    return kind, mapped(np.array, lists)


def _is_vector(items: Any) -> bool:
    if isinstance(items, np.ndarray):
        return not np.ma.is_masked(items) and bool(np.isfinite(items).all())
    return set(map(type, items)) <= {int, float, bool} and all(abs(item) < math.inf for item in items)


def _kind_of_lists(name: str, lists: Sequence[Any], kinds: Sequence[Kind]) -> Kind:
    for kind in kinds:
        if len(kinds) == 1 or name == kind:  # an export calls the column by its kind
            return kind
    if "set" not in kinds:
        return "vector" if _is_vector(lists[0]) else "categories"
    # Three or more zeros and ones repeat an item, so they are no set.
    are_bits = all(len(items) > 2 and _is_vector(items) and set(items) <= {0, 1} for items in lists)
    return "vector" if are_bits else "set"
