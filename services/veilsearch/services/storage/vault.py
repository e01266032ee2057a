"""A folder that a client opens in its own process, where no service sweeps.

Whoever can read a vault can read its files, so what is retired must go without waiting for a later write.
"""

import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from veilsearch.services.errors import CannotStore
from veilsearch.services.storage import ledger
from veilsearch.services.storage.base import Retention
from veilsearch.services.storage.embedded import EmbeddedStorage

SWEEPS_PER_GRACE = 10
CLOSE_WAIT_S = 5.0  # for a sweep under way, with a limit because the garbage collector may be the caller


class Vault(EmbeddedStorage):
    """It sweeps the collections that it has used: on a thread while it is open, and as it closes."""

    def __init__(self, root: Path, retention: Retention | None = None) -> None:
        super().__init__(root, retention)
        self._closed, self._sweeping = threading.Event(), threading.Lock()
        threading.Thread(target=self._sweep_until_closed, name="veilsearch sweep", daemon=True).start()

    def close(self) -> None:
        """Where nobody else has a collection open, no read is under way that would need a grace period."""
        self._closed.set()
        if self._sweeping.acquire(timeout=CLOSE_WAIT_S):
            try:
                self._retention = replace(self._retention, grace_s=0)
                for slot in self.ledgers.release():
                    self._sweep_slot(slot)
            finally:
                self._sweeping.release()
        super().close()

    def _sweep_until_closed(self) -> None:
        while not self._closed.wait(self._retention.grace_s / SWEEPS_PER_GRACE):
            with self._sweeping:
                for slot in () if self._closed.is_set() else self.ledgers.in_use():
                    if self._may_hold_garbage(slot):
                        self._sweep_slot(slot)

    def _may_hold_garbage(self, slot: bytes) -> bool:
        with suppress(CannotStore, OSError):
            return bool(self._usage_of(slot).sweep_backlog or self.ledgers.file(slot).log.stat().st_size)
        return False

    def _sweep_slot(self, slot: bytes) -> None:
        """Unlike a service's sweep, this lists the blobs only after a crash."""
        with suppress(CannotStore):  # the next sweep tries again
            with self.ledgers.connect(slot) as db:
                [unfinished] = ledger.column(db, "SELECT max(sequence) FROM purges")
            if unfinished:
                self.purge(slot, unfinished)
            elif self._has_restore_files(slot):
                self._reclaim(slot)
            self._collect(slot, purge=False)
            self._clear_log(slot)
