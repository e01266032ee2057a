"""Checks on what callers pass in, made before anything is sent."""

import math
import sys
from collections.abc import Iterable, KeysView, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs import frames
from veilsearch.client.inputs.filters import Filter, Where, parse_filter
from veilsearch.client.inputs.limits import MAX_ID_BYTES, MAX_K, MAX_NAME_BYTES

DEFAULT_K = 10


@dataclass(frozen=True)
class QuerySpec:
    """Which records a query wants, apart from the object that they should be near."""

    k: int | None  # None for no limit
    radius: float = math.inf
    where: Filter | None = None
    excluded: str | None = None  # the id of the record that is the query


def sequence(values: Any, what: str, length: int | None = None) -> Sequence[Any]:
    """One item for each record, in order. An array stays as it is, so a memory-mapped one is not read."""
    values = frames.as_rows(values, what)
    if isinstance(values, Set) and not isinstance(values, KeysView):
        raise InvalidInput(f"{what} cannot be a set, which has no order; give a list")
    if (
        isinstance(values, str | bytes | Mapping)
        or not isinstance(values, Iterable)
        or getattr(values, "ndim", 1) == 0
    ):
        raise InvalidInput(
            f"{what} must be a list with an item for each record, not a {type(values).__name__}"
        )
    items: Any = values if isinstance(values, list | np.ndarray) else list(values)
    if length is not None and len(items) != length:
        raise InvalidInput(f"there are {length} records but {len(items)} {what}")
    return items  # type: ignore[no-any-return]


def ids(values: Any, *, distinct: bool = False, length: int | None = None, start: int = 0) -> list[str]:
    """Ids that must be `distinct` are paired with rows, so only the others may come as a set."""
    if isinstance(values, str):
        values = [values]
    elif isinstance(values, Set) and not distinct:
        values = list(values)
    given = sequence(values, "ids", length)
    checked = [_text(value, MAX_ID_BYTES, "the id in row", row) for row, value in enumerate(given, start)]
    if distinct and len(set(checked)) < len(checked):
        seen: dict[str, int] = {}
        for row, id in enumerate(checked, start):
            if seen.setdefault(id, row) != row:
                raise repeated_id(id, seen[id], row)
    return checked


def repeated_id(id: str, first_row: int, second_row: int) -> InvalidInput:
    return InvalidInput(f"the id {id!r} is in both row {first_row} and row {second_row}; give each id once")


def id_or_none(value: Any, what: str) -> str | None:
    return None if value is None else _text(value, MAX_ID_BYTES, what)


def name(value: Any, whose: str = "a collection's") -> str:
    if not (checked := _text(value, MAX_NAME_BYTES, whose, "name")):
        raise InvalidInput(f"{whose} name cannot be empty")
    return checked


def choice(value: Any, what: str, *classes: type) -> Any:
    """None, the name of a built-in metric, scheme or extractor, or an instance of one of these classes."""
    return value if value is None or isinstance(value, classes) else _text(value, MAX_NAME_BYTES, what)


def flag(value: Any, what: str) -> bool:
    if (value := frames.plain(value, what)) is not None and not isinstance(value, int):
        raise InvalidInput(f"{what} must be True or False, not a {type(value).__name__}")
    return bool(value)


def whole_number(value: Any, what: str) -> int:
    if isinstance(value := frames.plain(value, what), bool) or not isinstance(value, int) or value < 0:
        raise InvalidInput(f"{what} must be a whole number, 0 or more")
    return value


def query_spec(k: Any, radius: Any, where: Where | None) -> QuerySpec:
    k, radius = frames.plain(k, "k"), frames.plain(radius, "radius")
    if radius is not None and (
        not isinstance(radius, Real) or isinstance(radius, np.timedelta64) or radius != radius
    ):
        raise InvalidInput("radius must be a number")
    if isinstance(radius, int) and abs(radius) > sys.float_info.max:
        raise InvalidInput("radius is too large for a float; leave it out, or pass math.inf")
    if k is not None and (isinstance(k, bool) or not isinstance(k, int) or not 1 <= k <= MAX_K):
        raise InvalidInput(f"k must be a whole number from 1 to {MAX_K:,}")
    limit = int(k) if k is not None else DEFAULT_K if radius is None else None
    return QuerySpec(limit, math.inf if radius is None else float(radius), parse_filter(where))


def _text(value: Any, max_bytes: int, *what: object) -> str:
    if not isinstance(value, str):
        value = frames.plain(value, " ".join(map(str, what)))
    if not isinstance(value, str):
        problem = f"must be a string, not {type(value).__name__}; convert it to one"
    else:
        try:
            if len(value.encode()) <= max_bytes:
                return str.__str__(value)
            problem = f"is longer than {max_bytes} bytes"
        except UnicodeEncodeError:
            problem = "is not valid Unicode"
    raise InvalidInput(" ".join(map(str, (*what, problem))))
