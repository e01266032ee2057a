"""`get(limit=, after=)` and `update(where=)` against a dict, with records in the indexes and in the log."""

import json
from contextlib import closing

import pytest
from typer.testing import CliRunner

from testkit import subjects
from veilsearch.cli.main import app
from veilsearch.client import AsyncClient, Client, InvalidInput, NotFound
from veilsearch.client.engines.paged import paging
from veilsearch.client.transport.driver import Meter

FILTERS = [
    (None, lambda fields: True),
    ({"group": 1}, lambda fields: fields["group"] == 1),
    ({"n": {"$gte": 50}, "group": {"$ne": 0}}, lambda fields: fields["n"] >= 50 and fields["group"] != 0),
    ({"text": {"$contains": "7!"}}, lambda fields: "7!" in fields["text"]),  # too long to be indexed
    ({"group": 9}, lambda fields: False),
]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(paging, "FEW_RECORDS", 4)
    monkeypatch.setattr(paging, "LOOKED_AT", 16)


def filled(client, scheme):
    """A collection whose log adds, replaces and deletes records of its indexes, and what it must hold."""
    collection, model = subjects.create(client, scheme), {}

    def put(numbers, shift):
        padding = "" if scheme == "oblivious" else "." * 600
        new = {
            f"{'aZé'[n % 3]}{n}": {"n": n, "group": (n + shift) % 4, "text": f"{padding}{n}!"}
            for n in numbers
        }
        collection.upsert(list(new), [subjects.item(scheme, n) for n in numbers], list(new.values()))
        model.update(new)

    put(range(70), 0)
    collection.compact()
    put([3, 4, 30, 69, 70, 71, 100], 1)
    gone = [*sorted(model)[5:9], "Z100"]
    collection.delete(gone)
    if scheme in subjects.SHARED:
        assert collection._engine.head(Meter()).state.log.records
    return collection, {id: fields for id, fields in model.items() if id not in gone}


def listed(records):
    return [(id, record.metadata) for id, record in records.items()]


@pytest.mark.parametrize("scheme", subjects.METRICS)
def test_pages_and_updates_equal_brute_force(tmp_path, key, scheme):
    with Client(tmp_path / "vault", key) as client:
        collection, model = filled(client, scheme)
        for where, passes in FILTERS:
            expected = sorted((id, fields) for id, fields in model.items() if passes(fields))
            after = None
            for start in range(0, len(expected) + 13, 13):
                page = collection.get(where=where, limit=13, after=after)
                assert listed(page) == expected[start : start + 13]
                after = max(page, default=after)
            assert listed(collection.get(where=where, after="a5")) == [e for e in expected if e[0] > "a5"]
            assert listed(collection.get(where=where, limit=1, after="")) == expected[:1]
            assert collection.get(where=where, limit=0) == {}
        assert list(collection.get(["é2", "absent", "a3", "Z1", "a3"], limit=2)) == ["Z1", "a3"]

        for mark, (where, passes) in enumerate(FILTERS[1:]):
            matches = [fields for fields in model.values() if passes(fields)]
            patch = {f"m{mark}": mark, f"m{mark - 1}": None}
            assert collection.update(where=where, metadata=patch) == len(matches)
            for fields in matches:
                fields.pop(f"m{mark - 1}", None)
                fields[f"m{mark}"] = mark
        assert listed(collection.get(limit=60)) == sorted(model.items())[:60]
        collection.compact()
        assert listed(collection.get(limit=60)) == sorted(model.items())[:60]


@pytest.mark.parametrize("scheme", ["ehi", "oblivious"])
def test_bad_arguments_change_nothing(client, scheme):
    collection, model = filled(client, scheme)
    for bad in (
        {"limit": -1},
        {"limit": 1.5},
        {"limit": True},
        {"limit": "3"},
        {"after": 3},
        {"after": ["a"]},
    ):
        with pytest.raises(InvalidInput, match=next(iter(bad))):
            collection.get(**bad)
    for bad in (
        {"where": {"group": 1}},
        {"metadata": {"x": 1}},
        {"where": {}, "metadata": {"x": 1}},
        {"where": {"group": 1}, "metadata": [{"x": 1}]},
        {"where": {"group": 1}, "metadata": {"x": object()}},
        {"where": {"group": {"$bad": 1}}, "metadata": {"x": 1}},
        {"ids": ["a0"], "where": {"group": 1}, "metadata": {"x": 1}},
        {"ids": ["a0"], "metadata": {"x": 1}},
    ):
        with pytest.raises(InvalidInput):
            collection.update(**bad)
    assert listed(collection.get(limit=10**30)) == sorted(model.items())


@pytest.mark.asyncio
async def test_awaited(services, key, client):
    _, model = filled(client, "ehi")
    ones = sorted(id for id, fields in model.items() if fields["group"] == 1)
    async with AsyncClient(services.location, key) as other:
        collection = await other.collection("ehi")
        assert await collection.update(where={"group": 1}, metadata={"seen": True}) == len(ones)
        assert list(await collection.get(where={"seen": True}, limit=5, after=ones[1])) == ones[2:7]


@pytest.mark.parametrize("scheme", subjects.METRICS)
def test_commands(tmp_path, key, scheme):
    def run(command, *words):
        given = {"VEILSEARCH_AT": str(tmp_path / "vault"), "VEILSEARCH_KEY": key.dumps()}
        name = [] if command == "list" else [scheme]
        result = CliRunner().invoke(app, [command, *name, *words], env=given, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return (
            [json.loads(line) for line in result.stdout.splitlines()] if "--json" in words else result.stdout
        )

    with closing(Client(tmp_path / "vault", key)) as client:
        _, model = filled(client, scheme)
    assert run("info", "--json")[0]["count"] == run("list", "--json")[0]["count"] == len(model)
    ones = sorted(id for id, fields in model.items() if fields["group"] == 1)
    assert (
        run("update", "--where", '{"group": 1}', "--metadata", '{"x": 1}') == f"updated {len(ones)} records\n"
    )
    assert run("update", ones[3], ones[3], "--metadata", '{"x": null}') == "updated 1 record\n"
    for error, words in (
        (NotFound, [ones[2], "absent", "--metadata", '{"x": 2}']),
        (InvalidInput, ["--metadata", '{"x": 2}']),
        (InvalidInput, ["--where", "null", "--metadata", '{"x": 2}']),
        (InvalidInput, [ones[2], "--where", '{"group": 1}', "--metadata", '{"x": 2}']),
        (InvalidInput, [ones[2], "--metadata", "[1]"]),
    ):
        with pytest.raises(error):
            run("update", *words)
    page = run("get", "--where", '{"x": 1}', "--limit", "3", "--after", ones[1], "--json")
    assert [(r["id"], r["metadata"]) for r in page] == [
        (ones[n], model[ones[n]] | {"x": 1}) for n in (2, 4, 5)
    ]
    assert [record["id"] for record in run("get", "--limit", "9", "--json")] == sorted(model)[:9]
    assert [record["id"] for record in run("get", *ones[:3], "--limit", "1", "--json")] == ones[:1]
