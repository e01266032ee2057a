"""Stopping, metrics, logs, and each client's share of a service."""

import asyncio
import io
import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection
from queue import SimpleQueue
from unittest.mock import Mock

import grpc
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from testkit.waiting import eventually
from veilsearch.client import Client, InvalidInput, Unavailable
from veilsearch.client.transport.health import check
from veilsearch.client.transport.meter import Meter
from veilsearch.services import Services, credentials, monitoring, server
from veilsearch.services.launcher import free_ports
from veilsearch.services.settings import PORTS
from veilsearch.v1.index_pb2 import ReadRequest, WriteRequest
from veilsearch.v1.index_pb2_grpc import IndexServiceStub
from veilsearch.v1.solver_pb2 import Problem

STREAMS, MEMORY_BYTES = 8, 16 << 20
MIB_OF_LIST = WriteRequest(slot=bytes(48), added=bytes(1 << 20))  # which is charged as 15 MiB


def with_metrics():
    return {"port": (first := free_ports(2 * PORTS)), "metrics_port": first + PORTS}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    limits = {"client_streams": STREAMS, "client_memory_bytes": MEMORY_BYTES}
    with Services(tmp_path_factory.mktemp("data"), **with_metrics(), **limits) as services:
        yield services


def metric(services, name, offset=0, **labels):
    connection = HTTPConnection("127.0.0.1", services.settings.metrics_port + offset)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


@pytest.fixture
def hold_open(limited):
    """Makes one exchange on a new stream, and leaves it open."""
    eventually(lambda: metric(limited, "veilsearch_open_calls") == 0)
    with ExitStack() as stack:

        def hold_open(method, request):
            stub = IndexServiceStub(stack.enter_context(grpc.insecure_channel(limited.address)))
            outbox = SimpleQueue()
            stack.callback(outbox.put, None)
            outbox.put(request)
            next(call := getattr(stub, method)(iter(outbox.get, None)))
            stack.callback(call.cancel)
            return call

        yield hold_open


def test_metrics_count_calls_and_bytes_on_loopback(limited, key):
    puts = metric(limited, "veilsearch_calls_total", 1, method="Put", status="OK")
    with Client(limited.location, key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(["a"], [[1]], payloads=[bytes(100_000)])
        before = metric(limited, "veilsearch_sent_bytes_total", method="Read")
        received = collection.query([0]).cost.bytes_received
        eventually(lambda: metric(limited, "veilsearch_sent_bytes_total", method="Read") == before + received)
    assert metric(limited, "veilsearch_calls_total", 1, method="Put", status="OK") == puts + 1
    assert metric(limited, "veilsearch_received_bytes_total", 1, method="Put") > 100_000
    assert metric(limited, "veilsearch_request_seconds_count", method="Read") >= 2
    for pid in limited.pids.values():
        listening = [each for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]
        assert [each.laddr.ip.removeprefix("::ffff:") for each in listening] == ["127.0.0.1"] * 2


def test_calls_at_work_are_limited_over_all_of_a_clients_connections(limited, hold_open, key):
    calls = [hold_open("Write", WriteRequest(slot=bytes(48))) for _ in range(STREAMS)]
    with Client(limited.location, key) as client:
        client._driver.timeout_s = 0.1  # for repeating
        with pytest.raises(Unavailable, match="8 calls at work"):
            client.collections()
        assert check(limited.location, ["index"], None, 30)[0][2] == "SERVING"
        calls[0].cancel()
        client._driver.timeout_s = 30
        assert client.collections() == []


def test_the_longest_idle_stream_makes_room(limited, hold_open, key):
    oldest, *others = [hold_open("Read", ReadRequest(slot=bytes(48))) for _ in range(STREAMS)]
    with Client(limited.location, key) as client:
        assert client.collections() == []
    assert oldest.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert not any(call.done() for call in others)


def test_more_clients_than_streams_all_get_their_answers(limited, key, tmp_path):
    def ask(number):
        with Client(limited.location, key, state_dir=tmp_path / str(number)) as client:
            collection = client.collection("c")
            return [collection.query([row], 1)[0].id for row in range(15)]

    with Client(limited.location, key) as client, ThreadPoolExecutor(3 * STREAMS) as pool:
        client.create_collection("c", "l1").upsert(None, [[row] for row in range(100)])
        assert list(pool.map(ask, range(3 * STREAMS))) == [list(map(str, range(15)))] * 3 * STREAMS


def test_metrics_show_what_is_stored_and_what_awaits_the_sweep(limited, key):
    names = "veilsearch_stored_bytes", "veilsearch_sweep_backlog"
    stored_bytes, backlog = (metric(limited, name) for name in names)
    with Client(limited.location, key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(["a", "b"], [[1], [2]], payloads=[bytes(1_000_000), None])
        assert metric(limited, names[0]) > stored_bytes + 1_000_000
        collection.update(["b"], [{"seen": True}])
        assert metric(limited, names[1]) > backlog


def test_memory_is_limited_over_all_of_a_clients_calls(limited, hold_open):
    first = hold_open("Write", MIB_OF_LIST)
    with pytest.raises(grpc.RpcError) as caught:
        list(hold_open("Write", MIB_OF_LIST))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    first.cancel()
    eventually(lambda: metric(limited, "veilsearch_held_bytes") == 0)
    hold_open("Write", MIB_OF_LIST)


def test_one_call_past_the_limit_is_told_to_use_smaller_batches(limited, key):
    with (
        Client(limited.location, key) as client,
        pytest.raises(InvalidInput, match=r"16 MiB.*smaller batches"),
    ):
        client._driver._transport.write([MIB_OF_LIST] * 50)


def test_the_solver_passes_on_a_refusal_from_the_gate(limited, key):
    with Client(limited.location, key) as client, pytest.raises(InvalidInput, match="16 MiB"):
        client._driver.timeout_s = 0.1  # for repeating
        client._driver.solve([Problem(transport={"costs": bytes(6 << 20)})], Meter())


def test_an_oversized_message_is_refused(limited):
    with grpc.insecure_channel(limited.settings.address("blobs")) as channel:
        call = channel.stream_stream("/veilsearch.v1.BlobStore/Put")(iter([bytes(5 << 20)]))
        assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


async def test_sweeps_go_on_after_one_that_fails_unexpectedly(monkeypatch, caplog):
    monkeypatch.setattr(server, "SHORTEST_SWEEP_S", 0)
    storage = Mock(**{"sweep.side_effect": [MemoryError, None, asyncio.CancelledError]})
    with ThreadPoolExecutor(1) as writers, pytest.raises(asyncio.CancelledError):
        await server._sweep(storage, writers, 0)
    assert "MemoryError" in caplog.text


class HeldPayload(io.RawIOBase):
    """It cannot be rewound, so its upload must succeed at the first attempt."""

    def __init__(self):
        self.parts, self.released = 40, threading.Event()

    def read(self, size):
        self.parts -= 1
        if self.parts == 20:
            self.released.wait()
        return bytes(size if self.parts > 0 else 0)


def test_sigterm_lets_an_upload_finish_and_takes_no_new_call(tmp_path, key, capfd):
    with (
        Services(tmp_path, **with_metrics(), log_level="debug") as services,
        Client(services.location, key) as client,
        ThreadPoolExecutor() as pool,
    ):
        collection, payload = client.create_collection("planted", "l1"), HeldPayload()
        written = pool.submit(collection.upsert, ["a"], [[1]], payloads=[payload])
        try:
            eventually(lambda: metric(services, "veilsearch_open_calls", 1) == 1)
            os.kill(services.pids["blobs"], signal.SIGTERM)
            eventually(lambda: check(services.location, ["blobs"], None, 5)[0][2] != "SERVING")
        finally:
            payload.released.set()
        assert written.result() == ["a"]
        assert len(collection.open_payload("a").read()) == 39 << 16
    log = capfd.readouterr().err
    assert "Put from ipv4:127.0.0.1: OK" in log
    assert "planted" not in log and key.owner.hex() not in log and "Traceback" not in log


@pytest.mark.parametrize(
    "text",
    ["postgresql://me:hunter2@db/x", "postgresql://me:a@hunter2@db", "user=me password=hunter2 host=db"],
)
def test_logs_lose_passwords(text):
    record = logging.makeLogRecord({"msg": "failed", "exc_info": (ValueError, ValueError(text), None)})
    line = monitoring._SafeFormatter().format(record)
    assert "db" in line and "hunter2" not in line


def test_text_from_elsewhere_cannot_drive_the_terminal_or_forge_a_line():
    error = ValueError("\x1b[2J\rforged\nforged")
    record = logging.makeLogRecord({"msg": "%s", "args": (error,), "exc_info": (ValueError, error, None)})
    first, *rest = monitoring._SafeFormatter().format(record).split("\n")
    assert first == r"\x1b[2J\rforged\nforged"
    assert rest and all(line.isprintable() and line.startswith("    ") for line in rest)


def test_metrics_show_when_the_certificate_expires(tmp_path):
    before = time.time()
    credentials.create(tmp_path, [], 30)
    after = time.time()
    with Services(tmp_path / "data", credentials=tmp_path / "server", **with_metrics()) as services:
        made_at = metric(services, "veilsearch_certificate_expiry_seconds") - 30 * 86_400
    assert int(before) <= made_at <= after
