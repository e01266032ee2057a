"""Writes that are hit by a kill, a cut or a stall at a random moment, and the audit that follows each."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

from testkit import backends, subjects
from testkit.ingress import behind_nginx
from testkit.waiting import eventually
from veilsearch.client import Client, Key, Unavailable
from veilsearch.client.store import state as states
from veilsearch.client.transport.health import check
from veilsearch.client.transport.meter import Meter
from veilsearch.services import Services
from veilsearch.simulator import Link, Proxy

KILLS = ["kill index", "kill writer", "kill blobs", "kill index", "kill writer"]
LINK_FAULTS = ["cut", "stall", "lose the reply"]
WRITES = ["add", "add", "replace", "replace", "replace", "delete", "compact", "rotate"]
GROUPS, TIMEOUT_S = 4, 120


def payload(number):
    return random.Random(number).randbytes(600_000 if number % 3 == 0 else 1000)


def perform(collection, kind, group, numbers):
    if kind in ("add", "replace"):
        where = {"group": group} if kind == "replace" else None
        subjects.upsert(collection, numbers, group, payload(numbers[0]), replace_where=where)
    elif kind == "delete":
        collection.delete(where={"group": group})
    else:
        getattr(collection, kind)()


def after(records, kind, group, numbers):
    """The model: a sorted list of (number, group, whether it has a payload)."""
    kept = [record for record in records if kind not in ("replace", "delete") or record[1] != group]
    new = [(number, group, number == numbers[0]) for number in numbers if kind in ("add", "replace")]
    return sorted(kept + new)


def newest_state(collection):
    return collection._engine.head(Meter(), refresh=True).state


def write_on_demand(pipe, location, key, state_dir, access):
    states.ANNOUNCED_S = 2.0  # so that the next long write does not wait long for one that a fault has ended
    with Client(location, key, state_dir=state_dir, timeout_s=TIMEOUT_S, **access) as client:
        while order := pipe.recv():
            collection = client.collection(order[0], take_over=True)
            pipe.send("begun")
            try:
                perform(collection, *order[1:])
                pipe.send("acknowledged")
            except Unavailable:
                pipe.send("refused")


class Trial:
    """The writer's calls go through the proxy, then `nginx` if there is one, to the services.

    `pgbouncer` is the pooler that the services use. The fault `kill nginx` or `kill pgbouncer` restarts it.
    """

    def __init__(self, services, folder, seed, nginx, pgbouncer):
        self.between = {"nginx": nginx, "pgbouncer": pgbouncer}
        self.entry, self.ports, self.access = (nginx, 1, nginx.access) if nginx else (services, 3, {})
        self.services, self.folder, self.random = services, folder, random.Random(seed)
        self.key, self.context = Key.generate(), subjects.processes()
        self.records, self.write_s, self.counts, self.next_number = {}, {}, Counter(), 0
        self.writer = None

    def run(self, faults, schemes):
        """Repeat each fault until it lands inside a write. Return counts by (fault, outcome)."""
        with (
            Proxy(self.entry.address, Link(rtt_ms=4), ports=self.ports) as self.proxy,
            Client(
                self.services.location, self.key, state_dir=self.folder / "auditor", **self.access
            ) as self.auditor,
        ):
            try:
                for fault, scheme in zip(faults, self._in_turn(schemes), strict=False):
                    if scheme not in self.records:
                        subjects.create(self.auditor, scheme)
                        self.records[scheme] = []
                        self._write(scheme, "add", None)
                    while not self._write(scheme, self.random.choice(WRITES), fault):
                        pass
            finally:
                if self.writer:
                    self.writer.kill()
                    self.writer.join()
        return self.counts

    def _in_turn(self, schemes):
        while True:
            yield from self.random.sample(list(schemes), len(schemes))

    def _write(self, scheme, kind, fault):
        size = self.random.choice([1, 3, 30]) if fault else 100
        write = kind, self.random.randrange(GROUPS) if fault else GROUPS, self._numbers(size)
        began, pipe = newest_state(self.auditor.collection(scheme)), self._pipe()
        pipe.send((scheme, *write))
        assert pipe.recv() == "begun"
        started, expected_s = time.monotonic(), self.write_s.get((scheme, kind), 0.08)
        landed = bool(fault) and not pipe.poll(self.random.uniform(0, expected_s))
        if landed:
            self._strike(fault)
        try:
            outcome = pipe.recv()
        except EOFError:
            assert fault == "kill writer"
            outcome = "killed"
        # The window widens until faults begin to miss, so that they also reach a write's last moments.
        self.write_s[scheme, kind] = 1.5 * expected_s if landed else time.monotonic() - started
        stored = self._audit(scheme, write, began, outcome == "acknowledged")
        if landed:
            self.counts[fault, outcome if outcome == "acknowledged" else stored] += 1
        return landed

    def _strike(self, fault):
        action, _, victim = fault.partition(" ")
        if victim == "writer":
            self.writer.kill()
            self.writer.join()
            self.writer = None
        elif victim in self.between:
            self.between[victim].stop()
            self.between[victim].start()
        elif action == "kill":
            kill_and_await_restart(self.services, victim, self.access.get("ca_file"))
        else:
            if action != "cut":
                self.proxy.stall(up=action == "stall")
                time.sleep(self.random.uniform(0.05, 0.3))
            if action != "stall":
                self.proxy.cut()
            self.proxy.resume()

    def _audit(self, scheme, write, began, acknowledged):
        collection, before = self._open(scheme), self.records[scheme]
        allowed = {"stored": after(before, *write)} | ({} if acknowledged else {"not stored": before})
        if not acknowledged:
            # A commit may still be on its way. One of our own either follows it or makes it lose.
            subjects.upsert(collection, [fence := self._numbers(1)[0]], GROUPS)
            allowed = {name: [*state, (fence, GROUPS, False)] for name, state in allowed.items()}
        # Announcements and folds are commits too, so the counter of ids tells how often a write was applied.
        ended, (kind, _, numbers) = newest_state(collection), write
        new_ids = int(ended.next_id) - int(began.next_id) - (not acknowledged)
        assert new_ids in (0, len(numbers)), "a write was applied twice"
        if kind != "delete":
            applied = new_ids or (kind in ("compact", "rotate") and ended.generation != began.generation)
            allowed.pop("not stored" if applied else "stored", None)
        records = list(collection.export())
        found = sorted((record.metadata["n"], record.metadata["group"]) for record in records)
        matching = [name for name, state in allowed.items() if found == [record[:2] for record in state]]
        assert matching, f"{scheme}: a write is lost or partly visible after {write[:2]}"
        self.records[scheme] = state = allowed[matching[0]]
        ids = {record.metadata["n"]: record.id for record in records}
        with_payload = [number for number, _, has in state if has and scheme in subjects.SHARED]
        for number in with_payload[-2:]:
            assert collection.open_payload(ids[number]).read() == payload(number)
        verified = collection.verify()
        assert (verified.records, verified.payloads) == (len(state), len(with_payload))
        hits = [(hit.distance, hit.id) for hit in collection.query(subjects.item(scheme, write[2][0]))]
        assert subjects.is_answer(scheme, write[2][0], hits, {id: n for n, id in ids.items()}, 10)
        return matching[0]

    def _open(self, scheme):
        return self.auditor.collection(scheme, take_over=True)

    def _numbers(self, size):
        self.next_number += size
        return range(self.next_number - size, self.next_number)

    def _pipe(self):
        if self.writer is None:
            self.pipe, theirs = self.context.Pipe()
            location = self.entry.location.replace(self.entry.address, self.proxy.address)
            arguments = theirs, location, self.key, self.folder / "writer", self.access
            self.writer = self.context.Process(target=write_on_demand, args=arguments)
            self.writer.start()
            theirs.close()
        return self.pipe


@contextmanager
def deployed(folder, seed, scaled=None, *, pooled=False, ingress=False):
    """A trial on new services. `scaled` is the settings for PostgreSQL and S3, and the database's server."""
    settings, database = scaled or ({"data": folder / "data"}, None)
    with ExitStack() as stack:
        if pooler := pooled and stack.enter_context(backends.pgbouncer(database)):
            settings = settings | {"database": pooler.url(settings["database"].rpartition("/")[2])}
        nginx = ingress and stack.enter_context(behind_nginx(folder, **settings))
        services = nginx.services if nginx else stack.enter_context(Services(**settings))
        yield Trial(services, folder, seed, nginx, pooler)


def kill_and_await_restart(services, service, ca_file=None):
    os.kill(pid := services.pids[service], signal.SIGKILL)
    eventually(lambda: services.pids[service] != pid, TIMEOUT_S)
    eventually(lambda: check(services.location, [service], ca_file, 5)[0][2] == "SERVING", TIMEOUT_S)
