"""A vault keeps every acknowledged write in a process whose POSIX locks are gone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from veilsearch.client import Client

PRELUDE = """
import os, shutil, subprocess, sys
from pathlib import Path
from veilsearch.client import Client, Key

key = Key.load("key")
client = Client("vault", key)
collection = client.collection("c")

def put(id):
    collection.upsert([id], [[len(id)]])

def elsewhere(id):
    subprocess.run([sys.executable, "-c", sys.argv[1] + f"put({id!r}); client.close()"], check=True)
"""

FORKED_WORKER = """
put("parent")
(ready, is_ready), (closed, is_closed) = os.pipe(), os.pipe()
if not os.fork():
    collection = Client("vault", key).collection("c")
    put("before")
    os.write(is_ready, b".")
    os.read(closed, 1)
    put("after")
    os._exit(0)
os.read(ready, 1)
client.close()
os.write(is_closed, b".")
assert os.wait()[1] == 0
"""

COPIED = """
put("before")
shutil.copytree("vault", "copy")
elsewhere("other")
assert "other" in collection.get(["other"])
put("after")
os._exit(0)
"""

COPIED_AND_INSPECTED = """
put("before")
shutil.copytree("vault", "copy")
[file] = Path("vault").rglob("index.sqlite")
inspect = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('SELECT * FROM head').fetchall()"
subprocess.run([sys.executable, "-c", inspect, file], check=True)
put("after")
os._exit(0)
"""

CLOSED_LATE = """
put("before")
shutil.copytree("vault", "copy")
elsewhere("other")
subprocess.run([sys.executable, "-c", sys.argv[1] + "put('killed'); os._exit(0)"], check=True)
client.close()
"""

CASES = {
    "forked worker": (FORKED_WORKER, {"parent", "before", "after"}),
    "copied": (COPIED, {"before", "other", "after"}),
    "copied and inspected": (COPIED_AND_INSPECTED, {"before", "after"}),
    "closed late": (CLOSED_LATE, {"before", "other", "killed"}),
}


@pytest.mark.parametrize("case", CASES)
def test_no_acknowledged_write_is_lost(key, tmp_path, case):
    program, written = CASES[case]
    key.save(tmp_path / "key")
    with Client(tmp_path / "vault", key) as client:
        client.create_collection("c", "l1")
    subprocess.run([sys.executable, "-c", PRELUDE + program, PRELUDE], cwd=tmp_path, check=True, timeout=100)
    with Client(tmp_path / "vault", key, state_dir=tmp_path / "no memory") as client:
        assert set(client.collection("c").get(list(written))) == written
        assert client.collection("c").verify().records == len(written)


CHURN = """
import os, sys, threading
from pathlib import Path
from conftest import Writer
from veilsearch.services.storage.embedded import EmbeddedStorage
from veilsearch.services.storage.base import Unreachable

root, slot = Path(sys.argv[1]), bytes.fromhex(sys.argv[2])

def drop_locks():
    while True:
        for file in root.glob("*/*/index.sqlite*"):
            try:
                file.open().close()
            except FileNotFoundError:
                pass
        threading.Event().wait(0.001)

def write():
    writer = Writer(EmbeddedStorage(root), slot)
    for n in range(25):
        while True:
            try:
                commit = writer.commit([os.urandom(3000)])
                sequence = commit.manifest.sequence
                if writer.storage.links(slot, sequence - 1, sequence) == [commit.link]:
                    break
            except Unreachable:
                pass
        os.write(1, commit.link.hex().encode() + b"\\n")
        if n % 3 == 0:
            writer.storage.close()

threading.Thread(target=drop_locks, daemon=True).start()
(thread := threading.Thread(target=write)).start()
if not os.fork():
    write()
    os._exit(0)
thread.join()
sys.exit(os.wait()[1] != 0)
"""


def test_writers_that_keep_losing_their_locks_and_fork_in_mid_write(new_site, start):
    site = new_site("embedded")
    writer, here = start(site.open()), Path(__file__).parent
    writer.storage.close()
    environment = os.environ | {"PYTHONPATH": f"{here}{os.pathsep}{here.parents[2]}/benchmarks"}
    command = [sys.executable, "-P", "-c", CHURN, site.data, writer.slot.hex()]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for _ in range(2)]
    lines = b"".join(child.communicate()[0] for child in children).decode().split()
    assert [child.returncode for child in children] == [0, 0]
    assert len(lines) == 100
    assert set(lines) <= {link.hex() for link in writer.storage.links(writer.slot, 0, 1000)}
    with writer.storage.ledgers.connect(writer.slot) as db:
        assert db.run("PRAGMA integrity_check") == [("ok",)]
