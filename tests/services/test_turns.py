"""Turns at a slot's head: a writer that loses keeps its place, but not for ever."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from testkit.waiting import eventually
from veilsearch.client import Client
from veilsearch.services import turns
from veilsearch.simulator import Link, Proxy


async def test_a_losers_retry_comes_before_those_who_wait(monkeypatch):
    monkeypatch.setattr(turns, "KEPT_S", 3600)
    turn, order = turns.Turns().at(b"slot"), []

    async def commit(lease):
        await turn.take(lease)
        order.append(lease)
        turn.release()

    await turn.take(b"loser")
    first, cancelled, second = (asyncio.create_task(commit(lease)) for lease in (b"1", b"gone", b"2"))
    turn.keep_for(b"loser")
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.gather(commit(b"loser"), first, second)
    assert order == [b"loser", b"1", b"2"]


async def test_a_loser_that_never_retries_gives_up_its_turn(monkeypatch):
    monkeypatch.setattr(turns, "KEPT_S", 0.01)
    every = turns.Turns()
    await (turn := every.at(b"slot")).take(b"killed")
    turn.keep_for(b"killed")
    await every.at(b"another slot").take(b"other")
    await every.at(b"slot").take(b"next")
    late = asyncio.create_task(turn.take(b"killed"))
    await asyncio.sleep(0)
    assert not late.done()
    turn.release()
    await late


async def test_a_loser_that_gives_up_holds_nobody_back(monkeypatch):
    monkeypatch.setattr(turns, "KEPT_S", 3600)
    await (turn := turns.Turns().at(b"slot")).take(b"loser")
    turn.keep_for(b"loser")
    waiting = asyncio.create_task(turn.take(b"next"))
    turn.give_up(b"stranger")
    await asyncio.sleep(0)
    assert not waiting.done()
    turn.give_up(b"loser")
    await waiting


def test_a_writer_on_a_long_link_wins_beside_quick_ones(services, client, key, tmp_path):
    collection, stop = client.create_collection("c", "l1"), threading.Event()
    collection.upsert(None, [[n] for n in range(2000)])

    def write_quickly(n):
        with Client(services.location, key, state_dir=tmp_path / str(n)) as quick:
            (its := quick.collection("c"))._engine.close()  # after a fold the slow one would have to read
            while not stop.is_set():
                its.upsert(None, [[n]])

    with (
        Proxy(services.address, Link(rtt_ms=60)) as proxy,
        Client(f"grpc://{proxy.address}", key, state_dir=tmp_path / "slow", timeout_s=5) as slow,
        ThreadPoolExecutor(2) as pool,
    ):
        its, writers = slow.collection("c"), pool.map(write_quickly, range(2))
        try:
            eventually(lambda: collection.count() > 2005)
            ids = [id for _ in range(3) for id in its.upsert(None, [[-1]])]
        finally:
            stop.set()
        list(writers)
    assert [hit.id for hit in collection.query([-1], radius=0)] == ids
