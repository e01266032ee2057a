"""Values from NumPy, pandas, Arrow and torch, as plain arrays and Python's own types.

Each is known by what its type can do, so only NumPy has to be installed. A value that cannot be converted
is InvalidInput, which names it as `what`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs.limits import LARGEST_EXACT_INTEGER
from veilsearch.client.support.wording import listed

_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes, list, tuple, dict, set, frozenset})


class NamedRows(np.ndarray[Any, Any]):
    """A table's values, which remember the names of their columns."""

    names: list[str]


def plain(value: Any, what: str) -> Any:
    """A library's scalar as Python's, and its array as a list. Any other value stays as it is."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, str):
        return str.__str__(value)  # its characters, whatever a subclass such as an Enum prints
    with _converting(value, what):
        value = _unwrapped(value, what)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "Mm":
            # tolist() would turn nanoseconds into bare integers.
            return list(np.asarray(value)) if value.ndim else np.asarray(value)[()]
        if _has(value, "to_pylist"):
            return value.to_pylist()
        return value.tolist() if _has(value, "tolist") else value


def plain_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Options, each of which is a value or a list of values, in Python's own types."""

    def converted(value: Any, name: str, may_be_list: bool) -> Any:
        if isinstance(value := plain(value, name), list | tuple) and may_be_list:
            return [converted(item, name, False) for item in value]
        if value is not None and not isinstance(value, int | float | str):
            raise InvalidInput(f"bad option: {name} holds a {type(value).__name__}; use numbers or text")
        return value

    return {name: converted(value, name, True) for name, value in given.items()}


def as_array(values: Any, what: str) -> NDArray[Any]:
    """Like `np.asarray`, but values stay objects if making them all floats would round an integer."""
    with _converting(values, what):
        if isinstance(values, list | tuple) and set(map(type, values)) - _PLAIN_TYPES - {np.ndarray}:
            values = [_unwrapped(item, what) for item in values]
        array = np.asarray(values := _unwrapped(values, what))
        if array.dtype != float or isinstance(values, np.ndarray) or not array.size:
            return array
        if not (array.max() >= LARGEST_EXACT_INTEGER or array.min() <= -LARGEST_EXACT_INTEGER):
            return array
        if _has(values, "column_names"):
            cells = np.array([column.to_pylist() for column in values.columns], object).T
        else:
            cells = np.asarray(values.astype(object) if _has(values, "astype") else values, object)
        rounded = (isinstance(c, Integral) and abs(int(c)) > LARGEST_EXACT_INTEGER for c in cells.flat)
        return cells if any(rounded) else array


def as_rows(values: Any, what: str) -> Any:
    """An array, a column or a table as a NumPy array. Any other value stays as it is."""
    if isinstance(values, NamedRows):
        return values
    if not _has(values, "__array__"):
        with _converting(values, what):
            return _unwrapped(values, what)
    array = as_array(values, what)
    if names := _text(_column_labels(values) or ()):
        rows = array.view(NamedRows)
        rows.names = names
        return rows
    return array


def as_dicts(values: Any) -> Any:
    """A table of metadata as a dict for each row, without its empty cells. Any other value stays as it is."""
    labels = _column_labels(values)
    if labels and len(set(labels)) < len(labels):
        raise InvalidInput("the metadata has two columns with one name; rename or drop one")
    with _converting(values, "the metadata"):
        if _has(values, "to_pylist"):
            rows = values.to_pylist()
        elif labels is not None and _has(values, "notna"):
            cells = np.where(values.notna(), values.astype(object), np.array(None))
            rows = [dict(zip(labels, row, strict=True)) for row in cells.tolist()]
        else:
            return values
    return [
        {key: cell for key, cell in row.items() if cell is not None} if isinstance(row, dict) else row
        for row in rows
    ]


def names_of(objects: Sequence[Any]) -> list[str] | None:
    return getattr(objects, "names", None)


def aligned(objects: Sequence[Any], columns: list[str] | None) -> Any:
    """Rows whose values have names, in the order of the collection's columns."""
    if names := names_of(objects):
        rows = np.asarray(objects)
        return rows[:, _positions(names, columns)] if columns and columns != names else rows
    if columns and _has(objects[0], "iloc"):  # rows of a pandas table, each by itself
        return [_aligned_row(row, columns) for row in objects]
    return objects


def _unwrapped(value: Any, what: str) -> Any:
    """A value that NumPy would misread or refuse, as one that it reads."""
    if _has(value, "as_py"):  # Arrow's scalars
        return value.as_py()
    if _has(value, "toarray"):
        raise InvalidInput(f"{what} cannot be a sparse matrix; convert it with .toarray()")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        position = f", in row {np.argwhere(value.mask)[0][0]}" if value.ndim > 1 else ""
        raise InvalidInput(f"there is a masked value in {what}{position}; fill it in or leave it out")
    if not _has(value, "__torch_function__"):
        return value
    if str(value.layout) != "torch.strided":
        raise InvalidInput(f"{what} cannot be a sparse or jagged tensor; make it dense, as with .to_dense()")
    if value.is_floating_point() and value.element_size() < 4 and str(value.dtype) != "torch.float16":
        value = value.float()  # NumPy lacks bfloat16 and the 8-bit floats, and float32 holds them exactly
    return value.numpy(force=True)  # without its gradient, and from any device


@contextmanager
def _converting(value: Any, what: str) -> Iterator[None]:
    try:
        yield
    except (InvalidInput, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own, and they may quote the values
        raise InvalidInput(
            f"cannot convert {what} from this {type(value).__name__} ({type(error).__name__});"
            " give a list or a NumPy array, with rows of one length"
        ) from None


def _has(value: Any, attribute: str) -> bool:
    """Asked of the type, since pandas also answers to the names of columns."""
    return hasattr(type(value), attribute)


def _column_labels(values: Any) -> list[Any] | None:
    if _has(values, "column_names"):
        return list(values.column_names)
    return list(values.columns) if _has(values, "columns") else None


def _aligned_row(row: Any, columns: list[str]) -> Any:
    names = _text(row.index) if _has(row, "iloc") else None
    return row.iloc[_positions(names, columns)] if names else row


def _text(labels: Any) -> list[str] | None:
    """Labels that are only numbers say nothing more than the positions do."""
    names = list(labels)
    return names if names and all(isinstance(name, str) for name in names) else None


def _positions(names: list[str], columns: list[str]) -> list[int]:
    if sorted(names) != sorted(columns) or (len(set(names)) < len(names) and names != columns):
        raise InvalidInput(
            f"the columns are {listed(names)}, where the collection's are {listed(columns)};"
            " select those, or pass an array to match by position"
        )
    position = {name: number for number, name in enumerate(names)}
    return list(range(len(names))) if names == columns else [position[column] for column in columns]
