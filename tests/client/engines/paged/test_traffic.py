"""The rounds, commits and bytes of a collection that is in use."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from testkit.waiting import eventually
from veilsearch.client import NotFound, Unavailable
from veilsearch.client.store.slot import Slot
from veilsearch.client.transport.driver import cancellation
from veilsearch.client.transport.folder import FolderTransport
from veilsearch.v1.chain import split_addresses

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(6000, 16)).astype(np.float32)


class Traffic:
    """What every client of a folder sends and receives."""

    def __init__(self, monkeypatch):
        self.rounds, self.nbytes, self.fetched = 0, 0, Counter()
        read, write = FolderTransport.read, FolderTransport.write

        def reading(transport, requests):
            self.fetched.update(a for request in requests for a in split_addresses(request.addresses))
            self._note(*requests, *(replies := read(transport, requests)))
            return replies

        def writing(transport, requests):
            head = write(transport, requests := list(requests))
            self._note(*requests, *filter(None, [head]))
            return head

        monkeypatch.setattr(FolderTransport, "read", reading)
        monkeypatch.setattr(FolderTransport, "write", writing)

    def _note(self, *messages):
        self.rounds += 1
        self.nbytes += sum(message.ByteSize() for message in messages)

    def of(self, call):
        self.rounds = self.nbytes = 0
        call()
        return self


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch)


def chunks(document, count=5):
    return [{"document": document, "text": RANDOM.bytes(450).hex()} for _ in range(count)]


def with_documents(vault, scheme, count):
    collection = vault.client().create_collection("c", "l2", scheme)
    metadata = [chunk for document in range(count // 5) for chunk in chunks(document)]
    collection.upsert([f"r{n}" for n in range(count)], ROWS[:count], metadata)
    return collection


@pytest.mark.parametrize("scheme", ["ehi", "sketch"])
def test_one_upsert_takes_at_most_two_rounds(vault, traffic, no_background_folds, scheme):
    collection = with_documents(vault, scheme, 2000)
    for n in range(40):  # past the first list page
        for ids in (None, [f"new{n}"], [f"r{n}"]):
            cost = traffic.of(lambda ids=ids: collection.upsert(ids, ROWS[:1], chunks(0, 1)))
            assert cost.rounds <= 2
            assert cost.nbytes < 50_000


@pytest.mark.parametrize("scheme", ["ehi", "sketch"])
def test_work_on_one_document_moves_little(vault, traffic, no_background_folds, scheme):
    with_documents(vault, scheme, 6000)  # 6 MB
    (collection := vault.open()).warm()
    for call in (
        lambda: collection.get(where={"document": 7}),
        lambda: collection.count({"document": 8}),
        lambda: collection.delete(where={"document": 9}),
        lambda: collection.upsert(None, ROWS[:5], chunks(10), replace_where={"document": 10}),
        lambda: collection.update(where={"document": 11}, metadata={"seen": True}),
    ):
        assert traffic.of(call).nbytes <= 200_000
    assert collection.count() == 5995


@pytest.mark.parametrize("scheme", ["ehi", "sketch"])
def test_threads_of_a_cold_client_download_each_inner_page_once(vault, traffic, monkeypatch, scheme):
    with_documents(vault, scheme, 3000).upsert(["logged"], ROWS[:1])
    collection, together, read = vault.open(), threading.Barrier(8), FolderTransport.read
    monkeypatch.setattr(  # so slow that the threads want the same pages at once
        FolderTransport, "read", lambda *arguments: threading.Event().wait(0.02) or read(*arguments)
    )

    def query(n):
        together.wait()
        return collection.query(ROWS[n], k=1, where={"document": {"$gte": 0}})[0].id

    traffic.fetched.clear()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(query, range(8))) == [f"r{n}" for n in range(8)]
    inner = collection._engine.run(lambda view: view.snapshot.cache.sealed(traffic.fetched))
    assert len(inner) >= 2
    assert {traffic.fetched[address] for address in inner} == {1}


def test_threads_that_wait_share_one_commit_and_keep_their_own_outcomes(vault, monkeypatch):
    collection, commit = with_documents(vault, "ehi", 500), Slot.commit
    before, queue = collection.info().version, collection._engine._appender

    cancelled = threading.Event()

    def cancellable():
        cancellation.set(cancelled)
        collection.delete(["r2"])

    def once_the_others_wait(*arguments, **options):
        monkeypatch.setattr(Slot, "commit", commit)
        calls.extend(pool.submit(collection.upsert, None, ROWS[:1]) for _ in range(8))
        calls.extend(pool.submit(collection.delete, ["r1"]) for _ in range(2))
        calls.append(pool.submit(collection.update, ["missing"], [{}]))
        calls.append(pool.submit(cancellable))
        eventually(lambda: len(queue._queue) == len(calls))
        cancelled.set()
        commit(*arguments, **options)

    monkeypatch.setattr(Slot, "commit", once_the_others_wait)
    with ThreadPoolExecutor(12) as pool:
        calls = []
        collection.delete(["r0"])
    assert sorted(id for call in calls[:8] for id in call.result()) == list("01234567")
    assert sorted(call.result() for call in calls[8:10]) == [0, 1]
    assert [type(call.exception()) for call in calls[10:]] == [NotFound, Unavailable]
    assert (collection.info().version - before, collection.verify().records) == (2, 506)


def test_an_export_outlives_its_version(vault):
    collection = with_documents(vault, "ehi", 2000)
    collection.delete(["r0"])
    records = vault.open().export()
    first = next(records)
    collection.update(where={"document": {"$lt": 9}}, metadata={"seen": True})
    collection._engine.fold()
    vault.assert_only_live_items()
    exported = [first, *records]
    assert sorted(record.id for record in exported) == sorted(f"r{n}" for n in range(1, 2000))
    assert not any("seen" in record.metadata for record in exported)
