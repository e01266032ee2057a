"""Under churn and folds, the metadata index gives the answers of `Filter.matches` on every record."""

import random
from datetime import UTC, date, datetime

import pytest

from veilsearch.client import Client
from veilsearch.client.engines.paged import paging
from veilsearch.client.inputs import json_values
from veilsearch.client.inputs.filters import parse_filter
from veilsearch.client.store import metadata_editor, metadata_index

COMPOSED, DECOMPOSED = "caf\u00e9", "cafe\u0301"
KEYS = ["a", "b", "a.b", "a.b.c", "b.a", "", "k" * 200, COMPOSED, DECOMPOSED]
NUMBERS = [0, -0.0, 1, 1.0, -1, 2.5, 3, 2**53 + 1, float(2**53), 1e300]
TEXTS = ["", "a", "ab", "b", "1", "?", COMPOSED, DECOMPOSED, "\U0001f600", "ab" * 200, "2024-03-01T00:00:00"]
DAYS = [date(2024, 3, 1), date(2024, 3, 2), datetime(2024, 3, 1), datetime(2024, 3, 1, 9, tzinfo=UTC)]


def draw_value(draw, depth=0):
    kind = draw.choice(["ordered"] * 4 + ["other"] + ["list", "dict"] * (depth < 2))
    if kind == "list":
        return [draw_value(draw, depth + 1) for _ in range(draw.randrange(4))]
    if kind == "dict":
        return {key: draw_value(draw, depth + 1) for key in draw.sample(["a", "b", "c", "b.c"], 2)}
    return draw.choice(NUMBERS + TEXTS + DAYS if kind == "ordered" else [True, False, None])


def draw_metadata(draw, keys):
    return {key: draw_value(draw) for key in draw.sample(keys, draw.randrange(len(keys) // 2 + 1))}


def draw_filter(draw, keys, depth=0):
    kind = draw.choice(["key"] * 4 + ["$and", "$or", "$not"] * (depth < 2))
    if kind == "$not":
        return {kind: draw_filter(draw, keys, depth + 1)}
    if kind != "key":
        return {kind: [draw_filter(draw, keys, depth + 1) for _ in range(2)]}
    return {draw.choice([*keys, "never given"]): draw_condition(draw)}


def draw_condition(draw):
    kind = draw.choice(
        [
            "$eq",
            "$ne",
            "$in",
            "$nin",
            "$contains",
            "$not_contains",
            "$exists",
            "$not",
            "range",
            "range",
            "range",
        ]
    )
    if kind == "range":
        bounds = draw.sample(["$gt", "$gte", "$lt", "$lte"], draw.choice([1, 1, 2]))
        return {name: draw.choice(NUMBERS + TEXTS + DAYS) for name in bounds}
    if kind in ("$in", "$nin"):
        return {kind: [draw_value(draw, 1) for _ in range(draw.choice([0, 1, 3, 30]))]}
    if kind == "$not":
        return {kind: draw_condition(draw)}
    return {kind: draw.random() < 0.5 if kind == "$exists" else draw_value(draw, 1)}


def stored_form(metadata):
    return json_values.decode(json_values.encode(metadata, "the metadata"))


class Churn:
    """A collection beside a dict. A record's object is one number, which no other has."""

    def __init__(self, collection, draw, keys):
        self.collection, self.draw, self.keys, self.records, self.made = collection, draw, keys, {}, 0

    def upsert(self, ids):
        metadata = [draw_metadata(self.draw, self.keys) for _ in ids]
        objects, self.made = [[self.made + n, 0] for n in range(len(ids))], self.made + len(ids)
        self.collection.upsert(ids, objects, metadata)
        for id, (number, _), its in zip(ids, objects, metadata, strict=True):
            self.records[id] = number, stored_form(its)

    def change(self):
        some = self.draw.sample(sorted(self.records), 24)
        self.upsert([*some[:8], *(f"r{self.made + n}" for n in range(self.draw.choice([1, 25])))])
        assert self.collection.delete(some[8:16]) == 8
        for id in some[8:16]:
            del self.records[id]
        patches = [draw_metadata(self.draw, self.keys) for _ in some[16:]]
        self.collection.update(some[16:], patches)
        for id, patch in zip(some[16:], map(stored_form, patches), strict=True):
            number, old = self.records[id]
            kept = {key: value for key, value in (old | patch).items() if patch.get(key, 0) is not None}
            self.records[id] = number, kept

    def check(self, where):
        collection, parsed = self.collection, parse_filter(where)
        passing = {id: number for id, (number, its) in self.records.items() if parsed.matches(its)}
        assert collection.count(where) == len(passing), where
        assert list(collection.get(where=where)) == sorted(passing), where
        page = collection.get(where=where, limit=7, after="r2")
        assert list(page) == sorted(id for id in passing if id > "r2")[:7], where
        hits = collection.query([-1, 0], k=5, where=where)
        assert [hit.id for hit in hits] == sorted(passing, key=passing.get)[:5], where


@pytest.mark.parametrize(
    ("scheme", "keys"),
    [
        ("sketch", [key for key in KEYS if len(key) < 100]),
        ("ehi", KEYS + [f"key {n}" for n in range(70)]),
        ("mpt", KEYS),
    ],
    ids=["every key indexed", "too many keys", "a key too long"],
)
def test_filters_agree_with_a_scan(key, tmp_path, monkeypatch, request, scheme, keys):
    for module in (metadata_index, metadata_editor):
        monkeypatch.setattr(module, "GROUP_ROWS", 64)
    monkeypatch.setattr(paging, "FEW_RECORDS", 16)
    draw = random.Random(request.config.getoption("seed"))
    with Client(tmp_path / "vault", key) as client:
        churn = Churn(client.create_collection("c", "l2", scheme), draw, keys[:3])
        churn.upsert([f"r{n}" for n in range(250)])
        churn.keys = keys  # so that folds meet new ones
        for turn in range(6):
            churn.change()
            if turn % 3:
                churn.collection.compact() if turn == 4 else churn.collection._engine.fold()
            for _ in range(25):
                churn.check(draw_filter(draw, keys))
            assert churn.collection.verify().records == len(churn.records)


def test_a_key_is_found_however_its_accents_are_typed(key, tmp_path):
    with Client(tmp_path / "vault", key) as client:
        collection = client.create_collection("c", "l1")
        metadata = [{COMPOSED: 1}, {DECOMPOSED: 1}, {COMPOSED: 1, DECOMPOSED: 2}]
        collection.upsert(None, [[0], [1], [2]], metadata)
        assert [collection.count({DECOMPOSED: n}) for n in (1, 2)] == [2, 1]


def test_a_column_with_more_values_than_a_byte_can_number(key, tmp_path):
    with Client(tmp_path / "vault", key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(None, [[n] for n in range(4200)], [{"n": n, "few": n % 255} for n in range(4200)])
        collection.delete(where={"n": {"$gte": 2020, "$lt": 2040}})
        for _ in ("logged", "folded"):
            assert collection.count({"n": {"$gt": 2000}}) == 2179
            assert collection.count({"few": 254}) == 15
            collection._engine.fold()
