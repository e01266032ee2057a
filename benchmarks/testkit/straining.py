"""Input past each stated limit under a memory cap, and a large payload's memory. Both need Linux."""

import re
import resource
import struct
import time
import zlib
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path

import numpy as np

from testkit import subjects
from veilsearch.client import Client, InvalidInput, Key
from veilsearch.client.transport.meter import Meter
from veilsearch.v1.solver_pb2 import Problem

HEADROOM_BYTES = 200 << 20


def status_bytes(pid, field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) << 10


@contextmanager
def capped():
    """This process may allocate only so much more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (status_bytes("self", "VmData") + HEADROOM_BYTES, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def nested(levels, wrap):
    value = {"a": 1}
    for _ in range(levels - 1):
        value = wrap(value)
    return value


def sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def png_header(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(1000))) + chunk(b"IEND", b"")


def cases(client, folder, times):
    """(limit, what its message says, call), with input just past the limit, or about `times` as large."""
    long, many = "x" * ((64 << 10) * times + 1), np.ones((1, 65_536 * times + 1), np.uint8)
    deep = nested(32 * times + 1, lambda inner: {"a": inner})
    deep_filter = nested(32 * times + 1, lambda inner: {"$and": [inner]})
    huge = sparse_file(folder / "payload", (5 << 30) * times + 1)
    for scheme in subjects.METRICS:
        collection, one = subjects.create(client, scheme), subjects.item(scheme, 0)
        if subjects.METRICS[scheme] != "emd":
            yield "65,536 dimensions", "65,536", collection.upsert, (None, many)
        subjects.upsert(collection, range(3), 0)
        yield "64 KiB of metadata", "64 KiB", collection.upsert, (None, [one], [{"a": long}])
        yield "32 levels of metadata", "32 levels", collection.upsert, (None, [one], [deep])
        yield "64 KiB of filter", "64 KiB", collection.query, (one, 1, {"a": long})
        yield "32 levels of filter", "32 levels", collection.query, (one, 1, deep_filter)
        yield "1 KiB an id", "1024 bytes", collection.upsert, (["x" * (1024 * times + 1)], [one])
        yield "k up to 100,000", "100,000", collection.query, (one, 100_000 * times + 1)
        if scheme in subjects.SHARED:
            yield "5 GiB a payload", "5 GiB", collection.upsert, (None, [one], None, [huge])
        assert collection.verify().records == 3
        client.drop_collection(scheme)

    words = client.create_collection("words", "edit", exist_ok=True)
    yield "1 MiB an object", "1 MiB", words.upsert, (None, ["x" * ((1 << 20) * times + 1)])
    if "emd-lsh" in subjects.METRICS:
        side, limit = 1024 * times + 1, "1,024 × 1,024 a transport problem"
        signatures = client.create_collection("signatures", "emd", exist_ok=True)
        yield limit, "1,024", signatures.upsert, (None, [(np.arange(side), np.ones(side))])
        problem = Problem(transport={"supplies": np.ones(side).tobytes(), "demands": np.ones(side).tobytes()})
        yield limit, "1,?024", client._driver.solve, ([problem], Meter())
    album = client.create_collection("album", extractor="global", exist_ok=True)
    (image := folder / "vast.png").write_bytes(png_header(10_000 * times + 1, 10_000))
    yield "100 megapixels an image", "100 megapixels", album.upsert, (None, [image])


def refuse_each_limit(location, folder):
    """For a process of its own. Return each limit's longest refusal, in processor seconds."""
    seconds = {}
    with Client(location, Key.generate(), state_dir=folder / "state", timeout_s=120) as client:
        for times in (1, 100):
            for limit, says, call, arguments in cases(client, folder, times):
                with capped():
                    started = time.process_time()
                    try:
                        call(*arguments)
                        raise AssertionError(f"{limit}: not refused")
                    except InvalidInput as error:
                        assert re.search(says, str(error)), f"{limit}: {error}"
                    seconds[limit] = max(seconds.get(limit, 0), time.process_time() - started)
    return seconds


def pass_payload(location, folder, size):
    """For a process of its own. Upload, download and compare, and return its peak resident bytes."""
    path = sparse_file(folder / "payload", size)
    with Client(location, Key.generate(), state_dir=folder / "state", timeout_s=120) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(["a"], [[1]], payloads=[path])
        with path.open("rb") as given:
            expected = file_digest(given, "sha256").digest()
        assert file_digest(collection.open_payload("a"), "sha256").digest() == expected
    return status_bytes("self", "VmHWM")
