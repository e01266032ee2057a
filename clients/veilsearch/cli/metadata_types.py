"""Keeps a metadata key to one type across the files that `add` reads, since a filter matches only one.

A file's own cells decide whether `zip` is a number or text, so two files of one table may disagree.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from veilsearch.client.errors import InvalidInput

if TYPE_CHECKING:
    from veilsearch.client import Collection, Info, Record
    from veilsearch.client.files import Dataset

FIRST_PAGE, LARGEST_PAGE = 16, 16_384  # records
TYPES = {str: "text", int: "numbers", float: "numbers", bool: "true and false"}
CONDITIONS: dict[str, dict[str, Any]] = {
    "text": {"$gte": ""},
    "numbers": {"$gte": -sys.float_info.max},
    "true and false": {"$in": [True, False]},
}


def keep_one_type(
    collection: "Collection", info: "Info", data: "Dataset", text_columns: Sequence[str]
) -> None:
    """Refuse a key whose stored values have another type, or make them text if `text_columns` names it."""
    from veilsearch.client.files.cells import name_key

    types = _filterable_types(data)
    is_oblivious = info.scheme == "oblivious"
    if not types or not info.count or (is_oblivious and not info.options.get("filters")):
        return
    # A count reads only the index of these keys, and an oblivious server cannot tell it from a query.
    others = [(key, kind) for key in types for kind in CONDITIONS if kind != types[key]]
    if not collection.count(_any_of(others)):
        return
    replaced, as_text = set(data.ids or ()), []

    def is_stored(key: str, kind: str) -> bool:
        records = _holding(collection, key, kind, None if is_oblivious else FIRST_PAGE)
        return any(record.id not in replaced for record in records)

    for key, kind in types.items():
        if not (stored := {other for other in CONDITIONS if other != kind and is_stored(key, other)}):
            continue
        if kind == "text" and name_key(key) in map(name_key, text_columns):
            as_text.append(key)
        elif not is_stored(key, kind):
            also = "" if stored == {"text"} else ", which turns the stored values into text too"
            raise InvalidInput(
                f"{key!r} holds {kind} in this file and {min(stored)} in {info.name}, so a filter would find"
                f" only one part. Correct the file, or pass --text-columns {key}{also}"
            )
    if as_text:
        _store_as_text(collection, as_text, None if is_oblivious else LARGEST_PAGE)


def _filterable_types(data: "Dataset") -> dict[str, str]:
    """The type of each key that has only one in the file. No filter can name a key that starts with $."""
    found: defaultdict[str, set[str]] = defaultdict(set)
    for metadata in data.metadata or ():
        for key, value in metadata.items():
            if kind := TYPES.get(type(value)):
                found[key].add(kind)
    return {key: kinds.pop() for key, kinds in found.items() if len(kinds) == 1 and not key.startswith("$")}


def _any_of(pairs: list[tuple[str, str]]) -> dict[str, Any]:
    return {"$or": [{key: CONDITIONS[kind]} for key, kind in pairs]}


def _holding(collection: "Collection", key: str, kind: str, limit: int | None) -> Iterator["Record"]:
    """A filter also finds the items of a list, which are not the key's own value."""
    records = _paged(collection, _any_of([(key, kind)]), limit)
    return (record for record in records if TYPES.get(type(record.metadata.get(key))) == kind)


def _paged(collection: "Collection", where: dict[str, Any], limit: int | None) -> Iterator["Record"]:
    """Pages grow from `limit`. Without it there is one, for oblivious, where a page reads all matches."""
    after = None
    while page := collection.get(where=where, limit=limit, after=after):
        yield from page.values()
        if limit is None or len(page) < limit:
            return
        after, limit = max(page), min(4 * limit, LARGEST_PAGE)


def _store_as_text(collection: "Collection", keys: list[str], limit: int | None) -> None:
    where = _any_of([(key, kind) for key in keys for kind in CONDITIONS if kind != "text"])
    patches = {}
    for record in _paged(collection, where, limit):
        values = {key: record.metadata.get(key) for key in keys}
        if patch := {
            key: json.dumps(value) for key, value in values.items() if isinstance(value, int | float)
        }:
            patches[record.id] = patch
    collection.update(list(patches), list(patches.values()))
