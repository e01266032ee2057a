"""One version of a collection, on which a scheme's steps become rounds: to read it, or to draft the next."""

import copy
import os
from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.errors import IntegrityError
from veilsearch.client.metrics import Metric
from veilsearch.client.store.cache import Cache
from veilsearch.client.store.downloads import Downloads, Pages
from veilsearch.client.store.heads import HeadChanged, TrustedHead
from veilsearch.client.store.manifests import Epoch
from veilsearch.client.store.rosters import Grant
from veilsearch.client.store.slot import Slot
from veilsearch.client.store.snapshot import Draft, Progress, Snapshot
from veilsearch.client.store.steps import SOLVE, Fetch, Fetched, Steps
from veilsearch.client.transport.meter import Meter
from veilsearch.v1.chain import Version
from veilsearch.v1.limits import PART_BYTES
from veilsearch.v1.manifest_pb2 import Manifest
from veilsearch.v1.solver_pb2 import Problem

T = TypeVar("T")

GENERATION_BYTES = 8
UPLOAD_BYTES = 16 << 20  # a write holds about this much in sealed pages before it uploads them


class View:
    """Unless it is known to be `fresh`, its first round raises HeadChanged if there is a newer version."""

    def __init__(
        self, slot: Slot, head: TrustedHead, metric: Metric | None, meter: Meter, fresh: bool
    ) -> None:
        assert head.contents
        self.slot, self.version, self.epoch, self.meter = slot, head.version, head.contents.epoch, meter
        state, cache = head.contents.state, head.contents.cache
        self.snapshot = Snapshot(state, self.epoch.secrets, cache, slot.driver.times, slot.hints, metric)
        self._audited: set[bytes] | None = None
        self._arrived: dict[bytes, bytes] = {}  # sealed pages that came with answers, by true address
        self._recent, self.fresh = head.contents.recent, fresh

    def run(self, steps: Steps[T]) -> T:
        try:
            wanted = next(steps)
            while True:
                wanted = steps.send(self._answer(wanted))
        except StopIteration as done:
            result: T = done.value
            return result
        finally:
            self._arrived = {}

    def audit(self) -> set[bytes]:
        """From now on read every page from the server, and add its address to the set returned."""
        self.snapshot.cache = Cache(Path(), 0).section("", b"", self.epoch.cipher)
        self._audited, self._recent, self.snapshot.hints = set(), {}, {}
        return self._audited

    def confirm_fresh(self) -> None:
        """An attempt's first round does this on the way. One that needed no page spends a round on it."""
        if not self.fresh:
            self.slot.fetch([], self.version, self.meter)
            self.fresh = True

    def check_unexpired(self) -> None:
        """Something is missing, which is no fault of the server's if a newer version has retired it."""
        if self.slot.refresh(self.meter).version != self.version:
            raise HeadChanged

    def _answer(self, wanted: Fetch) -> Fetched:
        if SOLVE not in wanted.values():
            return self._read(wanted) if wanted else {}
        stored = {asked: kind for asked, kind in wanted.items() if kind != SOLVE}
        # Sorted, so that their order does not tell which row of the server's table each is about.
        problems = sorted(wanted.keys() - stored.keys())
        answers = self._read(stored) if stored else {}
        solutions = self.slot.driver.solve(map(Problem.FromString, problems), self.meter)
        return answers | {
            problem: solution.SerializeToString()
            for problem, solution in zip(problems, solutions, strict=True)
        }

    def _read(self, wanted: Fetch) -> dict[bytes, bytes]:
        pages = {address: kind for address, kind in wanted.items() if type(kind) is Kind}
        lookups = list(wanted.keys() - pages.keys())
        sealed = {address: self._arrived[address] for address in pages.keys() & self._arrived.keys()}
        if Kind.INDEX in pages.values():
            answers = self._fetch_with_inner(pages, lookups, sealed)
        else:
            answers = self._fetch(pages.keys(), lookups, sealed)
        if not (whole := pages.keys() <= sealed.keys()) or len(answers) != len(lookups):
            self.check_unexpired()
            lost = "has lost rows of its table" if whole else "left out or altered a page"
            raise IntegrityError(f"the server {lost}; restore its data from a backup")
        if self._audited is not None:
            self._audited.update(pages)
        open_page = self.epoch.cipher.open
        opened = {address: open_page(kind, sealed.pop(address)) for address, kind in pages.items()}
        opened.update(zip(lookups, answers, strict=True))
        return opened

    def _fetch_with_inner(self, pages: dict[bytes, Kind], lookups: list[bytes], sealed: Pages) -> list[bytes]:
        """Like `_fetch`, but inner pages are shared with other threads and left in the cache."""
        inner, cache = {address for address, kind in pages.items() if kind is Kind.INDEX}, self.snapshot.cache
        downloads = self.slot.downloads if self._audited is None else Downloads()
        sealed.update((address, self._recent[address]) for address in inner & self._recent.keys())
        with downloads.sharing(inner, sealed) as ours:
            sealed.update(cached := cache.sealed(ours))  # they may have come since the caller looked
            answers = self._fetch((pages.keys() - inner).union(ours), lookups, sealed)
            cache.save({address: sealed[address] for address in (sealed.keys() & ours) - cached.keys()})
        self._fetch(inner.difference(ours), [], sealed)  # those that another thread failed to get
        return answers

    def _fetch(self, addresses: Set[bytes], lookups: list[bytes], sealed: Pages) -> list[bytes]:
        """Add the pages that `sealed` lacks to it, and return the answers to the lookups."""
        if not (missing := addresses - sealed.keys()) and not lookups:
            return []
        held = None if self.fresh else self.version
        came, answers = self.slot.fetch(list(missing), held, self.meter, lookups, self.version.sequence)
        self.fresh = True
        sealed |= came
        if lookups:
            self._arrived |= {address: came[address] for address in came.keys() - addresses}
        return answers


class Transaction(View):
    """A view with a draft of the next version."""

    def __init__(
        self,
        slot: Slot,
        head: TrustedHead,
        metric: Metric | None,
        meter: Meter,
        lease: bytes,
        progress: Progress,
    ) -> None:
        """It spends no round on freshness, since its commit fails unless the head is still this one."""
        super().__init__(slot, head, metric, meter, fresh=True)
        self.lease, self._generation = lease, self.snapshot.state.generation
        self.state = self.snapshot.state = copy.copy(self.snapshot.state)
        self.draft = Draft(self.snapshot, self.epoch.cipher, progress, slot.scratch)
        # A write looks at a page to plan its change and again to make it, and pays for one round.
        self.opened: Pages | None = {}
        self.sent_payloads = False  # even if only a part of one
        self._unconfirmed = self.epoch.id if self.epoch.roster else None

    def confirm_epoch(self) -> None:
        """Before the first upload, raise HeadChanged if a revoked member would be able to open it."""
        if self._unconfirmed:
            contents = self.slot.refresh(self.meter).contents
            if not contents or contents.epoch.id != self._unconfirmed:
                raise HeadChanged
            self._unconfirmed = None

    def keep_roster(self, head: TrustedHead) -> None:
        """Take the roster of the head that the commit will follow, which may have gained members."""
        self.epoch = replace(self.epoch, roster=head.epoch.roster)

    def set_roster(self, head: TrustedHead, grants: Sequence[Grant]) -> None:
        """Give the draft's keys to these members, in a commit that follows `head`."""
        if old := head.epoch.roster:
            self.draft.retire([old.pin.address])
        self.epoch = self.epoch.granted(
            self.slot.key, self.slot.address, grants, head.epoch, head.version.sequence + 1
        )
        assert self.epoch.roster
        self.draft.add(Kind.STATE, self.epoch.roster.page)

    def rekey(self) -> None:
        """Draft under a new epoch from here on. Pages of the old one can no longer be read through this."""
        self.epoch = Epoch.of(self.slot.key, self.epoch.collection_id, os.urandom(16))
        self.state.generation = os.urandom(GENERATION_BYTES)
        self.snapshot.secrets, self.snapshot.hints = self.epoch.secrets, {}
        self.snapshot.cache = self.slot.section(self.state.generation, self.epoch)
        self.draft = Draft(self.snapshot, self.epoch.cipher, self.draft.progress, self.slot.scratch)

    def stage(self) -> None:
        """Upload the pages made so far, after which they can be read."""
        if self.draft.unsent_bytes:
            self.confirm_epoch()
            self.snapshot.cache.save(self.draft.unsent[Kind.INDEX])
            self.slot.stage(self.lease, self._take_unsent(), self.meter)

    def commit(self, parent: Version | None = None, *, retries: bool = False) -> None:
        """Commit the draft after the version that it began on, or after `parent`."""
        draft = self.draft
        if not retries or draft.unsent_bytes > PART_BYTES // 4:  # else a service keeps no page if it loses
            self.confirm_epoch()
        if draft.purge and self.state.generation == self._generation:
            self.state.generation = os.urandom(GENERATION_BYTES)
        manifest = Manifest(write_id=self.lease, rebuilt=draft.rebuilt, purge=draft.purge)
        self.epoch.seal_state(manifest, self.state)
        inner, lists = draft.unsent[Kind.INDEX], (draft.added, draft.retired, draft.rows)
        self.slot.commit(
            parent or self.version, manifest, self.meter, self._take_unsent(), *lists, retries=retries
        )
        self.snapshot.cache.discard(draft.retired)
        contents = self.slot.head(self.meter).contents
        if contents and contents.state.generation == self.state.generation:  # unless it was purged since
            contents.cache.save(inner)  # so that a writer stays warm

    def _answer(self, wanted: Fetch) -> Fetched:
        if self.draft.unsent_bytes >= (PART_BYTES if self.draft.idle else UPLOAD_BYTES):
            self.stage()
        if self.opened is None:
            return super()._answer(wanted)
        self.opened.update(super()._answer({a: kind for a, kind in wanted.items() if a not in self.opened}))
        return self.opened

    def _take_unsent(self) -> list[bytes]:
        """In the order of their addresses, since the order of their making shows which are neighbours."""
        pages = {address: page for kind in self.draft.unsent.values() for address, page in kind.items()}
        self.draft.unsent, self.draft.unsent_bytes = {kind: {} for kind in Kind}, 0
        return [pages[address] for address in sorted(pages)]
