"""A long write: a fold, a bulk change, `compact` or `rotate`. It builds once, beside the small writes.

It announces itself in the manifest. Others then go on appending to the log and leave the indexes alone, so
its snapshot stays readable. At the end it carries their entries over, and takes effect at its commit. It
commits only on a head with the indexes that it began on, so a wrong clock can waste work but lose no record.
"""

from contextlib import ExitStack, suppress
from typing import Any

from msgspec.structs import replace

from veilsearch.client.engines.base import Engine
from veilsearch.client.engines.changes import Change
from veilsearch.client.engines.paged.announcer import Announcer, Displaced
from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.engines.paged.writer import PagedWriter, addresses_of
from veilsearch.client.errors import VeilsearchError
from veilsearch.client.store import log as logs
from veilsearch.client.store.heads import HeadChanged, TrustedHead, contended
from veilsearch.client.store.locations import NO_PAYLOAD, Locations
from veilsearch.client.store.log import Log
from veilsearch.client.store.records import Stored
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.store.state import LogRoot, State
from veilsearch.client.store.view import Transaction, View
from veilsearch.client.transport.base import Unanswered
from veilsearch.client.transport.meter import Meter

FIRST_PAUSE_S, COMMIT_ATTEMPTS = 1.0, 8  # the pause doubles with each


class LongWrite:
    """One attempt, as a context: entering announces it, and leaving without `commit` withdraws it.

    `change` is the caller's, if there is one. A write that `yields` is displaced where another would wait.
    A rotation that is `revoking` a member, by public key, displaces that member's own long write.
    """

    def __init__(
        self,
        engine: Engine,
        lease: bytes,
        progress: Progress,
        change: Change[Any] | None,
        *,
        yields: bool = False,
        revoking: bytes | None = None,
    ) -> None:
        self._engine, self._slot, self._meter = engine, engine.slot, Meter()
        self._lease, self._progress, self._change, self._revoking = lease, progress, change, revoking
        self._announcer, self._committed = Announcer(engine, self._meter, lease, yields, revoking), False
        self._located: dict[str, int | None] = {}  # in the new indexes, for the ids of later entries

    def __enter__(self) -> "LongWrite":
        while True:
            head = self._announcer.free_head(self._progress)
            self.transaction = Transaction(
                self._slot, head, self._engine.metric, self._meter, self._lease, self._report
            )
            self.reader = PagedReader(self.transaction)
            if self._change:
                self._change.prepare(self.transaction, self.reader)
            self._began = head.state
            with suppress(HeadChanged):
                self._announcer.announce(head, self.transaction.state.next_id)
                break
        with ExitStack() as on_error:
            on_error.push(self)
            # A write that this one has displaced can never commit, and may not live to free its uploads.
            if other := self._began.announced:
                with suppress(VeilsearchError):
                    self._slot.abandon(other.lease)
            on_error.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._announcer.stop_renewing()
        if not self._committed and not isinstance(error, Unanswered):
            self._announcer.withdraw()

    def commit(self, writer: PagedWriter, touched: set[str]) -> int:
        """Commit the indexes that `writer` has drafted, from a change that took out the `touched` records.

        Return how many the change takes out as of the commit.
        """
        transaction, draft = self.transaction, self.transaction.draft
        draft.added += addresses_of(self._change.uploaded if self._change else ())
        added, retired, log = len(draft.added), len(draft.retired), transaction.state.log
        for attempt in range(COMMIT_ATTEMPTS):
            head = self._engine.head(self._meter)
            if contested := attempt > 0 or head.state.log != self._began.log:
                # The slow part of the carrying is done while the others still write.
                transaction.stage()
                self._carried(self._engine.head(self._meter, refresh=True), writer)
            with self._announcer.lock:
                if contested:
                    head = self._announcer.ask_for_pause(FIRST_PAUSE_S * 2 ** max(attempt - 1, 0))
                later, carried, went = self._carried(head, writer)
                draft.added.truncate(added)
                del draft.retired[retired:]
                self._finish(head.state, log, later, carried, writer)
                if writer.rotation and head.epoch.roster:  # as it is now, for a grant may have come meanwhile
                    grants = head.epoch.grants(self._slot.key)
                    transaction.set_roster(head, [each for each in grants if each.key != self._revoking])
                else:
                    transaction.keep_roster(head)
                with suppress(HeadChanged):
                    transaction.commit(head.version)
                    self._committed = True
                    return len(touched.difference(later.changes)) + went
        raise contended()

    def _carried(self, head: TrustedHead, writer: PagedWriter) -> tuple[Log, Log, int]:
        """The entries since the snapshot, what they come to over the new indexes, and how many records go."""
        self._check_undisturbed(head.state)
        view = View(self._slot, head, self._engine.metric, self._meter, fresh=True)
        later = view.run(logs.load(view.snapshot, head.state.log, skip=logs.entry_count(self._began.log)))
        changes, records, went = dict[str, Stored | None](later.changes), later.records, 0
        if self._change and changes:  # it takes effect after them
            old, new = self._change.apply(records, changes.keys())
            changes |= dict.fromkeys(old.ids) | {stored.id: stored for stored in new.rows()}
            went = len(old)
        if writer.rotation:
            writer.rotation.copy(records.references())
            changes |= {stored.id: stored for stored in writer.rotation.moved(records).rows()}
        unknown = changes.keys() - self._located.keys()
        self._located |= dict.fromkeys(unknown) | self.reader.indexes.locations(unknown)
        shadowed: Locations = {id: at for id in changes if (at := self._located[id]) is not None}
        return later, Log(changes, shadowed, frozenset() if writer.rotation else later.references), went

    def _finish(self, newest: State, log: LogRoot, later: Log, carried: Log, writer: PagedWriter) -> None:
        """Complete the draft for a commit on the newest head."""
        state, draft = self.transaction.state, self.transaction.draft
        state.next_id, state.announced, state.log = newest.next_id, None, log
        if carried.changes:
            logs.append(draft, carried)
            with_payloads = any(not at & NO_PAYLOAD for at in carried.shadowed.values())
            frees_payloads = with_payloads or not carried.references <= carried.records.references()
            state.log = replace(
                state.log,
                growth=carried.growth,
                supersedes=bool(carried.shadowed),
                frees_payloads=frees_payloads,
            )
        if writer.rotation:
            draft.added += addresses_of(carried.records.references() - writer.copied)
            draft.retire(addresses_of(writer.dead | later.references))
        else:
            draft.retire(addresses_of(writer.dead - later.references))  # the next fold sees to those
        if not draft.rebuilt:
            draft.retire([*later.addresses, *newest.log.lists[len(self._began.log.lists) :]])

    def _check_undisturbed(self, newest: State) -> None:
        """Since the snapshot, others may only have appended entries, with objects of the draft's shape."""
        self._announcer.check_announced(newest)
        shapes = self._began.shape, self.transaction.state.shape
        if newest.log.id != self._began.log.id or newest.shape not in shapes:
            raise Displaced

    def _report(self, stage: str, done: int, total: int) -> None:
        if self._announcer.displaced:
            raise Displaced
        self._progress(stage, done, total)
