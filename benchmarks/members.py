"""What a roster costs: the same queries and small writes with no members and with many, on real services.

    python benchmarks/members.py [--members 200] [--records 10000] [--repeats 200]

The three callers take turns, so that a change in the machine's load falls on all of them alike.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from reporting import seconds, table, timed
from veilsearch.client import Client, Key
from veilsearch.services import Services


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=200)
    parser.add_argument("--records", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=200)
    given = parser.parse_args()
    rng = np.random.default_rng(0)
    rows, others = (rng.normal(size=(n, 16)).astype(np.float32) for n in (given.records, given.repeats))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        location = stack.enter_context(Services(folder / "data")).location
        owner = stack.enter_context(Client(location, Key.generate(), state_dir=folder / "owner"))
        # `brute` does the same work in every collection, where another scheme's builds would differ.
        alone, owned, shared = (owner.create_collection(name, "l2", "brute") for name in "abc")
        for collection in (alone, owned, shared):
            collection.upsert(None, rows)
        for n in range(given.members):
            owned.grant(f"member {n}", write=True)
            key, grant_s = timed(partial(shared.grant, f"member {n}", write=True))
        writer = stack.enter_context(Client(location, key, state_dir=folder / "writer")).collection("c")
        callers = {"the owner, with no members": alone, "the owner": owned, "a writer": writer}

        def medians(call):
            turns = [[seconds(partial(call, each, row)) for each in callers.values()] for row in others]
            times = list(map(median, zip(*turns, strict=True)))
            return [f"{1000 * each:.2f} ms ({each / times[0]:.2f} times)" for each in times]

        for collection in callers.values():
            collection.warm()
        queries = medians(lambda collection, row: collection.query(row))
        writes = medians(lambda collection, row: collection.upsert(None, [row]))
        revoke_s = seconds(partial(shared.revoke, "member 0"))
        print(f"{given.members} members: the last grant took {grant_s:.3f} s, a revoke {revoke_s:.2f} s\n")
        table("caller|warm query|small write", zip(callers, queries, writes, strict=True))


if __name__ == "__main__":
    main()
