"""TLS, tokens and keys: who is let in, and what everyone else is told."""

import select
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from wsgiref.util import setup_testing_defaults

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckResponse

from veilsearch.client import Client, InvalidInput, Key, NotFound, PermissionDenied, Unavailable
from veilsearch.client.transport.meter import Meter
from veilsearch.services import Services, credentials, monitoring
from veilsearch.services.credentials import Credentials
from veilsearch.services.settings import CannotServe, Settings
from veilsearch.simulator import Link, Proxy
from veilsearch.v1 import blobs_pb2, index_pb2, solver_pb2
from veilsearch.v1.manifest_pb2 import SignedManifest

METHODS = [
    (service, f"/{described.full_name}/{method.name}")
    for service, module in (("index", index_pb2), ("blobs", blobs_pb2), ("lp", solver_pb2))
    for described in module.DESCRIPTOR.services_by_name.values()
    for method in described.methods
] + [
    ("index", "/grpc.health.v1.Health/Watch"),
    ("index", "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"),
]


def run(*arguments):
    command = [Path(sys.executable).with_name("veilsearch"), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("credentials")
    assert run("credentials", folder, "--name", "search.example").returncode == 0
    return folder


@pytest.fixture(scope="module")
def secure(made, tmp_path_factory):
    with Services(tmp_path_factory.mktemp("data"), credentials=made / "server") as services:
        yield services


def token(made, role):
    return (made / "client" / f"{role}.token").read_text().strip()


@pytest.fixture
def connect(secure, made, key):
    def connect(role="write", location=secure.location, key=key, **options):
        access = {"token": role and token(made, role), "ca_file": made / "client/ca.crt"}
        return Client(location, key, **access | options)

    return connect


def status_of(secure, made, service, method, token, *requests):
    trusted = grpc.ssl_channel_credentials((made / "client/ca.crt").read_bytes())
    with grpc.secure_channel(secure.settings.address(service), trusted) as channel:
        metadata = [("authorization", f"Bearer {token}")] if token else []
        call = channel.stream_stream(method)(iter(requests), metadata=metadata, timeout=60)
        with pytest.raises(grpc.RpcError):
            list(call)
        return f"{call.code().name}: {call.details()}"


def test_credentials_are_private_and_never_overwritten(made):
    files = {path: path.read_bytes() for path in made.glob("*/*")}
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    again = run("credentials", made)
    assert again.returncode == 1 and "never overwritten" in again.stderr
    assert files == {path: path.read_bytes() for path in made.glob("*/*")}


def test_a_name_with_a_port_is_refused(tmp_path):
    with pytest.raises(ValueError, match="leave out any port"):
        credentials.create(tmp_path, ["host:7400"], 1)
    assert not list(tmp_path.iterdir())


def test_the_server_has_no_token_in_its_files_or_command_lines(secure, made):
    seen = [path.read_text() for path in (made / "server").iterdir()]
    seen += [" ".join(psutil.Process(pid).cmdline()) for pid in secure.pids.values()]
    assert not any(token(made, role) in text for role in ("read", "write") for text in seen)


def test_each_role_works_through_the_proxy(secure, connect):
    with Proxy(secure.address, Link(rtt_ms=2)) as proxy:
        with connect("write", f"grpcs://{proxy.address}") as client:
            client.create_collection("c", "l1").upsert(["a"], [[1]], payloads=[b"scan"])
        with connect("read", f"grpcs://{proxy.address}") as client:
            assert client.collections() == ["c"]
            assert client.collection("c").query([0])[0].id == "a"
            assert client.collection("c").open_payload("a").read() == b"scan"
            with pytest.raises(InvalidInput, match="the service says"):  # so it got as far as the solver
                client._driver.solve([solver_pb2.Problem()], Meter())


@pytest.mark.parametrize(("service", "method"), METHODS)
def test_every_method_needs_a_token(secure, made, service, method):
    assert "UNAUTHENTICATED: no token" in status_of(secure, made, service, method, None)
    hashed = (made / "server/tokens").read_text().split()[-1]
    assert "UNAUTHENTICATED: the token is wrong" in status_of(secure, made, service, method, hashed)


def test_a_read_token_cannot_commit_inside_a_read(secure, made):
    request = index_pb2.ReadRequest(slot=bytes(48), commit=SignedManifest()).SerializeToString()
    method = "/veilsearch.v1.IndexService/Read"
    assert "read token" in status_of(secure, made, "index", method, token(made, "read"), request)


def test_each_refusal_says_which(connect):
    with connect() as owner:
        collection = owner.create_collection("c", "l1")
        collection.upsert(["a"], [[1]])
        for options, error, message in [
            ({"role": None}, PermissionDenied, "no token was given"),
            ({"token": "vsw_guess"}, PermissionDenied, "token is wrong"),
            ({"role": "read"}, PermissionDenied, "read token"),
            ({"key": collection.reader_key()}, PermissionDenied, "reader key"),
            ({"key": Key.generate()}, NotFound, "this key has no collection"),
        ]:
            for payloads in (None, [bytes(3 << 20)]):
                with connect(**options) as client, pytest.raises(error, match=message):
                    client.collection("c").upsert(["b"], [[2]], payloads=payloads)
        assert list(collection.get()) == ["a"]


def test_health_needs_no_token(secure, made):
    well = run("health", "--at", secure.location, "--ca-file", made / "client/ca.crt")
    assert (well.returncode, well.stdout.count("SERVING")) == (0, 3)
    assert run("health", "index", "--at", f"grpc://{secure.address}").returncode == 1


def test_a_health_check_is_answered_before_any_of_its_request_is_read(secure, made):
    trusted, outbox = grpc.ssl_channel_credentials((made / "client/ca.crt").read_bytes()), SimpleQueue()
    with grpc.secure_channel(secure.address, trusted) as channel:
        call = channel.stream_stream("/grpc.health.v1.Health/Check")(iter(outbox.get, None), timeout=60)
        assert [HealthCheckResponse.FromString(reply).status for reply in call] == [
            HealthCheckResponse.SERVING
        ]
        outbox.put(None)


def test_one_tokens_calls_leave_room_for_another_at_the_same_address(made, tmp_path, connect):
    trusted = grpc.ssl_channel_credentials((made / "client/ca.crt").read_bytes())
    metadata = [("authorization", f"Bearer {token(made, 'read')}")]
    with ExitStack() as stack:
        services = stack.enter_context(Services(tmp_path, credentials=made / "server", client_streams=2))
        channel = stack.enter_context(grpc.secure_channel(services.address, trusted))
        start, held = channel.stream_stream("/veilsearch.v1.IndexService/List"), []
        for outbox in (SimpleQueue(), SimpleQueue()):
            stack.callback(outbox.put, None)
            held.append(start(iter(outbox.get, None), metadata=metadata))
            next(held[-1])
        assert start(iter([]), metadata=metadata).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        with connect("write", services.location) as owner:
            assert owner.collections() == []


@pytest.mark.parametrize("variable", ["https_proxy", "http_proxy", "grpc_proxy", "GRPC_ADDRESS_HTTP_PROXY"])
def test_a_proxy_in_the_environment_gets_no_plain_or_loopback_call(services, connect, monkeypatch, variable):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        address = f"127.0.0.1:{proxy.getsockname()[1]}"
        monkeypatch.setenv(variable, address if variable.isupper() else f"http://{address}")
        monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY_ENABLED_ADDRESSES", "127.0.0.0/8")
        for options in ({"location": services.location, "ca_file": None}, {}):
            with connect(**options, timeout_s=10) as client:
                assert client.collections() == []
        assert not select.select([proxy], [], [], 0)[0]


def test_a_secret_in_the_wrong_place_is_not_quoted(made, connect, key, monkeypatch, tmp_path):
    monkeypatch.setattr("veilsearch.client.transport.remote.Channel", None)  # so that nothing could connect
    monkeypatch.chdir(tmp_path)
    pem, write_token = (made / "server/tls.key").read_text(), token(made, "write")
    for secret, part in [(pem, pem.split("\n")[1]), (write_token, write_token), (key.dumps(), "signing")]:
        for options in [
            {"ca_file": secret},
            {"ca_file": secret.encode()},
            {"location": secret},
            {"location": f"grpcs://{secret}"},
            {"location": f"grpcs://me:{secret}@127.0.0.1"},
            {"blobs_address": secret},
        ]:
            with pytest.raises(InvalidInput) as caught:
                connect(**options)
            assert part.lower() not in str(caught.value).lower()
        with pytest.raises(CannotServe) as refused:
            Credentials.load(Path(secret))
        assert part not in str(refused.value)
    with pytest.raises(CannotServe, match=r"^--data is a folder; give URLs with --database and --objects$"):
        Settings("postgresql://me:secret@127.0.0.1/x")


def test_tls_faults_are_named(secure, services, connect, tmp_path):
    credentials.create(tmp_path, [], 1)
    for options, message in [
        ({"ca_file": tmp_path / "client/ca.crt"}, "certificate is not trusted"),
        ({"ca_file": None}, "certificate is not trusted"),
        ({"location": f"grpc://{secure.address}", "ca_file": None}, "use grpcs://"),
        ({"location": f"grpcs://{services.address}"}, "may not use TLS"),
    ]:
        with connect(**options) as client, pytest.raises(Unavailable, match=message):
            client.collections()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux answers on all of 127.0.0.0/8")
def test_a_certificate_for_another_name_is_refused(secure, connect):
    with (
        Proxy(secure.address, host="127.0.0.2") as proxy,
        connect(location=f"grpcs://127.0.0.2:{proxy.port}") as client,
        pytest.raises(Unavailable, match="not for this host name"),
    ):
        client.collections()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"location": "grpc://search.invalid", "ca_file": None}, "in the clear"),
        ({"location": "grpc://127.0.0.1,search.invalid", "ca_file": None}, "in the clear"),
        ({"location": "grpc://127.0.0.1", "ca_file": None, "blobs_address": "b.invalid"}, "in the clear"),
        ({"location": "grpc://127.0.0.1"}, "CA file is for TLS"),
        ({"ca_file": __file__}, "holds no certificate"),
        ({"token": "secret\nword"}, "one word"),
    ],
)
def test_a_client_is_not_made_with_unsafe_or_broken_access(connect, monkeypatch, options, message):
    monkeypatch.setattr("veilsearch.client.transport.remote.Channel", None)  # so that nothing could connect
    with pytest.raises(InvalidInput, match=message) as caught:
        connect(**options)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("setting", ["host", "metrics_host"])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "search.invalid", "127.0.0.1.invalid"])
def test_beyond_loopback_settings_need_credentials(setting, host):
    """A service starts only from Settings, and making them binds nothing."""
    with pytest.raises(CannotServe, match="needs TLS and tokens"):
        Settings("data", **{setting: host})


def test_metrics_beyond_loopback_are_behind_a_token(made):
    app = monitoring.behind_token(lambda *_: [b"metrics"], Credentials.load(made / "server"))
    for header, served in [(None, False), ("Bearer é", False), (f"Bearer {token(made, 'read')}", True)]:
        setup_testing_defaults(environment := {"HTTP_AUTHORIZATION": header})
        assert (app(environment, lambda *_: None) == [b"metrics"]) == served


def test_faults_in_the_servers_files_are_named(made, tmp_path):
    credentials.create(tmp_path / "other", [], 1)
    credentials.create(tmp_path / "old", [], 0)
    with pytest.raises(CannotServe, match="expired"):
        Credentials.load(tmp_path / "old/server")
    for name, content, message in [
        ("tokens", b"# nobody\n", "lists no token"),
        ("tokens", f"write {token(made, 'write')}".encode(), "line 1 .* SHA-256$"),
        ("tls.crt", b"", "in PEM"),
        ("tls.key", (tmp_path / "other/server/tls.key").read_bytes(), "is not the key"),
    ]:
        folder = shutil.copytree(made / "server", tmp_path / "broken", dirs_exist_ok=True)
        (folder / name).write_bytes(content)
        with pytest.raises(CannotServe, match=message):
            Credentials.load(folder)
    with pytest.raises(CannotServe, match="`server` folder"):
        Credentials.load(made)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_list_of_tokens_may_be_edited_by_hand(made, tmp_path, encoding):
    folder = shutil.copytree(made / "server", tmp_path / "edited")
    lines = (folder / "tokens").read_text().splitlines()
    (folder / "tokens").write_text("".join(f"{line}  # Zoë\r\n\r\n" for line in lines), encoding)
    assert Credentials.load(folder).authenticate(f"Bearer {token(made, 'write')}").may_write
