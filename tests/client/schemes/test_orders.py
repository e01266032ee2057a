"""The order of pages on the wire says nothing of which records are alike.

Records come in classes, and are given in the order of their classes. `pytest -s` prints the figures.
"""

from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest

from testkit.folding import fold, folded_and_logged
from testkit.streaming import STREAMING, shrink_parts
from veilsearch.client import Client, NotFound, Signature
from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.transport.driver import Driver
from veilsearch.v1.chain import address_of, split_addresses
from veilsearch.v1.index_pb2 import Rows

CLASSES = 8
NOTE = "too long to index, " * 15  # so a filter on it must read the records
# How many records each scheme needs for a hundred pages or more.
COUNTS = {
    "ehi": 4000,
    "brute": 1600,
    "sketch": 1600,
    "mpt": 800,
    "fdh": 400,
    "aspe": 400,
    "partial-hash": 400,
    "emd-lsh": 240,
}
# Standard deviations of a fair coin. By Hoeffding's bound, chance goes that far under once in 10⁷ times.
DEVIATIONS = 6


class Trace:
    """The addresses that a client sends, in the order in which the server gets them."""

    def __init__(self, monkeypatch):
        self.reads, self.writes = [], []
        read, write = Driver.read, Driver.write

        def reading(driver, requests, *rest):
            self.reads.append([request.addresses for request in requests])
            return read(driver, requests, *rest)

        def writing(driver, requests, *rest):
            self.writes += requests()
            return write(driver, requests, *rest)

        monkeypatch.setattr(Driver, "read", reading)
        monkeypatch.setattr(Driver, "write", writing)

    def of(self, operation):
        self.reads, self.writes = [], []
        operation()
        added, retired, rows = (
            b"".join(getattr(request, field) for request in self.writes)
            for field in ("added", "retired", "rows")
        )
        return {
            "fetched": split_addresses(b"".join(piece for pieces in self.reads for piece in pieces)),
            "uploaded": [address_of(page) for request in self.writes for page in request.pages],
            "added": split_addresses(added),
            "retired": split_addresses(retired),
            "rows": [row.address for row in Rows.FromString(rows).rows],
        }


@pytest.fixture
def trace(monkeypatch):
    """Parts are made small, so that a small collection takes as many as a large one."""
    for name, value in {
        "store.view.UPLOAD_BYTES": 2000,
        "store.table.ROWS_PER_STEP": 8,
        "schemes.ehi.writer.VALUES_PER_BATCH": 4096,
        "schemes.brute.PAGE_BYTES": 400,
        "engines.paged.indexes.SCAN_FIRST_PAGES": 4,
        "engines.paged.indexes.SCAN_BYTES": 4000,
    }.items():
        monkeypatch.setattr(f"veilsearch.client.{name}", value)
    return Trace(monkeypatch)


def classed(scheme, count):
    """A metric, and objects sorted by class, with their metadata."""
    random, classes = np.random.default_rng(0), np.arange(count) * CLASSES // count
    rows = 20 * np.eye(CLASSES)[classes] + random.normal(size=(count, CLASSES))
    metadata = [{"class": int(label), "note": NOTE} for label in classes]
    if scheme == "partial-hash":
        return "hamming", np.hstack([rows > 10, rows % 1 > 0.5]), metadata
    if scheme == "emd-lsh":
        return "emd", [Signature([row], [1]) for row in rows], metadata
    return "l2", rows, metadata


def page_classes(collection):
    """The class of the first record of each record page, by address."""

    def read(view):
        return {
            address: page.metadata[0]
            for addresses, decoded in PagedReader(view).indexes.scan()
            for address, page in zip(addresses, decoded.by_page(), strict=True)
        }

    return collection._engine.run(read)


def too_alike(name, orders, classes):
    """Those of the orders in which neighbouring record pages share a class more often than by chance."""
    found = []
    for order, addresses in orders.items():
        if labels := [classes[address] for address in addresses if address in classes]:
            alike = np.mean([a == b for a, b in pairwise(labels)])
            sizes = np.unique(labels, return_counts=True)[1]
            chance = (sizes * (sizes - 1)).sum() / (len(labels) * (len(labels) - 1))
            print(f"{name}, {order}: {alike:.0%} alike, by chance {chance:.0%}, of {len(labels)} pages")
            if alike > chance + DEVIATIONS / 2 / np.sqrt(len(labels) - 1):
                found.append(f"{name}, {order}")
    return found


@pytest.mark.parametrize(
    ("scheme", "streamed"),
    [*((scheme, False) for scheme in COUNTS), *((scheme, True) for scheme in STREAMING)],
)
@pytest.mark.slow
def test_neighbours_in_the_trace_are_no_more_alike_than_chance(
    tmp_path, key, trace, monkeypatch, scheme, streamed
):
    if streamed:
        shrink_parts(monkeypatch)
    metric, objects, metadata = classed(scheme, COUNTS[scheme])
    ids = list(map(str, range(len(objects))))
    with Client(tmp_path / "vault", key) as client:
        options = {"anchors": 16} if scheme == "mpt" else {}  # so that a bucket has many cells
        collection = client.create_collection("c", metric, scheme, allow_leakage=True, **options)
        operations = {
            "load": lambda: collection.upsert(ids, objects, metadata),
            "get": lambda: collection.get(where={"class": {"$lt": 7}}),
            "count": lambda: collection.count({"note": {"$ne": NOTE + "?"}}),
            "export": lambda: list(collection.export()),
            "verify": collection.verify,
            "edit": lambda: (collection.upsert(ids[::5], objects[::5]), fold(collection)),
            "compact": collection.compact,
            "rotate": collection.rotate,
        }
        classes, found = {}, []
        for name, operation in operations.items():
            orders = trace.of(operation)
            assert len(orders["uploaded" if name in ("load", "edit") else "fetched"]) >= 40
            if orders["uploaded"]:
                classes |= page_classes(collection)
            found += too_alike(f"{scheme} {name}", orders, classes)
    assert found == []


@folded_and_logged
def test_under_brute_a_query_by_id_looks_like_any_other(tmp_path, key, trace):
    _, objects, _ = classed("brute", 1000)
    with Client(tmp_path / "vault", key) as client:
        collection = client.create_collection("c", "l2", "brute")
        collection.upsert(None, objects[:-1])
        collection.upsert(None, objects[-1:])

        def rounds(**query):
            def run():
                with suppress(NotFound):
                    collection.query(**query)

            trace.of(run)
            return trace.reads

        assert rounds(id="0") == rounds(id="999") == rounds(id="absent") == rounds(obj=objects[5])
        assert collection.query(id="999", k=1)[0].id == collection.query(objects[999], k=2)[1].id
