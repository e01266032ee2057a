"""What BlobStore is asked for, and in which order."""

import copy
import os
import pickle
from itertools import pairwise

import numpy as np
import pytest

from veilsearch.client import AsyncClient, Client, PermissionDenied, VeilsearchError
from veilsearch.client.store.payloads import Reference
from veilsearch.client.transport.driver import Driver

CLASSES, EACH = 10, 30


@pytest.fixture
def trace(monkeypatch):
    """The addresses in each call to BlobStore."""
    calls, put, get = {"put": [], "get": []}, Driver.put_blobs, Driver.get_blobs

    def noting_put(driver, requests, meter):
        sent = list(requests())
        calls["put"].append([request.address for request in sent if request.last])
        put(driver, lambda: sent, meter)

    def noting_get(driver, request):
        calls["get"].append(list(dict.fromkeys(span.address for span in request.ranges)))
        return get(driver, request)

    monkeypatch.setattr(Driver, "put_blobs", noting_put)
    monkeypatch.setattr(Driver, "get_blobs", noting_get)
    return calls


@pytest.fixture
def sorted_by_class(client, trace):
    classes = np.repeat(np.arange(CLASSES), EACH)
    collection = client.create_collection("c", "l2")
    rows = 100.0 * classes[:, None] + np.random.default_rng(0).normal(size=(len(classes), 4))
    collection.upsert(None, rows, payloads=[b"scan %d" % row for row in range(len(rows))])
    return collection


def classes_by_address(collection):
    def read(view):
        parts = collection._engine.reader(view).select(None, None)
        return {
            Reference.decode(pinned).address: int(id) // EACH
            for part in parts
            for id, pinned in zip(part.ids, part.payloads, strict=True)
        }

    return collection._engine.run(read)


def share_of_like_neighbours(calls, classes):
    addresses = [address for call in calls for address in call]
    assert sorted(addresses) == sorted(classes)
    return np.mean([classes[one] == classes[two] for one, two in pairwise(addresses)])


@pytest.mark.parametrize("operation", ["upsert", "verify", "export", "rotate"])
def test_neighbouring_payloads_are_no_more_alike_than_chance(sorted_by_class, trace, operation):
    """Chance is 0.097 with a deviation of 0.017. In the order of the rows or of the index it is above 0.9."""
    collection, classes = sorted_by_class, classes_by_address(sorted_by_class)
    if operation == "upsert":
        shares = [share_of_like_neighbours(trace["put"], classes)]
    elif operation == "rotate":
        collection.rotate()
        shares = [
            share_of_like_neighbours(trace["get"], classes),
            share_of_like_neighbours(trace["put"][1:], classes_by_address(collection)),
        ]
    else:
        collection.verify() if operation == "verify" else collection.export_payloads(lambda *_: None)
        shares = [share_of_like_neighbours(trace["get"], classes)]
    assert max(shares) < 0.2


def test_the_payloads_of_ten_hits_take_one_round_and_hide_the_ranks(sorted_by_class, trace):
    hits = sorted_by_class.query_payloads([300] * 4, k=10)
    assert [payload for _, payload in hits] == [b"scan " + hit.id.encode() for hit, _ in hits]
    [addresses] = trace["get"]
    assert len(addresses) == 10 and addresses == sorted(addresses)


def test_payloads_of_any_sizes_come_together(location, key, trace):
    sizes = {"empty": 0, "tiny": 1, "chunk": 65_536, "more": 65_537, "long": 9 << 20}
    stored = {id: os.urandom(size) for id, size in sizes.items()}
    with Client(location, key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert([*stored, "bare"], [[n] for n in range(6)], payloads=[*stored.values(), None])
        found = collection.get_payloads(["bare", "absent", *stored])
        assert list(found.items()) == list(stored.items()) and len(trace["get"]) == 1
        exported = {}
        collection.export_payloads(lambda id, file: exported.update({id: file.read()}))
        assert exported == stored and collection.verify().payloads == 5
        trace["get"].clear()
        with (
            Client(location, collection.reader_key(payloads=False)) as reader,
            pytest.raises(PermissionDenied),
        ):
            reader.collection("c").get_payloads(list(stored))
        assert trace["get"] == []


def test_more_payloads_than_one_request_names(client):
    collection, stored = client.create_collection("c", "l1"), {str(n): b"%d" % n for n in range(1100)}
    collection.upsert(list(stored), np.arange(1100)[:, None], payloads=list(stored.values()))
    assert collection.get_payloads(list(stored)) == stored


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_a_client_or_collection_says_to_open_one_in_the_worker(services, client, key, duplicate):
    for handle in (client, client.create_collection("c", "l1"), AsyncClient(services.location, key)):
        with pytest.raises(VeilsearchError, match="open one in the worker"):
            duplicate(handle)
