"""One collection's slot at a location: the rounds that read its pages and move its head."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from google.protobuf.message import DecodeError
from msgspec.structs import replace

from veilsearch.client.crypto.keys import Key
from veilsearch.client.errors import IntegrityError, PermissionDenied, Unavailable
from veilsearch.client.store import manifests
from veilsearch.client.store.addresses import in_order
from veilsearch.client.store.cache import Cache
from veilsearch.client.store.downloads import Downloads
from veilsearch.client.store.heads import HeadChanged, HeadTracker
from veilsearch.client.store.manifests import Epoch
from veilsearch.client.store.state import State
from veilsearch.client.store.versions import Versions
from veilsearch.client.transport.base import Unanswered
from veilsearch.client.transport.driver import Driver
from veilsearch.client.transport.meter import Meter
from veilsearch.v1 import chain
from veilsearch.v1.chain import NO_VERSION, Version
from veilsearch.v1.index_pb2 import Answers, DropRequest, Lookup, ReadRequest, Row, Rows, WriteRequest
from veilsearch.v1.limits import HISTORY_LINKS, LEASE_BYTES, MAX_LOOKUPS, PART_BYTES
from veilsearch.v1.manifest_pb2 import Head, Manifest, SignedManifest


class _Changes(NamedTuple):
    """The lists that a commit pins, as they are hashed and sent."""

    added: bytes = b""
    retired: bytes = b""
    rows: bytes = b""


class Slot(HeadTracker):
    def __init__(self, name: str, key: Key, driver: Driver, versions: Versions, cache: Cache) -> None:
        super().__init__(name, key, driver, versions, cache)
        self.writing = threading.RLock()  # one client's long writes queue here, which is cheaper than racing
        self.downloads, self.scratch = Downloads(), cache.scratch

    def accept(self, *, revoked: bool) -> bool:
        """Trust the head that the server shows now. Return whether it would otherwise be refused.

        A version that changes nothing is then committed, so that those which were given up can never follow.
        """
        if (went_back := self._pin(revoked=revoked)) and (head := self.head(Meter())).contents:
            manifest = Manifest(write_id=os.urandom(LEASE_BYTES))
            head.epoch.seal_state(manifest, replace(head.state, announced=None))
            # Another's write does as well, and a reader can only pin.
            with suppress(HeadChanged, PermissionDenied):
                self.commit(head.version, manifest, Meter())
        return went_back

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


def _answers(serialised: bytes) -> list[bytes]:
    try:
        return [answer.SerializeToString() for answer in Answers.FromString(serialised).answers]
    except DecodeError:
        raise IntegrityError("the server sent a malformed answer from its table") from None
