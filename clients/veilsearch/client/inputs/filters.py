"""`where` filters, parsed to a tree that is matched against a record's metadata, on the client alone.

Nodes are immutable and hashable. Equal trees match the same records, so a tree can be a cache's key.
A negative operator is `Not` around its positive one, so it holds where the key is missing, and of a list
only if no item meets the positive one.
"""

import operator
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs import json_values

Where = Mapping[str, Any]

ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
NEGATIONS = {"$ne": "$eq", "$nin": "$in", "$not_contains": "$contains"}
OPERATORS = "$eq $ne $gt $gte $lt $lte $in $nin $contains $not_contains $exists $not"
VERDICTS_KEPT = 4096


class Filter(ABC):
    @abstractmethod
    def matches(self, metadata: dict[str, Any]) -> bool:
        """Whether a record with this metadata passes."""

    def matcher(self) -> Callable[[bytes], bool]:
        """`matches` for one scan of encoded metadata. It remembers verdicts, since records often repeat."""
        return lru_cache(VERDICTS_KEPT)(lambda encoded: self.matches(json_values.decode(encoded)))


@dataclass(frozen=True)
class And(Filter):
    parts: frozenset[Filter]

    def matches(self, metadata: dict[str, Any]) -> bool:
        return all(part.matches(metadata) for part in self.parts)


@dataclass(frozen=True)
class Or(Filter):
    parts: frozenset[Filter]

    def matches(self, metadata: dict[str, Any]) -> bool:
        return any(part.matches(metadata) for part in self.parts)


@dataclass(frozen=True)
class Not(Filter):
    part: Filter

    def matches(self, metadata: dict[str, Any]) -> bool:
        return not self.part.matches(metadata)


@dataclass(frozen=True)
class Condition(Filter):
    """A test of the value under a key. A dotted key is a path, unless the record has that very key."""

    key: str

    @abstractmethod
    def holds(self, value: Any) -> bool:
        """Whether one value that the key leads to passes."""

    @cached_property
    def spellings(self) -> tuple[str, ...]:
        """The keys that stand for this one. A record is judged by the first of them that it has."""
        return tuple(dict.fromkeys([self.key, _composed(self.key)]))

    def matches(self, metadata: dict[str, Any]) -> bool:
        for key in self.spellings:
            if key in metadata:
                return self.holds(metadata[key])
        return "." in self.key and any(map(self.holds, _at_path(metadata, self.key)))


@dataclass(frozen=True)
class Exists(Condition):
    def holds(self, value: Any) -> bool:
        return True


@dataclass(frozen=True)
class In(Condition):
    """The value, or an item of it, is one of these."""

    identities: frozenset[Hashable]

    def holds(self, value: Any) -> bool:
        if type(value) is list and not self.identities.isdisjoint(map(identity_of, value)):
            return True
        return identity_of(value) in self.identities


@dataclass(frozen=True)
class Range(Condition):
    """The value, or one item of it, is within every bound. Numbers and strings never compare."""

    bounds: tuple[tuple[str, int | float | str], ...]  # each a key of ORDERINGS, and its operand

    @cached_property
    def _tests(self) -> list[tuple[Callable[[Any, Any], bool], Any, frozenset[Hashable]]]:
        return [(ORDERINGS[name], bound, alike(bound)) for name, bound in self.bounds]

    def holds(self, value: Any) -> bool:
        kind = type(value)
        if kind not in (int, float, str):
            return kind is list and any(self.holds(item) for item in value if type(item) is not list)
        for compare, bound, equal in self._tests:
            if (kind is str) != (type(bound) is str) or not compare(
                bound if value in equal else value, bound
            ):
                return False
        return True


@dataclass(frozen=True)
class Contains(Condition):
    """The value is a list with this item, or a string with this part."""

    identity: Hashable

    @cached_property
    def items(self) -> frozenset[Hashable]:
        return alike(self.identity)

    def holds(self, value: Any) -> bool:
        if type(value) is list:
            return not self.items.isdisjoint(map(identity_of, value))
        part = self.identity
        return type(value) is str and type(part) is str and (part in value or _composed(part) in value)


def parse_filter(where: Where | None) -> Filter | None:
    """The tree of a user's filter, or InvalidInput. None stands for a filter that everything passes."""
    if where is None:
        return None
    clauses = json_values.decode(json_values.encode(where, "the filter", sets_under=("$in", "$nin")))
    return _filter(clauses) if clauses else None


def _filter(clauses: object) -> Filter:
    if not isinstance(clauses, dict) or not clauses:
        raise InvalidInput("each part of $and, $or or $not must be a filter that is not empty")
    return _joined(And, (_clause(key, operand) for key, operand in clauses.items()))


def _clause(key: str, operand: Any) -> Filter:
    if key in ("$and", "$or"):
        if not isinstance(operand, list) or not operand:
            raise InvalidInput(f"{key} takes a list of one or more filters")
        return _joined(And if key == "$and" else Or, map(_filter, operand))
    if key == "$not":
        return Not(_filter(operand))
    if key.startswith("$"):
        raise InvalidInput(
            f"{key!r} cannot start a filter; use $and, $or, $not or {{key: {{operator: value}}}}"
        )
    return _conditions(key, operand)


def _conditions(key: str, given: Any) -> Filter:
    operands = given if isinstance(given, dict) else {"$eq": given}
    if not operands:
        raise InvalidInput(f"a condition in the filter is empty; use one of {OPERATORS}")
    parts = [_condition(key, name, operand) for name, operand in operands.items() if name not in ORDERINGS]
    if bounds := tuple((name, _bound(name, operands[name])) for name in ORDERINGS if name in operands):
        parts.append(Range(key, bounds))
    return _joined(And, parts)


def _condition(key: str, name: str, operand: Any) -> Filter:
    node: Filter
    match NEGATIONS.get(name, name):
        case "$eq":
            node = In(key, alike(identity_of(operand)))
        case "$in":
            if not isinstance(operand, list):
                raise InvalidInput(f"{name} takes a list, a set, an array or a Series")
            node = In(key, frozenset().union(*map(alike, map(identity_of, operand))))
        case "$contains":
            node = Contains(key, identity_of(operand))
        case "$exists":
            if not isinstance(operand, bool):
                raise InvalidInput("$exists takes true or false")
            node = Exists(key) if operand else Not(Exists(key))
        case "$not":
            node = Not(_conditions(key, operand))
        case _:
            raise InvalidInput(
                f"the filter has an unknown operator; the operators are {OPERATORS},"
                ' and a nested value is named by its path, as in {"source.site": "wiki"}'
            )
    return Not(node) if name in NEGATIONS else node


def _bound(name: str, operand: Any) -> int | float | str:
    if isinstance(operand, str):
        return min(json_values.spellings(operand))  # a bare day sorts before every time on that day
    if isinstance(operand, bool) or not isinstance(operand, int | float):
        raise InvalidInput(f"{name} takes a number, a string or a date")
    return operand


def _joined(kind: type[And | Or], parts: Iterable[Filter]) -> Filter:
    distinct = frozenset(parts)
    return kind(distinct) if len(distinct) > 1 else next(iter(distinct))


def identity_of(value: Any) -> Hashable:
    """A hashable stand-in for a JSON value, under which 1 equals 1.0 but not True."""
    kind = type(value)
    if kind is list:
        return list, tuple(map(identity_of, value))
    if kind is dict:
        return dict, frozenset((key, identity_of(item)) for key, item in value.items())
    return (bool, value) if kind is bool else value


def alike(identity: Hashable) -> frozenset[Hashable]:
    """The identities of the stored values that count as equal to this one."""
    if isinstance(identity, str):
        return frozenset([*json_values.spellings(identity), _composed(identity)])
    return frozenset([identity])


def _composed(text: str) -> str:
    """With accents joined to their letters, which is how text from a CSV file or a sheet is stored."""
    return unicodedata.normalize("NFC", text)


def _at_path(value: Any, path: str) -> Iterator[Any]:
    """The values that a path leads to. It goes through every item of a list."""
    if type(value) is list:
        for item in value:
            yield from _at_path(item, path)
    elif type(value) is dict:
        if path in value:
            yield value[path]
            return
        for key, item in value.items():
            if type(item) in (dict, list) and path.startswith(key + "."):
                yield from _at_path(item, path[len(key) + 1 :])
