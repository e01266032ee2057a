"""The ORAM state of a client that holds a collection: the two commits of an operation, and recovery.

The first commit stores the intent, the record numbers about to be read, in the round that reads their paths.
The second writes the paths back. After any failure the state in memory is thrown away and loaded again, and
an unfinished read is repeated first, so the server sees the same paths and never some of them among others.
"""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.engines.oblivious.claim import Claim, contents_of, head_after, manifest_for
from veilsearch.client.engines.oblivious.layout import Blocks, Root
from veilsearch.client.engines.oblivious.oram import Access, Edit, Oram
from veilsearch.client.engines.oblivious.tree import Integers
from veilsearch.client.errors import IntegrityError, Unavailable, VeilsearchError
from veilsearch.client.store.heads import HeadChanged, TrustedHead
from veilsearch.client.store.slot import Slot
from veilsearch.client.store.snapshot import Draft, Progress, no_progress
from veilsearch.client.store.state import State
from veilsearch.client.store.view import Transaction, View
from veilsearch.client.transport.meter import Meter
from veilsearch.v1.limits import LEASE_BYTES

T = TypeVar("T")


class OramClient:
    """Path ORAM's client, which all of a Client's handles share. `rebuild` drafts a new tree."""

    def __init__(self, slot: Slot, collection_id: bytes, rebuild: Callable[[Transaction], None]) -> None:
        self.oram: Oram | None = None  # None until it is loaded, and until the first record is stored
        self._slot, self._claim, self._rebuild = slot, Claim(slot, collection_id), rebuild
        self._head: TrustedHead | None = None  # the version that `oram` was loaded from or has advanced to
        self._access: Access | None = None
        self._writing_back: threading.Thread | None = None

    @property
    def head(self) -> TrustedHead:
        assert self._head
        return self._head

    @property
    def root(self) -> Root:
        return Root.of(contents_of(self.head).state)

    @property
    def reading(self) -> bool:
        """Whether paths have been read and are still to be written back."""
        return self._access is not None

    @contextmanager
    def turn(self, meter: Meter, take_over: bool = False) -> Iterator[None]:
        """Hold the collection for one call. Paths that the call leaves open are written back after it."""
        self._slot.key.require_owner()
        self._slot.driver.check_usable()
        with self._slot.writing:
            self._wait()
            try:
                self._hold(meter, take_over)
                yield
            except HeadChanged:
                self._unload()
                self._claim.refuse_if_foreign(self._slot.refresh(meter))
                raise Unavailable(
                    "another client took the collection over or accepted it, and nothing was changed;"
                    " try again"
                ) from None
            finally:
                if self._access:
                    self._writing_back = threading.Thread(target=self._finish, name="veilsearch-write-back")
                    self._writing_back.start()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Discard the state in memory if the enclosed steps fail, since it may be ahead of the server's."""
        try:
            yield
        except BaseException:
            self._unload()
            raise

    def view(self, meter: Meter) -> View:
        return View(self._slot, self.head, None, meter, False)

    def read(self, wanted: Integers, meter: Meter) -> Blocks:
        """Begin an operation, in one round. Return the blocks of its paths, which include those wanted."""
        assert self.oram
        self.write_back()
        with self.changing():
            numbers = self.oram.padded(wanted)
            addresses, intent = self.oram.addresses(numbers), numbers.astype("<u4").tobytes()
            self._head, pages = self._claim.announce(self.head, intent, addresses, meter)
            if not pages.keys() >= set(addresses):
                self.view(meter).check_unexpired()
                raise IntegrityError("the server left out or altered a page; restore its data from a backup")
            cipher = contents_of(self.head).epoch.cipher
            self._access = self.oram.opened(numbers, [cipher.open(Kind.RECORDS, pages[a]) for a in addresses])
            return self._access.blocks

    def write_back(self, edit: Edit | None = None, state: State | None = None) -> None:
        """End the operation that is open, if one is. `state` is the collection's after the edit."""
        if (access := self._access) is None:
            return
        assert self.oram
        with self.changing():
            meter, contents, root = Meter(), contents_of(self.head), self.root
            draft = Draft(self.view(meter).snapshot, contents.epoch.cipher, no_progress, self._slot.scratch)
            draft.retire([root.stash])
            outdated = self.oram.ring[:1]
            root = replace(root, stash=self.oram.write_back(draft, access, edit), intent=b"")
            # Sorted by address, so that the order of the upload tells the server nothing.
            pages = [
                page for _, page in sorted((draft.unsent[Kind.RECORDS] | draft.unsent[Kind.INDEX]).items())
            ]
            manifest = manifest_for(self.head, root, state)
            self._slot.commit(self.head.version, manifest, meter, pages, draft.added, draft.retired)
            self._access = None
            contents.cache.save(draft.unsent[Kind.INDEX])
            contents.cache.discard(outdated)
            self._head = head_after(self.head, manifest)

    def write(self, operation: Callable[[Transaction], T], meter: Meter, progress: Progress) -> T:
        """Run a write, within a turn. Its operations commit themselves; a new tree is committed here."""
        transaction = Transaction(self._slot, self.head, None, meter, os.urandom(LEASE_BYTES), progress)
        result = operation(transaction)
        if transaction.draft.changed:
            try:
                transaction.commit(self.head.version)  # the write may have begun with some operations
            finally:
                self._unload()
        return result

    def redraw_leaves(self) -> None:
        """Draw every leaf afresh or, if another client holds the collection, oblige that one to."""
        with self._slot.writing:
            self._wait()
            self._unload()
            held = self._claim.taken
            if self._claim.mark_exposed():
                try:
                    with self.turn(Meter()):
                        pass
                finally:
                    if not held:
                        self.close()

    def close(self) -> None:
        """Finish the last write-back, and leave the collection free for the next client."""
        atexit.unregister(self.close)
        try:
            self._slot.driver.check_usable()
        except VeilsearchError:
            return
        with self._slot.writing:
            self._wait()
            self._claim.release(self._head)
            self._unload()

    def _hold(self, meter: Meter, take_over: bool) -> None:
        slot, head = self._slot, self._head
        if head and not take_over and head.version == slot.head(meter).version >= slot.remembered():
            return
        with self.changing():
            self._load(meter, take_over)
            while self.root.exposed:
                self.write(self._rebuild, meter, no_progress)
                self._load(meter, take_over=False)
            if intent := self._claim.unfinished(self.root):
                self.read(np.frombuffer(intent, "<u4"), meter)
                self.write_back()

    def _load(self, meter: Meter, take_over: bool) -> None:
        self._unload()
        if not self._claim.taken:
            atexit.register(self.close)
        self._head = self._claim.acquire(meter, take_over)
        if (root := self.root).shape:
            view = self.view(meter)
            self.oram = view.run(Oram.load(view.snapshot, root))

    def _finish(self) -> None:
        """Write back in the background. If that fails, the next call recovers, or reports why it cannot."""
        with suppress(HeadChanged, VeilsearchError):
            self.write_back()

    def _wait(self) -> None:
        if self._writing_back:
            self._writing_back.join()
            self._writing_back = None

    def _unload(self) -> None:
        self._head = self.oram = self._access = None
