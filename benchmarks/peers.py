"""Loads and queries one peer of `sketch` on loopback, for embeddings.py, which says how to install them.

Usage: python peers.py PEER METRIC FOLDER POSTGRES_BIN. FOLDER holds records.npy and queries.npy, and the
results go to stdout as JSON. This runs in the peers' own environment, so it imports nothing of veilsearch.
Peers keep their default index settings, and return only ids and distances.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from reporting import timed

K = 10
EF_SEARCH = (10, 16, 28, 50, 100)
WARM_UP = 30
START_S = 60
# Alloy's noise, as a share of a typical vector's length: so little that it costs the peer almost no recall.
APPROXIMATION = 0.02


def one_by_one(search: Callable[[np.ndarray], list[int]], queries: np.ndarray) -> dict[str, Any]:
    for query in queries[:WARM_UP]:
        search(query)
    found, seconds = zip(*(timed(partial(search, query)) for query in queries), strict=True)
    return {"found": found, "median_ms": 1e3 * float(np.median(seconds))}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command: list[Any], connect: Callable[[], Any], **options: Any) -> Iterator[Any]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as server:
        try:
            give_up = time.monotonic() + START_S
            while True:
                try:
                    connection = connect()
                    break
                except Exception:
                    if server.poll() is not None or time.monotonic() > give_up:
                        raise
                    time.sleep(0.1)
            yield connection
        finally:
            server.send_signal(signal.SIGINT)


def chroma_server(scratch: str) -> Any:
    os.environ["ANONYMIZED_TELEMETRY"] = "False"
    import chromadb

    port, program = free_port(), Path(sys.executable).with_name("chroma")
    command = [program, "run", "--host", "127.0.0.1", "--port", str(port), "--path", scratch]
    return serving(command, lambda: chromadb.HttpClient("127.0.0.1", port))


def chroma_upserts(metric: str, records: np.ndarray, rows: np.ndarray, scratch: str) -> dict[str, Any]:
    """For in_use.py, with metadata like that of its records."""
    rng = np.random.default_rng(0)

    def upsert(ids: list[str], part: np.ndarray) -> float:
        texts = [rng.integers(97, 123, 3000, np.uint8).tobytes().decode() for _ in ids]
        fields = [
            {"document": f"document-{id}", "chunk": n % 5, "site": n % 7, "text": texts[n]}
            for n, id in enumerate(ids)
        ]
        return timed(lambda: collection.upsert(ids, part, fields))[1]

    with chroma_server(scratch) as client:
        settings = {"hnsw": {"space": metric}}
        collection = client.create_collection("records", configuration=settings, embedding_function=None)
        for start in range(0, len(records), 2000):
            part = records[start : start + 2000]
            upsert([f"r{n}" for n in range(start, start + len(part))], part)
        result = {}
        for case, ids in {
            "new records": [f"new{n}" for n in range(len(rows))],
            "replaced records": [f"r{n}" for n in rng.choice(len(records), len(rows))],
        }.items():
            times = [upsert([id], row[None]) for id, row in zip(ids, rows, strict=True)]
            result[case] = {
                "median_ms": 1e3 * float(np.median(times)),
                "mean_ms": 1e3 * float(np.mean(times)),
            }
    return result


def chroma(metric: str, records: np.ndarray, queries: np.ndarray, scratch: str) -> dict[str, Any]:
    server = partial(chroma_server, scratch)

    def load() -> None:
        step = client.get_max_batch_size()
        for start in range(0, len(records), step):
            part = records[start : start + step]
            collection.add(list(map(str, range(start, start + len(part)))), part)

    def search(batch: np.ndarray) -> list[list[int]]:
        return [
            list(map(int, ids)) for ids in collection.query(batch, n_results=K, include=["distances"])["ids"]
        ]

    with server() as client:
        settings = {"hnsw": {"space": metric}}
        collection = client.create_collection("records", configuration=settings, embedding_function=None)
        _, load_s = timed(load)
    runs = []
    for effort in EF_SEARCH:
        with server() as client:  # a new one, because a loaded index keeps the ef_search that it began with
            collection = client.get_collection("records", embedding_function=None)
            collection.modify(configuration={"hnsw": {"ef_search": effort}})
            run = one_by_one(lambda query: search(query[None])[0], queries)
            batch_s = min(timed(lambda: search(queries))[1] for _ in range(3))
            runs.append({"setting": f"ef_search={effort}", **run, "batched_per_s": len(queries) / batch_s})
    return {"load_s": load_s, "runs": runs}


class Alloy:
    """IronCore's approximate distance-preserving encryption, with a key held by the client."""

    def __init__(self, secret: bytes, approximation: float) -> None:
        import ironcore_alloy as alloy

        current = alloy.RotatableSecret(alloy.StandaloneSecret(1, alloy.Secret(secret)), None)
        secrets = {"vectors": alloy.VectorSecret(approximation, current)}
        self._sdk = alloy.Standalone(
            alloy.StandaloneConfiguration(alloy.StandardSecrets(None, []), {}, secrets)
        )
        self._vectors, self._tenant = self._sdk.vector(), alloy.AlloyMetadata.new_simple("tenant")
        self._plain = partial(alloy.PlaintextVector, secret_path="vectors", derivation_path="records")
        self._loop = asyncio.new_event_loop()

    def encrypt(self, vector: np.ndarray) -> np.ndarray:
        call = self._vectors.encrypt(self._plain(plaintext_vector=vector.tolist()), self._tenant)
        return np.array(self._loop.run_until_complete(call).encrypted_vector, np.float32)


def encrypt_all(key: tuple[bytes, float], records: np.ndarray) -> np.ndarray:
    return np.array(list(map(Alloy(*key).encrypt, records)))


def pgvector(
    metric: str, records: np.ndarray, queries: np.ndarray, scratch: str, programs: Path, encrypted: bool
) -> dict[str, Any]:
    import psycopg
    from pgvector.psycopg import register_vector

    operator, operators = {"l2": ("<->", "vector_l2_ops"), "cosine": ("<=>", "vector_cosine_ops")}[metric]
    key = os.urandom(32), APPROXIMATION * float(np.median(np.linalg.norm(records, axis=1)))
    disguise = Alloy(*key).encrypt if encrypted else np.asarray

    def load() -> None:
        rows = records
        if encrypted:
            with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
                rows = np.concatenate(list(pool.map(partial(encrypt_all, key), np.array_split(records, 16))))
        db.execute(f"CREATE TABLE records (id integer, embedding vector({records.shape[1]}) STORAGE PLAIN)")
        with db.cursor().copy("COPY records FROM STDIN WITH (FORMAT BINARY)") as copy:
            copy.set_types(["int4", "vector"])
            for row in enumerate(rows):
                copy.write_row(row)
        db.execute(f"CREATE INDEX ON records USING hnsw (embedding {operators})")

    def search(query: np.ndarray) -> list[int]:
        select = f"SELECT id, embedding {operator} %b AS distance FROM records ORDER BY distance LIMIT {K}"
        return [id for id, _ in db.execute(select, [disguise(query)], prepare=True, binary=True)]

    # PostgreSQL refuses to run as root.
    account: dict[str, Any] = {"cwd": scratch, "user": "nobody" if os.geteuid() == 0 else None}
    if account["user"]:
        subprocess.run(["chown", account["user"], scratch], check=True)
    subprocess.run([programs / "initdb", "-U", "bench", "data"], check=True, capture_output=True, **account)
    port = free_port()
    settings = (
        "listen_addresses=127.0.0.1 unix_socket_directories= shared_buffers=1GB maintenance_work_mem=1GB"
    )
    command = [
        programs / "postgres",
        "-D",
        "data",
        "-p",
        str(port),
        *(f"--{one}" for one in settings.split()),
    ]
    connect = partial(
        psycopg.connect, f"host=127.0.0.1 port={port} user=bench dbname=postgres", autocommit=True
    )
    with serving(command, connect, **account) as db:
        db.execute("CREATE EXTENSION vector")
        register_vector(db)
        _, load_s = timed(load)
        db.execute("ANALYZE records")
        db.execute("SET enable_seqscan = off")
        runs = []
        for effort in EF_SEARCH:
            db.execute(f"SET hnsw.ef_search = {effort}")
            runs.append({"setting": f"ef_search={effort}", **one_by_one(search, queries)})
    return {"load_s": load_s, "runs": runs}


def main(peer: str, metric: str, folder: str, postgres: str) -> None:
    arrays = [np.load(Path(folder, f"{name}.npy")) for name in ("records", "queries")]
    with tempfile.TemporaryDirectory() as scratch:
        if peer == "Chroma":
            result = chroma(metric, *arrays, scratch)
        elif peer == "Chroma upserts":
            result = chroma_upserts(metric, *arrays, scratch)
        else:
            result = pgvector(metric, *arrays, scratch, Path(postgres).absolute(), peer.startswith("alloy"))
    json.dump(result, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 5 else sys.exit(__doc__)
