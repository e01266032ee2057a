from dataclasses import dataclass, field

import numpy as np
import pytest

from veilsearch.client import Unavailable
from veilsearch.client.engines.oblivious.engine import ObliviousEngine
from veilsearch.v1.chain import address_of, split_addresses


@dataclass
class Call:
    """All that the server is sent, and sends, in one round."""

    kind: str
    read: list = field(default_factory=list)
    written: dict = field(default_factory=dict)  # sizes by address
    received: list = field(default_factory=list)  # sizes
    added: int = 0
    retired: int = 0
    manifest_bytes: int = 0


class Tap:
    """Stands between a client's driver and its transport. It records calls, and can fail one of them."""

    def __init__(self, client):
        self.calls, self.fail_at, self.served = [], None, False
        self._client, self._transport = client, client._driver._transport
        client._driver._transport = self

    def __getattr__(self, name):
        return getattr(self._transport, name)

    def take(self):
        """The calls so far, once any write-back has ended."""
        for engine in self._client._engines.values():
            if isinstance(engine, ObliviousEngine):
                engine.client._wait()
        calls, self.calls = self.calls, []
        return calls

    def crash(self):
        """End the client as a kill would, with nothing more sent."""
        self.take()
        self._client._driver.close()

    def paths(self):
        """The buckets that each operation so far has asked for."""
        return [call.read for call in self.take() if call.read and call.manifest_bytes]

    def read(self, requests):
        call = Call("read", split_addresses(b"".join(request.addresses for request in requests)))
        call.manifest_bytes = sum(len(request.commit.manifest) for request in requests)
        replies = self._pass(call, self._transport.read, requests)
        call.received = [len(page) for reply in replies for page in reply.pages]
        return replies

    def write(self, requests):
        call, requests = Call("write"), list(requests)
        for request in requests:
            call.written |= {address_of(page): len(page) for page in request.pages}
            call.added += len(request.added) // 16
            call.retired += len(request.retired) // 16
            call.manifest_bytes += len(request.commit.manifest)
        return self._pass(call, self._transport.write, requests)

    def _pass(self, call, send, requests):
        self.calls.append(call)
        if self.fail_at != len(self.calls):
            return send(requests)
        self.fail_at = None
        if self.served:
            send(requests)
        raise Unavailable("the tap failed this call")


@pytest.fixture
def tap():
    return Tap


@pytest.fixture
def vault(tmp_path):
    return tmp_path / "vault"


@pytest.fixture
def rows():
    return np.random.default_rng(0).normal(size=(6000, 8)).astype(np.float32)


@pytest.fixture
def filled(rows):
    """Makes a collection of `rows` with a tree of five levels, in which an operation writes 4 records."""

    def fill(client, count=None, **options):
        collection = client.create_collection("c", "l2", "oblivious", **{"candidates": 16, **options})
        collection.upsert(None, rows[:count], [{"n": n} for n in range(len(rows[:count]))])
        collection.warm()
        return collection

    return fill
