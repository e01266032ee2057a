"""The client's peak memory, and the time, of a load from an iterator, of `compact` and of `rotate`.

    python benchmarks/streaming.py [--records 100000 1000000] [--schemes sketch ehi] [--folder DIR]

Each runs in a fresh process, over gRPC. It needs Linux, and in the folder room for four times the vectors.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from reporting import in_new_process, table, timed
from testkit.straining import status_bytes
from veilsearch.client import Client, Key
from veilsearch.services import Services

DIMENSIONS = {"sketch": 128, "ehi": 16, "brute": 16}
BASE_MB, RECORD_BYTES = 300, 120  # the bound
CENTRES, GENERATED_ROWS = 1000, 4096


def vectors(count, dimensions):
    random = np.random.default_rng(0)
    centres = random.standard_normal((CENTRES, dimensions), np.float32)
    for start in range(0, count, GENERATED_ROWS):
        rows = min(GENERATED_ROWS, count - start)
        noise = random.standard_normal((rows, dimensions), np.float32)
        yield from centres[random.integers(CENTRES, size=rows)] + noise / 2


def run(operation, location, key_file, scheme, count):
    """Its seconds, and the process's peak in bytes."""
    with Client(location, Key.load(key_file)) as client:
        if operation == "load":
            collection = client.create_collection("c", "l2", scheme)
            ids = (f"r{row}" for row in range(count))
            _, seconds = timed(lambda: collection.upsert(ids, vectors(count, DIMENSIONS[scheme])))
        else:
            collection = client.collection("c")
            _, seconds = timed(getattr(collection, operation))
        assert collection.count() == count
    return seconds, status_bytes("self", "VmHWM")


def rows(scheme, count, parent):
    with TemporaryDirectory(dir=parent) as folder, Services(Path(folder, "data")) as services:
        os.environ["VEILSEARCH_STATE_DIR"] = str(Path(folder, "state"))
        Key.generate().save(key_file := Path(folder, "key"))
        bound_mb = BASE_MB + RECORD_BYTES * count / 1e6
        for operation in ("load", "compact", "rotate"):
            seconds, peak = in_new_process(run, operation, services.location, key_file, scheme, count)
            figures = (peak / 1e6, bound_mb, seconds, seconds / count * 1e6)
            yield scheme, f"{count:,}", operation, *(f"{figure:,.0f}" for figure in figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--schemes", nargs="+", choices=DIMENSIONS, default=["sketch", "ehi"])
    parser.add_argument("--folder")
    given = parser.parse_args()
    table(
        "scheme|records|operation|peak MB|bound MB|seconds|µs a record",
        (row for scheme in given.schemes for n in given.records for row in rows(scheme, n, given.folder)),
    )


if __name__ == "__main__":
    main()
