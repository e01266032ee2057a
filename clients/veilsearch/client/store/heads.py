"""Which head of a slot a client believes: one that is signed, and descends from all that it has seen."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from veilsearch.client.crypto.keys import Key
from veilsearch.client.errors import Damaged, IntegrityError, Unavailable
from veilsearch.client.store import manifests
from veilsearch.client.store.cache import Cache, Section
from veilsearch.client.store.manifests import Epoch
from veilsearch.client.store.rosters import Roster
from veilsearch.client.store.state import State
from veilsearch.client.store.versions import History, Overtaken, Versions, check_descends, check_not_older
from veilsearch.client.transport.driver import Driver
from veilsearch.client.transport.meter import Meter
from veilsearch.v1 import chain
from veilsearch.v1.chain import NO_VERSION, Version
from veilsearch.v1.index_pb2 import Held, ReadRequest
from veilsearch.v1.manifest_pb2 import Head, Manifest


@dataclass(frozen=True)
class Contents:
    epoch: Epoch
    state: State
    cache: Section
    format: int
    recent: Mapping[bytes, bytes]  # sealed entries of the log that came with this head or an earlier one


@dataclass(frozen=True)
class TrustedHead:
    """A head that the owner or a writer signed, and that descends from all that this client saw before."""

    version: Version
    contents: Contents | None  # None for a slot never written, and for a tombstone

    @property
    def state(self) -> State:
        assert self.contents
        return self.contents.state

    @property
    def epoch(self) -> Epoch:
        assert self.contents
        return self.contents.epoch


class HeadChanged(Exception):
    """The head is not the one that an attempt began on, so the attempt must begin again."""


def contended() -> Unavailable:
    return Unavailable("other clients keep changing the collection, and nothing was changed; try again")


class HeadTracker:
    def __init__(self, name: str, key: Key, driver: Driver, versions: Versions, cache: Cache) -> None:
        self.name, self.key, self.driver = name, key, driver
        self.address, self._owner = key.slot(name), key.owner
        self.hints: dict[Any, Any] = {}
        self._versions, self._cache = versions, cache
        self._head: TrustedHead | None = None
        self._adopting = threading.Lock()

    def head(self, meter: Meter) -> TrustedHead:
        """The newest head that this client has seen. It takes a round only if it has seen none."""
        return self._head or self.refresh(meter)

    def refresh(self, meter: Meter) -> TrustedHead:
        remembered, head = self.remembered(), self._head
        known = max(remembered, head.version) if head else remembered
        return self._adopt(self._ask_for_head(known, meter), known)

    def forget(self) -> None:
        """Drop the head that is held in memory, so that the next call asks the server."""
        self._head = None

    def _pin(self, *, revoked: bool) -> bool:
        """Trust the head that the server shows now. Return whether it would otherwise be refused."""
        try:
            self.refresh(Meter())
            return False
        except IntegrityError:
            reply = self._ask_for_head(NO_VERSION, Meter())
        if not reply.HasField("signed"):
            self._versions.leave(self.address)
            self._head = None
            return True
        manifest, version = self._verified(reply)
        seen = History("")
        with suppress(IntegrityError):  # a damaged memory is reset
            seen = self._versions.elsewhere(self.address, manifest.collection_id) or self._versions.recall(
                self.address
            )
        if seen.epochs.get(manifest.collection_id, manifest.epoch) != manifest.epoch and not revoked:
            raise IntegrityError(
                f"the server's version of {self.name!r} is not under the keys of its last rotate or revoke,"
                " so keys that were revoked may open it and what is added to it; to go back all the same,"
                " accept it with --revoked (revoked=True), and then rotate, and revoke those members again"
            )
        try:
            contents = self._open(manifest, self._roster(manifest), None)
        except Overtaken:
            raise contended() from None
        if contents:
            self._versions.mark_restored(contents.state.generation)
        self._versions.start_again(self.address, self.name, seen.then(manifest, version))
        self._head = None
        self._adopt(reply, version)
        return True

    def was_restored(self, contents: Contents) -> bool:
        """Whether this machine has ever gone back to a version of this generation."""
        return self._versions.was_restored(contents.state.generation)

    def section(self, generation: bytes, epoch: Epoch) -> Section:
        return self._cache.section(self._versions.place(self.address), generation, epoch.cipher)

    def remembered(self) -> Version:
        """The newest version that any client with this state folder has seen."""
        return self._versions.recall(self.address).version

    def _ask_for_head(self, known: Version, meter: Meter) -> Head:
        request = ReadRequest(slot=self.address, held=Held(sequence=known.sequence))
        return self.driver.read([request], meter)[0].head

    def _verified(self, reply: Head) -> tuple[Manifest, Version]:
        manifest, version = manifests.verify(reply.signed, self._owner)
        if manifest.slot != self.address:
            raise IntegrityError("the server sent the manifest of another collection")
        return manifest, version

    def _adopt(self, reply: Head, known: Version, attempts: int = 8) -> TrustedHead:
        """Check the reply's head, and return the newest that this client now has."""
        if not reply.HasField("signed"):
            check_not_older(self.name, NO_VERSION, known)
            return TrustedHead(NO_VERSION, None)
        manifest, version = self._verified(reply)
        check_descends(self.name, reply.links, version, known)
        if _collection_id(self._head) != manifest.collection_id and (
            history := self._versions.elsewhere(self.address, manifest.collection_id)
        ):
            self._versions.join(self.address, history)
            if history.version not in (version, known):
                return self.refresh(Meter())  # for the links from the version that was seen there
        try:
            return self._advance(manifest, version, reply.pages)
        except Overtaken:
            if not attempts:
                raise contended() from None
            known = max(known, self.remembered())
            return self._adopt(self._ask_for_head(known, Meter()), known, attempts - 1)

    def _advance(self, manifest: Manifest, version: Version, pages: Sequence[bytes]) -> TrustedHead:
        with self._adopting:
            old = self._head
            if old and old.version.sequence >= version.sequence:
                check_not_older(self.name, old.version, version)
                return old
            roster = self._roster(manifest)
            if old:
                _history(old).check_roster(self.name, manifest, roster)
            try:
                self._versions.remember(self.address, self.name, manifest, version, roster)
            except Unavailable:
                # The first contact proves the state folder. Later, a full disk must not fail a stored write.
                if old is None:
                    raise
            new = TrustedHead(version, self._open(manifest, roster, old.contents if old else None, pages))
            if not old or _generation(old) != _generation(new):
                self._cache.purge(self._versions.place(self.address), but=_generation(new))
                self.hints = {}  # they too may hold copies of deleted objects
            self._head = new
            return new

    def _roster(self, manifest: Manifest) -> Roster | None:
        """The one that a manifest pins. It takes a round only if this machine has not had it."""
        if not (address := manifest.roster.address):
            return None
        if (head := self._head) and _history(head).roster == address:
            return head.epoch.roster
        if chain.address_of(page := self._versions.kept_roster(self.address)) != address:
            replies = self.driver.read([ReadRequest(slot=self.address, addresses=address)], Meter())
            if (
                chain.address_of(page := b"".join(page for reply in replies for page in reply.pages))
                != address
            ):
                newest, _ = self._verified(self._ask_for_head(NO_VERSION, Meter()))
                if newest.roster.address != address:  # a rotation has erased it just now
                    raise Overtaken
                raise Damaged("the server left out or altered the roster; restore its data from a backup")
            self._versions.keep_roster(self.address, page)
        return Roster(manifest.roster, page)

    def _open(
        self, manifest: Manifest, roster: Roster | None, old: Contents | None, pages: Sequence[bytes] = ()
    ) -> Contents | None:
        if manifest.dropped:
            return None
        same_keys = old and old.epoch.secrets.context == manifest.collection_id + manifest.epoch
        if old and same_keys and old.epoch.roster is roster:
            epoch = old.epoch
        else:
            epoch = Epoch.of(self.key, manifest.collection_id, manifest.epoch, roster)
        if (state := epoch.open_state(manifest)).name != self.name:
            raise Damaged("a writer has changed the collection's name; restore it from a backup, or drop it")
        came = {**(old.recent if old else {}), **{chain.address_of(page): page for page in pages}}
        recent = {address: came[address] for address in came.keys() & state.log.tail}
        same_cache = old and same_keys and old.state.generation == state.generation
        cache = old.cache if old and same_cache else self.section(state.generation, epoch)
        return Contents(epoch, state, cache, manifest.format, recent)


def _history(head: TrustedHead) -> History:
    """What the state folder would hold, which a full disk may have kept from it."""
    if not head.contents:
        return History("", head.version)
    epoch = head.epoch
    roster = epoch.roster.pin.address if epoch.roster else b""
    return History("", head.version, {epoch.collection_id: epoch.id}, roster=roster)


def _collection_id(head: TrustedHead | None) -> bytes:
    return head.contents.epoch.collection_id if head and head.contents else b""


def _generation(head: TrustedHead) -> bytes:
    return head.contents.state.generation if head.contents else b""
