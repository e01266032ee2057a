"""Stores a few collections in PostgreSQL and S3, and saves the database, the bucket and a backup.

    PYTHONPATH=benchmarks python tests/formats/make_scaled.py tests/formats/scaled-N.tar.xz

Run it once, with the release that first has that layout. A released archive is never made again.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from testkit import backends
from veilsearch.client import Client, Key
from veilsearch.services import Services, backup
from veilsearch.services.storage import open_storage

PASSPHRASE = "a test key, which protects nothing"
SCHEMES, RECORDS, DELETED = ("ehi", "aspe", "mpt"), 40, 5
PAYLOAD = bytes(range(256)) * 9
# Stored as it is, without a client, so that a blob of two parts takes no room in the archive.
LONG_BLOB_ADDRESS, LONG_BLOB = b"a blob, unsealed", bytes(range(251)) * 34_000
LEASE = b"never committed."


def vector(n):
    return [n % 7, n % 11, n % 13, n / 4]


def fill(client):
    """Each collection has retired pages and rows, and a retired payload, all within their grace period."""
    for scheme in SCHEMES:
        collection = client.create_collection(scheme, "l2", scheme, allow_leakage=True)
        collection.upsert(list(map(str, range(RECORDS))), list(map(vector, range(RECORDS))))
        collection.upsert(["0", "39"], [vector(0), vector(39)], payloads=[PAYLOAD, b"deleted"])
        collection.delete(list(map(str, range(RECORDS - DELETED, RECORDS))))
    client.create_collection("dropped", "l1").upsert(["0"], [[1]])
    client.drop_collection("dropped")


def main(archive):
    with tempfile.TemporaryDirectory() as scratch, backends.postgres() as server, backends.seaweedfs() as s3:
        os.environ.update(s3.environment)
        folder, key, database, objects = Path(scratch), Key.generate(), server.new_database(), s3.new_prefix()
        key.save(folder / "owner.json", PASSPHRASE)
        with (
            Services(database=database, objects=objects) as services,
            Client(services.location, key, state_dir=folder / "state") as client,
        ):
            fill(client)
        with closing(open_storage(None, database, objects)) as storage:
            backup.back_up(storage, folder / "backup")
            with closing(storage.create_blob(min(storage.slots()), LEASE, LONG_BLOB_ADDRESS)) as blob:
                blob.write(LONG_BLOB)
                blob.finish()
        dump = [backends.program("pg_dump"), "--no-owner", "--file", folder / "database.sql", database]
        subprocess.run(dump, check=True)
        store = s3.store(objects)
        for found in store.list().collect():
            (path := folder / "bucket" / found["path"]).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(store.get(found["path"]).bytes())
        with tarfile.open(archive, "x:xz") as tar:
            for name in ("owner.json", "backup", "database.sql", "bucket"):
                tar.add(folder / name, name)


if __name__ == "__main__":
    main(sys.argv[1])
