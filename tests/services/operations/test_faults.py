"""Kills, cuts, stalls and a full disk, in short. benchmarks/chaos.py is the full run."""

import io
import os
import resource
import threading
from hashlib import sha256
from itertools import cycle, islice

import pytest

from testkit import backends, crashing, subjects
from veilsearch.client import Client, Unavailable
from veilsearch.services import Services


@pytest.mark.slow
def test_every_scheme_survives_a_fault_inside_a_write(tmp_path):
    kinds = [*dict.fromkeys(crashing.KILLS), *crashing.LINK_FAULTS]
    faults = list(islice(cycle(kinds), max(len(kinds), len(subjects.METRICS))))
    with crashing.deployed(tmp_path, seed=0) as trial:
        assert trial.run(faults, list(subjects.METRICS)).total() == len(faults)


@pytest.mark.slow
def test_writes_survive_faults_behind_nginx(tmp_path):
    backends.require()
    faults = ["kill index", "kill blobs", "kill nginx", *crashing.LINK_FAULTS]
    with crashing.deployed(tmp_path, seed=0, ingress=True) as trial:
        assert trial.run(faults, ["ehi", "oblivious"]).total() == len(faults)


@pytest.mark.slow
def test_writes_survive_faults_on_postgresql_and_s3_through_pgbouncer(tmp_path, scaled):
    faults = ["kill index", "kill blobs", "kill writer", "kill pgbouncer", "lose the reply"]
    with crashing.deployed(tmp_path, 0, scaled, pooled=True) as trial:
        assert trial.run(faults, ["ehi", "mpt"]).total() == len(faults)


def test_an_upload_that_is_cut_leaves_the_users_file_to_the_next_attempt(proxy, key):
    rewound, overlaps = threading.Event(), []

    class CutWhileRead(io.BytesIO):
        armed = True

        def read(self, size):
            if self.armed and self.tell() > 1 << 20:
                self.armed = False
                rewound.clear()
                proxy.cut()
                overlaps.append(rewound.wait(1))  # only a second attempt could rewind it meanwhile
            return super().read(size)

        def seek(self, *position):
            at = super().seek(*position)
            rewound.set()
            return at

    content = os.urandom(3 << 20)
    with Client(f"grpc://{proxy.address}", key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(["a"], [[1]], payloads=[b"so that the connection is up"])
        collection.upsert(["a"], [[1]], payloads=[CutWhileRead(content)])
        assert overlaps == [False]
        assert sha256(collection.open_payload("a").read()).digest() == sha256(content).digest()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it caps the size of another process's files")
def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path, key):
    with Services(tmp_path / "data") as services, Client(services.location, key) as client:

        def allow(size):
            for service in ("index", "blobs"):
                resource.prlimit(
                    services.pids[service], resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY)
                )

        collection = client.create_collection("c", "l1")
        collection.upsert(["a"], [[1] * 500], payloads=[b"scan"])
        allow(500_000)
        with pytest.raises(Unavailable, match="check the data folder and its disk"):
            collection.upsert(["b"], [[2] * 500], payloads=[os.urandom(2_000_000)])
        with pytest.raises(Unavailable, match="check the data folder and its disk"):
            collection.upsert(None, [list(os.urandom(500)) for _ in range(1500)])
        assert collection.verify().records == 1
        assert collection.open_payload("a").read() == b"scan"
        allow(resource.RLIM_INFINITY)
        collection.upsert(["b"], [[2] * 500], payloads=[os.urandom(2_000_000)])
        assert collection.verify().payloads == 2
