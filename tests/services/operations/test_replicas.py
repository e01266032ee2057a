"""Several replicas: failing over, the memory of versions, and many clients at once."""

import shutil

import numpy as np
import pytest

from testkit import crashing, crowding, histories, subjects
from veilsearch.client import Client, IntegrityError, InvalidInput, Unavailable
from veilsearch.client.transport.location import Location
from veilsearch.client.transport.meter import Meter
from veilsearch.services import Services
from veilsearch.services.launcher import free_ports
from veilsearch.services.settings import PORTS
from veilsearch.services.storage.backend import RECLAIM_EVERY
from veilsearch.simulator import Proxy
from veilsearch.v1.solver_pb2 import Problem

CROWD = {"writers": 4, "readers": 8, "writes_each": 3}


def prefer(client, port):
    """Clients pick a replica at random, and a test of failing over needs the one that fails."""
    transport = client._driver._transport
    for offset, channel in enumerate((transport._index, transport._blobs, transport._solver)):
        channel._address = f"127.0.0.1:{port + offset}"


@pytest.mark.parametrize(
    "spelling", ["grpc://b:7400,a:9", "grpc://A:9, b", "grpc://a:9,grpc://b:7400/", "grpc://a:9,b,a:9"]
)
def test_spellings_of_one_location(spelling):
    assert Location.parse(spelling).addresses("blobs") == ["a:10", "b:7401"]


@pytest.mark.parametrize(
    "location",
    [
        "grpc://a,",
        "grpc://a:0",
        "grpc://a:65535",
        "grpc://a,grpcs://b",
        "grpc://u:p@a",
        "http://a",
        "grpc://",
    ],
)
def test_malformed_locations(location):
    with pytest.raises(InvalidInput, match="list replicas as"):
        Location.parse(location)


def test_all_three_services_fail_over_from_a_replica_that_was_never_there(services, key):
    absent = free_ports()
    with Client(f"{services.location},127.0.0.1:{absent}", key) as client:
        prefer(client, absent)
        collection = client.create_collection("c", "l1")
        collection.upsert(["a"], [[1]], payloads=[b"scan"])
        assert collection.open_payload("a").read() == b"scan"
        with pytest.raises(InvalidInput, match="the service says"):
            client._driver.solve([Problem()], Meter())


def test_when_no_replica_is_there_each_is_named(key):
    ports = (first := free_ports(2 * PORTS)), first + PORTS
    with (
        Client(f"grpc://127.0.0.1:{ports[0]},127.0.0.1:{ports[1]}", key) as client,
        pytest.raises(Unavailable, match=f"cannot reach .*{ports[0]} or .*{ports[1]}"),
    ):
        client.collections()


@pytest.mark.slow
def test_a_silent_replica_fails_no_query(services, proxy, key, client):
    client.create_collection("c", "l1").upsert(["a"], [[1]])
    with Client(f"{services.location},{proxy.address}", key, timeout_s=2) as both:
        prefer(both, proxy.port)
        collection = both.collection("c")
        proxy.stall()
        assert collection.query([0])[0].id == "a"
        assert collection.query([0]).cost.rounds == 1  # it has stayed with the other


def test_a_rollback_is_seen_however_the_replicas_are_listed(key, tmp_path):
    data, port = tmp_path / "data", free_ports()
    with Client(data, key) as client:
        client.create_collection("c", "l1")
    shutil.copytree(data, tmp_path / "old")
    with Services(data, port) as services, Proxy(services.address) as proxy:
        one, two = services.address, proxy.address
        with Client(f"grpc://{one},{two}", key) as client:
            client.collection("c").upsert(["a"], [[1]])
        shutil.rmtree(data)
        shutil.copytree(tmp_path / "old", data)
        crashing.kill_and_await_restart(services, "index")
        for listed in (f"{two},{one}", one, two, f"127.0.0.1:{free_ports()},{two}"):
            with (
                Client(f"grpc://{listed}", key) as client,
                pytest.raises(IntegrityError, match="rolled back"),
            ):
                client.collection("c")
        with Client(f"grpc://{two},{one}", key) as client:
            client.accept("c")
            assert client.collection("c").count() == 0


@pytest.mark.parametrize("scheme", subjects.SHARED)
@pytest.mark.slow
def test_a_crowd_on_sqlite(services, tmp_path, scheme):
    assert crowding.run(services.location, tmp_path, scheme, writers=2, readers=4, writes_each=2)[0] == 4


@pytest.mark.slow
def test_a_crowd_on_two_replicas_outlives_one(scaled, tmp_path):
    settings, _ = scaled
    with Services(**settings) as survivor, Services(**settings) as doomed:
        location = f"{survivor.location},{doomed.address}"
        checked = crowding.run(
            location, tmp_path, "ehi", **CROWD, midway=lambda: crowding.kill_replica(doomed)
        )
    assert checked[0] == 12


def test_an_oblivious_collection_is_recovered_and_taken_over_at_another_replica(scaled, key, tmp_path):
    def cut_short(client, call, write_backs):
        """End the client as a kill would, just before it sends a later write-back."""
        transport, allowed = client._driver._transport, iter(range(write_backs))

        def write(requests, send=transport.write):
            if next(allowed, None) is None:
                raise Unavailable("killed")
            return send(requests)

        transport.write = write
        with pytest.raises(Unavailable, match="killed"):
            call()
        client._driver.close()

    settings, _ = scaled
    rows, batch = np.random.default_rng(0).normal(size=(3000, 8)).astype(np.float32), list(map(str, range(8)))
    with (
        Services(**settings) as one,
        Services(**settings) as two,
        Client(one.location, key, state_dir=tmp_path / "first") as first,
        Client(two.location, key, state_dir=tmp_path / "second") as second,
        Client(one.location, key, state_dir=tmp_path / "third") as third,
    ):
        old = first.create_collection("c", "l2", "oblivious", candidates=16)
        old.upsert(None, rows)
        old.update(batch, [{"by": "first"}] * 8)
        # Of its three operations, the second has stored half of the batch and the third only its intent.
        cut_short(first, lambda: old.upsert(batch, -rows[:8], [{"by": "nobody"}] * 8), write_backs=2)
        waiting, second._driver.timeout_s = (
            second.collection("c"),
            0.2,
        )  # for the claim; the link keeps its own
        with pytest.raises(Unavailable, match="in use"):
            waiting.get(batch)

        fenced = second.collection("c", take_over=True)
        assert [record.metadata for record in fenced.get(batch).values()] == [{"by": "first"}] * 8
        while fenced.info().version <= RECLAIM_EVERY:  # so that the bucket is tidied under the client
            assert len(fenced.query(rows[0])) == 10
        assert fenced.delete(["0"]) == 1

        new = third.collection("c", take_over=True)
        with pytest.raises(Unavailable, match="in use"):
            fenced.delete(["1"])
        assert new.verify().records == 2999
        new.compact()
        found = new.get()
        assert np.array_equal([found[str(n)].object for n in range(1, 3000)], rows[1:])


def test_a_database_that_is_down_is_named_without_its_password(scaled, key, capfd):
    settings, database = scaled
    with Services(**settings) as services, Client(services.location, key) as client:
        client.create_collection("c", "l1").upsert(["a"], [[1]])
        database.stop()
        try:
            with pytest.raises(Unavailable, match=r"the service says.*PostgreSQL") as caught:
                client._driver.timeout_s = 0.1  # for repeating; the service takes longer to give up
                client.collection("c")
        finally:
            client._driver.timeout_s = 60
            database.start()
        assert client.collection("c").count() == 1
    log = capfd.readouterr().err
    assert "UNAVAILABLE" in log
    assert database.password not in f"{caught.value} {log} {services.settings!r}"


@pytest.mark.slow
def test_a_history_on_two_replicas_is_linearizable(scaled, tmp_path, monkeypatch):
    settings, _ = scaled
    with Services(**settings) as one, Services(**settings) as two:
        location = f"{one.location},{two.address}"
        histories.run(location, tmp_path, "ehi", 0, monkeypatch, processes=2, threads=2, calls=15, kills=1)
