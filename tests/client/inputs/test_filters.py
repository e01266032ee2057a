import random
from datetime import UTC, date, datetime, time, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from testkit.registry import ALL_VECTOR_SCHEMES
from veilsearch.client import InvalidInput
from veilsearch.client.inputs import json_values
from veilsearch.client.inputs.filters import parse_filter

RECORDS = {
    "a": {"n": 1, "site": "north", "tags": ["x", 1], "day": "2026-03-01"},
    "b": {"n": 2.5, "site": "south", "tags": [], "on": True},
    "c": {"n": "3", "on": 1, "site": None},
    "d": {},
}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"n": 1.0}, "a"),
        ({"on": True}, "b"),
        ({"on": {"$eq": 1}}, "c"),
        ({"site": None}, "c"),
        ({"site": {"$ne": "north"}}, "bcd"),
        ({"n": {"$gt": 1}}, "b"),
        ({"n": {"$gte": 1, "$lt": 2.5}}, "a"),
        ({"n": {"$lte": 9}}, "ab"),
        ({"on": {"$gt": 0}}, "c"),
        ({"day": {"$gte": "2026"}}, "a"),
        ({"n": {"$in": [1, "3"]}}, "ac"),
        ({"n": {"$nin": [1, "3"]}}, "bd"),
        ({"tags": {"$contains": "x"}}, "a"),
        ({"tags": {"$contains": True}}, ""),
        ({"tags": []}, "b"),
        ({"site": {"$contains": "th"}}, "ab"),
        ({"n": 1, "site": "south"}, ""),
        ({"site": {"$not_contains": "no"}}, "bcd"),
        ({"tags": {"$not_contains": "x"}}, "bcd"),
        ({"site": {"$exists": True}}, "abc"),
        ({"site": {"$exists": False}}, "d"),
        ({"n": {"$not": {"$gt": 1}}}, "acd"),
        ({"$not": {"n": 1, "site": "north"}}, "bcd"),
        ({"$or": [{"n": 1}, {"$and": [{"on": True}, {"n": 2.5}]}]}, "ab"),
    ],
    ids=str,
)
def test_operators(where, expected):
    passes = parse_filter(where)
    assert "".join(id for id, metadata in RECORDS.items() if passes.matches(metadata)) == expected


@pytest.mark.parametrize(
    "where",
    [
        "n=1",
        {"n": {}},
        {"n": {"$like": 1}},
        {"$gt": 1},
        {"$or": []},
        {"$or": [{}]},
        {"n": {"$in": 1}},
        {"n": {"$gt": []}},
        {"n": {"$gt": True}},
        {"n": {"$exists": 1}},
        {"n": {"$not": {}}},
        {"n": {"$eq": {1}}},
        {"$not": {}},
        {"$not": [{"n": 1}]},
        {"src": {"site": "wiki"}},
    ],
    ids=str,
)
def test_a_malformed_filter_is_refused(where):
    with pytest.raises(InvalidInput):
        parse_filter(where)


@pytest.mark.parametrize(
    ("metadata", "where", "expected"),
    [
        ({"src": {"site": "wiki"}}, {"src.site": "wiki"}, True),
        ({"src": {"site": "wiki"}}, {"src.site": {"$ne": "wiki"}}, False),
        ({"src": "wiki"}, {"src.site": {"$exists": True}}, False),
        ({"src.site": "blog", "src": {"site": "wiki"}}, {"src.site": "wiki"}, False),
        ({"a.b": {"c": {"d.e": 1}}}, {"a.b.c.d.e": 1}, True),
        ({"by": [{"name": "x"}, {"name": "y"}]}, {"by.name": "y"}, True),
        ({"by": [{"name": "x"}, {"name": "y"}]}, {"by.name": {"$nin": ["y"]}}, False),
        ({"matters": ["acme", "beta"]}, {"matters": "acme"}, True),
        ({"matters": ["acme", "beta"]}, {"matters": {"$in": ["acme"]}}, True),
        ({"matters": ["acme", "beta"]}, {"matters": {"$nin": ["acme"]}}, False),
        ({"matters": ["acme", "beta"]}, {"matters": {"$ne": "acme"}}, False),
        ({"matters": ["acme", "beta"]}, {"matters": ["acme", "beta"]}, True),
        ({"matters": ["acme", "beta"]}, {"matters": ["beta", "acme"]}, False),
        ({"matters": []}, {"matters": {"$ne": "acme"}}, True),
        ({"n": [True]}, {"n": 1}, False),
        ({"n": [10, 45]}, {"n": {"$gte": 40, "$lt": 50}}, True),
        ({"n": [10, 90]}, {"n": {"$gte": 40, "$lt": 50}}, False),
        ({"n": [10, 90]}, {"$and": [{"n": {"$gte": 40}}, {"n": {"$lt": 50}}]}, True),
        ({"days": ["2026-03-01T00:00:00"]}, {"days": {"$contains": date(2026, 3, 1)}}, True),
        ({"at": "2026-03-01 12:00"}, {"at": {"$gt": "2026-03-01"}}, True),
        ({"file": "2026-03-01.pdf"}, {"file": {"$lte": "2026-03-01"}}, False),
    ],
    ids=str,
)
def test_paths_and_lists(metadata, where, expected):
    assert parse_filter(where).matches(metadata) is expected


def test_the_index_takes_a_key_in_either_spelling_as_a_scan_does(client):
    composed, decomposed = "L\u00e4n", "La\u0308n"
    metadata = [
        {composed: 1},
        {decomposed: 1},
        {composed: 1, decomposed: 2},
        {composed: 2, decomposed: 1},
        {},
    ]
    collection = client.create_collection("c", "l1")
    collection.upsert(None, [[n] for n in range(5)], metadata)
    assert set(collection.get(where={decomposed: 1})) == {"0", "1", "3"}
    assert set(collection.get(where={composed: 1})) == {"0", "2"}
    assert collection.count({decomposed: {"$exists": False}}) == 1


def test_trees_are_equal_only_if_they_mean_the_same():
    def trees(*filters):
        return set(map(parse_filter, filters))

    assert len(trees({"a": 1, "b": 2}, {"b": 2.0, "a": {"$in": {1}}}, {"$and": [{"a": 1}, {"b": 2}]})) == 1
    for form in (lambda v: v, lambda v: [v], lambda v: {"$contains": v}, lambda v: {"$eq": {"k": v}}):
        assert len(trees(*({"a": form(value)} for value in (1, 1.0, True, "1")))) == 3
    assert len(trees(*({joiner: [{"a": 1}, {"b": 1}]} for joiner in ("$and", "$or")))) == 2


@pytest.mark.parametrize(
    "of", [set, frozenset, tuple, np.array, pd.Series, pd.Index, pd.Categorical, pa.array]
)
def test_in_takes_any_collection(of):
    for values in ([1, 2], ["a", "b"]):
        assert parse_filter({"k": {"$in": of(values)}}) == parse_filter({"k": {"$in": values}})


TOKYO = timezone(timedelta(hours=9))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("2026-03-01", [date(2026, 3, 1), np.datetime64("2026-03-01"), pa.scalar(date(2026, 3, 1))]),
        (
            "2026-03-01T00:00:00",
            [datetime(2026, 3, 1), pd.Timestamp(2026, 3, 1), np.datetime64("2026-03-01", "ns")],
        ),
        (
            "2026-03-01T10:30:00.500000",
            [pd.Timestamp("2026-03-01 10:30:00.5"), np.datetime64("2026-03-01T10:30:00.5")],
        ),
        (
            "1970-01-01T00:00:00.000000001",
            [pd.Timestamp(1), np.datetime64(1, "ns"), pa.scalar(1, pa.timestamp("ns"))],
        ),
        (
            "2026-02-28T23:00:00+00:00",
            [datetime(2026, 3, 1, 8, tzinfo=TOKYO), pd.Timestamp("2026-03-01 08:00+09:00")],
        ),
        ("10:30:00", [time(10, 30)]),
        (
            ["2026-03-01T00:00:00"],
            [np.array(["2026-03-01"], "M8[ns]"), pd.Series([pd.Timestamp(2026, 3, 1)])],
        ),
    ],
    ids=str,
)
def test_a_date_is_stored_as_iso_text(client, text, values):
    collection = client.create_collection("c", "l1")
    collection.upsert(None, [[0]] * len(values), [{"at": value} for value in values])
    for value in [text, *values]:
        assert [record.metadata["at"] for record in collection.get(where={"at": value}).values()] == [
            text
        ] * len(values)


def test_dates_in_any_form_compare_as_their_moments_do():
    draw = random.Random(0).choice
    steps = [timedelta(0), timedelta(microseconds=5), timedelta(seconds=1), timedelta(hours=20)]
    moments = [datetime(2026, 3, day) + step for day in (1, 2) for step in steps]

    def spelt(moment):
        forms = [moment, moment.isoformat(), pd.Timestamp(moment), np.datetime64(moment, "ns")]
        forms.append(moment.replace(tzinfo=UTC).astimezone(TOKYO))
        return draw(forms + [moment.date()] * 2 * (moment.time() == time()))

    for _ in range(2000):
        stored, asked, name = draw(moments), draw(moments), draw(["eq", "ne", "gt", "gte", "lt", "lte"])
        matches = parse_filter({"at": {f"${name}": spelt(asked)}}).matcher()
        expected = getattr(stored, f"__{name.replace('te', 'e')}__")(asked)
        assert matches(json_values.encode({"at": spelt(stored)}, "the metadata")) is expected


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table])
def test_a_table_of_metadata_with_a_date_column(client, table):
    collection = client.create_collection("c", "l1")
    days = pd.Series(pd.to_datetime(["2026-03-01", None, "2026-04-01"]))
    collection.upsert(["a", "b", "c"], [[0]] * 3, table({"day": days}))
    assert [record.metadata for record in collection.get(["a", "b"]).values()] == [
        {"day": "2026-03-01T00:00:00"},
        {},
    ]
    assert list(collection.get(where={"day": {"$lte": "2026-03-01"}})) == ["a"]


@pytest.mark.parametrize("scheme", ALL_VECTOR_SCHEMES)
def test_every_operation_takes_one_filter_alike(client, scheme):
    options = {"filters": True} if scheme == "oblivious" else {}
    collection = client.create_collection("c", "l2", scheme, allow_leakage=True, **options)
    metadata = [{"src": {"site": "wiki"}, "on": 1}, {"src": {"site": "blog"}, "on": True}]
    collection.upsert(["wiki", "blog"], [[0, 1], [1, 0]], metadata)
    for value, id in [(1, "wiki"), (True, "blog"), (1.0, "wiki")]:  # equal in Python, and filters are cached
        assert [hit.id for hit in collection.query([0, 0], where={"on": value})] == [id]
    where = {"src.site": {"$ne": "wiki"}}
    assert (
        [hit.id for hit in collection.query([0, 0], where=where)]
        == list(collection.get(where=where))
        == ["blog"]
    )
    assert collection.count(where) == collection.delete(where=where) == 1
    assert list(collection.get()) == ["wiki"]
