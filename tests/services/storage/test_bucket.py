"""The bucket's errors and the sources of its keys, against servers on loopback that play their parts."""

import json
import os
import re
import ssl
import threading
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from veilsearch.services import credentials
from veilsearch.services.errors import CannotStore
from veilsearch.services.storage.base import Unreachable

bucket = pytest.importorskip("veilsearch.services.storage.bucket")

SOURCE = "VEILSEARCH_S3_CREDENTIALS"
STORED = 200, ""


def error(code):
    return f"<Error><Key>a</Key><Code>{code}</Code><Message>SECRET</Message></Error>"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """Nothing of this machine's own, and no wait between attempts."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name == SOURCE or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(bucket, "RETRIES", 1)
    monkeypatch.setattr(bucket, "PAUSES_S", (0, 0))

    def environment(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, str(value))

    return environment


@pytest.fixture
def serve():
    """Start a server that answers each request with the status and the text that a function gives."""

    def serve(answer, tls=None):
        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, text = answer(self)
                self.send_response(status)
                self.send_header("Content-Length", str(len(text)))
                self.send_header("ETag", '"tag"')
                self.end_headers()
                self.wfile.write(text.encode())

            do_GET = do_PUT = do_POST = respond

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        return f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"

    with ExitStack() as stack:
        yield serve


@pytest.fixture
def answering(serve, environment):
    """A bucket that gives the replies in a list, and removes each."""

    def answering(replies):
        endpoint = serve(lambda _: replies.pop(0))
        environment(AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test")
        return bucket.Bucket("s3://bucket")

    return answering


@pytest.mark.parametrize(
    ("status", "code"), [(500, "InternalError"), (503, "SlowDown"), (400, "RequestTimeout"), (429, "Later")]
)
def test_a_passing_failure_is_retried_and_then_worth_repeating(answering, status, code):
    store = answering(replies := [(status, error(code)), STORED])
    store.put("a", b"data")
    assert replies == []
    replies += [(status, error(code))] * 9
    with pytest.raises(Unreachable, match=f"busy or down.*{status} {code}"):
        store.put("a", b"data")


@pytest.mark.parametrize(
    ("reply", "meaning"),
    [
        ((200, f"<DeleteResult>{error('AccessDenied')}</DeleteResult>"), r"refused the keys \(AccessDenied"),
        ((301, error("PermanentRedirect")), "another region"),
        ((400, error("AuthorizationHeaderMalformed")), "another region"),
        ((400, error("ExpiredToken")), f"keys have expired.*{SOURCE}"),
        ((403, error("RequestTimeTooSkewed")), "clock is wrong"),
        ((404, error("NoSuchBucket")), "does not exist"),
        ((400, error("Odd")), r"failed \(400 Odd"),
    ],
)
def test_a_lasting_failure_is_named_and_not_retried(answering, reply, meaning):
    with pytest.raises(CannotStore, match=meaning) as raised:
        answering(replies := [reply, reply]).delete(["a", "b"])
    assert (isinstance(raised.value, Unreachable), "SECRET" in str(raised.value)) == (False, False)
    assert len(replies) == 1


def test_a_delete_that_failed_for_one_key_is_retried(answering):
    deleted = "<DeleteResult><Deleted><Key>a</Key></Deleted></DeleteResult>"
    replies = [(200, f"<DeleteResult>{error('OperationAborted')}</DeleteResult>"), (200, deleted)]
    answering(replies).delete(["a"])
    assert replies == []


@pytest.mark.parametrize(
    ("variables", "refusal"),
    [
        ({}, "needs AWS_ACCESS_KEY_ID;"),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": "role"}, "needs AWS_ACCESS_KEY_ID;"),
        ({"AWS_ACCESS_KEY_ID": "a"}, "needs AWS_SECRET_ACCESS_KEY;"),
        ({"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}, "needs AWS_ENDPOINT_URL;"),
        ({SOURCE: "auto"}, "use one of keys, web-identity, container, instance"),
        ({SOURCE: "web-identity", "AWS_ROLE_ARN": "role"}, "needs AWS_WEB_IDENTITY_TOKEN_FILE"),
        ({SOURCE: "container", "AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://127.0.0.1"}, "which needs"),
        ({SOURCE: "instance", "AWS_ACCESS_KEY_ID": "a"}, "AWS_ACCESS_KEY_ID is set"),
        ({SOURCE: "instance", "AWS_ROLE_ARN": "role"}, "AWS_ROLE_ARN is set"),
    ],
)
def test_no_client_is_made_that_could_look_for_keys_unasked(environment, monkeypatch, variables, refusal):
    monkeypatch.setattr(bucket, "S3Store", lambda *_, **__: pytest.fail("one was made"))
    environment(**variables)
    with pytest.raises(CannotStore, match=refusal):
        bucket.Bucket("s3://bucket")


class Issuer:
    """Plays each source of keys. Every request for keys gets new ones."""

    def __init__(self):
        self.issued, self.refusing = 0, False

    def __call__(self, request):
        if self.refusing:
            return 403, error("AccessDenied")
        if request.path.endswith(("/api/token", "/security-credentials/")):
            return 200, "name"
        self.issued += 1
        expiry = (datetime.now(UTC) + timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
        keys = {"AccessKeyId": f"key{self.issued}", "SecretAccessKey": "secret", "Expiration": expiry}
        if request.command == "GET":
            return 200, json.dumps(keys | {"Token": "token"})
        text = "".join(f"<{name}>{value}</{name}>" for name, value in (keys | {"SessionToken": "t"}).items())
        for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
            text = f"<{tag}>{text}</{tag}>"
        return 200, text


def trusted_tls(folder, environment):
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    certificate = credentials._self_signed(key, ["127.0.0.1"], 1)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "tls.crt").write_bytes(certificate.public_bytes(pem))
    (folder / "tls.key").write_bytes(secret)
    environment(SSL_CERT_FILE=folder / "tls.crt")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    return context


@pytest.mark.parametrize("source", ["web-identity", "container", "instance"])
def test_a_source_that_is_named_gives_keys_and_renews_them(serve, environment, tmp_path, source):
    def s3(request):
        used.append(re.search(r"Credential=(\w+)", request.headers["Authorization"])[1])
        return (400, error("ExpiredToken")) if used[-1] in expired else STORED

    issuer, used, expired = Issuer(), [], set()
    (token := tmp_path / "token").write_text("SECRET")
    plain, secure = serve(issuer), serve(issuer, trusted_tls(tmp_path, environment))
    variables = {
        "web-identity": {"AWS_WEB_IDENTITY_TOKEN_FILE": token, "AWS_ROLE_ARN": "role"},
        "container": {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": plain,
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token,
        },
        "instance": {},
    }
    environment(AWS_ENDPOINT_URL=serve(s3), AWS_METADATA_ENDPOINT=plain, AWS_ENDPOINT_URL_STS=secure)
    environment(**variables[source], **{SOURCE: source})
    store = bucket.Bucket("s3://bucket")
    assert {plain, secure} <= set(store._store.config.values())  # before any request, so none can stray

    for _ in range(2):
        store.put("a", b"data")
    expired.add("key1")
    store.put("a", b"data")
    assert used == ["key1", "key1", "key1", "key2"]

    issuer.refusing = True
    expired.add("key2")
    with pytest.raises(Unreachable, match=f"{SOURCE} names gave no keys") as raised:
        store.put("a", b"data")
    assert "SECRET" not in str(raised.value)
