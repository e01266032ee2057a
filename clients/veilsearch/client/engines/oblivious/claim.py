"""The claim that gives one client an oblivious collection, and the commits that change only the manifest.

No leaf may be shown to the server twice, except by repeating an unfinished read exactly. A client that frees
its claim stores the intent of such a read, for the next client to repeat. After a takeover or a rollback
nobody knows which leaves were shown, so the tree is marked as *exposed*, and is rebuilt before the next read.
"""

import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from veilsearch.client.engines.oblivious import shutdown
from veilsearch.client.engines.oblivious.layout import Root
from veilsearch.client.errors import NotFound, Unavailable, VeilsearchError
from veilsearch.client.store.heads import Contents, HeadChanged, TrustedHead
from veilsearch.client.store.slot import Slot
from veilsearch.client.store.state import State
from veilsearch.client.transport.meter import Meter
from veilsearch.v1.chain import version_of
from veilsearch.v1.limits import LEASE_BYTES
from veilsearch.v1.manifest_pb2 import Manifest, SignedManifest

POLL_S = 0.1  # between looks at a collection that another client holds

log = logging.getLogger("veilsearch")


class Claim:
    """One client's claim on a slot: a random token, which the manifest holds while the claim lasts."""

    def __init__(self, slot: Slot, collection_id: bytes) -> None:
        self.taken = False  # whether the manifest may hold the token
        self._slot, self._collection_id, self._token = slot, collection_id, os.urandom(16)
        self._announced = Root()  # with the last intent, which the server may have seen and not stored
        self._committing = threading.Lock()

    def acquire(self, meter: Meter, take_over: bool) -> TrustedHead:
        """Claim the collection, waiting up to the client's timeout for another client to free it.

        The claim is a commit of its own, so that of two clients that race, the loser has shown no paths.
        """
        give_up = time.monotonic() + self._slot.driver.timeout_s
        while True:
            head = self._slot.refresh(meter)
            contents = contents_of(head, self._collection_id)
            root = Root.of(contents.state)
            foreign = self._is_foreign(root)
            if take_over or not foreign:
                exposed = root.exposed or foreign or self._slot.was_restored(contents)
                claimed = replace(root, holder=self._token, exposed=exposed and root.has_paths)
                with self._committing, suppress(HeadChanged):
                    self.taken = True
                    shutdown.register(self._release_for_good)
                    return head if claimed == root else self._commit(head, claimed, meter)[0]
            if time.monotonic() > give_up:
                raise self._in_use()
            time.sleep(POLL_S)

    def refuse_if_foreign(self, head: TrustedHead) -> None:
        """Explain a lost commit. If a stop signal's release won it, wait here for the process to end."""
        with self._committing:
            if self._is_foreign(Root.of(contents_of(head, self._collection_id).state)):
                raise self._in_use()

    def announce(
        self, head: TrustedHead, intent: bytes, addresses: Sequence[bytes], meter: Meter
    ) -> tuple[TrustedHead, dict[bytes, bytes]]:
        """Commit an intent and fetch the buckets on its paths, in one round. Return the new head and them."""
        with self._committing:
            self._announced = replace(Root.of(contents_of(head).state), intent=intent)
            return self._commit(head, self._announced, meter, addresses)

    def unfinished(self, root: Root) -> bytes:
        """The intent of a read whose paths were not written back, or nothing."""
        return root.intent or (self._announced.intent if self._announced.stash == root.stash else b"")

    def mark_exposed(self) -> bool:
        """Have the tree rebuilt before its next read. Return whether this client is free to do that now."""
        root = self._amend(None, lambda root: replace(root, exposed=root.has_paths))
        return root.exposed and not self._is_foreign(root)

    def release(self, head: TrustedHead | None) -> None:
        """Free the collection if this client holds it. `head`, if the caller knows it, saves a round."""

        def freed(root: Root) -> Root:
            ours = root.holder == self._token
            return replace(root, holder=b"", intent=self.unfinished(root)) if ours else root

        try:
            with suppress(NotFound):
                if self.taken:
                    self._amend(head, freed)
        except VeilsearchError as error:
            log.warning("%r could not be closed, so it must be taken over: %s", self._slot.name, error)
        self.taken = False
        shutdown.unregister(self._release_for_good)

    def _release_for_good(self) -> None:
        """Release on a stop signal, keeping the lock so that no thread claims again or shows a path."""
        with suppress(VeilsearchError):
            self._slot.driver.check_usable()  # a forked child has no claim of its own
            if self._committing.acquire(timeout=shutdown.GRACE_S):
                self.release(None)

    def _amend(self, head: TrustedHead | None, change: Callable[[Root], Root]) -> Root:
        """Commit a change to the newest root, whoever else is committing, and return the result."""
        meter, give_up = Meter(), time.monotonic() + self._slot.driver.timeout_s
        while True:
            head = head or self._slot.refresh(meter)
            root = Root.of(contents_of(head, self._collection_id).state)
            with suppress(HeadChanged):
                if (changed := change(root)) != root:
                    self._commit(head, changed, meter)
                return changed
            if time.monotonic() > give_up:
                raise self._in_use()
            head = None

    def _commit(
        self, head: TrustedHead, root: Root, meter: Meter, addresses: Sequence[bytes] = ()
    ) -> tuple[TrustedHead, dict[bytes, bytes]]:
        manifest = manifest_for(head, root)
        pages = self._slot.commit_and_fetch(head.version, manifest, addresses, meter)
        return head_after(head, manifest), pages

    def _is_foreign(self, root: Root) -> bool:
        return root.holder not in (b"", self._token)

    def _in_use(self) -> Unavailable:
        return Unavailable(
            f"the collection {self._slot.name!r} is in use by another client; close that one or, if it"
            " has stopped, run `veilsearch take-over` or open the collection with take_over=True"
        )


def contents_of(head: TrustedHead, collection_id: bytes | None = None) -> Contents:
    """Raise NotFound unless the head is of a collection and, if an id is given, of that one."""
    contents = head.contents
    if not contents or collection_id not in (None, contents.epoch.collection_id):
        raise NotFound("the collection has been dropped; open or create it again")
    return contents


def manifest_for(parent: TrustedHead, root: Root, state: State | None = None) -> Manifest:
    """An unsigned manifest with this root, and with the parent's state unless another is given."""
    contents, manifest = contents_of(parent), Manifest(write_id=os.urandom(LEASE_BYTES), immediate=True)
    contents.epoch.seal_state(manifest, root.within(state or contents.state))
    return manifest


def head_after(parent: TrustedHead, committed: Manifest) -> TrustedHead:
    """The head that a commit made. The slot's own may be newer, if a takeover has followed already."""
    contents = contents_of(parent)
    version = version_of(SignedManifest(manifest=committed.SerializeToString()), committed)
    return TrustedHead(version, dataclasses.replace(contents, state=contents.epoch.open_state(committed)))
