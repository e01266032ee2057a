"""What is hashed and what is signed. Clients and services must compute these alike; none needs a secret."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from google.protobuf.message import DecodeError

from veilsearch.v1.limits import ADDRESS_BYTES, OWNER_BYTES, PART_BYTES
from veilsearch.v1.manifest_pb2 import Manifest, RosterPin, SignedManifest

FORMAT = 1
MANIFEST_FORMATS = (1, 2)  # those that are read; the last is written

# The prefixes keep a server from passing off a manifest as a challenge to be signed.
MANIFEST_CONTEXT = b"veilsearch manifest\0"
LISTING_CONTEXT = b"veilsearch listing\0"
DROP_CONTEXT = b"veilsearch drop\0"
PERMIT_CONTEXT = b"veilsearch permit\0"
ROSTER_CONTEXT = b"veilsearch roster\0"
WRITER_CONTEXT = b"veilsearch writer\0"


class Version(NamedTuple):
    sequence: int
    digest: bytes


NO_VERSION = Version(0, b"")


def label_of(slot: bytes) -> str:
    """What stands for a collection's name, which is sealed. A data folder calls its subfolder the same."""
    return slot[OWNER_BYTES:].hex()


def address_of(page: bytes) -> bytes:
    return sha256(page).digest()[:ADDRESS_BYTES]


def split_addresses(joined: bytes) -> list[bytes]:
    return [joined[start : start + ADDRESS_BYTES] for start in range(0, len(joined), ADDRESS_BYTES)]


def changes_hash(added: bytes, retired: bytes, rows: bytes = b"") -> bytes:
    return sha256(b"".join(sha256(listed).digest() for listed in (added, retired, rows))).digest()


def link_of(signed: SignedManifest, manifest: Manifest) -> bytes:
    return manifest.write_id + sha256(signed.manifest).digest()


def follow(version: Version, links: Iterable[bytes]) -> Version:
    """The version that these commits lead to."""
    sequence, digest = version
    for link in links:
        sequence, digest = sequence + 1, sha256(digest + link).digest()
    return Version(sequence, digest)


def version_of(signed: SignedManifest, manifest: Manifest) -> Version:
    return follow(Version(manifest.sequence - 1, manifest.parent), [link_of(signed, manifest)])


def check_signature(owner: bytes, signature: bytes, message: bytes) -> None:
    """Raise InvalidSignature unless `owner` signed `message`."""
    if len(owner) != OWNER_BYTES:
        raise InvalidSignature
    Ed25519PublicKey.from_public_bytes(owner).verify(signature, message)


_check_once = lru_cache(1024)(check_signature)  # for the signatures that every commit repeats


def roster_statement(slot: bytes, collection_id: bytes, epoch: bytes, pin: RosterPin) -> bytes:
    return _statement(ROSTER_CONTEXT, slot, collection_id, epoch, pin.address, pin.sequence.to_bytes(8))


def writer_statement(slot: bytes, collection_id: bytes, epoch: bytes, key: bytes) -> bytes:
    return _statement(WRITER_CONTEXT, slot, collection_id, epoch, key)


def _statement(context: bytes, *fields: bytes) -> bytes:
    """Each field is hashed, so that no bytes can be moved from one to the next."""
    return context + b"".join(sha256(field).digest() for field in fields)


def open_manifest(signed: SignedManifest, owner: bytes) -> Manifest:
    """Raise InvalidSignature unless `owner`, or a writer of theirs, signed this manifest for their slot.

    It proves that the writer is on the roster of the manifest's epoch. Whether that roster is still in force
    is for the caller to decide, from the versions before.
    """
    message = MANIFEST_CONTEXT + signed.manifest
    try:
        manifest = Manifest.FromString(signed.manifest)
    except DecodeError:
        check_signature(owner, signed.signature, message)
        raise
    scope, pin, signer = (manifest.slot, manifest.collection_id, manifest.epoch), manifest.roster, owner
    if manifest.slot[:OWNER_BYTES] != owner:
        raise InvalidSignature
    if manifest.HasField("roster"):
        _check_once(owner, pin.signature, roster_statement(*scope, pin))
    if manifest.HasField("writer"):
        if manifest.dropped or not 0 < pin.sequence < manifest.sequence:  # only the owner brings a roster in
            raise InvalidSignature
        signer = manifest.writer.key
        _check_once(owner, manifest.writer.certificate, writer_statement(*scope, signer))
    check_signature(signer, signed.signature, message)
    return manifest


def in_pieces(data: bytes) -> list[bytes]:
    """Cut a long list into messages."""
    return [data[start : start + PART_BYTES] for start in range(0, len(data), PART_BYTES)]


def in_parts(pages: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Group pages into messages."""
    part: list[bytes] = []
    size = 0
    for page in pages:
        if size >= PART_BYTES:
            yield part
            part, size = [], 0
        part.append(page)
        size += len(page)
    if part:
        yield part
