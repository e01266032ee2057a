"""No leaf is shown twice, except by repeating a read exactly, whatever fails and whoever comes next."""

import shutil
import sqlite3
from contextlib import closing, suppress

import numpy as np
import pytest

from veilsearch.client import Client, IntegrityError, Unavailable

RECORDS = 1500


def leaves(client):
    client.collection("c").warm()
    return client.collection("c")._engine.client.oram.directory.leaves[:RECORDS].copy()


def unrelated(before, after):
    """By chance, about one record in 500 keeps its leaf."""
    return np.mean(before == after) < 0.03


def copy_index(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


@pytest.fixture
def elsewhere(vault, key, tmp_path):
    """A client on another machine."""
    with Client(vault, key, state_dir=tmp_path / "elsewhere") as client:
        yield client


@pytest.fixture
def backed_up(vault, key, filled, tmp_path):
    """Makes a collection and backs it up. Returns its leaves, and a function that restores the backup."""

    def back_up():
        with Client(vault, key) as client:
            filled(client, RECORDS)
            before = leaves(client)
        live = next(vault.rglob("index.sqlite"))
        copy_index(live, tmp_path / "backup")
        return before, lambda: copy_index(tmp_path / "backup", live)

    return back_up


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize(("failing", "served"), [(1, False), (1, True), (2, False)])
def test_an_unfinished_read_is_repeated_exactly(
    vault, key, tap, filled, rows, elsewhere, failing, served, closes
):
    with Client(vault, key) as first:
        wire, collection = tap(first), filled(first, RECORDS)
        wire.take()
        wire.fail_at, wire.served = failing, served
        with suppress(Unavailable):
            collection.query(rows[5])
        [shown] = wire.paths()
        if closes:
            first.close()
            wire, collection = tap(elsewhere), elsewhere.collection("c")
        assert collection.query(rows[5])[0].id == "5"
        repeated, asked = wire.paths()
        assert repeated == shown
        assert not set(asked) & set(shown)


@pytest.mark.parametrize("stored", [False, True])
def test_a_takeover_needs_nothing_from_the_state_folder(vault, key, tap, filled, rows, state_dir, stored):
    first = Client(vault, key)
    wire, collection = tap(first), filled(first, RECORDS)
    before = leaves(first)
    wire.take()
    wire.fail_at, wire.served = 1, stored
    with pytest.raises(Unavailable, match="the tap"):
        collection.query(rows[5])
    wire.crash()
    shutil.rmtree(state_dir)
    with Client(vault, key) as second:
        wire, collection = tap(second), second.collection("c", take_over=True)
        assert wire.paths() == []
        assert unrelated(before, leaves(second))
        assert collection.query(rows[5])[0].id == "5"


def test_taking_over_a_free_collection_rebuilds_nothing(backed_up, elsewhere):
    before, _ = backed_up()
    elsewhere.collection("c", take_over=True)
    assert np.array_equal(before, leaves(elsewhere))


def test_an_interrupted_takeover_is_finished_by_any_client(vault, key, tap, filled, elsewhere):
    first = Client(vault, key)
    wire = tap(first)
    filled(first, RECORDS)
    before = leaves(first)
    wire.crash()
    with Client(vault, key) as second:
        tap(second).fail_at = 5  # after the claim, and before the new tree
        with pytest.raises(Unavailable, match="the tap"):
            second.collection("c", take_over=True)
    assert unrelated(before, leaves(elsewhere))


def test_a_rollback_is_refused_until_accepted_and_then_has_fresh_leaves(
    vault, key, tap, rows, backed_up, elsewhere
):
    before, restore = backed_up()
    with Client(vault, key) as client:
        collection = client.collection("c")
        collection.delete(["0"])
        restore()
        with pytest.raises(IntegrityError, match="rolled back"):
            collection.query(rows[0])
        wire = tap(client)
        client.accept("c")
        assert wire.paths() == []
        assert collection.query(rows[0])[0].id == "0"
    assert unrelated(before, leaves(elsewhere))


@pytest.fixture
def rolled_back(vault, key, rows, backed_up):
    """The leaves of a collection that was queried and then restored from a backup."""
    before, restore = backed_up()
    with Client(vault, key) as client:
        client.collection("c").query(rows[0])
    restore()
    return before


def test_accepting_leaves_a_free_collection_free(vault, key, rolled_back, elsewhere):
    with Client(vault, key) as client:
        client.accept("c")
        assert unrelated(rolled_back, leaves(elsewhere))


@pytest.mark.parametrize("failing", range(3, 12))
@pytest.mark.slow
def test_an_accept_that_dies_in_any_round_leaves_no_old_leaf(
    vault, key, tap, rolled_back, state_dir, failing
):
    """The first two rounds come before the version is trusted."""
    client = Client(vault, key)
    wire = tap(client)
    wire.fail_at = failing
    with pytest.raises(Unavailable, match="the tap"):
        client.accept("c")
    wire.crash()
    shutil.rmtree(state_dir / "cache", ignore_errors=True)
    with Client(vault, key) as later:
        assert unrelated(rolled_back, leaves(later))


def test_accepting_obliges_another_holder_to_draw_the_leaves(vault, key, rows, rolled_back, elsewhere):
    held = elsewhere.collection("c")
    held.warm()
    with Client(vault, key) as client:
        client.accept("c")
    with pytest.raises(Unavailable, match="try again"):
        held.query(rows[0])
    assert unrelated(rolled_back, leaves(elsewhere))
