"""Checks what a program passes in. Messages name types and places, and never quote a basket."""

from collections.abc import Collection, Iterable
from itertools import chain
from numbers import Integral, Real
from typing import Any

from veilsearch.client.errors import InvalidInput


def as_baskets(given: Any) -> list[Collection[str]]:
    """A list, since a pandas Series would look rows up by label."""
    baskets = _as_list(given, "the baskets")
    for kind in set(map(type, baskets)):
        if issubclass(kind, str | bytes) or not issubclass(kind, Collection):
            raise InvalidInput(
                f"a basket must be a list of items, not {kind.__name__}; read a table with read_transactions"
            )
    _require_text(chain.from_iterable(baskets), "a basket's items")
    return baskets


def as_names(given: Any, what: str) -> list[str]:
    names = _as_list(given, what)
    _require_text(names, what)
    return list(map(str, names))


def as_whole_number(given: Any, what: str) -> int:
    if not isinstance(given, Integral):
        raise InvalidInput(f"{what} must be a whole number, not {type(given).__name__}")
    return int(given)


def as_bound(given: Any, p: int) -> float:
    if not isinstance(given, Real) or not 1 / p <= float(given) <= 1:
        raise InvalidInput(f"--max-guess must be a rate from 1/p = {1 / p:.3f}, which is a blind guess, to 1")
    return float(given)


def _as_list(given: Any, what: str) -> list[Any]:
    try:
        if not isinstance(given, str | bytes):
            return list(given)
    except TypeError:
        pass
    raise InvalidInput(f"give {what} as a list, not as {type(given).__name__}")


def _require_text(values: Iterable[Any], what: str) -> None:
    for kind in set(map(type, values)):
        if not issubclass(kind, str):
            raise InvalidInput(f"{what} must be strings, not {kind.__name__}; convert them with str")
