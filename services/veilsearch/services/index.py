"""IndexService without its transport: the gRPC server and a folder location both run this code."""

import os
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace

from cryptography.exceptions import InvalidSignature
from google.protobuf.message import DecodeError

from veilsearch.services import tables
from veilsearch.services.errors import BadRequest, CannotStore, Damaged, Forbidden, require_length
from veilsearch.services.permits import Permits, require_signed, roster_page, roster_pin
from veilsearch.services.shares import Hold, unlimited
from veilsearch.services.storage.base import Commit, Part, Storage, StoredHead, StoredRow
from veilsearch.v1 import chain, limits
from veilsearch.v1.index_pb2 import (
    DropRequest,
    ListReply,
    ListRequest,
    ReadReply,
    ReadRequest,
    Rows,
    WriteRequest,
)
from veilsearch.v1.manifest_pb2 import Head, Manifest, SignedManifest

MAX_PAGES = limits.PART_BYTES // limits.ADDRESS_BYTES  # in one request; a call holds any number of requests
# The memory that a byte of a commit's lists takes once it is checked, split and handed to the storage.
ADDRESS_COPIES, ROW_COPIES = 12, 6
RECENT_PAGES, RECENT_BYTES = 64, 1 << 20  # the most that is sent with a head


def read(storage: Storage, request: ReadRequest, hold: Hold = unlimited) -> Generator[ReadReply, None, None]:
    slot = require_length(request.slot, limits.SLOT_BYTES, "slot")
    if len(joined := request.addresses) > limits.PART_BYTES:
        raise BadRequest(f"a request names at most {MAX_PAGES} pages")
    addresses = _addresses(joined)
    if request.HasField("commit"):
        Write(storage).take(WriteRequest(slot=slot, commit=request.commit, permit=request.permit))
    if request.HasField("held"):
        stored = storage.head(slot)
        if stored is None or stored.version != (request.held.sequence, request.held.digest):
            after = (
                request.held.sequence
            )  # a client that has seen no version has nothing to check links against
            yield ReadReply(head=_head(storage, slot, stored, after, linked=after > 0, catching_up=True))
            return
    answers = b""
    if request.lookups:
        answers, found = tables.look_up(storage, slot, request.sequence, request.lookups, hold)
        addresses = sorted(found.union(addresses))
    *pieces, answers = chain.in_pieces(answers) or [b""]
    for piece in pieces:
        yield ReadReply(answers=piece, more=True)
    parts = chain.in_parts(storage.pages(slot, addresses))
    part = next(parts, [])
    for following in parts:
        yield ReadReply(pages=part, more=True)
        part = following
    yield ReadReply(pages=part, answers=answers)


class Write:
    """One call to Write: it stages pages as they come, and gathers the lists for the commit."""

    def __init__(self, storage: Storage, hold: Hold = unlimited) -> None:
        self._storage, self._hold, self._permits = storage, hold, Permits(storage)
        self._added, self._retired, self._rows = bytearray(), bytearray(), bytearray()
        self.lost = False  # whether another commit came before this call's

    def take(self, request: WriteRequest) -> Head | None:
        slot = require_length(request.slot, limits.SLOT_BYTES, "slot")
        self._added += request.added
        self._retired += request.retired
        self._rows += request.rows
        self._hold(ADDRESS_COPIES * (len(self._added) + len(self._retired)) + ROW_COPIES * len(self._rows))
        if len(request.pages) > MAX_PAGES:
            raise BadRequest(f"a request holds at most {MAX_PAGES} pages")
        if request.abandon:
            self._permits.require(slot, request.lease, request.permit)
            self._storage.abandon(slot, request.lease)
            return None
        commit = stored = None
        if request.HasField("commit"):
            commit = _checked(slot, request.commit, *map(bytes, (self._added, self._retired, self._rows)))
            stored = self._storage.head(slot) if commit.manifest.HasField("writer") else None
            self._permits.require(slot, commit.manifest.write_id, request.permit, stored)
            if commit.manifest.dropped:
                raise BadRequest("a tombstone is committed with Drop")
        if pages := list(request.pages):
            if max(map(len, pages)) > limits.MAX_PAGE_BYTES:
                raise BadRequest(f"a page is larger than {limits.MAX_PAGE_BYTES} bytes")
            self._permits.require(slot, request.lease, request.permit)
            if commit and request.retries and request.lease == commit.manifest.write_id:
                commit = replace(commit, pages=pages)  # if it loses, they are of no use
            else:
                self._storage.stage(slot, request.lease, pages)
        if commit is None:
            return None
        if (manifest := commit.manifest).HasField("writer"):
            parent = manifest.sequence - 1, manifest.parent
            if not stored or stored.version not in (parent, commit.head.version):
                return self._reply_to_loser(commit, stored)
            if manifest.roster != roster_pin(stored):  # whose signature covers the id and the epoch too
                raise Forbidden("only the owner's key can change a collection's roster or its epoch")
        stored = self._storage.commit(commit)
        if commit.manifest.rebuilt:
            tables.cache.forget(slot)
        if stored == commit.head:
            return Head(signed=request.commit, links=[commit.link])
        return self._reply_to_loser(commit, stored)

    def _reply_to_loser(self, commit: Commit, stored: StoredHead | None) -> Head:
        manifest = commit.manifest
        head = _head(self._storage, manifest.slot, stored, manifest.sequence - 1, catching_up=True)
        self.lost = head.links[:1] != [commit.link]
        return head


class OwnerCall:
    """One call to List or Drop. The challenge ends with the call, so no answer can be replayed."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.challenge = os.urandom(32)

    def listing(self, request: ListRequest) -> list[ListReply]:
        message = chain.LISTING_CONTEXT + self.challenge
        require_signed(request.owner, request.signature, message, "only the owner's key can list collections")
        replies = []
        for slot in self._storage.slots(request.owner):
            try:
                if signed := self._sound_head(slot):
                    replies.append(ListReply(signed=signed))
            except Damaged:
                replies.append(ListReply(damaged=slot))
        return replies

    def drop(self, request: DropRequest) -> Head:
        slot = require_length(request.slot, limits.SLOT_BYTES, "slot")
        message = chain.DROP_CONTEXT + self.challenge + request.tombstone.manifest
        require_signed(
            slot[: limits.OWNER_BYTES], request.signature, message, "only the owner's key can drop it"
        )
        commit = _checked(slot, request.tombstone)
        if not commit.manifest.dropped:
            raise BadRequest("the manifest is not a tombstone")
        try:
            self._sound_head(slot)
            self._storage.commit(commit)
        except Damaged:
            self._storage.load(
                slot, [(Part.HEAD, commit.head.signed), (Part.LINK, commit.link)], replace=True
            )
        tables.cache.forget(slot)
        return _head(self._storage, slot, self._storage.head(slot), commit.manifest.sequence - 1)

    def _sound_head(self, slot: bytes) -> SignedManifest | None:
        if (stored := self._storage.head(slot)) is None:
            return None
        signed = _parsed(stored)
        with suppress(InvalidSignature, DecodeError):
            if chain.open_manifest(signed, slot[: limits.OWNER_BYTES]).slot == slot:
                roster_page(self._storage, slot)  # without which no client opens it
                return signed
        raise Damaged("the collection's manifest is damaged")


def _checked(
    slot: bytes, signed: SignedManifest, added: bytes = b"", retired: bytes = b"", rows: bytes = b""
) -> Commit:
    try:
        manifest = chain.open_manifest(signed, slot[: limits.OWNER_BYTES])
    except InvalidSignature:
        raise Forbidden(
            "the commit is not signed by the collection's owner or a writer on its roster"
        ) from None
    except DecodeError:
        raise BadRequest("the manifest is malformed") from None
    if manifest.format not in chain.MANIFEST_FORMATS:
        raise CannotStore(f"the service does not know format {manifest.format}; upgrade it")
    if manifest.slot != slot or manifest.sequence < 1:
        raise BadRequest("the manifest is for another slot, or has no sequence")
    require_length(manifest.write_id, limits.LEASE_BYTES, "write id")
    if manifest.changes_hash != chain.changes_hash(added, retired, rows):
        raise Forbidden("the lists of added and retired items are not the ones that were signed")
    head = StoredHead(chain.version_of(signed, manifest), signed.SerializeToString())
    link, new = chain.link_of(signed, manifest), _addresses(added)
    return Commit(manifest, head, link, new, _addresses(retired), _rows(rows, new))


def _addresses(joined: bytes) -> list[bytes]:
    if len(joined) % limits.ADDRESS_BYTES:
        raise BadRequest(f"addresses have {limits.ADDRESS_BYTES} bytes each")
    return chain.split_addresses(joined)


def _rows(serialised: bytes, added: list[bytes]) -> list[StoredRow]:
    try:
        rows = [(row.number, row.address, row.key, row.tags) for row in Rows.FromString(serialised).rows]
    except DecodeError:
        raise BadRequest("the list of rows is malformed") from None
    pages = set(added if rows else ())
    for _, address, key, tags in rows:
        if address not in pages:
            raise BadRequest("a row names a page that its commit does not add")
        if len(key) != len(rows[0][2]) or len(key) > limits.MAX_KEY_BYTES:
            raise BadRequest(f"rows have keys of one length, at most {limits.MAX_KEY_BYTES} bytes")
        if len(tags) % limits.TAG_BYTES:
            raise BadRequest(f"tags have {limits.TAG_BYTES} bytes each")
    if len({number for number, *_ in rows}) < len(rows):
        raise BadRequest("two rows have the same number")
    return rows


def _head(
    storage: Storage,
    slot: bytes,
    stored: StoredHead | None,
    after: int,
    *,
    linked: bool = True,
    catching_up: bool = False,
) -> Head:
    if stored is None:
        return Head()
    head, behind = Head(signed=_parsed(stored)), stored.version.sequence - after
    if 0 < behind <= limits.HISTORY_LINKS and linked:
        head.links.extend(storage.links(slot, after, stored.version.sequence))
    if catching_up and behind > 0:
        with suppress(DecodeError):  # the client will find that the owner did not sign it
            recent, size = Manifest.FromString(head.signed.manifest).recent[-min(behind, RECENT_PAGES) :], 0
            for page in storage.pages(slot, recent):
                if (size := size + len(page)) > RECENT_BYTES:
                    break
                head.pages.append(page)
    return head


def _parsed(stored: StoredHead) -> SignedManifest:
    try:
        return SignedManifest.FromString(stored.signed)
    except DecodeError:
        raise Damaged("the collection's manifest is damaged") from None
