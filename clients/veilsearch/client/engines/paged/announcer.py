"""A long write's announcement in the manifest: making it, renewing it and withdrawing it."""

import contextvars
import os
import threading
import time
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from veilsearch.client.engines.base import Engine
from veilsearch.client.errors import VeilsearchError
from veilsearch.client.store import state as states
from veilsearch.client.store.heads import HeadChanged, TrustedHead, contended
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.store.state import Announcement, State
from veilsearch.client.transport.meter import Meter
from veilsearch.v1.limits import LEASE_BYTES
from veilsearch.v1.manifest_pb2 import Manifest

WAITING_POLL_S = 0.05


class Displaced(Exception):
    """Another long write has this one's place, so this one has stored nothing and must begin again."""


class Announcer:
    """For one attempt at a long write. `yields` and `revoking` are as in LongWrite."""

    def __init__(
        self, engine: Engine, meter: Meter, lease: bytes, yields: bool, revoking: bytes | None
    ) -> None:
        self._engine, self._meter = engine, meter
        self._lease, self._yields, self._revoking = lease, yields, revoking
        # A commit ends its lease, so those made here do not use the write's. Retries keep theirs.
        self._commit_lease = os.urandom(LEASE_BYTES)
        self._has_turn = False  # whether the last of them lost, so that the service holds others back for it
        self._ended = threading.Event()
        self.lock = threading.Lock()  # no renewal is committed while it is held
        self.displaced = False  # as a renewal has found

    def free_head(self, progress: Progress) -> TrustedHead:
        """Wait for a head on which this write may be announced."""
        head = self._engine.head(self._meter)
        while (other := head.state.announced) and self._gives_way_to(other):
            if self._has_turn:  # as when several clients find at once that the log is due
                self._engine.slot.abandon(self._commit_lease)
                self._has_turn = False
            if self._yields:
                raise Displaced
            progress("waiting for another long write", 0, 1)
            time.sleep(WAITING_POLL_S)
            head = self._engine.head(self._meter, refresh=True)
        return head

    def announce(self, head: TrustedHead, next_id: str) -> None:
        """Reserve the counter's ids below `next_id` too. Raise HeadChanged if another write came first."""
        self._commit(head, next_id=next_id, announced=self._announcement())
        threading.Thread(target=self._renew, name="veilsearch-renew", daemon=True).start()

    def check_announced(self, state: State) -> None:
        if not state.announced or state.announced.lease != self._lease:
            raise Displaced

    def ask_for_pause(self, pause_s: float) -> TrustedHead:
        """Ask the small writes to wait, and return the head. The caller holds `lock`."""
        return self._replace(self._announcement(pause_s))

    def stop_renewing(self) -> None:
        self._ended.set()

    def withdraw(self) -> None:
        """It works in a call that was cancelled. If it fails, the announcement expires."""
        with self.lock, suppress(VeilsearchError, Displaced):
            contextvars.Context().run(self._replace, None)

    def _gives_way_to(self, other: Announcement) -> bool:
        revoked = self._revoking is not None and other.member == self._revoking
        return other.live and (self._yields or not other.yields) and not revoked

    def _announcement(self, pause_s: float = 0.0) -> Announcement:
        expires = time.time() + states.ANNOUNCED_S
        return Announcement(self._lease, expires, self._yields, pause_s, self._engine.slot.key.member)

    def _renew(self) -> None:
        while not self._ended.wait(states.ANNOUNCED_S / 4):
            try:
                with self.lock:
                    if not self._ended.is_set():
                        self._replace(self._announcement())
            except Displaced:
                self.displaced = True
                return
            except VeilsearchError:
                continue  # the write itself will meet the fault, and report it

    def _replace(self, announced: Announcement | None) -> TrustedHead:
        """Replace this write's announcement, whatever else is being committed, and return the head."""
        give_up = time.monotonic() + self._engine.slot.driver.timeout_s
        while time.monotonic() < give_up:
            self.check_announced((head := self._engine.head(self._meter)).state)
            with suppress(HeadChanged):
                self._commit(head, announced=announced)
                return self._engine.head(self._meter)
        raise contended()

    def _commit(self, head: TrustedHead, **changes: Any) -> None:
        assert head.contents
        manifest = Manifest(write_id=self._commit_lease)
        head.contents.epoch.seal_state(manifest, replace(head.state, **changes))
        self._has_turn = True
        self._engine.slot.commit(head.version, manifest, self._meter, retries=True)
        self._commit_lease, self._has_turn = os.urandom(LEASE_BYTES), False
