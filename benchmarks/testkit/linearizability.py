"""A sequential model of a collection, and Wing and Gong's search for an order that explains a history.

An object is a function of a number that no other has, and a payload of its record's number when it was given.
A record whose id came from the counter is named after its number, since a killed call never learns its ids.
"""

import math
import random
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

UNKNOWN = "unknown"  # the outcome of a call that was killed
NOT_FOUND = "not found"


class Row(NamedTuple):
    """A record of the model. In an upsert, None keeps what is stored."""

    number: int
    metadata: frozenset | None = frozenset()  # of pairs
    payload: bytes | None = None


@dataclass
class Call:
    kind: str
    arguments: tuple
    start: float
    end: float = math.inf
    outcome: Any = UNKNOWN


@cache
def point(number):
    draw = random.Random(number)
    return [draw.randrange(10_000) for _ in range(3)] + [number]


def squared_distance(one, other):
    return sum((a - b) ** 2 for a, b in zip(point(one), point(other), strict=True))


def chosen(records, ids, group):
    return {
        id: row
        for id, row in records.items()
        if (ids is None or id in ids) and (group is None or ("group", group) in row.metadata)
    }


def without(records, ids):
    return {id: row for id, row in records.items() if id not in ids}


def upsert(records, rows, replaced_group):
    after = without(records, () if replaced_group is None else chosen(records, None, replaced_group))
    for id, (number, metadata, payload) in rows.items():
        old = records.get(id, Row(number))
        after[id] = Row(number, old.metadata if metadata is None else metadata, payload or old.payload)
    return after, None


def update(records, ids, group, patch):
    found = chosen(records, ids, group)
    if ids is not None and len(found) < len(ids):
        return records, NOT_FOUND
    patched = {
        id: row._replace(metadata=frozenset((dict(row.metadata) | patch).items()))
        for id, row in found.items()
    }
    return records | patched, len(found)


def delete(records, ids, group):
    found = chosen(records, ids, group)
    return without(records, found), len(found)


def get(records, ids, group):
    found = chosen(records, ids, group).items()
    return records, {id: (row.number, row.metadata, row.payload and len(row.payload)) for id, row in found}


def get_payloads(records, ids):
    return records, {id: row.payload for id, row in chosen(records, ids, None).items() if row.payload}


def count(records, group):
    return records, len(chosen(records, None, group))


def query(records, number, k, group):
    numbers = [row.number for row in chosen(records, None, group).values()]
    return records, sorted(numbers, key=lambda other: squared_distance(number, other))[:k]


def nothing(records):
    return records, None


# Each gives the records after a call, and its outcome.
MODEL = {each.__name__: each for each in (upsert, update, delete, get, get_payloads, count, query)}
MODEL |= dict.fromkeys(["compact", "rotate"], nothing)
WRITES = {"upsert", "update", "delete"}


def unexplained(calls):
    """None if the history is linearizable. Otherwise the calls at which the longest order got stuck.

    A killed write may take effect at any time between its start and its end, or never.
    """
    calls = [call for call in calls if call.outcome != UNKNOWN or call.kind in WRITES]
    stack, seen, stuck = [(frozenset(range(len(calls))), {})], set(), (math.inf, [])
    while stack:
        left, records = stack.pop()
        if (first_end := min((calls[n].end for n in left), default=math.inf)) == math.inf:
            return None
        ready = sorted((n for n in left if calls[n].start <= first_end), key=lambda n: -calls[n].end)
        if len(left) < stuck[0]:
            stuck = len(left), [calls[n] for n in ready]
        steps = []
        for n in ready:
            after, outcome = MODEL[calls[n].kind](records, *calls[n].arguments)
            if calls[n].outcome in (outcome, UNKNOWN):
                if calls[n].kind not in WRITES:  # a read that fits here loses nothing by coming first
                    steps = [(left - {n}, after)]
                    break
                steps.append((left - {n}, after))
            if calls[n].outcome == UNKNOWN and calls[n].end == first_end:
                steps.append((left - {n}, records))
        for rest, after in steps:
            if (key := (rest, hash(frozenset(after.items())))) not in seen:
                seen.add(key)
                stack.append((rest, after))
    return stuck[1]
