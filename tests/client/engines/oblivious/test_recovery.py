"""Crashes and a server that cheats. OBLIVIOUS_KILLS=100 runs the last test in full."""

import os
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from testkit.crashing import kill_and_await_restart
from veilsearch.client import Client, IntegrityError, NotFound, Unavailable
from veilsearch.services import Services

BATCH = [f"b{n}" for n in range(6)] + ["1", "2", "3"]


def sql(vault, statement, *values):
    with closing(sqlite3.connect(next(vault.rglob("index.sqlite")))) as db, db:
        return db.execute(statement, values).fetchall()


@pytest.mark.parametrize("served", [False, True], ids=["request lost", "reply lost"])
@pytest.mark.parametrize(
    "survives", [pytest.param(False, marks=pytest.mark.slow), True], ids=["crash", "error"]
)
@pytest.mark.slow
def test_a_batch_that_fails_in_any_round_is_whole_or_absent(vault, key, tap, filled, rows, served, survives):
    client = Client(vault, key)
    wire, collection, stored = tap(client), filled(client), None
    for failing in range(1, 11):
        wire.take()
        wire.fail_at, wire.served = failing, served
        with pytest.raises(Unavailable, match="the tap"):
            collection.upsert(BATCH, rows[:9], [{"try": failing}] * 9)
        if not survives:
            wire.crash()
            client = Client(vault, key)
            wire, collection = tap(client), client.collection("c", take_over=True)
        stored = failing if served and failing == 10 else stored
        found = collection.get(BATCH)
        assert [record.metadata.get("try") for record in found.values()] == [stored] * (9 if stored else 3)
        collection.upsert(["other"], rows[:1])  # which must not settle the marks of the failed batch
        assert collection.verify().records == (6007 if stored else 6001)
    client.close()


def test_a_new_process_fetches_only_what_its_cache_has_missed(vault, key, filled, rows, tmp_path):
    def warming_bytes(**where):
        with Client(vault, key, **where) as client:
            collection = client.collection("c")
            cost = collection.warm()
            collection.query(rows[0])
        return cost.bytes_received

    with Client(vault, key) as client:
        filled(client, filters=True)
    assert warming_bytes() < 110_000 and warming_bytes() < 110_000  # the stash
    assert warming_bytes(state_dir=tmp_path / "new") > 900_000
    assert 110_000 < warming_bytes() < 200_000


def test_a_dropped_collection_is_not_found_and_its_name_is_free(client, filled, rows):
    old = filled(client, 100)
    old.query(rows[0])
    client.drop_collection("c")
    new = filled(client, 3)
    with pytest.raises(NotFound, match="dropped"):
        old.query(rows[0])
    assert len(new.query(rows[0])) == 3


def test_damage_to_any_kind_of_page_is_an_error(vault, key, filled, rows):
    with Client(vault, key, cache_bytes=0) as client:
        filled(client)
    sizes = [size for (size,) in sql(vault, "SELECT DISTINCT length(body) FROM pages")]
    assert len(sizes) == 4  # buckets, the stash, the journal and the model
    for size in sizes:
        flip = "UPDATE pages SET body = CAST({} AS BLOB) WHERE length(body) = ?"
        with Client(vault, key, cache_bytes=0) as client:
            collection = client.collection("c")
            sql(vault, flip.format("body || x'00'"), size)
            for call in (lambda: collection.query(rows[0]), collection.verify):  # noqa: B023
                with pytest.raises(IntegrityError):
                    call()
            sql(vault, flip.format(f"substr(body, 1, {size})"), size + 1)
            assert collection.verify().records == 6000


WORKER = """
import sys
import numpy as np
from veilsearch.client import Client, Key

collection = Client(sys.argv[1], Key.load(sys.argv[2])).collection("c", take_over=True)
step = collection.get(["step"])["step"].metadata["step"]
while True:
    print(step, flush=True)
    step += 1
    ids = ["step", f"made {step}", *(str(7 * step + n) for n in range(step % 7))]
    collection.upsert(ids, np.full((len(ids), 8), step, np.float32), [{"step": step}] * len(ids))
    print(step, flush=True)
    collection.query(np.zeros(8))
"""


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_kills_at_random_moments_lose_no_record(key, filled, rows, tmp_path):
    chance, kills = random.Random(0), int(os.environ.get("OBLIVIOUS_KILLS", 4))
    key.save(tmp_path / "key")
    with Services(tmp_path / "server") as services:
        with Client(services.location, key) as client:
            filled(client).upsert(["step"], np.zeros((1, 8), np.float32), [{"step": 0}])
        command = [sys.executable, "-c", WORKER, services.location, tmp_path / "key"]
        for _ in range(kills // 2):
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
                try:
                    acknowledged = max(int(worker.stdout.readline()) for _ in ("opened", "written"))
                    time.sleep(chance.uniform(0, 0.3))
                    kill_and_await_restart(services, "index")
                    time.sleep(chance.uniform(0, 0.8))
                    assert worker.poll() is None
                finally:
                    worker.kill()
                acknowledged = max([acknowledged, *map(int, worker.stdout)])
            with Client(services.location, key, state_dir=tmp_path / "checker") as client:
                collection = client.collection("c", take_over=True)
                found = {record.id: record for record in collection.export()}
                assert collection.verify().records == len(found)
            last = found["step"].metadata["step"]
            assert last in (acknowledged, acknowledged + 1)
            expected = {str(n): row for n, row in enumerate(rows)} | {"step": np.full(8, last)}
            for step in range(1, last + 1):
                ids = [f"made {step}", *(str(7 * step + n) for n in range(step % 7))]
                expected |= dict.fromkeys(ids, np.full(8, step))
            assert found.keys() == expected.keys()
            assert np.array_equal([found[id].object for id in expected], list(expected.values()))
    print(f"{kills} kills, {last} writes, no record lost")
    assert last > 0
