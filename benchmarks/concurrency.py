"""4 writers and 32 readers at once, on SQLite and on two replicas over PostgreSQL and S3.

    python benchmarks/concurrency.py [--writes-each 10] [--schemes NAME...]

One replica is killed for good halfway through each run. It stops with an error at the first failed query,
lost update, or answer that matches no committed version. `.ci/backends` installs the servers.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import scaled_storage
from reporting import table
from testkit import crowding, subjects
from veilsearch.services import Services


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writes-each", type=int, default=10)
    parser.add_argument("--schemes", nargs="+", choices=subjects.SHARED, default=subjects.SHARED)
    given = parser.parse_args()
    sizes = {"writers": 4, "readers": 32, "writes_each": given.writes_each}
    with ExitStack() as stack:
        folder, storage = Path(stack.enter_context(TemporaryDirectory())), scaled_storage(stack)
        embedded, survivor = (
            stack.enter_context(Services(**s)) for s in ({"data": folder / "data"}, storage)
        )

        def row(scheme):
            alone = crowding.run(embedded.location, folder, scheme, **sizes)
            with Services(**storage) as doomed:
                both, kill = f"{survivor.location},{doomed.address}", lambda: crowding.kill_replica(doomed)
                replicated = crowding.run(both, folder, scheme, **sizes, midway=kill)
            return [f"`{scheme}`", *(f"{count:,}" for count in (*alone, *replicated))]

        table(
            "scheme|SQLite: writes|answers checked|two replicas: writes|answers checked",
            map(row, given.schemes),
        )


if __name__ == "__main__":
    main()
