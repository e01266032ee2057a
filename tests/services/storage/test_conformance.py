"""What every backend must do."""

import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from veilsearch.services.errors import BadRequest, CannotStore
from veilsearch.services.storage import backend
from veilsearch.v1.chain import address_of


def pages(count, size=1000):
    return [os.urandom(size) for _ in range(count)]


def test_a_slot_is_empty_until_its_first_commit(site, start):
    storage, slot = site.open(), os.urandom(48)
    assert storage.head(slot) is None
    assert storage.links(slot, 0, 9) == list(storage.pages(slot, [bytes(16)])) == storage.slots() == []
    assert storage.read_blob(slot, bytes(16), 0, 9) == b""
    with pytest.raises(CannotStore, match="create it first"):
        storage.stage(slot, bytes(16), [b"page"])

    mine, theirs = start(storage), start(storage)
    mine.commit(written := pages(2))
    assert storage.slots(mine.slot[:32]) == [mine.slot]
    assert set(storage.slots()) == {mine.slot, theirs.slot}
    assert theirs.stored(written) == set()


def test_another_replica_reads_what_was_committed(site, start):
    writer, address, data = start(site.open()), os.urandom(16), os.urandom((8 << 20) + 1000)
    written = [b"", *pages(300), *pages(2, 3 << 20)]
    first, second = writer.commit(written[:100] * 2), writer.commit(written[100:], {address: data})

    other = writer.at(site.open())
    assert other.storage.head(other.slot) == second.head
    assert other.storage.links(other.slot, 1, 3) == [first.link, second.link]
    assert other.storage.links(other.slot, 1, 2) == [first.link]
    for _ in ("cold", "warm"):
        assert other.stored([*written, b"never stored"]) == set(written)
    for offset, length in [(0, 1 << 30), (5, 10), ((8 << 20) - 7, 20), (len(data) - 3, 9), (len(data), 9)]:
        assert other.blob(address, offset, length) == data[offset : offset + length]
    with pytest.raises(BadRequest, match="already stored"):
        other.storage.create_blob(other.slot, bytes(16), address)


def test_short_blobs_are_stored_together_and_die_one_by_one(site, start):
    writer, blobs = start(site.open(grace_s=0)), {os.urandom(16): os.urandom(n * 100) for n in range(9)}
    commit = writer.prepare()
    writer.storage.put_blobs(writer.slot, commit.manifest.write_id, list(blobs.items()))
    writer.storage.commit(replace(commit, added=list(blobs)))
    with pytest.raises(BadRequest, match="already stored"):
        writer.storage.put_blobs(writer.slot, bytes(16), [(bytes(16), b"new"), (list(blobs)[1], b"again")])

    writer.commit(retire=list(blobs)[3:])
    writer.storage.sweep()
    assert [writer.blob(address, 7) for address in blobs] == [
        data[7:] if n < 3 else b"" for n, data in enumerate(blobs.values())
    ]
    assert writer.blob(bytes(16)) == b""
    assert not any(data[:64] in body for data in list(blobs.values())[3:] for body in site.bulk().values())


def test_slots_with_the_same_addresses_and_leases_are_apart(site, start):
    storage = site.open(grace_s=0, cache_bytes=0)
    writers, row = [start(storage) for _ in range(9)], (0, address_of(b"page"), b"key", b"")
    for n, writer in enumerate(writers):  # more of them than PostgreSQL has shards
        storage.stage(writer.slot, bytes(16), [b"waiting"])
        writer.commit([b"page"], {bytes(16): b"%d" % n}, rows=[row])
    for writer in writers[:-1]:
        writer.commit(retire=[bytes(16)], rebuilt=True)
    storage.sweep()
    for writer in writers:
        assert (writer.stored([b"page", b"waiting"]), writer.blob(bytes(16))) == (
            ({b"page", b"waiting"}, b"8") if writer is writers[-1] else (set(), b"")
        )
    assert storage.rows(writers[-1].slot, 0, 2).born == [row]


def test_one_of_many_racing_commits_wins_and_repeating_it_is_harmless(site, start):
    first = start(site.open())
    writers = [first.at(storage) for storage in (site.open(), site.open()) * 3]
    commits = [writer.prepare(pages(1)) for writer in writers]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda writer, commit: writer.storage.commit(commit), writers * 2, commits * 2))
    [winner] = [commit for commit in commits if commit.head == first.storage.head(first.slot)]
    assert first.storage.links(first.slot, 1, 9) == [winner.link]


def test_a_commit_whose_upload_is_missing_changes_nothing(site, start):
    writer = start(site.open())
    before, commit, half = writer.head(), writer.prepare(pages(2)), os.urandom(16)
    with closing(writer.storage.create_blob(writer.slot, commit.manifest.write_id, half)) as blob:
        blob.write(b"never finished")
    for absent in (os.urandom(16), half):
        with pytest.raises(CannotStore, match="upload is missing"):
            writer.storage.commit(replace(commit, added=[*commit.added, absent]))
    site.open(lease_s=0).sweep()
    with pytest.raises(CannotStore, match="has expired"):
        writer.storage.commit(commit)
    assert writer.head() == before


def test_retired_and_abandoned_items_go_only_when_their_time_is_up(site, start):
    writer, address = start(site.open(cache_bytes=0)), os.urandom(16)
    kept, retired, abandoned = pages(3)
    writer.commit([kept, retired], {address: b"blob"})
    writer.commit(retire=[retired, address])
    writer.prepare([abandoned, kept])  # naming a live page must not doom it
    everything = [kept, retired, abandoned]

    writer.storage.sweep()
    assert (writer.stored(everything), writer.blob(address)) == (set(everything), b"blob")
    site.open(grace_s=0).sweep()
    assert (writer.stored(everything), writer.blob(address)) == ({kept, abandoned}, b"")
    site.open(lease_s=0).sweep()
    assert writer.stored(everything) == {kept}


def test_immediate_commits_need_no_sweep_to_bound_their_garbage(site, start, monkeypatch):
    monkeypatch.setattr(backend, "RECLAIM_EVERY", 5)
    writer, written = start(site.open()), pages(4)
    for n, page in enumerate(written):
        writer.commit([page], retire=written[:n][-1:], immediate=True)
    assert writer.stored(written) == {written[-1]}
    if site.database:
        assert list(site.bulk().values()) == written[-1:]


def test_rows_are_born_and_retired_with_their_pages(site, start):
    writer, written = start(site.open()), pages(4)
    storage, slot = writer.storage, writer.slot
    rows = [
        (2**32 - 1 - n, address_of(page), b"\0key\\%d" % n, bytes(16 * n)) for n, page in enumerate(written)
    ]
    writer.commit(written[:2], rows=rows[:2])
    writer.commit(written[2:3], rows=rows[2:3], retire=written[:1])
    assert set(storage.rows(slot, 0, 2).born) == set(rows[:2])
    assert storage.rows(slot, 2, 3) == ([rows[0][0]], [rows[2]])

    site.open(grace_s=0).sweep()
    assert storage.rows(slot, 0, 2) is storage.rows(slot, 2, 3) is None
    assert set(storage.rows(slot, 0, 3).born) == set(rows[1:3])
    writer.commit(written[3:], rows=rows[3:], rebuilt=True)
    assert storage.rows(slot, 0, 4).born == rows[3:]


@pytest.mark.parametrize("how", ["purge", "dropped", "cut short"])
def test_a_purge_leaves_no_byte_anywhere(site, start, monkeypatch, how):
    writer, address = start(site.open()), os.urandom(16)
    (doomed, blob, key), kept = pages(3, 600), pages(9)
    writer.commit([doomed, *kept], {address: blob}, rows=[(0, address_of(doomed), key, b"")])
    other = writer.at(site.open())
    assert writer.stored([doomed]) == other.stored([doomed]) == {doomed}
    if site.database:
        site.sql("ANALYZE")
    assert all(secret[:64] in site.every_byte() for secret in (doomed, blob, key))

    if how == "cut short":
        with monkeypatch.context() as crashed:
            crashed.setattr(backend.Backend, "purge", lambda *_: None)
            writer.commit(retire=[doomed, address], purge=True)
        other.storage.sweep()
    else:
        writer.commit(retire=[doomed, address], **{how: True})
    for replica in (other, writer):
        assert replica.stored([doomed, *kept]) == (set() if how == "dropped" else set(kept))
    left = site.every_byte()
    assert not any(secret[:64] in left for secret in (doomed, blob, key))


def test_disk_use_stays_bounded_under_churn_beside_readers_and_sweeps(site, start):
    """Each commit leaves one page that lives for ever, so that no pack ever empties by itself."""
    replicas = [site.open(grace_s=0, cache_bytes=0) for _ in range(2)]
    writers, done = [start(replicas[0]), start(replicas[1])], threading.Event()
    lasting = {writer: [] for writer in writers}

    def churn(writer):
        old = []
        for _ in range(20):
            keeper, new, address = os.urandom(2000), pages(8, 64 << 10), os.urandom(16)
            writer.commit([keeper, *new], {address: os.urandom(100_000)}, retire=old)
            old = [*new, address]
            lasting[writer].append(keeper)

    def read(replica):
        while not done.wait(0.01):
            for writer in writers:
                wanted = list(lasting[writer])
                assert writer.at(replica).stored(wanted) == set(wanted)

    def sweep(replica):
        while not done.wait(0.02):
            replica.sweep()

    with ThreadPoolExecutor(6) as pool:
        background = [pool.submit(task, replica) for task in (read, sweep) for replica in replicas]
        try:
            list(pool.map(churn, writers))
        finally:
            done.set()
        for task in background:
            task.result()
    replicas[0].sweep()
    # Of 25 MB written, 1.3 MB is live. SQLite's log, which has a limit of its own, is left out.
    assert sum(len(body) for name, body in site.bulk().items() if "-wal" not in str(name)) < 4_000_000
    assert all(writer.stored(kept) == set(kept) for writer, kept in lasting.items())


CHURN = """
import os, sys
from conftest import Writer
from veilsearch.services.storage.base import Retention
from veilsearch.services.storage import open_storage

slot, *place = sys.argv[1:]
writer = Writer(open_storage(*place, Retention(grace_s=0)), bytes.fromhex(slot))
while True:
    n = writer.head().sequence + 1
    made = [b"lasting %d" % n, b"passing %d" % n * 999]
    writer.commit(made, {n.to_bytes(16): made[0]}, retire=[b"passing %d" % (n - 1) * 999], purge=n % 7 == 0)
    print(n, flush=True)
    writer.storage.sweep()
"""


def test_killing_a_replica_loses_no_acknowledged_write(site, start):
    writer, chance = start(site.open(grace_s=0, lease_s=0, cache_bytes=0)), random.Random(1)
    place = [str(part or "") for part in (site.data, site.database, site.objects)]
    here = os.path.dirname(__file__)  # noqa: PTH120
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([here, f"{here}/../../../benchmarks"])}
    for _ in range(3):
        command = [sys.executable, "-P", "-c", CHURN, writer.slot.hex(), *place]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
            acknowledged = [int(child.stdout.readline()) for _ in range(2)]
            threading.Event().wait(chance.uniform(0, 0.2))
            child.kill()
            acknowledged += map(int, child.stdout)
        writer.storage.sweep()
        last = writer.head().sequence
        assert last - acknowledged[-1] in (0, 1)
        live = [b"passing %d" % last * 999, *(b"lasting %d" % n for n in range(2, last + 1))]
        assert writer.stored([*live, b"lasting %d" % (last + 1)]) == set(live)
        assert all(writer.blob(n.to_bytes(16)) == b"lasting %d" % n for n in range(2, last + 1))
    if site.database:  # nothing is left in the bucket that the tables do not know
        writer.commit(purge=True)
        assert sum(map(len, site.bulk().values())) == sum(map(len, live + live[1:]))


def test_abandoning_a_lease_frees_its_uploads_and_nothing_else(site, start):
    writer, [kept, waiting, given_up] = start(site.open(cache_bytes=0)), [os.urandom(16) for _ in range(3)]
    storage, slot, written = writer.storage, writer.slot, pages(3)
    committed = writer.commit(written[:1], {kept: b"kept"})
    other = writer.prepare(written[1:2], {waiting: b"waiting"})
    abandoned = writer.prepare(written, {given_up: b"given up"})  # naming others' pages must not doom them
    for lease in (abandoned.manifest.write_id, committed.manifest.write_id, bytes(16)):
        storage.abandon(slot, lease)
    storage.abandon(os.urandom(48), bytes(16))
    assert writer.stored(written) == set(written[:2])
    assert list(map(writer.blob, (kept, waiting, given_up))) == [b"kept", b"waiting", b""]
    with pytest.raises(CannotStore, match="upload is missing"):
        storage.commit(abandoned)
    storage.commit(other)
    assert storage.head(slot) == other.head
