"""Long writes that meet busy writers, die, stall or give up."""

import io
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from testkit import histories, subjects
from testkit.waiting import eventually
from veilsearch.client import Client, Unavailable
from veilsearch.client.engines.paged import announcer, long_write
from veilsearch.client.engines.paged.long_write import LongWrite
from veilsearch.client.store import state
from veilsearch.client.store.slot import Slot
from veilsearch.client.transport.base import Interrupted
from veilsearch.client.transport.driver import cancellation
from veilsearch.client.transport.folder import FolderTransport
from veilsearch.client.transport.meter import Meter
from veilsearch.v1.manifest_pb2 import Manifest

ROWS = np.random.default_rng(0).normal(size=(1500, 4))
BULK_IDS = [f"bulk{n}" for n in range(len(ROWS))]
LONG = {
    "compact": lambda collection, **options: collection.compact(**options),
    "rotate": lambda collection, **options: collection.rotate(**options),
    "bulk": lambda collection, **options: collection.upsert(
        BULK_IDS, ROWS, payloads=[b"bulk"] + [None] * (len(ROWS) - 1), **options
    ),
}


def filled(client):
    collection = client.create_collection("c", "l2")
    collection.upsert(None, ROWS[:300], payloads=[b"scan"] + [None] * 299)
    return collection


def announced(collection):
    return collection._engine.run(lambda view: view.snapshot.state.announced)


def before_commit(patch, action):
    """Run the action when the next long write has built and uploaded everything."""
    commit = LongWrite.commit

    def preceded(write, *arguments):
        patch.setattr(LongWrite, "commit", commit)
        write.transaction.stage()
        action()
        return commit(write, *arguments)

    patch.setattr(LongWrite, "commit", preceded)


@pytest.mark.parametrize("kind", LONG)
@pytest.mark.slow
def test_a_long_write_beside_busy_writers_builds_once(location, key, tmp_path, builds, kind):
    stop, written = threading.Event(), [[] for _ in range(8)]

    def write(collection, ids):
        while not stop.is_set():
            ids += collection.upsert(None, ROWS[:1], payloads=[None if len(ids) % 5 else b"small"])

    def await_writers(*_):
        before = list(map(len, written))
        eventually(lambda: all(len(ids) > n for ids, n in zip(written, before, strict=True)))

    with ExitStack() as stack, ThreadPoolExecutor(8) as pool, pytest.MonkeyPatch.context() as patch:
        clients = [stack.enter_context(Client(location, key, state_dir=tmp_path / str(n))) for n in range(9)]
        collection, others = filled(clients.pop()), [client.collection("c") for client in clients]
        for each in (collection, *others):
            each._engine.close()  # a fold of theirs might build as well
        builds.clear()
        before_commit(patch, await_writers)
        writers = pool.map(write, others, written)
        try:
            await_writers()
            LONG[kind](collection)
        finally:
            stop.set()
        list(writers)
        assert len(builds) == 1
        ids = [id for its in written for id in its]
        assert len(collection.get(ids)) == len(ids)
        assert collection.verify().records == 300 + len(ids) + len(ROWS) * (kind == "bulk")


@pytest.mark.parametrize(("kind", "successor"), [("rotate", "small write"), ("bulk", "compact")])
def test_a_killed_rebuilder_is_taken_over_and_its_uploads_are_freed(vault, key, tmp_path, kind, successor):
    collection = filled(vault.client())
    process = subjects.processes().Process(target=histories.die_before_commit, args=(tmp_path, key, kind))
    process.start()
    process.join()
    assert (process.exitcode, vault.stored()[1]) == (-signal.SIGKILL, 2)
    collection.upsert(["a"], ROWS[:1])
    if successor == "compact":
        collection.compact()
    else:
        collection._engine.settle()
        eventually(lambda: not (dead := announced(collection)) or not dead.live)
        collection.update(["a"], [{"again": True}])
        collection._engine.settle()
    assert (announced(collection), collection.count()) == (None, 301)
    vault.assert_only_live_items()


@pytest.mark.parametrize("skew_s", [-3600, 3600], ids=["stalled or slow", "fast"])
@pytest.mark.parametrize("successor", ["fold", "rotate", "small rebuild"])
@pytest.mark.parametrize("kind", LONG)
def test_a_displaced_rebuilder_begins_again_and_loses_nothing(vault, monkeypatch, kind, successor, skew_s):
    """To the others, a writer that has stalled and one whose clock is slow look the same."""
    collection, other = filled(vault.client()), vault.open()
    skewed = SimpleNamespace(time=lambda: time.time() + skew_s, sleep=time.sleep, monotonic=time.monotonic)
    added = 100 if successor == "small rebuild" else 1

    def take_over():
        monkeypatch.setattr(announcer, "time", time)
        other.upsert(None, ROWS[:added], payloads=[b"other"] + [None] * (added - 1))
        other._engine.settle()
        if successor == "rotate":
            other.rotate()

    monkeypatch.setattr(announcer, "time", skewed)
    before_commit(monkeypatch, take_over)
    LONG[kind](collection)
    assert collection.count() == 300 + added + len(ROWS) * (kind == "bulk")
    payloads = {"0": b"scan", "300": b"other"} | ({"bulk0": b"bulk"} if kind == "bulk" else {})
    assert collection.get_payloads(["0", "300", "bulk0"]) == payloads
    vault.assert_only_live_items()


def test_an_announcement_is_renewed_while_its_build_lasts(vault, monkeypatch):
    monkeypatch.setattr(state, "ANNOUNCED_S", 0.2)
    collection, other = filled(vault.client()), vault.open()

    def outlast():
        first = announced(other)
        eventually(lambda: announced(other).expires > first.expires + state.ANNOUNCED_S)

    before_commit(monkeypatch, outlast)
    collection.compact()
    assert announced(other) is None


@pytest.mark.parametrize("how", ["interrupted", "cancelled"])
@pytest.mark.parametrize("kind", LONG)
def test_a_long_write_that_gives_up_leaves_nothing(vault, monkeypatch, kind, how):
    collection, cancelled = filled(vault.client()), threading.Event()

    def interrupt():
        raise KeyboardInterrupt

    before_commit(monkeypatch, cancelled.set if how == "cancelled" else interrupt)
    token = cancellation.set(cancelled)
    with pytest.raises(Unavailable if how == "cancelled" else KeyboardInterrupt):
        LONG[kind](collection)
    cancellation.reset(token)
    assert (announced(collection), collection.count()) == (None, 300)
    vault.assert_only_live_items()


def test_a_write_that_gives_up_among_its_payloads_frees_them(vault):
    collection = filled(vault.client())

    def interrupt(stage, done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        collection.upsert(None, ROWS[:3], payloads=[bytes(3 << 20)] * 3, progress=interrupt)
    vault.assert_only_live_items()


def test_an_interrupted_takeover_does_not_stay_announced(vault, monkeypatch):
    collection, other = filled(vault.client()), vault.open()

    def interrupt(slot, lease):
        raise KeyboardInterrupt

    def take_over():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(state.Announcement, "live", False)
            patch.setattr(Slot, "abandon", interrupt)
            other.compact()
        assert announced(other) is None

    before_commit(monkeypatch, take_over)
    collection.compact()


def test_a_fold_that_is_displaced_and_never_wakes_has_its_uploads_freed(vault):
    collection = filled(vault.client())
    fold = LongWrite(collection._engine, os.urandom(16), lambda *_: None, None, yields=True).__enter__()
    collection._engine.slot.stage(fold.transaction.lease, [b"a page"], fold.transaction.meter)
    collection.upsert(["a"], ROWS[:1])
    vault.open()._engine.fold()
    vault.assert_only_live_items()
    fold.__exit__(None, None, None)


def test_a_file_is_stored_whole_when_another_first_write_wins(vault):
    pandas = pytest.importorskip("pandas")
    collection = vault.client().create_collection("c", "l2")
    other = vault.open()
    other.upsert(["theirs"], pandas.DataFrame({"x": [1.0], "y": [2.0]}))
    collection.upsert(["ours"], [[3.0, 4.0]], payloads=[io.BytesIO(b"scan")])
    assert collection.get_payloads(["ours"]) == {"ours": b"scan"}
    vault.assert_only_live_items()


@pytest.mark.parametrize("size", [1, len(ROWS)])
def test_a_write_whose_replies_are_lost_is_applied_once(vault, monkeypatch, no_background_folds, size):
    """Each of its requests is carried out, followed by another client's write, and then sent again."""
    collection, other = filled(vault.client()), vault.open()
    monkeypatch.setattr(long_write, "FIRST_PAUSE_S", 0.01)
    write, calls, theirs = FolderTransport.write, count(), []

    def losing_replies(transport, requests):
        reply = write(transport, requests)
        if transport is not collection._engine.slot.driver._transport or next(calls) % 2:
            return reply
        if len(theirs) < 3:
            theirs.extend(other.upsert(None, ROWS[:1]))
        raise Interrupted("cut")

    monkeypatch.setattr(FolderTransport, "write", losing_replies)
    ids = collection.upsert(None, ROWS[:size], payloads=[b"once"] + [None] * (size - 1))
    assert sorted(collection.get(), key=int) == sorted([*map(str, range(300)), *ids, *theirs], key=int)
    assert collection.get_payloads(ids[:1]) == {ids[0]: b"once"}
    vault.assert_only_live_items()


def test_a_bulk_upsert_that_is_cancelled_after_its_payloads_frees_them(vault):
    collection, token = filled(vault.client()), cancellation.set(cancelled := threading.Event())
    with pytest.raises(Unavailable, match="cancelled"):
        LONG["bulk"](collection, progress=lambda *_: cancelled.set())
    cancellation.reset(token)
    vault.assert_only_live_items()


def test_a_dead_writers_pause_ends_with_its_announcement(vault, monkeypatch):
    collection = filled(vault.client())
    monkeypatch.setattr(state, "ANNOUNCED_S", 0.3)
    slot, dead = (
        collection._engine.slot,
        state.Announcement(bytes(16), time.time() + 0.3, False, pause_s=3600),
    )
    head, manifest = slot.head(Meter()), Manifest(write_id=os.urandom(16))
    head.contents.epoch.seal_state(manifest, replace(head.state, announced=dead))
    slot.commit(head.version, manifest, Meter())
    assert collection.delete(["1"]) == 1
