"""Exact search with default settings on the paper's four data sets: bytes, rounds, latency and load time.

    python benchmarks/exact.py DATA [--queries 100]

Bytes are counted by the proxy, in both directions, HTTP/2 framing included. The comparison with a BallTree
needs the `bench` extra.
"""

import argparse
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median
from uuid import uuid4

import numpy as np

from datasets import FILES, held_out
from reporting import seconds, table
from testkit.folding import fold
from veilsearch.client import Client, Key
from veilsearch.services import Services
from veilsearch.simulator import PROFILES, Link, Proxy
from veilsearch.simulator.studies.published import QUERY_KB, paper_name

COLD_CLIENTS = 20
CHURN_BATCH = 20


class Bench:
    def __init__(self, scratch, services, proxy):
        self.scratch, self.services, self.proxy, self.key = scratch, services, proxy, Key.generate()

    def new_client(self, through_proxy=True):
        location = f"grpc://{self.proxy.address}" if through_proxy else self.services.location
        return Client(location, self.key, state_dir=self.scratch / uuid4().hex)

    def load(self, name, metric, rows, scheme="ehi"):
        with self.new_client(through_proxy=False) as client:
            return seconds(lambda: client.create_collection(name, metric, scheme).upsert(None, rows))

    def kb(self, action):
        before = self.proxy.counters()
        result = action()
        return (self.proxy.counters() - before).total / 1000, result

    def warm(self, name, queries):
        """KB to warm, mean KB a query, and each query's cost."""
        with self.new_client() as client:
            collection = client.collection(name)
            warming_kb, _ = self.kb(collection.warm)
            total_kb, costs = self.kb(lambda: [collection.query(query, k=1).cost for query in queries])
        return warming_kb, total_kb / len(queries), costs

    def cold(self, name, query):
        with self.new_client() as client:
            kb, result = self.kb(lambda: client.collection(name).query(query, k=1))
        return kb, 1 + result.cost.rounds

    def churn(self, name, metric, rows, queries):
        """Replace half of a collection in small batches. Return KB a query then, and after a fresh build."""
        size = len(rows) * 2 // 3
        self.load(name, metric, rows[:size])
        with self.new_client(through_proxy=False) as client:
            collection = client.collection(name)
            for start in range(0, size // 2, CHURN_BATCH):
                collection.delete(list(map(str, range(start, start + CHURN_BATCH))))
                collection.upsert(None, rows[size + start : size + start + CHURN_BATCH])
            fold(collection)  # records in the log would cost a warm query nothing
            churned_kb = self.warm(name, queries)[1]
            collection.compact()
        return churned_kb, self.warm(name, queries)[1]


def wire_table(bench, data):
    rows = []
    for name, (metric, records, queries) in data.items():
        bench.load(name, metric, records)
        bench.load(f"{name} brute", metric, records, "brute")
        brute_kb, ehi_kb, mpt_kb = (QUERY_KB[paper_name(name), method] for method in ("BRUTE", "EHI", "MPT"))
        inner_kb, query_kb, costs = bench.warm(name, queries)
        cold_kb, cold_rounds = zip(
            *(bench.cold(name, query) for query in queries[:COLD_CLIENTS]), strict=True
        )
        churned_kb, fresh_kb = bench.churn(f"{name} churn", metric, records, queries)
        rows.append(
            [
                name,
                f"{query_kb:.1f} ({mpt_kb:.0f})",
                f"{mean(cost.rounds for cost in costs):.2f}, {max(cost.rounds for cost in costs)}",
                f"{inner_kb:.0f} ({inner_kb / brute_kb:.0%})",
                f"{mean(cold_kb):.0f}, {max(cold_kb):.0f} ({ehi_kb:.0f})",
                max(cold_rounds),
                f"{bench.warm(f'{name} brute', queries[:3])[1]:.0f}",
                f"{churned_kb / fresh_kb:.2f}",
            ]
        )
    headings = ["data", "warm KB (paper's MPT)", "warm rounds: mean, most", "`warm()` KB (of paper's BRUTE)"]
    headings += ["cold KB: mean, most (paper's EHI)", "cold rounds", "`brute` KB", "after churn ÷ fresh"]
    table(headings, rows)


def wan_table(bench, data):
    bench.proxy.link = link = PROFILES["wan"]
    rows = []
    for name, (_, _, queries) in data.items():
        ehi_ms, brute_ms = (
            1000 * median(cost.seconds for cost in bench.warm(collection, asked)[2])
            for collection, asked in ((name, queries), (f"{name} brute", queries[:5]))
        )
        rows.append([name, f"{ehi_ms:.0f}", f"{ehi_ms / link.rtt_ms:.2f}", f"{brute_ms:.0f}"])
    bench.proxy.link = Link()
    table(["data", "warm median ms", "in round trips", "`brute` ms"], rows)


def loopback_table(bench, data):
    metric, records, queries = data["temps"]
    narrow = records.astype(np.float32)
    with bench.new_client(through_proxy=False) as client:
        collection = client.collection("temps")
        collection.warm()
        times = {"ours": [], "float64": [], "float32": []}
        for _ in range(5):  # in turns, so that all three meet the same drift
            times["ours"] += [collection.query(query, k=1).cost.seconds for query in queries]
            for rows in (records, narrow):
                scans = (
                    lambda q=q, rows=rows: np.abs(rows - q).sum(axis=1).argmin()
                    for q in queries.astype(rows.dtype)
                )
                times[rows.dtype.name] += map(seconds, scans)
    query_s, scan64_s, scan32_s = map(median, times.values())
    comparisons = [
        ("query", query_s, "NumPy scan of the plaintext, float64", scan64_s),
        ("query", query_s, "the same, float32", scan32_s),
    ]
    if find_spec("sklearn"):
        from sklearn.neighbors import BallTree

        load_s = median(bench.load(f"temps {n}", metric, records) for n in range(3))
        tree_s = median(seconds(lambda: BallTree(records, metric="manhattan")) for _ in range(3))
        comparisons.append(("load", load_s, "scikit-learn BallTree build", tree_s))
    else:
        print("loading is not compared with a BallTree, which needs the `bench` extra", file=sys.stderr)
    table(
        ["temps on loopback", "ours, ms", "peer", "its ms", "ratio"],
        [
            [what, f"{a * 1000:,.2f}", peer, f"{b * 1000:,.2f}", f"{a / b:.2f}"]
            for what, a, peer, b in comparisons
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--queries", type=int, default=100)
    given = parser.parse_args()
    data = {name: held_out(given.data, name, given.queries) for name in FILES}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Services(Path(scratch, "server")) as services,
        Proxy(services.address, Link()) as proxy,
    ):
        bench = Bench(Path(scratch), services, proxy)
        for print_table in (wire_table, wan_table, loopback_table):
            print_table(bench, data)


if __name__ == "__main__":
    main()
