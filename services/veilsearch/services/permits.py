"""Only a slot's owner and the writers on its roster may upload to it, whatever token a caller has."""

from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from google.protobuf.message import DecodeError

from veilsearch.services.errors import Damaged, Forbidden, require_length
from veilsearch.services.storage.base import Storage, StoredHead
from veilsearch.v1 import chain, limits
from veilsearch.v1.manifest_pb2 import Manifest, Roster, RosterPin, SignedManifest


def require_signed(owner: bytes, signature: bytes, message: bytes, otherwise: str) -> None:
    try:
        chain.check_signature(owner, signature, message)
    except InvalidSignature:
        raise Forbidden(otherwise) from None


def roster_pin(stored: StoredHead | None) -> RosterPin:
    """The head's, which is empty if the collection has never had a member."""
    try:
        return Manifest.FromString(
            SignedManifest.FromString(stored.signed if stored else b"").manifest
        ).roster
    except DecodeError:
        raise Damaged("the collection's manifest is damaged") from None


def roster_page(storage: Storage, slot: bytes) -> bytes:
    """The one that the head pins, if it pins any."""
    missing = b""
    while address := roster_pin(storage.head(slot)).address:
        if address == missing:
            raise Damaged("the collection's roster is lost or damaged; restore it from a backup")
        page = b"".join(storage.pages(slot, [address]))
        if chain.address_of(page) == address:
            return page
        missing = address  # a rotation may have erased it just now, and then the head pins another
    return b""


class Permits:
    """Checks the permits of one call. Its requests all repeat the same one, which is verified once."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._granted = storage, b""

    def require(self, slot: bytes, lease: bytes, permit: bytes, head: StoredHead | None = None) -> None:
        """`head` saves a read, if the caller has just made it."""
        require_length(slot, limits.SLOT_BYTES, "slot")
        require_length(lease, limits.LEASE_BYTES, "lease")
        if slot + lease == self._granted:
            return
        signature, member = permit[: limits.SIGNATURE_BYTES], permit[limits.SIGNATURE_BYTES :]
        require_signed(
            member or slot[: limits.OWNER_BYTES],
            signature,
            chain.PERMIT_CONTEXT + slot + lease,
            "the write has no permit from the collection's owner; if the client is older, upgrade it",
        )
        if member and not (writes := self._members(slot, head).get(member)):
            raise Forbidden(
                "this member's key is revoked, or its collection was dropped; ask the owner for a new key"
                if writes is None
                else "this member's key can only search and read; ask the owner for one that writes"
            )
        self._granted = slot + lease

    def _members(self, slot: bytes, head: StoredHead | None) -> dict[bytes, bool]:
        """Whether each member writes, by public key."""
        address = roster_pin(head or self._storage.head(slot)).address
        if not (members := _cached_members(address)):
            page = roster_page(self._storage, slot)
            members = {entry.key: bool(entry.certificate) for entry in Roster.FromString(page).entries}
            _cached_members(chain.address_of(page)).update(members)
        return members


@lru_cache(256)
def _cached_members(roster_address: bytes) -> dict[bytes, bool]:
    """Empty until a caller fills it. An address is its page's hash, so it never goes stale."""
    return {}
