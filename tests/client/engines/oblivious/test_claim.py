"""One client at a time: waiting for the claim, taking it over, and freeing it as a process ends."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from veilsearch.client import Client, Unavailable

PRELUDE = """
import asyncio, signal, sys, time
import numpy as np
from veilsearch.client import AsyncClient, Client, Key

arguments = sys.argv[1], Key.load(sys.argv[2])
"""
IDLE = """
Client(*arguments).collection("c").query([0] * 8)
print(flush=True)
time.sleep(60)
"""
WRITING = """
collection = Client(*arguments).collection("c")
for step in range(10**6):
    collection.upsert(list("0123456789"), np.zeros((10, 8), np.float32), [{"n": step}] * 10)
    print(flush=True)
"""
AWAITING = """
async def main():
    collection = await AsyncClient(*arguments).collection("c")
    await collection.query([0] * 8)
    print(flush=True)
    await asyncio.sleep(60)

asyncio.run(main())
"""
OWN_HANDLERS = """
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
"""


def impatient(client):
    """Shorten the wait for a claim, and leave the link its own timeout."""
    client._driver.timeout_s = 0.2
    return client


def test_a_second_client_gives_up_after_its_timeout(location, key, filled, rows, tmp_path):
    with Client(location, key, state_dir=tmp_path / "elsewhere") as second:
        with Client(location, key) as first:
            filled(first, 600).upsert(["late"], rows[:1] + 9)
            other = impatient(second).collection("c")
            assert other.count() == other.info().count == 601
            for call in (lambda: other.query(rows[0]), lambda: other.delete(["0"]), other.compact):
                with pytest.raises(Unavailable, match=r"in use.*take_over"):
                    call()
        assert other.query(rows[0] + 9)[0].id == "late"


def test_a_second_client_waits_for_the_first_to_close(services, client, key, tap, filled, rows):
    held = filled(client, 600)
    with Client(services.location, key) as second, ThreadPoolExecutor(1) as pool:
        other, wire = second.collection("c"), tap(second)
        answer = pool.submit(other.query, rows[0] + 9)
        while len(wire.calls) < 2 and not answer.done():
            time.sleep(0.01)
        held.upsert(["late"], rows[:1] + 9)
        assert not any(call.read for call in wire.calls)
        client.close()
        assert answer.result()[0].id == "late"


@pytest.mark.parametrize("same_machine", [False, True])
def test_a_takeover_fences_the_old_client(services, client, key, tap, filled, rows, tmp_path, same_machine):
    wire, old = tap(client), filled(client, 600)
    impatient(client)
    with Client(services.location, key, state_dir=None if same_machine else tmp_path / "new") as other:
        new = other.collection("c", take_over=True)
        new.delete(["0"])
        wire.take()
        for call in (lambda: old.upsert(["stale"], rows[:1]), lambda: old.query(rows[0])):
            with pytest.raises(Unavailable, match="in use"):
                call()
        calls = wire.take()
        assert not any(call.received or call.written for call in calls)
        assert sum(bool(call.read) for call in calls) == (not same_machine)
    assert old.get(["0", "stale", "1"]).keys() == {"1"}


@pytest.fixture
def running(services, key, filled, tmp_path):
    """Starts a program on a collection, waits for its first line, and afterwards checks that it freed it."""

    @contextmanager
    def run(program):
        with Client(services.location, key) as client:
            filled(client, 3000).update(list("0123456789"), [{"n": -1}] * 10)
        key.save(tmp_path / "key")
        command = [sys.executable, "-c", PRELUDE + program, services.location, tmp_path / "key"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline(), process.stderr.read()
                yield process
            finally:
                process.kill()
            assert process.stderr.read() == b""
        with Client(services.location, key) as client:
            collection = impatient(client).collection("c")
            assert len({record.metadata["n"] for record in collection.get(list("0123456789")).values()}) == 1
            assert collection.verify().records == 3000

    return run


def test_a_script_that_never_closes_leaves_the_collection_free(running):
    with running(IDLE.replace("time.sleep(60)", "")) as process:
        assert process.wait() == 0


@pytest.mark.parametrize(
    ("program", "stop"),
    [(IDLE, signal.SIGHUP), (WRITING, signal.SIGTERM), (AWAITING, signal.SIGTERM)],
    ids=["idle", "writing", "awaiting"],
)
def test_a_stop_signal_frees_the_collection_and_still_ends_the_process(running, program, stop):
    with running(f"signal.signal({stop:d}, signal.SIG_DFL)" + program) as process:
        process.send_signal(stop)
        assert process.wait() == -stop


def test_a_program_keeps_its_own_handlers(running):
    with running(OWN_HANDLERS + IDLE) as process:
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 7


def test_a_release_that_hangs_does_not_keep_the_process_alive():
    program = """
import signal, threading, time
from veilsearch.client.engines.oblivious import shutdown

shutdown.GRACE_S = 0.1
shutdown.register(threading.Event().wait)
signal.raise_signal(signal.SIGTERM)
time.sleep(60)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGTERM
