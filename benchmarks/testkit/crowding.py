"""Writers and readers on one collection at once, and the check of every answer against the history."""

import os
import random
import signal
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple

from testkit import subjects
from veilsearch.client import Client, Key

GROUPS, GROUP_SIZE, K = 30, 4, 10


class Write(NamedTuple):
    first_id: int  # from the collection's counter, so it orders the commits of all writers
    group: int
    numbers: range
    started_s: float
    ended_s: float


def replace_groups(location, key, state_dir, scheme, writer, count):
    draw, writes = random.Random(writer), []
    with Client(location, key, state_dir=state_dir, timeout_s=120) as client:
        collection = client.collection(scheme)
        for turn in range(count):
            group, first = draw.randrange(GROUPS), 100_000 * (writer + 1) + turn * GROUP_SIZE
            numbers, started_s = range(first, first + GROUP_SIZE), time.monotonic()
            ids = subjects.upsert(collection, numbers, group, replace_where={"group": group})
            writes.append(Write(int(ids[0]), group, numbers, started_s, time.monotonic()))
    return writes


def run(location, folder, scheme, *, writers, readers, writes_each, midway=None):
    """Return how many writes and answers were checked. `midway` runs once half the writes are in."""
    key, size = Key.generate(), GROUPS * GROUP_SIZE
    with Client(location, key, state_dir=folder / "owner") as client:
        collection = subjects.create(client, scheme)
        metadata = [{"n": number, "group": number // GROUP_SIZE} for number in range(size)]
        collection.upsert(None, [subjects.item(scheme, number) for number in range(size)], metadata)

        def read(reader):
            draw, answers = random.Random(reader), []
            with Client(location, key, state_dir=folder / f"reader{reader}", timeout_s=120) as own:
                handle = own.collection(scheme)
                while not answers or not all(job.done() for job in writing):
                    query, started_s = -1 - draw.randrange(20), time.monotonic()
                    hits = [(hit.distance, hit.id) for hit in handle.query(subjects.item(scheme, query), K)]
                    answers.append((query, hits, started_s, time.monotonic()))
            return answers

        with (
            ProcessPoolExecutor(writers, subjects.processes()) as pool,
            ThreadPoolExecutor(readers) as threads,
        ):
            writing = [
                pool.submit(replace_groups, location, key, folder / f"writer{n}", scheme, n, writes_each)
                for n in range(writers)
            ]
            reading = [threads.submit(read, reader) for reader in range(readers)]
            if midway:
                while collection.info().version < writers * writes_each // 2 and not writing[0].done():
                    time.sleep(0.02)
                midway()
            writes = sorted(write for job in writing for write in job.result())
            answers = [answer for job in reading for answer in job.result()]

        assert [write.first_id for write in writes] == list(
            range(size, size + len(writes) * GROUP_SIZE, GROUP_SIZE)
        )
        versions = history(writes)
        assert {record.id: record.metadata["n"] for record in collection.export()} == versions[-1]
        assert collection.verify().records == size
    for query, hits, started_s, ended_s in answers:
        # No older than the last write that ended before the query, and no newer than any that had begun.
        oldest = max((n for n, write in enumerate(writes, 1) if write.ended_s < started_s), default=0)
        newest = next((n for n, write in enumerate(writes) if write.started_s > ended_s), len(writes))
        assert any(
            subjects.is_answer(scheme, query, hits, records, K) for records in versions[oldest : newest + 1]
        ), f"{scheme}: an answer matches no committed version"
    return len(writes), len(answers)


def history(writes):
    """{id: number} after each commit."""
    starts = range(0, GROUPS * GROUP_SIZE, GROUP_SIZE)
    groups = [{str(n): n for n in range(start, start + GROUP_SIZE)} for start in starts]
    versions = [{id: number for group in groups for id, number in group.items()}]
    for write in writes:
        groups[write.group] = {str(id): number for id, number in enumerate(write.numbers, write.first_id)}
        versions.append({id: number for group in groups for id, number in group.items()})
    return versions


def kill_replica(services):
    """For good, so that no restart can stand in for failing over."""
    services._stopping.set()
    services._supervisor.join()
    for pid in services.pids.values():
        os.kill(pid, signal.SIGKILL)
