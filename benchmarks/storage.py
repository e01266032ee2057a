"""Query latency on PostgreSQL and S3 beside the embedded store. Run it on a quiet machine.

The collection is built once and copied by backup and restore, so both sides hold the very same pages. Each
client has its inner pages. `cold` is a replica's first sight of each query, and `warm` its second. The two
sides take turns. Then a client stores and reads payloads, with the proxy between the services and S3.

The exit status is 1 if the warm median is over twice the embedded store's, the small payloads take over 5 s,
or the large one moves at less than half the link's rate.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from harness import scaled_storage
from reporting import seconds, table, timed
from veilsearch.client import Client, Key
from veilsearch.services import Services, backup
from veilsearch.services.storage import open_storage
from veilsearch.simulator import Link, Proxy

DIMENSIONS, CLUSTERS, K = 8, 1000, 10
CHECKED = 20  # queries whose answers are compared with brute force
TARGET = 2.0
RTT_MS, SMALL_BYTES, SMALL_TARGET_S = 50, 2000, 5.0


def clustered(count: int) -> np.ndarray:
    chance = np.random.default_rng(0)
    centres = chance.uniform(0, 20, (CLUSTERS, DIMENSIONS))
    points = centres[chance.integers(CLUSTERS, size=count)] + chance.normal(size=(count, DIMENSIONS))
    return points.astype(np.float32)


@contextmanager
def stage(name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{name}: {time.perf_counter() - started:.1f} s", file=sys.stderr)


def time_payloads(scaled: dict[str, str], scratch: Path, options: argparse.Namespace) -> bool:
    """Print the times with a distant bucket, and say whether they meet their targets."""
    link, names = Link(RTT_MS, options.mbit, options.mbit), ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(os.environ[names[0]].removeprefix("http://"), link, ports=1))
        os.environ.update(dict.fromkeys(names, f"http://{proxy.address}"))
        location = stack.enter_context(Services(**scaled)).location
        client = stack.enter_context(Client(location, Key.generate(), state_dir=scratch / "payloads"))
        files = client.create_collection("files", metric="l2")

        ids, large = list(map(str, range(options.payloads))), os.urandom(options.large_mb * 10**6)
        small, points = [os.urandom(SMALL_BYTES) for _ in ids], clustered(len(ids))
        small_s = seconds(lambda: files.upsert(ids, points, payloads=small))
        up_s = seconds(lambda: files.upsert(["large"], points[:1], payloads=[large]))
        found, down_s = timed(lambda: files.open_payload("large").read())
        if found != large or files.open_payload(ids[-1]).read() != small[-1]:
            sys.exit("a payload came back changed")

    shares = [8 * options.large_mb / taken_s / options.mbit for taken_s in (up_s, down_s)]
    print(f"\nS3 is {RTT_MS} ms away, at {options.mbit:g} Mbit/s.\n")
    rows = [
        [f"store {len(ids):,} of {SMALL_BYTES // 1000} KB", f"{small_s:.2f}", ""],
        [f"store one of {options.large_mb} MB", f"{up_s:.2f}", f"{shares[0]:.0%}"],
        ["read it", f"{down_s:.2f}", f"{shares[1]:.0%}"],
    ]
    table("payloads|seconds|share of the link's rate", rows)
    return small_s <= SMALL_TARGET_S and min(shares) >= 0.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=200)
    parser.add_argument("--payloads", type=int, default=1000, help="how many small ones")
    parser.add_argument("--large-mb", type=int, default=128)
    parser.add_argument("--mbit", type=float, default=200, help="the rate of the link to S3")
    parser.add_argument("--report-only", action="store_true", help="exit with 0 even if a target is missed")
    options = parser.parse_args()
    queries, points = np.split(clustered(options.queries + options.records), [options.queries])
    key = Key.generate()

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        folder, scaled = str(scratch / "data"), scaled_storage(stack)

        with stage("build"), Client(folder, key, state_dir=scratch / "builder") as client:
            client.create_collection("points", metric="l2").upsert(list(map(str, range(len(points)))), points)
        with stage("backup"), closing(open_storage(folder)) as storage:
            [saved] = backup.back_up(storage, scratch / "backup")
        with stage("restore to PostgreSQL and S3"), closing(open_storage(None, **scaled)) as storage:
            backup.restore(storage, scratch / "backup")

        sides = []
        for services in (Services(folder), Services(**scaled)):
            location = stack.enter_context(services).location
            client = stack.enter_context(Client(location, key, state_dir=scratch / "state"))
            sides.append(client.collection("points"))
            sides[-1].warm()

        milliseconds = {cache: np.zeros((len(queries), len(sides))) for cache in ("cold", "warm")}
        for cache, taken in milliseconds.items():
            with stage(f"{cache} queries"):
                for row, query in enumerate(queries):
                    for side, collection in enumerate(sides):
                        taken[row, side] = 1e3 * seconds(partial(collection.query, query, k=K))
        for query in queries[:CHECKED]:
            truth = np.sort(np.linalg.norm(points - query, axis=1))[:K]
            for collection in sides:
                np.testing.assert_allclose(
                    [hit.distance for hit in collection.query(query, k=K)], truth, 1e-4
                )

        print(
            f"{len(points):,} records of {DIMENSIONS} dimensions ({saved.size_bytes / 1e6:,.0f} MB stored).\n"
        )
        rows = []
        for cache, taken in milliseconds.items():
            for name, share in (("median", 0.5), ("95th percentile", 0.95)):
                near_ms, far_ms = np.quantile(taken, share, axis=0)
                rows.append([cache, name, f"{near_ms:.2f}", f"{far_ms:.2f}", f"{far_ms / near_ms:.2f}"])
        table("replica's cache|statistic|embedded, ms|PostgreSQL and S3, ms|ratio", rows)
        quick = time_payloads(scaled, scratch, options)
    near_ms, far_ms = np.median(milliseconds["warm"], axis=0)
    return int(not options.report_only and (far_ms > TARGET * near_ms or not quick))


if __name__ == "__main__":
    sys.exit(main())
