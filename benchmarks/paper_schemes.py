"""`mpt` and `fdh` on the metric-search paper's data: rounds, bytes on the wire, accuracy and server time.

Run it as `python benchmarks/paper_schemes.py DATA`. Queries are held out, ask for one neighbour, and
come from a warm client with default options.
"""

import argparse
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from datasets import FILES, held_out
from reporting import seconds, table
from veilsearch.client import Client, Key
from veilsearch.client.transport.driver import Driver
from veilsearch.services import Services, index
from veilsearch.services.storage import open_storage
from veilsearch.simulator import Link, Proxy
from veilsearch.simulator.studies.published import QUERY_KB, paper_name

SCHEMES = ("mpt", "fdh")


def nearest_distance(metric: str, objects: np.ndarray, query: np.ndarray) -> float:
    if metric == "l1":
        return np.abs(objects - query).sum(axis=1).min()
    differing = (objects != query).sum(axis=1).min()
    return 2 * differing / (len(query) + differing)


def server_ms(data: Path, requests: list) -> float:
    """The time that the service's own code takes to answer one query's requests, without gRPC."""

    def answer(of_one_query: list) -> None:
        for request in of_one_query:
            for reply in index.read(storage, request):
                reply.SerializeToString()

    with closing(open_storage(str(data))) as storage:
        return 1000 * median(seconds(partial(answer, each)) for each in requests)


def measure(folder: Path, scheme: str, name: str, count: int) -> list[str]:
    metric, objects, queries = held_out(folder, name, count)
    key, results, requests = Key.generate(), [], []
    with (
        TemporaryDirectory() as scratch,
        Services(data := Path(scratch, "data")) as services,
        Proxy(services.address, Link()) as proxy,
        Client(services.location, key, state_dir=Path(scratch, "owner")) as owner,
        Client(f"grpc://{proxy.address}", key, state_dir=Path(scratch, "reader")) as reader,
    ):
        owner.create_collection(name, metric, scheme).upsert(None, objects)
        collection = reader.collection(name)
        collection.warm()
        warmed = proxy.counters()
        for query in queries:
            with patch.object(Driver, "read", autospec=True, side_effect=Driver.read) as read:
                results.append(collection.query(query, k=1))
            requests.append([request for call in read.call_args_list for request in call.args[1]])
        wire_bytes = (proxy.counters() - warmed).total
        serving_ms = server_ms(data, requests)
    true = [nearest_distance(metric, objects, query) for query in queries]
    return [
        scheme,
        name,
        f"at most {max(result.cost.rounds for result in results)}",
        f"{wire_bytes / count / 1000:.1f}",
        f"{QUERY_KB[paper_name(name), scheme.upper()]:.1f}",
        f"{np.isclose([result[0].distance for result in results], true).mean():.1%}",
        f"{warmed.total / 1000:,.0f}",
        f"{serving_ms:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--sets", nargs="+", choices=list(FILES), default=list(FILES))
    parser.add_argument("--queries", type=int, default=300)
    given = parser.parse_args()
    table(
        "scheme|data|rounds|KB|paper's KB|true nearest found|KB to warm|server ms",
        (measure(given.data, scheme, name, given.queries) for scheme in given.schemes for name in given.sets),
    )


if __name__ == "__main__":
    main()
