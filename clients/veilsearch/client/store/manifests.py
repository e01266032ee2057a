"""Signing a manifest, and deciding whether to believe one."""

import os
from dataclasses import dataclass
from typing import Self

import msgspec
from cryptography.exceptions import InvalidSignature

from veilsearch.client.crypto import sealing
from veilsearch.client.crypto.keys import Key, Secrets
from veilsearch.client.crypto.sealing import Kind, PageCipher
from veilsearch.client.errors import Damaged, InvalidInput
from veilsearch.client.store.state import State
from veilsearch.v1 import chain
from veilsearch.v1.chain import Version
from veilsearch.v1.manifest_pb2 import Manifest, SignedManifest

_decode_state = msgspec.msgpack.Decoder(State).decode


@dataclass(frozen=True)
class Epoch:
    """A collection's identity and keys, which last until it is rotated or dropped."""

    collection_id: bytes
    id: bytes
    secrets: Secrets
    cipher: PageCipher

    @classmethod
    def of(cls, key: Key, collection_id: bytes, epoch_id: bytes) -> Self:
        secrets = key.secrets(collection_id + epoch_id)
        return cls(collection_id, epoch_id, secrets, PageCipher(secrets.search, secrets.context))

    def seal_state(self, manifest: Manifest, state: State) -> None:
        manifest.collection_id, manifest.epoch = self.collection_id, self.id
        manifest.recent.extend(state.log.tail)
        salt = os.urandom(sealing.SALT_BYTES)
        manifest.sealed_state = self.cipher.seal(Kind.STATE, msgspec.msgpack.encode(state), salt)

    def open_state(self, manifest: Manifest) -> State:
        try:
            return _decode_state(self.cipher.open(Kind.STATE, manifest.sealed_state))
        except msgspec.ValidationError:
            raise InvalidInput("the collection uses features that this version lacks; upgrade") from None


def sign(key: Key, manifest: Manifest, parent: Version) -> SignedManifest:
    manifest.format = chain.MANIFEST_FORMATS[-1]
    manifest.sequence, manifest.parent = parent.sequence + 1, parent.digest
    body = manifest.SerializeToString()
    return SignedManifest(manifest=body, signature=key.sign(chain.MANIFEST_CONTEXT + body))


def verify(signed: SignedManifest, owner: bytes) -> tuple[Manifest, Version]:
    try:
        manifest = chain.open_manifest(signed, owner)
    except InvalidSignature:
        raise Damaged("the server sent a manifest that the owner did not sign") from None
    if manifest.format not in chain.MANIFEST_FORMATS:
        raise InvalidInput(f"the collection has format {manifest.format}, which this version lacks; upgrade")
    return manifest, chain.version_of(signed, manifest)
