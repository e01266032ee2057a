"""Keeps a metadata key to one type across the files that `add` reads, since a filter matches only one.

A file's own cells decide whether `zip` is a number or text, so two files of one table may disagree.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from veilsearch.client.errors import InvalidInput

if TYPE_CHECKING:
    from veilsearch.client import Collection, Info
    from veilsearch.client.files import Dataset

LEAST_SAMPLED, MOST_SAMPLED = 1_000, 10_000  # records; past the least, only until every key has been seen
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

    found: defaultdict[str, set[str]] = defaultdict(set)
    for metadata in data.metadata or ():
        _note_types(metadata, found)
    types = {key: kinds.pop() for key, kinds in found.items() if len(kinds) == 1}
    if (
        not types
        or not info.count
        or (info.scheme == "oblivious" and not _may_differ(collection, info, types))
    ):
        return
    replaced, as_text = set(data.ids or ()), []
    stored: defaultdict[str, set[str]] = defaultdict(set)
    for count, record in enumerate(islice(collection.export(), MOST_SAMPLED), 1):
        if record.id not in replaced:
            _note_types(record.metadata, stored)
        if count >= LEAST_SAMPLED and stored.keys() >= types.keys():
            break
    for key, kind in types.items():
        if not (others := stored[key] - {kind}):
            continue
        if kind == "text" and name_key(key) in map(name_key, text_columns):
            as_text.append(key)
        elif kind not in stored[key]:
            also = "" if others == {"text"} else ", which turns the stored values into text too"
            raise InvalidInput(
                f"{key!r} holds {kind} in this file and {min(others)} in {info.name}, so a filter would find"
                f" only one part. Correct the file, or pass --text-columns {key}{also}"
            )
    if as_text:
        _store_as_text(collection, as_text)


def _note_types(metadata: dict[str, Any], types: defaultdict[str, set[str]]) -> None:
    for key, value in metadata.items():
        if kind := TYPES.get(type(value)):
            types[key].add(kind)


def _may_differ(collection: "Collection", info: "Info", types: dict[str, str]) -> bool:
    """An oblivious server would know a scan for what it is, while a count looks like any operation."""
    others = [{key: test} for key in types for kind, test in CONDITIONS.items() if kind != types[key]]
    return bool(info.options.get("filters") and collection.count({"$or": others}))


def _store_as_text(collection: "Collection", keys: list[str]) -> None:
    patches = {}
    for record in collection.export():
        values = {key: record.metadata.get(key) for key in keys}
        if patch := {
            key: json.dumps(value) for key, value in values.items() if isinstance(value, int | float)
        }:
            patches[record.id] = patch
    collection.update(list(patches), list(patches.values()))
