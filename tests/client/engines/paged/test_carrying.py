"""A long write takes effect at its commit, after the entries that others appended while it was building."""

from itertools import count

import pytest

from testkit.histories import perform
from testkit.linearizability import MODEL, Row, point
from veilsearch.client import NotFound
from veilsearch.client.engines.paged import appender, long_write
from veilsearch.client.engines.paged.long_write import LongWrite
from veilsearch.client.store import log
from veilsearch.client.store.view import Transaction

pytestmark = pytest.mark.usefixtures("no_background_folds")
NUMBERS = count()


def rows(ids, group=None, *, payloads=False):
    """What is not given is kept."""
    metadata = None if group is None else frozenset({"group": group}.items())
    return {id: Row(n := next(NUMBERS), metadata, b"%d" % n if payloads else None) for id in ids}


def named(prefix, stop, start=0):
    return [f"{prefix}{n}" for n in range(start, stop)]


# The long writes touch the a's, which are group 1, and leave the b's. Of each, the first six have payloads.
STORED = [
    ("upsert", (rows(named("a", 12), 1) | rows(named("b", 100), 2) | rows(["c0"], 3, payloads=True), None)),
    ("upsert", (rows(named("a", 6) + named("b", 6), payloads=True), None)),
    ("upsert", (rows(["a0", "b0", "c1"], payloads=True), None)),  # these stay in the log
]
LONG = {
    "fold": ("fold", ()),
    "compact": ("compact", ()),
    "rotate": ("rotate", ()),
    "medium upsert that keeps": ("upsert", (rows(named("a", 12)), None)),
    "medium upsert that replaces": ("upsert", (rows(named("a", 12), 4, payloads=True), None)),
    "medium replace_where": ("upsert", (rows(named("new", 9), 1), 1)),
    "bulk upsert that keeps": ("upsert", (rows(named("a", 40)), None)),
    "bulk upsert that replaces": (
        "upsert",
        (rows(named("a", 6), 4, payloads=True) | rows(named("d", 30)), None),
    ),
    "bulk replace_where": ("upsert", (rows(named("new", 40), 1), 1)),
    "update by filter": ("update", (None, 1, {"seen": 1})),
    "delete by id": ("delete", (named("a", 12), None)),
    "delete by filter": ("delete", (None, 1)),
}
LATER = {
    "add": [("upsert", (rows(["new0", "e"], 1, payloads=True), None))],
    "keep": [("upsert", (rows(["a0", "b0", "a1", "b1"]), None))],
    "replace twice": [("upsert", (rows(["a2", "b2", "a9"], 1, payloads=True), None)) for _ in range(2)],
    "update": [("update", (["a3"], None, {"group": 2})), ("update", (["b3", "b9"], None, {"group": 1}))],
    "delete": [("delete", (["a4", "b4", "a0"], None))],
    "delete and add": [("delete", (["a5", "b5"], None)), ("upsert", (rows(["a5", "b5"]), None))],
    "replace_where": [("upsert", (rows(["c2"], 3), 3))],
}


class Modelled:
    """Makes calls, and checks each outcome against the model as of the call's return."""

    def __init__(self):
        self.records = {}

    def call(self, collection, kind, arguments):
        target = collection._engine if kind == "fold" else collection
        outcome = perform(target, kind, arguments, set())
        self.records, expected = MODEL["compact" if kind == "fold" else kind](self.records, *arguments)
        assert outcome == expected

    def check(self, collection):
        self.call(collection, "get", (None, None))
        self.call(collection, "get_payloads", (list(self.records),))
        self.call(collection, "query", (0, 500, 1))
        for group in (None, 1, 2):
            self.call(collection, "count", (group,))


@pytest.fixture
def stored(vault, monkeypatch):
    monkeypatch.setattr(appender, "MOST_RECORDS", 8)
    monkeypatch.setattr(log, "TAIL_ENTRIES", 2)
    monkeypatch.setattr(long_write, "FIRST_PAUSE_S", 0.01)
    model, collection = Modelled(), vault.client().create_collection("c", "l2")
    for call in STORED:
        model.call(collection, *call)
    return model, collection


def once(patch, owner, name, action, when=lambda *arguments: True):
    """Run the action just before a method's next call."""
    method = getattr(owner, name)

    def preceded(*arguments, **options):
        if when(*arguments):
            patch.setattr(owner, name, method)
            action()
        return method(*arguments, **options)

    patch.setattr(owner, name, preceded)


def assert_settled(vault, model, collection):
    pages, blobs = vault.stored()
    live = collection.verify()
    assert pages == live.pages
    assert blobs == live.payloads or collection._engine.run(
        lambda view: view.snapshot.state.log.frees_payloads
    )
    model.check(vault.open())
    collection._engine.fold()
    vault.assert_only_live_items()
    model.check(collection)


@pytest.mark.parametrize("later", LATER)
@pytest.mark.parametrize("long", LONG)
def test_an_entry_is_carried_over(vault, stored, monkeypatch, long, later):
    (model, collection), other, made = stored, vault.open(), []
    once(monkeypatch, LongWrite, "commit", lambda: made.extend(model.call(other, *c) for c in LATER[later]))
    model.call(collection, *LONG[long])
    assert made
    assert_settled(vault, model, collection)


@pytest.mark.parametrize("long", LONG)
def test_entries_that_beat_the_commit_are_carried_over(vault, stored, monkeypatch, long):
    """Some come in the course of the build, and the others make each of two commits lose."""
    (model, collection), other, waves = stored, vault.open(), [[*LATER][:3], [*LATER][3:5], [*LATER][5:]]

    def write():
        for call in (call for later in waves.pop(0) for call in LATER[later]):
            model.call(other, *call)
        if waves:
            once(monkeypatch, Transaction, "commit", write)

    once(monkeypatch, LongWrite, "commit", write)
    model.call(collection, *LONG[long])
    assert not waves
    assert_settled(vault, model, collection)


def test_a_long_update_of_a_record_that_went_meanwhile_changes_nothing(vault, stored, monkeypatch):
    (model, collection), other = stored, vault.open()
    once(monkeypatch, LongWrite, "commit", lambda: model.call(other, "delete", (["a7"], None)))
    with pytest.raises(NotFound, match="a7"):
        collection.update(named("a", 12), [{"seen": 1}] * 12)
    assert_settled(vault, model, collection)


def in_mid_build(action):
    """A callback for progress, which runs the action once."""
    actions = [action]
    return lambda stage, done, total: actions and actions.pop()()


def test_counter_ids_are_reserved_for_a_bulk_upsert(vault, stored):
    (_, collection), other, taken = stored, vault.open(), []
    progress = in_mid_build(lambda: taken.extend(other.upsert(None, [point(1)])))
    assert collection.upsert(None, [point(2)] * 50, progress=progress) == named("", 50)
    assert taken == ["50"]
    assert collection.upsert(None, [point(3)]) == ["51"]


def test_counter_ids_never_overwrite_a_record_that_came_meanwhile(vault, stored):
    (_, collection), other = stored, vault.open()
    progress = in_mid_build(lambda: other.upsert(["7"], [point(1)], [{"mine": True}]))
    ids = collection.upsert(None, [point(2)] * 50, progress=progress)
    assert "7" not in ids
    assert list(collection.get(["7"])["7"].object) == point(1)
    assert [list(record.object) for record in collection.get(ids).values()] == [point(2)] * 50
    vault.assert_only_live_items()


@pytest.mark.parametrize("scheme", ["ehi", "sketch", "mpt", "fdh", "aspe", "brute"])
def test_a_first_load_beside_a_first_small_write(vault, monkeypatch, scheme):
    monkeypatch.setattr(appender, "MOST_RECORDS", 8)
    collection = vault.client().create_collection("c", "l2", scheme, allow_leakage=True)
    other = vault.open()

    def write():
        other.upsert(["3", "x"], [point(98), point(99)], [{"kept": 1}] * 2, [b"three", b"x"])
        assert [hit.id for hit in other.query(point(99))] == ["x", "3"]

    once(monkeypatch, LongWrite, "commit", write)
    collection.upsert(named("", 50), list(map(point, range(50))))
    assert (collection.count(), collection.count({"kept": 1})) == (51, 2)
    assert collection.get_payloads(["3", "x"]) == {"3": b"three", "x": b"x"}
    assert collection.query(point(3), k=1)[0].id == "3"
    vault.assert_only_live_items()
