"""Stores a collection with members, in format 2, as a vault for later releases to open.

    python tests/formats/make_members.py tests/formats/members-2.tar.xz

Its head is a writer's, its log is not empty, and one member has been revoked. Run it again if format 2
changes before it is released, and never after.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

from veilsearch.client import Client, Key

COUNT, PAYLOAD = 100, b"a payload"
GRANTS = {"analyst": {"payloads": False}, "ingest": {"write": True}, "leaver": {"write": True}}


def vector(n):
    return [n % 7, n % 11, n / 4]


def main(archive):
    with tempfile.TemporaryDirectory() as scratch:
        folder, keys = Path(scratch), {"owner": Key.generate()}
        with Client(folder / "vault", keys["owner"], state_dir=folder / "state") as client:
            collection = client.create_collection("team", "l1")
            collection.upsert(None, list(map(vector, range(COUNT - 1))), [{"n": n} for n in range(COUNT - 1)])
            keys |= {name: collection.grant(name, **rights) for name, rights in GRANTS.items()}
            collection.revoke("leaver")
        with Client(folder / "vault", keys["ingest"], state_dir=folder / "state") as client:
            client.collection("team").upsert(None, [vector(COUNT - 1)], [{"n": COUNT - 1}], [PAYLOAD])
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(folder / "vault", "vault")
            for name, key in keys.items():
                key.save(folder / f"{name}.json")
                tar.add(folder / f"{name}.json", f"{name}.json")


if __name__ == "__main__":
    main(sys.argv[1])
