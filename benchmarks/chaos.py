"""Kills, cuts and stalls inside writes to every scheme, with an audit after each.

    python benchmarks/chaos.py [--kills 200] [--link-faults 60] [--deployments 1]
                               [--scaled] [--pgbouncer] [--nginx]

It stops with an AssertionError at the first lost write, partly visible write or failed `verify`.
--scaled runs on PostgreSQL and SeaweedFS, which `.ci/backends` installs. --pgbouncer does so through that
pooler, and --nginx puts that ingress before the services. Both are then among the processes that are killed.
"""

import argparse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import scaled_servers
from reporting import table
from testkit import crashing, subjects

OUTCOMES = ["acknowledged", "stored", "not stored"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--link-faults", type=int, default=60)
    parser.add_argument("--deployments", type=int, default=1, help="share the faults among several at once")
    parser.add_argument("--schemes", nargs="+", choices=subjects.METRICS, default=list(subjects.METRICS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scaled", action="store_true")
    parser.add_argument("--pgbouncer", action="store_true")
    parser.add_argument("--nginx", action="store_true")
    given = parser.parse_args()
    kills = crashing.KILLS + [f"kill {name}" for name in ("pgbouncer", "nginx") if getattr(given, name)]
    faults = [
        *islice(cycle(kills), given.kills),
        *islice(cycle(crashing.LINK_FAULTS), given.link_faults),
    ]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        scaled = scaled_servers(stack) if given.scaled or given.pgbouncer else None

        def trial(number):
            own, seed = folder / str(number), f"{given.seed} {number}"
            with crashing.deployed(own, seed, scaled, pooled=given.pgbouncer, ingress=given.nginx) as trial:
                return trial.run(faults[number :: given.deployments], given.schemes)

        with ThreadPoolExecutor(given.deployments) as pool:
            counts = sum(pool.map(trial, range(given.deployments)), Counter())
    print("Every audit passed.\n")
    rows = {fault: [counts[fault, outcome] for outcome in OUTCOMES] for fault in faults}
    table(
        "fault|writes hit|acknowledged|in doubt, wholly stored|in doubt, not stored",
        ([fault, sum(row), *row] for fault, row in rows.items()),
    )


if __name__ == "__main__":
    main()
