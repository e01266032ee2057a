"""Malformed requests to each RPC, malformed replies to the client, and junk for the parsers that we wrote."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from testkit import subjects
from testkit.folding import folded_and_logged
from veilsearch.client import Client, InvalidInput, Key, VeilsearchError
from veilsearch.client.store import manifests
from veilsearch.client.transport.location import Location
from veilsearch.client.transport.meter import Meter
from veilsearch.services.launcher import free_ports
from veilsearch.v1 import blobs_pb2, chain, index_pb2, solver_pb2
from veilsearch.v1.manifest_pb2 import Manifest

METHODS = {
    method.name: (service, f"/{described.full_name}/{method.name}", GetMessageClass(method.input_type))
    for service, module in (("index", index_pb2), ("blobs", blobs_pb2), ("lp", solver_pb2))
    for described in module.DESCRIPTOR.services_by_name.values()
    for method in described.methods
}
CLEAN = {"OK", "INVALID_ARGUMENT", "PERMISSION_DENIED", "FAILED_PRECONDITION"}
EDGES = [0, 1, 2, 3, 16, 1020, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1]
seeds = st.integers(0, 2**32).map(random.Random)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=HealthCheck,
        phases=[Phase.generate],  # a seed has nothing to shrink
    )


def junk(draw, old=b""):
    at = draw.randrange(len(old) + 1)
    size = draw.choice([0, 1, 4, 8, 16, 16, 32, 48, 64])
    flipped = old[:at] + draw.randbytes(1) + old[at + 1 :]
    return draw.choice(
        [flipped, flipped, old[:at], old * 2, draw.randbytes(size), bytes(size), b"\xff" * size]
    )


def mutate(draw, message):
    """Change one field, at any depth, to something of its type. Fields that are set are likelier."""
    fields = [*message.DESCRIPTOR.fields, *[field for field, _ in message.ListFields()] * 3]
    if not fields:
        return
    field = draw.choice(fields)
    value = getattr(message, field.name)

    def scalar(old):
        if field.type == field.TYPE_BYTES:
            return junk(draw, old or b"")
        if field.type == field.TYPE_BOOL:
            return not old
        return draw.choice([*EDGES, draw.randrange(50)]) % 2 ** (
            32 if field.type == field.TYPE_UINT32 else 64
        )

    if draw.random() < 0.1:
        message.ClearField(field.name)
    elif field.is_repeated and value and draw.random() < 0.7:
        at, action = draw.randrange(len(value)), draw.random()
        if action < 0.4:
            del value[at]
        elif action < 0.5:
            value.append(value[at])
        elif field.message_type:
            mutate(draw, value[at])
        else:
            value[at] = scalar(value[at])
    elif field.is_repeated:
        mutate(draw, value.add()) if field.message_type else value.append(scalar(None))
    elif field.message_type:
        mutate(draw, value)
    else:
        setattr(message, field.name, scalar(value))


def fill(client, scheme):
    collection = subjects.create(client, scheme)
    subjects.upsert(collection, range(40), 0, b"scan" * 20_000)
    return collection


@pytest.fixture(scope="module")
def recorded(services, tmp_path_factory):
    """Real requests, by method, from a use of every scheme. Mutations of these reach further than noise."""
    heard = {method: [] for method in METHODS} | {"List": [index_pb2.ListRequest(owner=bytes(32))]}
    with Client(services.location, Key.generate(), state_dir=tmp_path_factory.mktemp("state")) as client:
        transport = client._driver._transport

        def record(name, method):
            def send(requests):
                requests = requests if method == "Get" else list(requests)
                heard[method] += [requests] if method == "Get" else requests
                return original(requests)

            original = getattr(transport, name)
            setattr(transport, name, send)

        for name, method in [
            ("read", "Read"),
            ("write", "Write"),
            ("put_blobs", "Put"),
            ("get_blobs", "Get"),
        ]:
            record(name, method)
        record("solve", "Solve")
        collections = [fill(client, scheme) for scheme in subjects.SHARED]
        for collection in collections:
            collection.query(subjects.item(collection.name, 0))
            collection.verify()
        if "emd-lsh" in subjects.SHARED:
            remote = client.create_collection("r", "emd", "emd-lsh", solver="remote", allow_leakage=True)
            remote.upsert(None, [([[n], [n + 2]], [1, 2]) for n in range(3)])
            for disguise in ("transport", "affine"):
                remote.query(([[0], [1]], [1, 1]), disguise=disguise)
        heard["Read"] += [request for request in heard["Read"] if request.lookups] * 5
        yield {method: list(requests) for method, requests in heard.items() if requests}
        assert all(collection.verify().records == 40 for collection in collections)


def assert_clean(channel, path, bodies):
    call = channel.stream_stream(path)(iter(bodies), timeout=120)
    with suppress(grpc.RpcError):
        list(call)
    assert call.code().name in CLEAN, call.details()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_malformed_requests(services, recorded, method):
    service, path, kind = METHODS[method]
    pids = services.pids

    @seeded(250 if method == "Read" else 80)
    @given(seeds)
    def send(draw):
        request = kind()
        request.CopyFrom(draw.choice(recorded.get(method, [request])))
        for _ in range(draw.randint(1, 3)):
            mutate(draw, request)
        body = request.SerializeToString()
        assert_clean(
            channel, path, [junk(draw, body) if draw.random() < 0.15 else body] * draw.choice([1, 1, 2])
        )

    with grpc.insecure_channel(services.settings.address(service)) as channel:
        assert_clean(channel, path, [])
        send()
    assert services.pids == pids


def test_malformed_commits_that_are_rightly_signed(services):
    """Anyone can make a key, so a signature does not make a commit well formed."""

    @seeded(60)
    @given(seeds)
    def send(draw):
        key, page = Key.generate(), draw.randbytes(100)
        slot, added = key.slot("c"), chain.address_of(page)
        first = Manifest(slot=slot, write_id=bytes(16), changes_hash=chain.changes_hash(b"", b""))
        created = index_pb2.WriteRequest(slot=slot, commit=manifests.sign(key, first, chain.NO_VERSION))
        created.permit = key.sign(chain.PERMIT_CONTEXT + slot + first.write_id)
        assert_clean(channel, METHODS["Write"][1], [created.SerializeToString()])

        rows = index_pb2.Rows(rows=[index_pb2.Row(address=added, key=bytes(8), tags=bytes(16))])
        request = index_pb2.WriteRequest(slot=slot, lease=b"1" * 16, pages=[page], added=added)
        parent = chain.version_of(created.commit, first).digest
        manifest = Manifest(format=chain.FORMAT, slot=slot, write_id=request.lease, sequence=2, parent=parent)
        for _ in range(draw.randint(1, 2)):
            mutate(draw, draw.choice([rows, request, manifest, manifest]))
        request.rows = request.rows or rows.SerializeToString()
        manifest.changes_hash = chain.changes_hash(request.added, request.retired, request.rows)
        request.permit = key.sign(chain.PERMIT_CONTEXT + slot + manifest.write_id)
        request.commit.manifest = manifest.SerializeToString()
        request.commit.signature = key.sign(chain.MANIFEST_CONTEXT + request.commit.manifest)
        assert_clean(channel, METHODS["Write"][1], [request.SerializeToString()])
        lookup = index_pb2.Lookup(hamming={"key": bytes(8)}, limit=5, with_rows=True, with_pages=True)
        reading = index_pb2.ReadRequest(slot=slot, lookups=[lookup], sequence=2)
        assert_clean(channel, METHODS["Read"][1], [reading.SerializeToString()])

    with grpc.insecure_channel(services.address) as channel:
        send()


def tampered(draw, reply):
    if isinstance(reply, bytes):
        return junk(draw, reply)
    target = draw.choice(reply) if isinstance(reply, list) and reply else reply
    if getattr(target, "answers", None) and draw.random() < 0.8:
        mutate(draw, answers := index_pb2.Answers.FromString(target.answers))
        target.answers = answers.SerializeToString()
    elif target:
        mutate(draw, target)
    return reply


@pytest.mark.parametrize("scheme", subjects.METRICS)
@folded_and_logged
@pytest.mark.slow
def test_a_tampered_reply_gives_an_error_or_a_right_answer(tmp_path, key, monkeypatch, scheme):
    records, refused = {str(number): number for number in range(40)}, []

    def query(collection):
        hits = [(hit.distance, hit.id) for hit in collection.query(subjects.item(scheme, 7), 5)]
        return subjects.is_answer(scheme, 7, hits, records, 5)

    operations = [
        query,
        query,
        query,
        lambda collection: collection.get(["3"])["3"].metadata["n"] == 3,
        lambda collection: collection.open_payload("0").read() == b"scan" * 20_000,
        lambda collection: collection.verify().records == 40,
        lambda collection: collection.update(["5"], [{"group": random.random()}]) == 1,
        lambda _: client.collections() == [scheme],
    ]

    if scheme not in subjects.SHARED:
        del operations[4]

    @seeded(60)
    @given(seeds)
    def attempt(draw):
        def tampering(send):
            return lambda request: tampered(draw, send(request)) if draw.random() < 0.6 else send(request)

        collection, transport = client.collection(scheme, take_over=True), client._driver._transport
        with monkeypatch.context() as patch:
            for name in ("read", "write", "list_heads", "drop", "get_blobs"):
                patch.setattr(transport, name, tampering(getattr(transport, name)))
            try:
                assert draw.choice(operations)(collection)
            except VeilsearchError as error:
                refused.append(error)

    with Client(tmp_path / "vault", key) as client:
        fill(client, scheme)
        attempt()
        assert refused
        assert client.collection(scheme, take_over=True).verify().records == 40


@pytest.mark.slow
def test_replies_that_are_noise_give_errors(key):
    replies, port = [], free_ports()

    class Noise(grpc.GenericRpcHandler):
        def service(self, _):
            return grpc.stream_stream_rpc_method_handler(lambda *_: iter(replies))

    server = grpc.server(ThreadPoolExecutor(4), [Noise()])
    for offset in range(3):
        server.add_insecure_port(f"127.0.0.1:{port + offset}")
    server.start()

    @seeded(30)
    @given(st.lists(st.binary(max_size=12), max_size=3))
    def attempt(noise):
        replies[:] = noise
        for call in calls:
            with suppress(VeilsearchError):
                call()

    try:
        # gRPC waits for ever on a second reply to Put, so that ends as silence does.
        with Client(f"grpc://127.0.0.1:{port}", key, timeout_s=0.2) as client:
            driver = client._driver
            driver.timeout_s = 0.001  # for repeating a call that the server ended
            calls = [
                lambda: client.create_collection("c", "l1"),
                client.collections,
                lambda: driver.drop(lambda _: index_pb2.DropRequest()),
                lambda: driver.write(lambda: [index_pb2.WriteRequest()], Meter()),
                lambda: driver.put_blobs(lambda: [blobs_pb2.PutRequest()], Meter()),
                lambda: driver.get_blobs(blobs_pb2.GetRequest(ranges=[{"length": 4}])),
                lambda: driver.solve([solver_pb2.Problem()], Meter()),
            ]
            attempt()
        replies[:] = [b"\xff"]
        with Client(f"grpc://127.0.0.1:{port}", key) as client, pytest.raises(VeilsearchError) as caught:
            client.collection("c")
        assert "malformed reply" in str(caught.value)
    finally:
        server.stop(None)


@seeded(300)
@given(st.text("a1:,[]/@?#. \n\0é", max_size=12))
def test_a_location_is_refused_or_has_a_normal_form(text):
    with suppress(InvalidInput):
        addresses = Location.parse(f"grpc://{text}").addresses("index")
        try:
            assert Location.parse(f"grpc://{','.join(addresses)}").addresses("index") == addresses
        except InvalidInput:
            pytest.fail(f"{addresses} cannot be read back")


def test_a_damaged_key_file_is_refused_or_usable(tmp_path, key):
    key.save(tmp_path / "owner")
    key.reader("c", key.secrets(bytes(32)), payloads=True).save(tmp_path / "reader")

    @seeded(300)
    @given(seeds)
    def attempt(draw):
        content = (tmp_path / draw.choice(["owner", "reader"])).read_bytes()
        (tmp_path / "damaged").write_bytes(junk(draw, content))
        with suppress(VeilsearchError):
            assert len(Key.load(tmp_path / "damaged").slot("c")) == 48

    attempt()
