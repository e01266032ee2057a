"""The services behind one TLS port of nginx."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from testkit import backends
from testkit.ingress import Nginx, behind_nginx
from testkit.waiting import eventually
from veilsearch.client import Client, InvalidInput, PermissionDenied, Unavailable
from veilsearch.client.transport.health import check
from veilsearch.client.transport.meter import Meter
from veilsearch.simulator import Proxy
from veilsearch.v1.index_pb2 import ReadRequest, WriteRequest
from veilsearch.v1.solver_pb2 import Problem

DEFAULT_BODY_LIMIT = {"client_max_body_size 0;": ""}
ROWS = np.random.default_rng(0).normal(size=(600, 1000))  # several times that limit, which is 1 MiB


@pytest.fixture(scope="module")
def nginx(tmp_path_factory):
    backends.require()
    folder = tmp_path_factory.mktemp("ingress")
    with behind_nginx(folder, data=folder / "data") as running:
        yield running


@pytest.fixture
def through(nginx, tmp_path, key):
    """A client behind another nginx, whose configuration has these changes."""

    @contextmanager
    def through(changes):
        made = Path(nginx.services.settings.credentials).parent
        with (
            Nginx(tmp_path, nginx.services, made, changes) as changed,
            Client(changed.location, key, **changed.access) as client,
        ):
            yield client

    return through


def test_every_service_works_behind_one_port(nginx, key):
    content = os.urandom(5 << 20)
    with Client(nginx.location, key, **nginx.access) as client:
        collection = client.create_collection("c", "l2", "brute")
        collection.upsert(None, ROWS, payloads=[content] + [None] * (len(ROWS) - 1))
        assert collection.query(ROWS[7])[0].id == "7"
        assert collection.open_payload("0").read() == content
        assert client.collections() == ["c"]
        with pytest.raises(InvalidInput, match="the service says"):  # so it got as far as the solver
            client._driver.solve([Problem()], Meter())
        client.drop_collection("c")
    rows = check(nginx.location, ["index", "blobs", "lp"], nginx.access["ca_file"], 30)
    assert [row[1:] for row in rows] == [(nginx.address, "SERVING")] * 3


def test_a_refusal_passes_through(nginx, key):
    with (
        Client(nginx.location, key, ca_file=nginx.access["ca_file"]) as client,
        pytest.raises(PermissionDenied, match="no token was given"),
    ):
        client.collections()


def test_a_first_upload_is_repeated_at_a_port_that_has_answered_before(nginx, key):
    with Client(nginx.location, key, **nginx.access) as client:
        collection, transport = client.create_collection("c", "l1"), client._driver._transport

        def while_nginx_restarts(requests, send=transport.put_blobs):
            del transport.put_blobs
            nginx.stop()
            try:
                send(requests)
            finally:
                nginx.start()

        transport.put_blobs = while_nginx_restarts
        collection.upsert(["a"], [[1]], payloads=[b"scan"])
        assert collection.open_payload("a").read() == b"scan"


def test_rounds_never_add_up_to_the_default_body_limit(through, key):
    request, meter = ReadRequest(slot=key.slot("c"), addresses=bytes(100_000), held={"sequence": 1}), Meter()
    with through(DEFAULT_BODY_LIMIT) as client:
        for _ in range(40):
            client._driver.read([request], meter)
    assert meter.rounds == 40


def test_a_write_past_the_body_limit_names_it(through):
    with through(DEFAULT_BODY_LIMIT) as client:
        collection = client.create_collection("c", "l2", "brute")
        client._driver.timeout_s = 0.1  # for repeating
        with pytest.raises(Unavailable, match="size of a request's body"):
            collection.upsert(None, ROWS)
        with pytest.raises(Unavailable, match="size of a request's body"):
            collection.upsert(None, ROWS[:1], payloads=[bytes(3 << 20)])
        assert collection.verify().records == 0


def test_a_missing_route_is_named(through):
    with (
        through({"/veilsearch.v1.IndexService/": "/elsewhere/"}) as client,
        pytest.raises(Unavailable, match="HTTP 404; route each service"),
    ):
        client.collections()


@pytest.mark.parametrize("heals", [True, False])
def test_a_commit_that_nginx_resets_is_repeated_or_in_doubt(nginx, through, key, heals):
    """The cut is behind nginx and after the reply has begun, so all that nginx can do is reset the stream."""
    with (
        Proxy(nginx.services.address, ports=1) as behind,
        through({f":{nginx.services.settings.port};": f":{behind.port};"}) as client,
        Client(nginx.location, key, **nginx.access) as direct,
        ThreadPoolExecutor() as pool,
    ):
        collection, transport = client.create_collection("c", "l1"), client._driver._transport

        def with_replies_held(requests):
            *parts, commit = requests
            yield WriteRequest(slot=commit.slot)  # the call begins with its first request
            [watch], sender, replied = transport._index._watches, threading.get_ident(), threading.Event()
            progress = watch.progress

            def noting_replies():
                progress()
                if threading.get_ident() != sender:
                    replied.set()

            watch.progress = noting_replies
            yield from [WriteRequest(slot=commit.slot), *parts]
            eventually(replied.is_set)
            behind.stall(up=False)
            yield commit

        def write(requests, send=transport.write):
            del transport.write
            return send(with_replies_held(requests))

        transport.write = write
        client._driver.timeout_s = 30 if heals else 0.1  # for repeating
        written = pool.submit(collection.upsert, None, [[1]])
        eventually(lambda: direct.collection("c").count() == 1)
        if heals:
            behind.cut()
            behind.resume()
            assert written.result() == ["0"]
        else:
            behind.close()
            with pytest.raises(Unavailable, match="may or may not be stored"):
                written.result()
        assert direct.collection("c").verify().records == 1
