"""Whatever writers, readers, folds, rebuilds and kills overlap, some order of the calls explains them all."""

from itertools import count
from random import Random

import pytest

from testkit import histories
from testkit.linearizability import UNKNOWN, Call, Row, unexplained
from veilsearch.client import Client
from veilsearch.client.engines.paged.long_write import LongWrite
from veilsearch.client.store.log import Log


@pytest.fixture
def seed(request):
    return request.config.getoption("seed")


def test_a_short_history_is_linearizable(location, tmp_path, seed, monkeypatch):
    histories.run(location, tmp_path, "ehi", seed, monkeypatch, processes=2, threads=2, calls=10, kills=1)


@pytest.mark.slow
def test_a_long_history_is_linearizable(location, tmp_path, seed, monkeypatch):
    scheme = "mpt" if isinstance(location, str) else "ehi"
    history = histories.run(
        location, tmp_path, scheme, seed + 1, monkeypatch, processes=2, threads=2, calls=50, kills=3
    )
    assert {call.kind for call in history} == set(histories.KINDS)


def put(start, end, outcome=None):
    return Call("upsert", ({"a": Row(1)}, None), start, end, outcome)


def counted(start, records):
    return Call("count", (None,), start, start + 1, records)


@pytest.mark.parametrize(
    ("calls", "linearizable"),
    [
        ([put(0, 9), counted(1, 0), counted(3, 1)], True),
        ([put(0, 9), counted(1, 1), counted(3, 0)], False),
        ([put(0, 1), counted(2, 0)], False),
        ([counted(0, 1), put(2, 3)], False),
        ([put(0, 9, UNKNOWN), counted(1, 0)], True),
        ([put(0, 9, UNKNOWN), counted(1, 0), counted(3, 1)], True),
        ([put(0, 9, UNKNOWN), counted(1, 1), counted(3, 0)], False),
        ([put(0, 9, UNKNOWN), counted(10, 0)], True),
        ([put(0, 9, UNKNOWN), counted(10, 0), counted(12, 1)], False),
        ([put(0, 1), *[Call("delete", (["a"], None), 2, 3, 1)] * 2], False),
    ],
)
def test_the_checker_on_small_histories(calls, linearizable):
    assert (unexplained(calls) is None) == linearizable


@pytest.mark.parametrize("planted", [False, True])
def test_the_checker_catches_a_rebuild_that_drops_later_entries(key, tmp_path, monkeypatch, planted):
    journal, finish, commit = (
        histories.Journal(tmp_path / "only.journal"),
        LongWrite._finish,
        LongWrite.commit,
    )
    draw, numbers = Random(0), count()

    def dropping(write, newest, log, later, carried, writer):
        finish(write, newest, log, later, Log() if planted else carried, writer)

    def after_a_write(*arguments):
        journal.call(collection, "upsert", (histories.draw_rows(draw, numbers, 1), None))
        return commit(*arguments)

    with Client(tmp_path / "vault", key) as client:
        collection = client.create_collection("c", "l2")
        journal.call(collection, "upsert", (histories.draw_rows(draw, numbers, 60), None))
        with monkeypatch.context() as patch:
            patch.setattr(LongWrite, "_finish", dropping)
            patch.setattr(LongWrite, "commit", after_a_write)
            collection._engine.close()  # so that no fold follows
            journal.call(collection, "compact", ())
        journal.call(collection, "get", (None, None))
    stuck = unexplained(histories.read_journals(tmp_path))
    assert [call.kind for call in stuck or ()] == ["get"] * planted
