"""Random calls on one collection from threads and processes, some of which are killed, kept as a history."""

import os
import pickle
import random
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from testkit import subjects
from testkit.linearizability import NOT_FOUND, UNKNOWN, Call, Row, point, unexplained
from veilsearch.client import Client, Key, NotFound
from veilsearch.client.engines.paged import appender, engine
from veilsearch.client.engines.paged.long_write import LongWrite
from veilsearch.client.store import log, state
from veilsearch.services.storage import EmbeddedStorage, Retention

IDS, GROUPS = [f"r{n}" for n in range(120)], 8
SMALL, MEDIUM, BULK = 3, 12, 70  # records in a write that is logged, folded in, and built in
NUMBERS_PER_THREAD = 10_000
# So that a few dozen small calls meet every path, and a killed long write is soon taken over.
LIMITS = [
    (appender, "MOST_RECORDS", 8),
    (engine, "FOLDED_ENTRIES", 6),
    (log, "TAIL_ENTRIES", 3),
    (state, "ANNOUNCED_S", 2.0),
]
KINDS = {"upsert": 12, "update": 4, "delete": 3, "get": 7, "get_payloads": 2, "count": 2, "query": 4}
KINDS |= {"compact": 0.7, "rotate": 0.7}


def draw_rows(draw, numbers, size, *, counted=False):
    rows = {}
    for id in draw.sample(IDS[: max(2 * size, 16)], size):  # few, so that calls collide
        number = next(numbers)
        metadata = frozenset({"group": draw.randrange(GROUPS), "n": number}.items())
        payload = random.Random(number).randbytes(1 + number % 997) if draw.random() < 0.2 else None
        rows[f"#{number}" if counted else id] = Row(number, draw.choice([metadata, metadata, None]), payload)
    return rows


def draw_call(draw, numbers):
    [kind] = draw.choices(list(KINDS), list(KINDS.values()))
    group, some = draw.randrange(GROUPS), draw.sample(IDS[:16], 2)
    selection = draw.choice([(some, None), (some, None), (None, group)])
    [size] = draw.choices([1, SMALL, MEDIUM, BULK], [5, 5, 1, 1])
    match kind:
        case "upsert":
            rows = draw_rows(draw, numbers, size, counted=draw.random() < 0.25)
            return kind, (rows, group if draw.random() < 0.2 else None)
        case "update":
            return kind, (*selection, draw.choice([{"group": draw.randrange(GROUPS)}, {"n": next(numbers)}]))
        case "delete":
            return kind, selection
        case "get":
            return kind, draw.choice([selection, (None, None), (None, None)])
        case "get_payloads":
            return kind, (IDS[:16],)
        case "count":
            return kind, (draw.choice([None, group]),)
        case "query":
            return kind, (next(numbers), 5, draw.choice([None, group]))
    return kind, ()


def perform(collection, kind, arguments, counted):
    """Make a call, and give its outcome as the model does. `counted` gains (counter id, number) pairs."""

    def where(group):
        return None if group is None else {"group": group}

    def number_of(record):
        number = int(record.object[-1])
        assert list(record.object) == point(number)
        if record.id.isdigit():
            counted.add((record.id, number))
        return number

    match kind, *arguments:
        case "upsert", rows, group:
            numbers, metadata, payloads = zip(*rows.values(), strict=True)
            ids = None if next(iter(rows)).startswith("#") else list(rows)
            given = [each and dict(each) for each in metadata]
            stored = collection.upsert(ids, list(map(point, numbers)), given, payloads, where(group))
            counted.update(() if ids else zip(stored, numbers, strict=True))
        case "update", ids, group, patch:
            try:
                return collection.update(ids, [patch] * len(ids) if ids else patch, where=where(group))
            except NotFound:
                return NOT_FOUND
        case "delete", ids, group:
            return collection.delete(ids, where(group))
        case "get", ids, group:
            found = {}
            for id, record in collection.get(ids, where(group)).items():
                number, metadata = number_of(record), frozenset(record.metadata.items())
                found[f"#{number}" if id.isdigit() else id] = number, metadata, record.payload_size
            return found
        case "get_payloads", ids:
            return collection.get_payloads(ids)
        case "count", group:
            return collection.count(where(group))
        case "query", number, k, group:
            return list(map(number_of, collection.query(point(number), k, where(group))))
        case _:
            getattr(collection, kind)()
    return None


class Journal:
    """One process's calls, in a file that outlasts a kill."""

    def __init__(self, path):
        self._path, self._lock, self._serials = path, threading.Lock(), count()

    def call(self, collection, kind, arguments):
        serial, counted = next(self._serials), set()
        self._note(serial, call := Call(kind, arguments, time.monotonic()), counted)
        call.outcome, call.end = perform(collection, kind, arguments, counted), time.monotonic()
        self._note(serial, call, counted)

    def _note(self, *entry):
        with self._lock, self._path.open("ab") as file:
            pickle.dump(entry, file)


def read_journals(folder, ends=None):
    """`ends` has, for each killed process's journal, a time after which its calls can take no effect."""
    calls, counted = {}, set()
    for path in folder.glob("*.journal"):
        with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
            while True:
                serial, call, pairs = pickle.load(file)
                call.end = min(call.end, (ends or {}).get(path.stem, call.end))
                calls[path, serial] = call
                counted |= pairs
    assert len(counted) == len(dict(counted)) == len({number for _, number in counted}), "an id came twice"
    return list(calls.values())


def work(location, key, folder, seed, process, threads, calls, dies):
    for limit in LIMITS:
        setattr(*limit)
    journal = Journal(folder / f"{process}.journal")

    def make_calls(thread):
        draw = random.Random(f"{seed} {process} {thread}")
        numbers = count((process * threads + thread + 1) * NUMBERS_PER_THREAD)
        for n in count() if dies else range(calls):
            if dies and (thread, n) == (0, calls):
                threading.Timer(draw.uniform(0, 0.1), os.kill, (os.getpid(), signal.SIGKILL)).start()
            journal.call(collection, *draw_call(draw, numbers))

    with Client(location, key, state_dir=folder / f"state-{process}", timeout_s=120) as client:
        collection = client.collection("c")
        with ThreadPoolExecutor(threads) as pool:
            for done in [pool.submit(make_calls, thread) for thread in range(threads)]:
                done.add_done_callback(_end_process_on_error)


def _end_process_on_error(done):
    if error := done.exception():
        threading.excepthook(threading.ExceptHookArgs((type(error), error, error.__traceback__, None)))
        os._exit(1)


def items_after_sweep(vault, retention):
    """How many pages and blobs a vault of one collection then holds."""
    with closing(EmbeddedStorage(vault, retention)) as storage:
        storage.sweep()
    with closing(sqlite3.connect(next(vault.rglob("index.sqlite")))) as db:
        return db.execute("SELECT (SELECT count(*) FROM pages), (SELECT count(*) FROM blobs)").fetchone()


def run(location, folder, scheme, seed, monkeypatch, *, processes, threads, calls, kills):
    """Check one history. Beside the `processes` that last, `kills` others come and die one after another."""
    key, context, journal = Key.generate(), subjects.processes(), Journal(folder / "main.journal")
    for limit in LIMITS:
        monkeypatch.setattr(*limit)

    def start(process, calls, dies):
        arguments = location, key, folder, seed, process, threads, calls, dies
        started.append(context.Process(target=work, args=arguments))
        started[-1].start()
        return started[-1]

    started, ends, draw, numbers = [], {}, random.Random(seed), count()
    with Client(location, key, state_dir=folder / "state-main", timeout_s=120) as client:
        collection = client.create_collection("c", "l2", scheme, allow_leakage=True)
        journal.call(collection, "upsert", (draw_rows(draw, numbers, 60), None))
        try:
            for process in range(processes):
                start(process, calls, dies=False)
            for process in range(processes, processes + kills):
                start(process, calls // (kills + 1), dies=True).join()
                # A commit may still be on its way. One of our own either follows it or makes it lose.
                journal.call(collection, "upsert", (draw_rows(draw, numbers, 1), None))
                ends[str(process)] = time.monotonic()
            for each in started:
                each.join()
        finally:
            for each in started:
                each.kill()
        assert [each.exitcode for each in started] == [0] * processes + [-signal.SIGKILL] * kills
        collection.verify()
        journal.call(collection, "get", (None, None))
        journal.call(collection, "get_payloads", (IDS,))
        if isinstance(location, Path):
            collection._engine.fold()
            live = collection.verify()
            assert items_after_sweep(location, Retention(grace_s=0, lease_s=0)) == (live.pages, live.payloads)
    history = read_journals(folder, ends)
    stuck = unexplained(history)
    assert stuck is None, stuck
    assert sum(call.outcome == UNKNOWN for call in history) <= kills * threads
    return history


def die_before_commit(folder, key, kind):
    """Build and upload a `rotate`, or a bulk upsert with one payload, and be killed."""

    def die(write, *_):
        write.transaction.stage()
        os.kill(os.getpid(), signal.SIGKILL)

    state.ANNOUNCED_S, LongWrite.commit = 1.0, die
    collection = Client(folder / "vault", key, state_dir=folder / "doomed").collection("c")
    if kind == "rotate":
        collection.rotate()
    collection.upsert(None, list(map(point, range(1500))), payloads=[b"bulk"] + [None] * 1499)
