"""Only a slot's owner may upload to it, whatever token a caller has."""

from cryptography.exceptions import InvalidSignature

from veilsearch.services.errors import Forbidden, require_length
from veilsearch.v1 import chain, limits


def require_signed(owner: bytes, signature: bytes, message: bytes, otherwise: str) -> None:
    try:
        chain.check_signature(owner, signature, message)
    except InvalidSignature:
        raise Forbidden(otherwise) from None


class Permits:
    """Checks the permits of one call. Its requests all repeat the same one, which is verified once."""

    def __init__(self) -> None:
        self._granted = b""

    def require(self, slot: bytes, lease: bytes, permit: bytes) -> None:
        require_length(slot, limits.SLOT_BYTES, "slot")
        require_length(lease, limits.LEASE_BYTES, "lease")
        if slot + lease != self._granted:
            require_signed(
                slot[: limits.OWNER_BYTES],
                permit,
                chain.PERMIT_CONTEXT + slot + lease,
                "the write has no permit from the collection's owner; if the client is older, upgrade it",
            )
            self._granted = slot + lease
