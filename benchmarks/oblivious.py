"""`oblivious` beside `sketch` and `brute`, through the proxy at 80 ms and 400 Mbit/s.

Usage: python benchmarks/oblivious.py DATA [--sets NAME...] [--schemes NAME...] [--candidates N]. Run it
on a quiet Linux machine with 5 GB of free disk. Fashion-MNIST is the Debian package dataset-fashion-mnist.

Bytes are the proxy's, in both directions, so they include the write-back. "Answer" is the time of a query
that finds the client idle, and "back to back" that of one which must wait for the last write-back.
"""

import argparse
import statistics
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from embeddings import Oracle, folder_mb, held_out
from embeddings_scale import clustered, settled_mb
from reporting import in_new_process, table
from veilsearch.client import Client, Key
from veilsearch.client.schemes import scheme_class
from veilsearch.services import Services
from veilsearch.simulator import Link, Proxy

SETS = ("generated", "abc_minilm", "Fashion-MNIST")
SCHEMES = ("oblivious", "sketch", "brute")
LINK = Link(rtt_ms=80, down_mbit=400, up_mbit=400)
TIMED_QUERIES, BRUTE_QUERIES = 20, 2
COMPASS_MS = 585  # published, for SIFT1M on this link


def search(address: str, folder: Path, scheme: str, queries: np.ndarray) -> dict[str, Any]:
    """A new machine, which has only the key. The link is shaped only for the queries that are timed."""
    scheme_class(scheme), import_module("scipy.spatial")  # libraries are not state
    with (
        Proxy(address, Link()) as proxy,
        Client(f"grpc://{proxy.address}", Key.load(folder / "key"), state_dir=folder / "reader") as client,
    ):
        collection, before_mb = client.collection("c"), settled_mb()
        collection.warm()
        warm_mb, warmed = settled_mb() - before_mb, proxy.counters()
        results = [collection.query(query) for query in queries]
        collection.warm()  # which waits for a write-back
        run = {
            "found": [[int(hit.id) for hit in result] for result in results],
            "rounds": max(result.cost.rounds for result in results),
            "query_mb": (proxy.counters() - warmed).total / len(queries) / 1e6,
            "cold_mb": warmed.total / 1e6,
            "warm_mb": warm_mb,
            "working_mb": settled_mb() - before_mb,
        }
        proxy.link, answers = LINK, []
        for query in queries[:TIMED_QUERIES]:
            collection.warm()
            answers.append(collection.query(query).cost.seconds)
        queued = answers
        if scheme == "oblivious":
            queued = [collection.query(query).cost.seconds for query in queries[:TIMED_QUERIES]]
        return run | {"answers_ms": 1e3 * np.array(answers), "queued_ms": 1e3 * statistics.median(queued)}


def take_over_s(location: str, folder: Path, key: Key) -> float:
    """Seconds to take the collection from a client that holds it, which rebuilds the tree. No proxy."""
    with (
        Client(location, key, state_dir=folder / "writer", timeout_s=300) as old,
        Client(location, key, state_dir=folder / "successor", timeout_s=300) as new,
    ):
        old.collection("c").warm()
        started = time.perf_counter()
        new.collection("c", take_over=True)
        return time.perf_counter() - started


def measure(
    scheme: str, metric: str, records: np.ndarray, queries: np.ndarray, **options: int
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, key = Path(scratch), Key.generate()
        key.save(folder / "key")
        with Services(folder / "server") as services:
            with Client(services.location, key, state_dir=folder / "writer", timeout_s=300) as client:
                client.create_collection("c", metric, scheme, **options).upsert(None, records)
            run = in_new_process(search, services.address, folder, scheme, queries)
            server_mb = folder_mb(folder / "server")
            if scheme == "oblivious":
                print(f"take-over: {take_over_s(services.location, folder, key):,.1f} s", file=sys.stderr)
        return run | {"disk_mb": folder_mb(folder / "reader"), "server": server_mb * 1e6 / records.nbytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--records", type=int, default=1_000_000, help="in the generated set")
    parser.add_argument("--queries", type=int, default=200)
    parser.add_argument("--candidates", type=int, help="for oblivious, instead of its default")
    arguments, counted, timings = parser.parse_args(), [], []
    for name in arguments.sets:
        with tempfile.TemporaryDirectory() as scratch:
            metric, records, queries = (
                ("l2", *clustered(Path(scratch, "records.npy"), arguments.records))
                if name == "generated"
                else held_out(arguments.data, name, None)
            )
            label = f"{name}, {len(records):,} × {records.shape[1]}"
            for scheme in arguments.schemes:
                print(label, scheme, file=sys.stderr)
                asked = queries[: BRUTE_QUERIES if scheme == "brute" else arguments.queries]
                tuned = scheme == "oblivious" and arguments.candidates
                run = measure(scheme, metric, records, asked, **{"candidates": tuned} if tuned else {})
                recall = Oracle(metric, records, asked).recall(run["found"])
                sizes = [f"{run[size]:.1f}" for size in ("cold_mb", "disk_mb", "warm_mb", "working_mb")]
                cost = [f"{recall:.3f}", run["rounds"], f"{run['query_mb']:.2f}"]
                counted.append([label, scheme, *cost, *sizes, f"{run['server']:.2f}"])
                least, median, most = np.quantile(run["answers_ms"], [0, 0.5, 1])
                ratio = f"{COMPASS_MS / median:.1f}" if (scheme, len(records)) == ("oblivious", 10**6) else ""
                answer = f"{median:,.0f} ({least:,.0f} to {most:,.0f})"
                timings.append([label, scheme, answer, f"{run['queued_ms']:,.0f}", ratio])
    table(
        "data|scheme|recall@10|rounds|MB a query|MB to warm|client disk (MB)|client memory, warm (MB)"
        "|after the queries (MB)|server / raw",
        counted,
    )
    table("data|scheme|answer, median ms (range)|back to back, ms|Compass's published time ÷ answer", timings)


if __name__ == "__main__":
    main()
