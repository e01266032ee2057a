import pytest

from veilsearch.client import InvalidInput
from veilsearch.client.filters import parse_filter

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
    ],
    ids=str,
)
def test_a_malformed_filter_is_refused(where):
    with pytest.raises(InvalidInput):
        parse_filter(where)
