"""Signing a manifest, and deciding whether to believe one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import msgspec
from cryptography.exceptions import InvalidSignature

from veilsearch.client.crypto import sealing
from veilsearch.client.crypto.keys import Key, Secrets
from veilsearch.client.crypto.sealing import Kind, PageCipher
from veilsearch.client.errors import Damaged, IntegrityError, InvalidInput
from veilsearch.client.store import rosters
from veilsearch.client.store.rosters import Grant, Roster
from veilsearch.client.store.state import State
from veilsearch.v1 import chain
from veilsearch.v1.chain import Version
from veilsearch.v1.manifest_pb2 import Manifest, SignedManifest, Writer

_decode_state = msgspec.msgpack.Decoder(State).decode


@dataclass(frozen=True)
class Epoch:
    """A collection's identity and keys, which last until it is rotated or dropped, and who has them."""

    collection_id: bytes
    id: bytes
    secrets: Secrets
    cipher: PageCipher
    roster: Roster | None
    writer: Writer | None  # what a member's commits carry

    @classmethod
    def of(cls, key: Key, collection_id: bytes, epoch_id: bytes, roster: Roster | None = None) -> Self:
        entry = roster.entries.get(key.member) if roster else None
        secrets = key.secrets(collection_id + epoch_id, entry.wrapped if entry else b"")
        writer = Writer(key=entry.key, certificate=entry.certificate) if entry else None
        cipher = PageCipher(secrets.search, secrets.context)
        return cls(collection_id, epoch_id, secrets, cipher, roster, writer)

    def grants(self, owner: Key) -> list[Grant]:
        return self.roster.grants(owner) if self.roster else []

    def granted(
        self, owner: Key, slot: bytes, grants: Sequence[Grant], parent: "Epoch", sequence: int
    ) -> Self:
        """With a roster of these members, for the commit with this sequence, after one in `parent`."""
        scope, old = (slot, self.collection_id, self.id), parent.roster
        kept = old.entries if old and parent.id == self.id else {}
        entries = [
            kept.get(each.key) or rosters.entry_for(owner, scope, self.secrets, each) for each in grants
        ]
        return replace(self, roster=rosters.issue(owner, scope, grants, entries, old, sequence))

    def seal_state(self, manifest: Manifest, state: State) -> None:
        manifest.collection_id, manifest.epoch = self.collection_id, self.id
        manifest.MergeFrom(Manifest(roster=self.roster.pin if self.roster else None, writer=self.writer))
        manifest.recent.extend(state.log.tail)
        salt = os.urandom(sealing.SALT_BYTES)
        manifest.sealed_state = self.cipher.seal(Kind.STATE, msgspec.msgpack.encode(state), salt)

    def open_state(self, manifest: Manifest) -> State:
        """No service can check a state, so a writer's bad one counts as damage, which the owner can drop."""
        try:
            return _decode_state(self.cipher.open(Kind.STATE, manifest.sealed_state))
        except (msgspec.DecodeError, IntegrityError, InvalidInput) as error:
            if manifest.HasField("writer"):
                raise Damaged(
                    "a writer has stored what this version cannot read; upgrade, or restore a backup"
                ) from None
            if isinstance(error, msgspec.DecodeError):
                raise InvalidInput("the collection uses features that this version lacks; upgrade") from None
            raise


def sign(key: Key, manifest: Manifest, parent: Version) -> SignedManifest:
    manifest.format = chain.MANIFEST_FORMATS[-1]
    manifest.sequence, manifest.parent = parent.sequence + 1, parent.digest
    body = manifest.SerializeToString()
    return SignedManifest(manifest=body, signature=key.sign(chain.MANIFEST_CONTEXT + body))


def verify(signed: SignedManifest, owner: bytes) -> tuple[Manifest, Version]:
    try:
        manifest = chain.open_manifest(signed, owner)
    except InvalidSignature:
        raise Damaged("the server sent a manifest that the owner or a writer did not sign") from None
    if manifest.format not in chain.MANIFEST_FORMATS:
        raise InvalidInput(f"the collection has format {manifest.format}, which this version lacks; upgrade")
    return manifest, chain.version_of(signed, manifest)
