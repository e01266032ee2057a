"""A collection that is in use: small writes, long writes beside them, and filters.

    python benchmarks/in_use.py [--peers PYTHON] [--scale 1] [upserts threads beside documents million]

It runs `sketch` on generated vectors of 384 dimensions, over gRPC on loopback. PYTHON is the interpreter of
an environment with `chromadb`; without it, Chroma is left out. `--scale` multiplies the numbers of records.
"""

import argparse
import json
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import Manager, get_context
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np

from reporting import seconds, table, timed
from veilsearch.client import Client, Key
from veilsearch.services import Services
from veilsearch.simulator import Link, Proxy

DIMENSIONS, UPSERTS, WRITERS = 384, 1000, 8


def vectors(size, seed, dimensions=DIMENSIONS):
    """Clusters in 32 dimensions, turned into more, with a little noise in all."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    centres, turn = fixed.normal(size=(100, 32)), fixed.normal(size=(32, dimensions)).astype(np.float32)
    points = (centres[rng.integers(100, size=size)] + rng.normal(size=(size, 32))).astype(np.float32)
    return points @ turn + rng.standard_normal((size, dimensions), np.float32)


def passage(number, characters):
    text = np.random.default_rng(number).integers(97, 123, characters, np.uint8).tobytes().decode()
    return {"document": f"document-{number // 5}", "chunk": number % 5, "site": number % 7, "text": text}


class Bench:
    def __init__(self, services, folder, scale, peers):
        self.services, self.folder, self.scale, self.peers = services, folder, scale, peers
        self.key = Key.generate()

    def client(self, location=None):
        """With an empty state folder, as on another machine."""
        return Client(location or self.services.location, self.key, state_dir=mkdtemp(dir=self.folder))

    @contextmanager
    def counted(self, name, link=None):
        """A collection behind the proxy, and a way to take the bytes that some work moves, up and down."""
        with (
            Proxy(self.services.address, link or Link()) as proxy,
            self.client(f"grpc://{proxy.address}") as client,
        ):

            def moved(work):
                before = proxy.counters()
                work()
                return proxy.counters() - before

            yield client.collection(name), moved

    def load(self, name, size, characters=0, dimensions=DIMENSIONS):
        size = int(size * self.scale)
        metadata = (passage(n, characters) for n in range(size)) if characters is not None else None
        with self.client() as client:
            rows = vectors(size, 1, dimensions)
            client.create_collection(name, "l2", "sketch").upsert(
                map("r{}".format, range(size)), rows, metadata
            )
        return rows


def upsert_each(collection, ids, seed, characters):
    """The seconds of each, and then those of the last fold."""
    rows, documents = vectors(len(ids), seed), [passage(seed + n, characters) for n in range(len(ids))]
    times = [
        seconds(partial(collection.upsert, [id], [row], [each]))
        for id, row, each in zip(ids, rows, documents, strict=True)
    ]
    return np.array(times), seconds(collection._engine.settle)


def upserts(bench):
    rows = bench.load("upserts", 100_000, 3000)
    ids = {
        "new records": [f"new{n}" for n in range(2 * UPSERTS)],
        "replaced records": [f"r{n}" for n in np.random.default_rng(0).choice(len(rows), 2 * UPSERTS)],
    }
    peer = None
    if bench.peers:
        np.save(bench.folder / "records.npy", rows)
        np.save(bench.folder / "queries.npy", vectors(UPSERTS, 2))
        command = [
            bench.peers,
            Path(__file__).with_name("peers.py"),
            "Chroma upserts",
            "l2",
            bench.folder,
            "",
        ]
        peer = json.loads(subprocess.check_output(command))

    def row(seed, case):
        with bench.client() as client:
            (collection := client.collection("upserts")).warm()
            times, folding_s = upsert_each(collection, ids[case][:UPSERTS], seed * 10**6, 3000)
        with bench.counted("upserts") as (collection, moved):
            collection.warm()
            wire = moved(lambda: upsert_each(collection, ids[case][UPSERTS:], seed * 10**7, 3000))
        ours = [1e3 * np.median(times), 1e3 * (times.sum() + folding_s) / UPSERTS]
        theirs = [peer[case]["median_ms"], peer[case]["mean_ms"]] if peer else [np.nan] * 2
        cells = (f"{a:.1f} / {b:.1f} = {a / b:.2f}" for a, b in zip(ours, theirs, strict=True))
        return [
            case,
            *cells,
            f"{1e3 * times.max():.0f}",
            f"{wire.bytes_up / UPSERTS / 1e3:.0f}",
            f"{wire.bytes_down / UPSERTS / 1e3:.0f}",
        ]

    headings = "upsert|median ms, ours / Chroma's|mean ms with folds|slowest ms|KB up with folds|KB down"
    table(headings, (row(seed, case) for seed, case in enumerate(ids, 1)))


def threads(bench):
    bench.load("threads", 20_000)
    with bench.counted("threads", Link(rtt_ms=40)) as (collection, _):
        collection.warm()

        def rate(workers, each):
            ids = [[f"t{workers}-{worker}-{n}" for n in range(each)] for worker in range(workers)]
            with ThreadPoolExecutor(workers) as pool:
                work = partial(pool.map, lambda mine: upsert_each(collection, mine, 3, 100), ids)
                return workers * each / seconds(lambda: list(work()))

        one, many = rate(1, 40), rate(32, 40)
    table(
        "at 40 ms|one thread|32 threads|ratio",
        [["upserts a second", f"{one:.1f}", f"{many:.0f}", f"{many / one:.1f}"]],
    )


def busy_writer(location, key, state_dir, number, started, stop):
    times, rows = [], vectors(1000, 100 + number)
    with Client(location, Key.loads(key), state_dir=state_dir) as client:
        collection = client.collection("beside")
        while not stop.is_set():
            n = len(times)
            upsert = partial(collection.upsert, [f"w{number}-{n}"], [rows[n % 1000]], [{"n": n}])
            times.append((time.time(), seconds(upsert)))
            if not n:
                started.wait()
    return times


def beside(bench):
    size, spans = len(bench.load("beside", 30_000, 900)), {}
    bulk = [f"bulk{n}" for n in range(size // 3)], vectors(size // 3, 4)
    with (
        Manager() as manager,
        ProcessPoolExecutor(WRITERS, get_context("spawn")) as pool,
        bench.client() as client,
    ):
        started, stop = manager.Barrier(WRITERS + 1), manager.Event()
        write = partial(pool.submit, busy_writer, bench.services.location, bench.key.dumps())
        writers = [write(mkdtemp(dir=bench.folder), number, started, stop) for number in range(WRITERS)]
        collection = client.collection("beside")
        started.wait()
        try:
            for name, work in {
                "nothing": lambda progress: time.sleep(5),
                "`compact`": collection.compact,
                "`rotate`": collection.rotate,
                f"upsert of {size // 3:,}": partial(collection.upsert, *bulk),
            }.items():
                stages, began = [], time.time()
                work(progress=lambda stage, done, total, stages=stages: stages.append((stage, done)))
                spans[name] = began, time.time(), stages.count(("training", 0))
        finally:
            stop.set()
        times = [writer.result() for writer in writers]
        written = {f"w{number}-{n}" for number, its in enumerate(times) for n in range(len(its))}
        lost = len(written - collection.get(list(written)).keys())
        assert collection.verify().records == size + size // 3 + len(written) - lost
    began_at, waits = np.concatenate(times).T

    def row(name, began, ended, builds):
        during = waits[(began_at + waits > began) & (began_at < ended)]
        return [
            name,
            f"{ended - began:.1f}",
            builds,
            f"{len(during):,}",
            f"{1e3 * np.median(during):.0f}",
            f"{1e3 * during.max():,.0f}",
            lost,
        ]

    table(
        f"beside {WRITERS} busy processes|s|builds|small writes|their median ms|their slowest ms|lost",
        (row(name, *span) for name, span in spans.items()),
    )


def documents(bench):
    rows = bench.load("documents", 30_000, 900)
    where, sizes = "document-{}".format, {}
    for name, chosen in {
        "cold query": None,
        "cold filtered query": {"document": where(7)},
        "cold query, one record in 7": {"site": 3},
    }.items():
        with bench.counted("documents") as (collection, moved):
            sizes[name] = moved(partial(collection.query, rows[0], where=chosen)).total
    with bench.counted("documents") as (collection, moved):
        collection.warm()
        again = [f"r{n}" for n in range(20, 23)], vectors(3, 5), [passage(n, 900) for n in range(20, 23)]
        for name, work in {
            "`get`": partial(collection.get, where={"document": where(1)}),
            "`count`": partial(collection.count, {"document": where(2)}),
            "`delete`": partial(collection.delete, where={"document": where(3)}),
            "`replace_where`": partial(collection.upsert, *again, replace_where={"document": where(4)}),
        }.items():
            sizes[f"warm {name}"] = moved(work).total
    table(["", *sizes], [["KB", *(f"{size / 1e3:,.0f}" for size in sizes.values())]])


def million(bench):
    size = len(bench.load("million", 1_000_000, 8, dimensions=32))
    queries = vectors(30, 6, 32)
    with bench.client() as client:
        (collection := client.collection("million")).warm()
        filters = {
            "none": lambda n: None,
            "one document": lambda n: {"document": f"document-{n * size // 200}"},
            "a range of a unique key": lambda n: {"text": {"$gte": chr(97 + n % 26) + str(n)}},
            "two keys": lambda n: {"site": {"$ne": n % 7}, "chunk": {"$lt": 1 + n / 10}},
        }
        collection.query(queries[0])
        times = {
            name: 1e3
            * np.median(
                [timed(partial(collection.query, query, where=of(n)))[1] for n, query in enumerate(queries)]
            )
            for name, of in filters.items()
        }
    table(
        [f"a new filter on {size:,} records", *times],
        [["median ms of a query", *(f"{ms:.1f}" for ms in times.values())]],
    )


def main():
    parts = {part.__name__: part for part in (upserts, threads, beside, documents, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--peers")
    parser.add_argument("--scale", type=float, default=1)
    given = parser.parse_args()
    for name in given.parts:
        with TemporaryDirectory() as folder, Services(Path(folder, "data")) as services:
            parts[name](Bench(services, Path(folder), given.scale, given.peers))


if __name__ == "__main__":
    main()
