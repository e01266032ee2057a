"""A column page of the metadata index: one key's values in one group of rows, and a condition's verdicts.

The distinct values are kept once, sorted, and each row has a code for its own. So a condition is tested on
the values, mostly by bisection, and never row by row.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.inputs.filters import Condition, Contains, Exists, In, Range, alike, identity_of

Verdicts = NDArray[np.int8]  # so "and" is the least of them, "or" the greatest, and "not" YES less one
NO, MAYBE, YES = 0, 1, 2

ABSENT, LONG = b"", b"?"  # cells that are no JSON: the row lacks the key, or its value is not indexed
FIRST_CODE = 2  # after theirs
LONGEST_VALUE_BYTES = 256


class _Page(msgspec.Struct, array_like=True):
    values: bytes  # a JSON array: the numbers in order, the strings in order, and then all others
    numbers: int
    strings: int
    codes: bytes  # a byte for each row, or two if the values need them


def encode(cells: Sequence[bytes]) -> bytes:
    """`cells` has each row's value as JSON, or ABSENT, or LONG."""
    distinct = [cell for cell in dict.fromkeys(cells) if cell not in (ABSENT, LONG)]
    kinds: dict[type, list[tuple[Any, bytes]]] = {float: [], str: [], object: []}
    for value, cell in zip(msgspec.json.decode(_array(distinct)), distinct, strict=True):
        kind = float if type(value) in (int, float) else str if type(value) is str else object
        kinds[kind].append((value, cell))
    ordered = [cell for _, cell in (*sorted(kinds[float]), *sorted(kinds[str]), *kinds[object])]
    code_of = {cell: code for code, cell in enumerate([ABSENT, LONG, *ordered])}
    codes = np.fromiter(map(code_of.__getitem__, cells), _code_type(len(ordered)), len(cells))
    return msgspec.msgpack.encode(_Page(_array(ordered), len(kinds[float]), len(kinds[str]), codes.tobytes()))


def cells_of(plaintext: bytes) -> list[bytes]:
    page = msgspec.msgpack.decode(plaintext, type=_Page)
    values = [bytes(raw) for raw in msgspec.json.decode(page.values, type=list[msgspec.Raw])]
    return list(
        map([ABSENT, LONG, *values].__getitem__, np.frombuffer(page.codes, _code_type(len(values))).tolist())
    )


class Column:
    def __init__(self, plaintext: bytes) -> None:
        page = msgspec.msgpack.decode(plaintext, type=_Page)
        self._values: list[Any] = msgspec.json.decode(page.values)
        self._numbers, self._strings = (0, page.numbers), (page.numbers, page.numbers + page.strings)
        self._others = range(page.numbers + page.strings, len(self._values))
        self.codes = np.frombuffer(page.codes, _code_type(len(self._values)))
        self.nbytes = 2 * len(plaintext) + 60 * len(self._values) + 400 * len(self._others)

    def verdicts(self, condition: Condition, key: str) -> Verdicts:
        """For each code. `key` is the column's own: the condition's, or the start of its path."""
        by_code = np.zeros(FIRST_CODE + len(self._values), np.int8)
        by_code[1], by_value = MAYBE, by_code[FIRST_CODE:]
        tested: Sequence[int] = self._others
        if key not in condition.spellings:
            by_value[[n for n in tested if condition.matches({key: self._values[n]})]] = YES
            return by_code
        match condition:
            case Exists():
                by_code[1:], tested = YES, ()
            case In() if len(condition.identities) < len(self._values):
                tested = [n for identity in condition.identities for n in self._having(identity)]
            case Range():
                by_value[self._within(condition)] = YES
                spelt_otherwise = (each for _, bound in condition.bounds for each in alike(bound))
                tested = [*tested, *(n for identity in spelt_otherwise for n in self._having(identity))]
            case Contains() if type(condition.identity) is str:
                listing = (n for item in condition.items for n in self._by_identity.get(item, ()))
                tested = [*range(*self._strings), *listing]
            case _:
                tested = range(len(self._values))
        if tested:
            by_value[tested] = [YES * condition.holds(self._values[n]) for n in tested]
        return by_code

    def _having(self, identity: Hashable) -> list[int]:
        """The values that equal this one, or have it as an item."""
        found = self._by_identity.get(identity, []) if self._others else []
        if type(identity) in (int, float, str):
            low, high = self._strings if type(identity) is str else self._numbers
            wanted: Any = identity
            low = bisect_left(self._values, wanted, low, high)
            found = [*found, *range(low, bisect_right(self._values, wanted, low, high))]
        return found

    def _within(self, condition: Range) -> slice:
        """The numbers or the strings that meet all its bounds."""
        if len(kinds := {type(bound) is str for _, bound in condition.bounds}) > 1:
            return slice(0)
        low, high = self._strings if kinds.pop() else self._numbers
        for name, bound in condition.bounds:
            at = (bisect_left if name in ("$gte", "$lt") else bisect_right)(self._values, bound, low, high)
            low, high = (at, high) if name in ("$gt", "$gte") else (low, at)
        return slice(low, high)

    @cached_property
    def _by_identity(self) -> dict[Hashable, list[int]]:
        """The values that cannot be sorted, by their own identities and by those of their items."""
        found = defaultdict(list)
        for n in self._others:
            value = self._values[n]
            for item in (value, *value) if type(value) is list else (value,):
                found[identity_of(item)].append(n)
        return dict(found)


def _array(cells: Sequence[bytes]) -> bytes:
    return b"[" + b",".join(cells) + b"]"


def _code_type(values: int) -> np.dtype[Any]:
    return np.dtype("u1" if FIRST_CODE + values <= 256 else "<u2")
