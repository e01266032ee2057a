"""What the server can tell from all that it is sent."""

import sqlite3
from collections import Counter
from contextlib import closing, suppress
from itertools import combinations, product

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from veilsearch.client import Client, IntegrityError, InvalidInput, NotFound
from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.engines.oblivious.tree import Tree

OPERATIONS = 40
TELLING = 1e-6  # a p-value, so that a sound scheme almost never fails by chance


def workloads(collection, rows):
    def write(n):
        if n % 3 == 2:
            collection.delete([str(n)])
        else:
            collection.upsert([str(n) if n % 3 else f"new {n}"], rows[n : n + 1], [{"n": -n}])

    return {
        "repeated": lambda n: collection.query(rows[0]),
        "random": lambda n: collection.query(rows[100 + n]),
        "writes": write,
    }


def observed(tap, operate):
    """For each operation: its calls, pages and bytes, and how many of its pages the last one touched."""
    features, before = [], set()
    for n in range(OPERATIONS + 1):
        operate(n)
        calls = tap.take()
        read = {address for call in calls for address in call.read}
        written = {address: size for call in calls for address, size in call.written.items()}
        received = sum(sum(call.received) for call in calls)
        features.append(
            [len(calls), len(read), received, len(written), sum(written.values()), len(read & before)]
        )
        before = read | written.keys()
    return np.array(features[1:])


def told_apart(tap, collection, rows):
    tap.take()
    traces = {name: observed(tap, operate) for name, operate in workloads(collection, rows).items()}
    return {
        (a, b)
        for a, b in combinations(traces, 2)
        if (mannwhitneyu(traces[a], traces[b], method="asymptotic").pvalue < TELLING).any()
    }


def test_a_repeated_query_random_queries_and_writes_look_alike(client, tap, filled, rows):
    assert told_apart(tap(client), filled(client), rows) == set()


def test_the_same_test_tells_them_apart_under_sketch(client, tap, rows):
    collection = client.create_collection("c", "l2", "sketch")
    collection.upsert(None, rows)
    collection.warm()
    assert len(told_apart(tap(client), collection, rows)) == 3


def test_the_same_test_notices_records_that_keep_their_leaves(vault, key, tap, filled, rows, monkeypatch):
    with Client(vault, key) as client:
        collection = filled(client)
        holder = client.collection("c")._engine.client
        monkeypatch.setattr(
            Tree, "random_leaves", lambda *_: holder.oram.directory.leaves[holder._access.numbers]
        )
        assert ("repeated", "random") in told_apart(tap(client), collection, rows)


def missing(call):
    with pytest.raises(NotFound):
        call()


def outline(calls):
    """One operation's calls, less its buckets, whose number follows from where random paths meet."""
    reading, writing = calls
    buckets, sizes = len(reading.read), Counter(writing.written.values())
    assert len(reading.received) == buckets
    sizes.subtract(reading.received)
    return (
        (reading.kind, writing.kind, frozenset(reading.received), frozenset((+sizes).items()), -sizes == {}),
        (reading.manifest_bytes, writing.manifest_bytes, writing.added - buckets, writing.retired - buckets),
    )


@pytest.mark.parametrize("count", [120, 6000])
def test_sizes_depend_on_no_operation_argument_or_outcome(vault, key, tap, filled, rows, count):
    with Client(vault, key) as client:
        wire, c = tap(client), filled(client, count, filters=True)
        operations = [
            lambda: c.query(rows[0], k=1),
            lambda: c.query(rows[1] * 1e6, k=16),
            lambda: c.query(rows[2], where={"n": {"$lt": 3}}),
            lambda: c.query(rows[2], where={"n": -1}),
            lambda: c.get(["1", "2", "3", "4"]),
            lambda: c.get(["absent"]),
            lambda: c.get([]),
            lambda: c.get(where={"n": 5}),
            lambda: c.count({"n": 5}),
            lambda: c.upsert(None, rows[:4]),
            lambda: c.upsert(None, np.zeros((4, 8), np.uint8)),
            lambda: c.upsert(["9" * 120], rows[:1]),
            lambda: c.upsert(["1", "x"], rows[:2], [{"text": "a" * 100}, None]),
            lambda: c.update(["2"], [{"seen": True}]),
            lambda: missing(lambda: c.update(["absent"], [{}])),
            lambda: c.delete(["3", "4"]),
            lambda: c.delete(["absent"]),
            lambda: c.delete(where={"n": -1}),
        ]
        wire.take()
        outlines = set()
        for operation in operations:
            operation()
            outlines.add(outline(wire.take()))
        c.query(id="1")
        missing(lambda: c.query(id="absent"))
        calls = wire.take()
        assert len(calls) == 8
        assert outlines | {outline(calls[n : n + 2]) for n in range(0, 8, 2)} == {outlines.pop()}


def test_a_batch_takes_as_many_operations_whatever_it_finds(vault, key, tap, filled, rows):
    with Client(vault, key) as client:
        wire, c = tap(client), filled(client)
        counts = []
        for ids in (list("123456789"), list("abcdefghi")):
            for call in (c.get, c.delete, lambda ids: c.upsert(ids, rows[:9])):
                wire.take()
                call(ids)
                counts.append(len(wire.take()) / 2)
        assert counts == [3, 5, 5] * 2


@pytest.mark.parametrize("goal", [{"k": 16}, {"radius": 1}, {"where": {"n": 1}}])
def test_a_refused_query_does_not_show_whether_its_id_exists(client, tap, filled, goal):
    wire, collection = tap(client), filled(client, 20)
    wire.take()
    for id in ("1", "absent"):
        with pytest.raises(InvalidInput):
            collection.query(id=id, **goal)
    assert wire.take() == []


def test_nothing_is_stored_in_the_clear_and_compact_erases(vault, key, rows, state_dir):
    def every_byte():
        files = [file for folder in (vault, state_dir) for file in folder.rglob("*") if file.is_file()]
        return b"".join(file.read_bytes() for file in files)

    def holding_the_doomed(cipher):
        with closing(sqlite3.connect(next(vault.rglob("index.sqlite")))) as db:
            pages = [body for (body,) in db.execute("SELECT body FROM pages")]
        pages += [file.read_bytes() for file in (state_dir / "cache").rglob("*") if file.is_file()]
        found = []
        for page, kind in product(pages, Kind):
            with suppress(IntegrityError):
                found += [page] * (b"doomed" in cipher.open(kind, page))
        return found

    with Client(vault, key) as client:
        collection = client.create_collection("c", "l2", "oblivious", filters=True)
        collection.upsert([f"planted {n}" for n in range(600)], rows[:600], [{"planted": True}] * 600)
        collection.upsert(["doomed"], rows[600:601], [{"doomed": True}])
        stored, cipher = every_byte(), client.collection("c")._engine.client.head.contents.epoch.cipher
        assert key.slot("c") in stored  # so the search can find things
        assert not any(needle in stored for needle in (b"planted", b"doomed", rows[600].tobytes()))
        assert len(copies := holding_the_doomed(cipher)) >= 3  # its block, and the journal on both sides
        collection.delete(["doomed"])
        collection.compact()
        assert holding_the_doomed(cipher) == []
        stored = every_byte()
        assert not any(page[17:49] in stored for page in copies)
