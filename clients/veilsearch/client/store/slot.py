"""One collection's place at a location: the newest head seen there, and the rounds that read and move it."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from msgspec.structs import replace

from veilsearch.client.crypto.keys import Key
from veilsearch.client.errors import Damaged, IntegrityError, PermissionDenied, Unavailable
from veilsearch.client.store import manifests
from veilsearch.client.store.addresses import in_order
from veilsearch.client.store.cache import Cache, Section
from veilsearch.client.store.downloads import Downloads
from veilsearch.client.store.manifests import Epoch
from veilsearch.client.store.rosters import Roster
from veilsearch.client.store.state import State
from veilsearch.client.store.versions import History, Overtaken, Versions, check_descends, check_not_older
from veilsearch.client.transport.base import Unanswered
from veilsearch.client.transport.driver import Driver
from veilsearch.client.transport.meter import Meter
from veilsearch.v1 import chain
from veilsearch.v1.chain import NO_VERSION, Version
from veilsearch.v1.index_pb2 import Answers, DropRequest, Held, Lookup, ReadRequest, Row, Rows, WriteRequest
from veilsearch.v1.limits import HISTORY_LINKS, LEASE_BYTES, MAX_LOOKUPS, PART_BYTES
from veilsearch.v1.manifest_pb2 import Head, Manifest, SignedManifest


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


class _Changes(NamedTuple):
    """The lists that a commit pins, as they are hashed and sent."""

    added: bytes = b""
    retired: bytes = b""
    rows: bytes = b""


class HeadChanged(Exception):
    """The head is not the one that an attempt began on, so the attempt must begin again."""


def contended() -> Unavailable:
    return Unavailable("other clients keep changing the collection, and nothing was changed; try again")


class Slot:
    def __init__(self, name: str, key: Key, driver: Driver, versions: Versions, cache: Cache) -> None:
        self.name, self.key, self.driver = name, key, driver
        self.address, self._owner = key.slot(name), key.owner
        self.hints: dict[Any, Any] = {}
        self.writing = threading.RLock()  # one client's threads queue here, which is cheaper than racing
        self.downloads, self.scratch = Downloads(), cache.scratch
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

    def accept(self, *, revoked: bool) -> bool:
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
        self._cut_off(self._adopt(reply, version))
        return True

    def was_restored(self, contents: Contents) -> bool:
        """Whether this machine has ever gone back to a version of this generation."""
        return self._versions.was_restored(contents.state.generation)

    def _cut_off(self, head: TrustedHead) -> None:
        """Commit a version that changes nothing, so that those which were given up can never follow it."""
        if head.contents:
            manifest = Manifest(write_id=os.urandom(LEASE_BYTES))
            head.contents.epoch.seal_state(manifest, replace(head.contents.state, announced=None))
            # Another's write does as well, and a reader can only pin.
            with suppress(HeadChanged, PermissionDenied):
                self.commit(head.version, manifest, Meter())

    def fetch(
        self,
        addresses: Sequence[bytes],
        held: Version | None,
        meter: Meter,
        lookups: Sequence[bytes] = (),
        sequence: int = 0,
    ) -> tuple[dict[bytes, bytes], list[bytes]]:
        """Sealed pages by their true address, and the answers to lookups in the table at `sequence`.

        With `held`, raise HeadChanged unless it is still the head.
        """
        # Sorted, so that the order does not show which pages the client expects most from.
        pieces = chain.in_pieces(b"".join(sorted(addresses)))
        requests = [ReadRequest(slot=self.address, addresses=piece) for piece in pieces]
        for start in range(0, len(lookups), MAX_LOOKUPS):
            batch = map(Lookup.FromString, lookups[start : start + MAX_LOOKUPS])
            requests.append(ReadRequest(slot=self.address, lookups=batch, sequence=sequence))
        requests = requests or [ReadRequest(slot=self.address)]
        if held:
            requests[0].held.sequence, requests[0].held.digest = held
        replies = self.driver.read(requests, meter)
        if held and replies[0].HasField("head"):
            self._adopt(replies[0].head, held)
            raise HeadChanged
        pages = {chain.address_of(page): page for reply in replies for page in reply.pages}
        return pages, _answers(b"".join(reply.answers for reply in replies)) if lookups else []

    def stage(self, lease: bytes, pages: Sequence[bytes], meter: Meter) -> None:
        self.driver.write(lambda: self._uploads(lease, self.permit(lease), pages), meter)

    def commit(
        self,
        parent: Version,
        manifest: Manifest,
        meter: Meter,
        pages: Sequence[bytes] = (),
        added: Iterable[bytes] = (),
        retired: Sequence[bytes] = (),
        rows: Sequence[Row] = (),
        *,
        retries: bool = False,
    ) -> None:
        """Upload the last pages and swap the head, in one round. Raise HeadChanged if another write won.

        A caller that `retries` will then at once send another commit, with new pages, under the same lease.
        """
        by_number = Rows(rows=sorted(rows, key=lambda row: row.number))
        changes = _Changes(
            in_order(added).tobytes(), in_order(retired).tobytes(), by_number.SerializeToString()
        )
        signed = self._sign(manifest, parent, changes)
        requests = partial(self._commit_requests, manifest, signed, pages, changes, retries)
        self._swap_head(parent, chain.link_of(signed, manifest), lambda: self.driver.write(requests, meter))

    def abandon(self, lease: bytes) -> None:
        """Have the uploads of a write that will never commit erased now, and not when its lease ends."""
        request = WriteRequest(slot=self.address, lease=lease, permit=self.permit(lease), abandon=True)
        self.driver.write(lambda: [request], Meter())

    def section(self, generation: bytes, epoch: Epoch) -> Section:
        return self._cache.section(self._versions.place(self.address), generation, epoch.cipher)

    def create(self, parent: Version, state: State) -> Epoch:
        """Commit a new collection's first version. Raise HeadChanged if another write came first."""
        manifest = Manifest(write_id=os.urandom(LEASE_BYTES))
        epoch = Epoch.of(self.key, os.urandom(16), os.urandom(16))
        epoch.seal_state(manifest, state)
        self.commit(parent, manifest, Meter())
        return epoch

    def drop(self, parent: Version) -> None:
        """Commit a tombstone. Raise HeadChanged if another write came first."""
        manifest = Manifest(write_id=os.urandom(LEASE_BYTES), dropped=True)
        signed = self._sign(manifest, parent, _Changes())

        def answer(challenge: bytes) -> DropRequest:
            signature = self.key.sign(chain.DROP_CONTEXT + challenge + signed.manifest)
            return DropRequest(slot=self.address, tombstone=signed, signature=signature)

        self._swap_head(parent, chain.link_of(signed, manifest), lambda: self.driver.drop(answer))

    def permit(self, lease: bytes) -> bytes:
        """What shows a service that a write under this lease is the owner's or a writer's."""
        return self.key.sign(chain.PERMIT_CONTEXT + self.address + lease) + (self.key.member or b"")

    def _swap_head(self, parent: Version, link: bytes, send: Callable[[], Head | None]) -> None:
        try:
            reply = send() or Head()
        except Unanswered as error:
            raise Unanswered(f"{error}. The write may or may not be stored: read it back") from None
        self._adopt(reply, parent)
        version = NO_VERSION
        if reply.HasField("signed"):
            version = chain.version_of(reply.signed, Manifest.FromString(reply.signed.manifest))
        if version.sequence - parent.sequence > HISTORY_LINKS:
            raise Unavailable(
                "too many commits have followed to tell whether this one is stored: read it back"
            )
        if version == parent or chain.follow(parent, reply.links) != version:
            raise IntegrityError("the server neither stored the commit nor showed the one that came first")
        # If a reply was lost and the commit sent again, its link is in the chain all the same.
        if reply.links[0] != link:
            raise HeadChanged

    def commit_and_fetch(
        self, parent: Version, manifest: Manifest, addresses: Sequence[bytes], meter: Meter
    ) -> dict[bytes, bytes]:
        """Commit a manifest alone and then fetch pages, in one round. Raise HeadChanged if it lost."""
        signed = self._sign(manifest, parent, _Changes())
        request = ReadRequest(slot=self.address, commit=signed, addresses=b"".join(sorted(addresses)))
        request.permit = self.permit(manifest.write_id)
        request.held.sequence, request.held.digest = chain.version_of(signed, manifest)
        replies = self.driver.read([request], meter)
        if replies[0].HasField("head"):
            if self.refresh(meter).version == parent:
                raise IntegrityError("the server neither stored the commit nor showed one that came first")
            raise HeadChanged
        self._adopt(Head(signed=signed, links=[chain.link_of(signed, manifest)]), parent)
        return {chain.address_of(page): page for reply in replies for page in reply.pages}

    def remembered(self) -> Version:
        """The newest version that any client with this state folder has seen."""
        return self._versions.recall(self.address).version

    def _sign(self, manifest: Manifest, parent: Version, changes: _Changes) -> SignedManifest:
        manifest.slot, manifest.changes_hash = self.address, chain.changes_hash(*changes)
        return manifests.sign(self.key, manifest, parent)

    def _commit_requests(
        self,
        manifest: Manifest,
        signed: SignedManifest,
        pages: Sequence[bytes],
        changes: _Changes,
        retries: bool,
    ) -> list[WriteRequest]:
        request, permit = partial(WriteRequest, slot=self.address), self.permit(manifest.write_id)
        parts = [
            *self._uploads(manifest.write_id, permit, pages),
            *(request(added=piece) for piece in chain.in_pieces(changes.added)),
            *(request(retired=piece) for piece in chain.in_pieces(changes.retired)),
            *(request(rows=piece) for piece in chain.in_pieces(changes.rows)),
        ]
        last = request(commit=signed, lease=manifest.write_id, permit=permit, retries=retries)
        if sum(part.ByteSize() for part in parts) <= PART_BYTES:  # a small write is a single message
            while parts:
                last.MergeFrom(parts.pop())
        return [*parts, last]

    def _uploads(self, lease: bytes, permit: bytes, pages: Sequence[bytes]) -> Iterator[WriteRequest]:
        for part in chain.in_parts(pages):
            yield WriteRequest(slot=self.address, lease=lease, permit=permit, pages=part)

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
            if not (page := self.fetch([address], None, Meter())[0].get(address, b"")):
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


def _answers(serialised: bytes) -> list[bytes]:
    try:
        return [answer.SerializeToString() for answer in Answers.FromString(serialised).answers]
    except DecodeError:
        raise IntegrityError("the server sent a malformed answer from its table") from None
