"""Clients on a link that stalls and breaks, in threads, in event loops and after a fork."""

import asyncio
import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from testkit.waiting import eventually
from veilsearch.client import (
    AsyncClient,
    AsyncCollection,
    Client,
    Collection,
    InvalidInput,
    NotFound,
    PermissionDenied,
    Unavailable,
    VeilsearchError,
)
from veilsearch.client.transport.base import Interrupted
from veilsearch.client.transport.health import check
from veilsearch.services.errors import REFUSED
from veilsearch.services.launcher import free_ports
from veilsearch.simulator import Link

ROWS = np.arange(400).reshape(200, 2)


@pytest.fixture
def far(proxy, key):
    with Client(f"grpc://{proxy.address}", key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(None, ROWS)
        yield collection


def test_a_service_that_is_not_there_is_named(key):
    client = Client(f"grpc://127.0.0.1:{free_ports()}", key)
    with client, pytest.raises(Unavailable, match=r"cannot reach.*veilsearch serve"):
        client.collection("c")
    with pytest.raises(InvalidInput, match="closed"):
        client.collection("c")


def test_a_silent_link_is_an_error_and_then_heals(proxy, key, far):
    with Client(f"grpc://{proxy.address}", key, timeout_s=1) as impatient:
        collection = impatient.collection("c")
        proxy.stall()
        with pytest.raises(Unavailable, match="silent for 1 s"):
            collection.query([0, 0])
        proxy.resume()
        assert collection.query([0, 0])[0].id == "0"


@pytest.mark.slow
def test_a_slow_reply_is_not_a_silent_one(proxy, key, client):
    client.create_collection("wide", "l2", "brute").upsert(
        None, np.random.default_rng(0).normal(size=(600, 1000))
    )
    proxy.link = Link(down_mbit=12)
    with Client(f"grpc://{proxy.address}", key, timeout_s=2) as impatient:
        assert impatient.collection("wide").query(np.zeros(1000)).cost.seconds > 2


def test_queries_and_payloads_survive_cuts(proxy, far):
    for row in range(10):
        proxy.cut()
        far.upsert([str(row)], ROWS[row : row + 1], payloads=[bytes([row])])
        proxy.cut()
        assert far.query(ROWS[row])[0].id == str(row)
        assert far.open_payload(str(row)).read() == bytes([row])


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_write_whose_reply_is_lost_is_applied_once(proxy, far, client, monkeypatch, overtaken):
    direct, transport = client.collection("c"), far._engine.slot.driver._transport
    write, losing = transport.write, threading.Event()

    def write_unheard(requests):
        if not losing.is_set():
            proxy.stall(up=False)
            losing.set()
        return write(requests)

    monkeypatch.setattr(transport, "write", write_unheard)
    with ThreadPoolExecutor() as pool:
        written = pool.submit(far.upsert, None, [[-1, -1]])
        eventually(lambda: direct.count() == 201)
        if overtaken:
            direct.upsert(["later"], [[5, 5]])
        proxy.cut()
        proxy.resume()
        assert written.result() == ["200"]
    assert far.verify().records == 201 + overtaken


def test_a_cut_commit_stays_in_doubt_when_its_repeat_is_refused(client, monkeypatch):
    collection, transport = client.create_collection("c", "l1"), client._driver._transport
    errors = iter([Interrupted("the reply was lost"), PermissionDenied("the token is revoked")])

    def write(requests, send=transport.write):
        if isinstance(error := next(errors), Interrupted):
            send(requests)
        raise error

    monkeypatch.setattr(transport, "write", write)
    with pytest.raises(Unavailable, match=r"token is revoked.*may or may not be stored"):
        collection.upsert(["a"], [[1]])
    assert collection.count() == 1


@pytest.mark.parametrize("mark", [(), (REFUSED,)], ids=["from a proxy", "from the service"])
@pytest.mark.parametrize("status", ["INVALID_ARGUMENT", "INTERNAL", "UNAVAILABLE"])
def test_a_servers_text_cannot_drive_the_terminal(key, status, mark):
    def refuse(_, context):
        context.set_trailing_metadata(mark)
        context.abort(grpc.StatusCode[status], "\x1b[2J\x9b\nforged")

    class Refusing(grpc.GenericRpcHandler):
        def service(self, _):
            return grpc.stream_stream_rpc_method_handler(refuse)

    server = grpc.server(ThreadPoolExecutor(2), [Refusing()])
    location = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with Client(location, key) as client, pytest.raises(VeilsearchError) as caught:
            client._driver.timeout_s = 0.001  # for repeating
            client.collection("c")
        for text in (str(caught.value), check(location, ["index"], None, 30)[0][2]):
            assert text.isprintable() and r"\x1b[2J\x9b\nforged" in text
    finally:
        server.stop(None)


def test_racing_writers_lose_nothing_and_readers_see_no_mixture(location, key, tmp_path):
    def write(writer):
        with Client(location, key, state_dir=tmp_path / str(writer)) as client:
            collection = client.create_collection("c", "l1", exist_ok=True)
            for turn in range(8):
                collection.upsert(None, [[writer, turn]], payloads=[bytes([writer, turn])])
                size = 1 + (writer + turn) % 5
                metadata = [{"doc": "d", "size": size}] * size
                collection.upsert(
                    [f"d{n}" for n in range(size)], [[100, 100]] * size, metadata, None, {"doc": "d"}
                )

    with ThreadPoolExecutor() as pool, Client(location, key) as client:
        writers = [pool.submit(write, writer) for writer in range(4)]
        collection = client.create_collection("c", "l1", exist_ok=True)
        while not all(writer.done() for writer in writers):
            passages = collection.query([100, 100], radius=0)
            assert all(hit.metadata["size"] == len(passages) for hit in passages)
        for writer in writers:
            writer.result()
        counted = collection.get(map(str, range(32)))
        assert sorted(tuple(record.object) for record in counted.values()) == [
            (w, t) for w in range(4) for t in range(8)
        ]
        assert collection.verify().payloads == 32


def test_threads_share_a_client(far):
    def work(row):
        far.upsert([f"new{row}"], [[1000 + row, 0]])
        return far.query([1000 + row, 0])[0].id, far.query(ROWS[row])[0].id

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(40))) == [(f"new{row}", str(row)) for row in range(40)]


def test_an_iteration_outlives_its_snapshot(far, client):
    hits = far.iter_nearest([0, 0])
    first = [next(hits).id for _ in range(5)]
    client.collection("c").delete(["100"])
    client.collection("c").compact()
    assert first + [hit.id for hit in hits] == [str(row) for row in range(200) if row != 100]


FORKING = """
import os, sys
from veilsearch.client import Client, Key, Unavailable
key = Key.generate()
collection = Client(sys.argv[1], key).create_collection("c", "l1")
collection.upsert(["a"], [[1]])
collection.query([0])
if not os.fork():
    for attempt in (lambda: collection, lambda: Client(sys.argv[1], key).collection("c")):
        try:
            print(attempt().query([0])[0].id, flush=True)
        except Unavailable as error:
            print("fork" in str(error), flush=True)
    os._exit(0)
os.wait()
print(collection.query([0])[0].id)
"""


def test_a_forked_child_works_or_fails_at_once(location):
    output = subprocess.run(
        [sys.executable, "-c", FORKING, location], capture_output=True, text=True, timeout=60
    )
    assert output.stdout.split() == ["True", "True" if "://" in str(location) else "a", "a"]


async def test_the_blocking_client_works_inside_an_event_loop(far):
    assert far.query([0, 0])[0].id == "0"


@pytest.mark.parametrize(("blocking", "awaited"), [(Client, AsyncClient), (Collection, AsyncCollection)])
def test_async_has_every_method_with_the_same_signature(blocking, awaited):
    for name, method in vars(blocking).items():
        if callable(method) and not name.startswith("_"):
            assert list(inspect.signature(getattr(awaited, name)).parameters) == list(
                inspect.signature(method).parameters
            )


async def test_the_async_client(location, key):
    async with AsyncClient(location, key, timeout_s=20) as client:
        collection = await client.create_collection("c", "l1")
        await collection.upsert(None, ROWS, payloads=[b"scan"] + [None] * 199)
        results = await asyncio.gather(*(collection.query(row, k=1) for row in ROWS))
        assert [result[0].id for result in results] == [str(row) for row in range(200)]
        assert [hit.id async for hit in collection.iter_nearest([0, 0])] == [str(row) for row in range(200)]
        assert len([record async for record in collection.export()]) == 200
        async with await collection.open_payload("0") as payload:
            assert await payload.read() == b"scan"
        with pytest.raises(NotFound):
            await client.collection("absent")


async def test_a_cancelled_call_stops_and_spoils_no_other(proxy, key, far):
    async with AsyncClient(f"grpc://{proxy.address}", key) as client:
        collection = await client.collection("c")
        proxy.stall()
        for call in (collection.query([398, 399]), collection.delete(["0"])):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(call, 0.2)
        proxy.resume()
        await collection.upsert(["queued behind the delete"], [[9, 9]])
        assert (await collection.query([0, 1]))[0].id == "0"


INTERRUPTED_CLOSES = """
import random, signal, sys
from veilsearch.client import Client, Key

signal.signal(signal.SIGALRM, signal.default_int_handler)
delays = random.Random(0)
for _ in range(60):
    client = Client(sys.argv[1], Key.generate())
    client.create_collection("c", "l1")
    try:
        signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-3))
        client.close()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
"""


def test_ctrl_c_while_a_client_closes_lets_the_process_end(services):
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_CLOSES, services.location], timeout=60)
    assert done.returncode == 0
