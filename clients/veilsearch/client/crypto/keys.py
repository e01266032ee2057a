"""The keys of owners, members and readers, the secrets that they give for a collection, and their files."""

import json
import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from veilsearch.client.crypto import sealing
from veilsearch.client.errors import AlreadyExists, InvalidInput, NotFound, PermissionDenied
from veilsearch.v1 import disk
from veilsearch.v1.limits import OWNER_BYTES

FILE_FORMAT = 1
NO_SECRET = bytes(32)  # in place of the payload secret, so that a length does not show who has it
MAX_FILE_BYTES = 16 << 10
KEY_TEXT = re.compile(r"""veilsearch_key\W{0,3}:|["'{,]\s*(master|signing|exchange|search|locked)\W{0,3}:""")
ENCODED_SECRET = re.compile(r"(?=\S*[a-z])(?=\S*[A-Z])(?=\S*\d)[\w+/=-]{43,}|[0-9a-fA-F]{64,}")

Secret = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


@dataclass(frozen=True)
class Secrets:
    """What opens one collection in one epoch."""

    context: bytes  # the collection's id, then the epoch
    search: bytes = field(repr=False)
    payload: bytes | None = field(repr=False)

    def wrapped(self, exchange: bytes, *, payloads: bool) -> bytes:
        """For the member with this public key."""
        assert self.payload
        return sealing.wrap(self.search + (self.payload if payloads else NO_SECRET), exchange, self.context)


class _Owner(msgspec.Struct, tag_field="kind", tag="owner"):
    master: Secret
    signing: Secret


class _Reader(msgspec.Struct, tag_field="kind", tag="reader"):
    name: str
    slot: bytes
    context: bytes
    search: Secret
    payload: Secret | None


class _Member(msgspec.Struct, tag_field="kind", tag="member"):
    name: str  # the collection's
    slot: bytes
    signing: Secret
    exchange: Secret
    write: bool  # for early and clear refusals; the roster decides


_Material = _Owner | _Member | _Reader


class _File(msgspec.Struct, omit_defaults=True):
    veilsearch_key: int
    secrets: Any = None
    locked: bytes | None = None


class Key:
    """An owner key, for all its collections, or a member's key or a reader key for one of them."""

    def __init__(self, material: _Material) -> None:
        self._material = material

    @classmethod
    def generate(cls) -> Self:
        """A new owner key. Whoever loses it loses the data."""
        return cls(_Owner(master=os.urandom(32), signing=os.urandom(32)))

    @classmethod
    def load(cls, path: str | os.PathLike[str], passphrase: str | None = None) -> Self:
        """Read a key file that `save` or `veilsearch keygen` wrote. A locked one needs its passphrase."""
        if is_key_text(path):
            raise InvalidInput("that is a key's text and not the path of its file; use Key.loads")
        try:
            with Path(path).open("rb") as source:
                text = source.read(MAX_FILE_BYTES)
        except FileNotFoundError:
            raise NotFound(f"there is no key file {_shown(path)}; `veilsearch keygen` makes one") from None
        except OSError as error:
            raise InvalidInput(f"cannot read the key file {_shown(path)}: {error.strerror}") from None
        except (TypeError, ValueError):
            raise InvalidInput("Key.load takes the path of a key file") from None
        return cls._parse(text, passphrase, str(path))

    @classmethod
    def loads(cls, text: str | bytes, passphrase: str | None = None) -> Self:
        """Read a key from the text of its file, as `dumps` gives it or a secret store holds it."""
        if not isinstance(text, str | bytes):
            raise InvalidInput("Key.loads takes a key's text; for a path, use Key.load")
        return cls._parse(text.lstrip("\ufeff") if isinstance(text, str) else text, passphrase, "the text")

    def dumps(self, passphrase: str | None = None) -> str:
        """The key as one line of text, locked if a passphrase is given. Keep it as secret as a key file."""
        if passphrase is None:
            file = _File(FILE_FORMAT, secrets=self._material)
        elif not _normal(passphrase):
            raise InvalidInput("the passphrase is empty; give one, or leave it out for a plain key file")
        else:
            secrets = msgspec.json.encode(self._material)
            file = _File(FILE_FORMAT, locked=sealing.lock(secrets, _normal(passphrase)))
        return msgspec.json.encode(file).decode()

    def save(self, path: str | os.PathLike[str], passphrase: str | None = None) -> None:
        """Write a file that only its owner can read, durably. An existing file is never overwritten."""
        text = self.dumps(passphrase)
        try:
            disk.create(Path(path), f"{text}\n".encode())
        except FileExistsError:
            raise AlreadyExists(
                f"{path} exists, and a key file is never overwritten; pick a new name"
            ) from None
        except OSError as error:
            raise InvalidInput(f"cannot write the key file {_shown(path)}: {error.strerror}") from None
        except (TypeError, ValueError):
            raise InvalidInput("Key.save takes the path of a new file") from None

    @classmethod
    def _parse(cls, text: str | bytes, passphrase: str | None, source: str) -> Self:
        # Raised outside the handler: the parsers' errors hold the text, and a traceback would keep them.
        with suppress(msgspec.ValidationError, ValueError, RecursionError):
            file = msgspec.convert(json.loads(text), _File)
            if file.veilsearch_key != FILE_FORMAT:
                raise InvalidInput(f"{source} has key format {file.veilsearch_key}; upgrade veilsearch")
            secrets = file.secrets
            if file.locked is not None:
                if passphrase is None:
                    raise PassphraseNeeded(f"{source} is protected by a passphrase; give it to open the key")
                secrets = json.loads(sealing.unlock(file.locked, _normal(passphrase)))
            return cls(msgspec.convert(secrets, _Material))
        raise InvalidInput(f"{source} is not a veilsearch key, or is damaged")

    @property
    def reader_of(self) -> str | None:
        """The collection that a member's key or a reader key opens. None for an owner key."""
        return None if isinstance(self._material, _Owner) else self._material.name

    @property
    def writes(self) -> bool:
        """Whether this is the owner's key or a writer's."""
        material = self._material
        return material.write if isinstance(material, _Member) else isinstance(material, _Owner)

    @cached_property
    def member(self) -> bytes | None:
        """The public key by which a roster knows a member. None for any other key."""
        return _public(self._material.signing) if isinstance(self._material, _Member) else None

    @property
    def exchange(self) -> bytes:
        """The public key that a member's secrets are wrapped to."""
        assert isinstance(self._material, _Member)
        return X25519PrivateKey.from_private_bytes(self._material.exchange).public_key().public_bytes_raw()

    @property
    def owner(self) -> bytes:
        """The owner's public key."""
        material = self._material
        return _public(material.signing) if isinstance(material, _Owner) else material.slot[:OWNER_BYTES]

    def __repr__(self) -> str:
        return f"<{self._material.__struct_config__.tag} Key>"

    def require_writer(self) -> None:
        """Raise PermissionDenied if this key only reads."""
        if not self.writes:
            raise PermissionDenied(
                "this is a reader key, which can only search and read; use the owner's key or a writer's"
            )

    def require_owner(self, action: str = "do that") -> None:
        """Raise PermissionDenied unless this is an owner key."""
        if self.reader_of:
            kind = "a writer's key" if self.writes else "a reader key"
            raise PermissionDenied(f"this is {kind}, and only the owner's key can {action}")

    def sign(self, message: bytes) -> bytes:
        """This key's Ed25519 signature of a message. One that only reads raises PermissionDenied."""
        self.require_writer()
        assert not isinstance(self._material, _Reader)
        return Ed25519PrivateKey.from_private_bytes(self._material.signing).sign(message)

    def slot(self, name: str) -> bytes:
        """The address under which the server keeps the named collection, which does not show the name."""
        if isinstance(self._material, _Owner):
            return self.owner + sealing.keyed_tag(
                sealing.derive(self._material.master, "names"), name.encode()
            )
        if name != self._material.name:
            raise PermissionDenied(f"this key opens only the collection {self._material.name!r}")
        return self._material.slot

    def secrets(self, context: bytes, wrapped: bytes = b"") -> Secrets:
        """The keys of the collection and epoch in `context`. A revoked key raises PermissionDenied.

        A member's are `wrapped` in the roster.
        """
        material = self._material
        if isinstance(material, _Owner):
            root = sealing.derive(material.master, "collection", context)
            return Secrets(context, sealing.derive(root, "search"), sealing.derive(root, "payloads"))
        if isinstance(material, _Member):
            if not wrapped:
                raise PermissionDenied(
                    "this member's key is revoked, or its collection was re-created; ask for a new key"
                )
            both = sealing.unwrap(wrapped, material.exchange, context)
            return Secrets(context, both[:32], None if both[32:] == NO_SECRET else both[32:])
        if context != material.context:
            raise PermissionDenied(
                "this reader key is revoked: the collection was rotated or re-created; ask for a new key"
            )
        return Secrets(context, material.search, material.payload)

    def reader(self, name: str, secrets: Secrets, *, payloads: bool) -> "Key":
        """A reader key for one collection in one epoch. Programs call `Collection.reader_key` instead."""
        payload = secrets.payload if payloads else None
        return Key(_Reader(name, self.slot(name), secrets.context, secrets.search, payload))

    def new_member(self, name: str, *, write: bool) -> "Key":
        """A key that opens nothing until it is on the roster. Programs call `Collection.grant` instead."""
        return Key(_Member(name, self.slot(name), os.urandom(32), os.urandom(32), write))


def _public(signing: bytes) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(signing).public_key().public_bytes_raw()


def is_key_text(value: object) -> bool:
    """Whether a value is a key's own text, or some of it, and so must not be quoted in a message."""
    text = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else ""
    return bool(KEY_TEXT.search(text))


def _shown(path: object) -> str:
    """A path that names no file may be a key that was encoded once more, or a token."""
    return ENCODED_SECRET.sub("…", str(path))


def _normal(passphrase: object) -> str:
    """The same text, however a keyboard composed its accents."""
    if not isinstance(passphrase, str) or any(unicodedata.category(char) == "Cs" for char in passphrase):
        raise InvalidInput("a passphrase must be a string of valid Unicode")
    return unicodedata.normalize("NFC", passphrase)


class PassphraseNeeded(PermissionDenied):
    """The key file is locked and no passphrase was given."""
