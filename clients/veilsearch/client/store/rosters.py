"""The roster: who besides the owner has a collection's keys in one epoch, and which of them may write.

It is a page of its own, which the manifest pins, so that no commit grows with the team. The page is not
sealed, since services admit writers by it and members find their keys in it. The names within it are.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from veilsearch.client.crypto import sealing
from veilsearch.client.crypto.keys import Key, Secrets
from veilsearch.client.crypto.sealing import Kind, PageCipher
from veilsearch.v1 import chain, manifest_pb2
from veilsearch.v1.manifest_pb2 import RosterPin

Entry = manifest_pb2.Roster.Entry
Scope = tuple[bytes, bytes, bytes]  # a slot, a collection's id and an epoch


class Grant(msgspec.Struct, frozen=True, array_like=True):
    """What the owner keeps about a member, in order to give them each new epoch's secrets."""

    name: str
    write: bool
    payloads: bool
    key: bytes
    exchange: bytes


@dataclass(frozen=True)
class Roster:
    pin: RosterPin
    page: bytes

    @cached_property
    def _parsed(self) -> manifest_pb2.Roster:
        return manifest_pb2.Roster.FromString(self.page)

    @cached_property
    def earlier(self) -> frozenset[bytes]:
        """The addresses of the rosters that this one descends from."""
        return frozenset(chain.split_addresses(self._parsed.earlier))

    @cached_property
    def entries(self) -> dict[bytes | None, Entry]:
        """By the member's public key."""
        return {entry.key: entry for entry in self._parsed.entries}

    def grants(self, owner: Key) -> list[Grant]:
        opened = _names_cipher(owner).open(Kind.STATE, self._parsed.sealed_members)
        return msgspec.msgpack.decode(opened, type=list[Grant])


def entry_for(owner: Key, scope: Scope, secrets: Secrets, grant: Grant) -> Entry:
    return Entry(
        key=grant.key,
        certificate=owner.sign(chain.writer_statement(*scope, grant.key)) if grant.write else b"",
        wrapped=secrets.wrapped(grant.exchange, payloads=grant.payloads),
    )


def issue(
    owner: Key,
    scope: Scope,
    grants: Sequence[Grant],
    entries: Sequence[Entry],
    parent: Roster | None,
    sequence: int,
) -> Roster:
    """The roster that follows `parent`, signed for the commit with this sequence."""
    salt = os.urandom(sealing.SALT_BYTES)
    page = manifest_pb2.Roster(
        entries=entries,
        sealed_members=_names_cipher(owner).seal(Kind.STATE, msgspec.msgpack.encode(grants), salt),
        earlier=b"".join([*sorted(parent.earlier), parent.pin.address]) if parent else b"",
    ).SerializeToString()
    pin = RosterPin(address=chain.address_of(page), sequence=sequence)
    pin.signature = owner.sign(chain.roster_statement(*scope, pin))
    return Roster(pin, page)


def _names_cipher(owner: Key) -> PageCipher:
    return PageCipher(owner.secrets(b"roster").search, b"")
