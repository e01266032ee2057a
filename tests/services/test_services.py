"""The services as processes, and the requests that they refuse."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from testkit.waiting import eventually, is_running
from veilsearch.client import Client, Key
from veilsearch.client.store import manifests
from veilsearch.services import Services
from veilsearch.services.launcher import free_ports
from veilsearch.services.settings import CannotServe
from veilsearch.v1 import chain
from veilsearch.v1.blobs_pb2 import PutRequest
from veilsearch.v1.blobs_pb2_grpc import BlobStoreStub
from veilsearch.v1.index_pb2 import DropRequest, Held, ListRequest, ReadRequest, WriteRequest
from veilsearch.v1.index_pb2_grpc import IndexServiceStub
from veilsearch.v1.manifest_pb2 import Manifest


@pytest.mark.parametrize(
    ("service", "name"), [("index", "IndexService"), ("blobs", "BlobStore"), ("lp", "LPSolverService")]
)
def test_health_and_reflection(services, service, name):
    with grpc.insecure_channel(services.settings.address(service)) as channel:
        request = health_pb2.HealthCheckRequest(service=f"veilsearch.v1.{name}")
        assert (
            health_pb2_grpc.HealthStub(channel).Check(request).status
            == health_pb2.HealthCheckResponse.SERVING
        )
        assert request.service in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_port_in_use_is_an_error(services, tmp_path):
    with pytest.raises(CannotServe, match="port is in use"), Services(tmp_path, services.settings.port):
        pass


def test_a_killed_service_is_restarted_and_the_client_carries_on(key, tmp_path):
    with Services(tmp_path / "server") as services, Client(services.location, key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(["a"], [[1]], payloads=[b"scan"])
        before = services.pids
        for pid in before.values():
            os.kill(pid, signal.SIGKILL)
        assert collection.query([0])[0].id == "a"
        assert collection.open_payload("a").read() == b"scan"
        assert services.pids["index"] != before["index"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_serve_leaves_no_orphan(tmp_path, how):
    command = [
        Path(sys.executable).with_name("veilsearch"),
        "serve",
        "--data",
        tmp_path,
        "--port",
        str(free_ports()),
    ]
    as_background_job = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    with subprocess.Popen(as_background_job + command, stderr=subprocess.PIPE, text=True) as serve:
        try:
            assert "serving" in serve.stderr.readline()
            children = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
            children = [
                int(pid) for pid, parent in map(str.split, children.splitlines()) if int(parent) == serve.pid
            ]
        finally:
            serve.send_signal(how)
        assert len(children) >= 2
        eventually(lambda: not any(map(is_running, children)))
        assert serve.wait() == (-how if how is signal.SIGKILL else 0)


@pytest.fixture
def stub(services):
    with grpc.insecure_channel(services.address) as channel:
        yield IndexServiceStub(channel)


def head_of(stub, slot):
    signed = next(stub.Read(iter([ReadRequest(slot=slot, held=Held())]))).head.signed
    return signed, chain.version_of(signed, Manifest.FromString(signed.manifest))


def refusal(call, *requests):
    with pytest.raises(grpc.RpcError) as caught:
        list(call(iter(requests)))
    return f"{caught.value.code().name}: {caught.value.details()}"


def test_a_commit_needs_the_owners_signature_on_everything(client, key, stub):
    collection, slot = client.create_collection("c", "l1"), key.slot("c")
    collection.upsert(["a"], [[1]])
    _, version = head_of(stub, slot)

    def commit(signer, added=b"", **request):
        changes = chain.changes_hash(added, b"")
        manifest = Manifest(slot=slot, write_id=os.urandom(16), rebuilt=True, changes_hash=changes)
        request.setdefault("permit", key.sign(chain.PERMIT_CONTEXT + slot + manifest.write_id))
        return WriteRequest(
            slot=slot, added=added, commit=manifests.sign(signer, manifest, version), **request
        )

    assert "PERMISSION_DENIED: the commit is not signed" in refusal(stub.Write, commit(Key.generate()))
    assert "PERMISSION_DENIED: the lists" in refusal(stub.Write, commit(key, retired=bytes(16)))
    assert "FAILED_PRECONDITION: an upload is missing" in refusal(stub.Write, commit(key, added=bytes(16)))
    assert "PERMISSION_DENIED: the write has no permit" in refusal(stub.Write, commit(key, permit=b""))
    assert head_of(stub, slot)[1] == version
    assert collection.verify().records == 1


def test_only_the_owner_uploads_to_a_slot(services, client, key, stub):
    client.create_collection("c", "l1")
    slot, lease = key.slot("c"), bytes(16)
    permits = [
        b"",
        Key.generate().sign(chain.PERMIT_CONTEXT + slot + lease),
        key.sign(chain.PERMIT_CONTEXT + key.slot("other") + lease),
        key.sign(chain.PERMIT_CONTEXT + slot + b"another lease..."),
    ]
    with grpc.insecure_channel(services.settings.address("blobs")) as channel:
        for permit in permits:
            pages = WriteRequest(slot=slot, lease=lease, permit=permit, pages=[b"x"])
            blob = PutRequest(slot=slot, lease=lease, permit=permit, address=bytes(16), data=b"x", last=True)
            assert refusal(stub.Write, pages).startswith("PERMISSION_DENIED")
            assert refusal(BlobStoreStub(channel).Put, blob).startswith("PERMISSION_DENIED")


def test_a_recorded_drop_cannot_be_replayed_after_a_restore(key, tmp_path, monkeypatch):
    data, recorded = tmp_path / "server", []
    with Client(data, key) as client:
        client.create_collection("c", "l1").upsert(["a"], [[1]])
    shutil.copytree(data, tmp_path / "backup")
    with Client(data, key) as client:
        drop = client._driver.drop
        monkeypatch.setattr(
            client._driver,
            "drop",
            lambda answer: drop(lambda said: recorded.append(answer(said)) or recorded[0]),
        )
        client.drop_collection("c")
    [request] = recorded
    permit = key.sign(
        chain.PERMIT_CONTEXT + request.slot + Manifest.FromString(request.tombstone.manifest).write_id
    )
    with Services(tmp_path / "backup") as restored, grpc.insecure_channel(restored.address) as channel:
        stub = IndexServiceStub(channel)
        assert refusal(stub.Drop, request).startswith("PERMISSION_DENIED")
        assert refusal(stub.Drop, DropRequest(slot=request.slot, tombstone=request.tombstone)).startswith(
            "PERM"
        )
        written = WriteRequest(slot=request.slot, commit=request.tombstone, permit=permit)
        assert "committed with Drop" in refusal(stub.Write, written)
        with Client(restored.location, key, state_dir=tmp_path / "other") as client:
            assert client.collection("c").verify().records == 1


def test_listing_needs_a_signature_of_this_calls_challenge(key, stub):
    earlier = ListRequest(owner=key.owner, signature=key.sign(chain.LISTING_CONTEXT + bytes(32)))
    assert refusal(stub.List, earlier).startswith("PERMISSION_DENIED")


def test_malformed_requests_are_refused(key, stub):
    assert "slot has 48 bytes" in refusal(stub.Read, ReadRequest(slot=b"../.."))
    assert "addresses have 16 bytes" in refusal(stub.Read, ReadRequest(slot=key.slot("c"), addresses=b"x"))
    permit = key.sign(chain.PERMIT_CONTEXT + key.slot("c") + bytes(16))
    assert "create it first" in refusal(
        stub.Write, WriteRequest(slot=key.slot("c"), lease=bytes(16), permit=permit, pages=[b"x"])
    )
