"""Owner keys and reader keys, the secrets that they give for a collection, and their files."""

import json
import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from veilsearch.client.crypto import sealing
from veilsearch.client.errors import AlreadyExists, InvalidInput, NotFound, PermissionDenied
from veilsearch.client.support import disk
from veilsearch.v1.limits import OWNER_BYTES

FILE_FORMAT = 1
MAX_FILE_BYTES = 16 << 10
KEY_TEXT = re.compile(r"""veilsearch_key\W{0,3}:|["'{,]\s*(master|signing|search|locked)\W{0,3}:""")
ENCODED_SECRET = re.compile(r"(?=\S*[a-z])(?=\S*[A-Z])(?=\S*\d)[\w+/=-]{43,}|[0-9a-fA-F]{64,}")

Secret = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


@dataclass(frozen=True)
class Secrets:
    """What opens one collection in one epoch."""

    context: bytes  # the collection's id, then the epoch
    search: bytes = field(repr=False)
    payload: bytes | None = field(repr=False)


class _Owner(msgspec.Struct, tag_field="kind", tag="owner"):
    master: Secret
    signing: Secret


class _Reader(msgspec.Struct, tag_field="kind", tag="reader"):
    name: str
    slot: bytes
    context: bytes
    search: Secret
    payload: Secret | None


class _File(msgspec.Struct, omit_defaults=True):
    veilsearch_key: int
    secrets: Any = None
    locked: bytes | None = None


class Key:
    """An owner key, which reads and writes all its collections, or a reader key for one of them."""

    def __init__(self, material: _Owner | _Reader) -> None:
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
            return cls(msgspec.convert(secrets, _Owner | _Reader))
        raise InvalidInput(f"{source} is not a veilsearch key, or is damaged")

    @property
    def reader_of(self) -> str | None:
        """The collection that a reader key opens. None for an owner key."""
        return self._material.name if isinstance(self._material, _Reader) else None

    @property
    def owner(self) -> bytes:
        """The owner's public key."""
        if isinstance(self._material, _Reader):
            return self._material.slot[:OWNER_BYTES]
        return self._signer().public_key().public_bytes_raw()

    def __repr__(self) -> str:
        return f"<{'reader' if self.reader_of else 'owner'} Key>"

    def require_owner(self) -> None:
        """Raise PermissionDenied if this is a reader key."""
        if self.reader_of:
            raise PermissionDenied(
                "this is a reader key, which can only search and read; use the owner's key"
            )

    def sign(self, message: bytes) -> bytes:
        """The owner's Ed25519 signature of a message. A reader key raises PermissionDenied."""
        return self._signer().sign(message)

    def slot(self, name: str) -> bytes:
        """The address under which the server keeps the named collection, which does not show the name."""
        if isinstance(self._material, _Owner):
            return self.owner + sealing.keyed_tag(
                sealing.derive(self._material.master, "names"), name.encode()
            )
        if name != self._material.name:
            raise PermissionDenied(f"this reader key opens only the collection {self._material.name!r}")
        return self._material.slot

    def secrets(self, context: bytes) -> Secrets:
        """The keys of the collection and epoch in `context`. A revoked key raises PermissionDenied."""
        material = self._material
        if isinstance(material, _Owner):
            root = sealing.derive(material.master, "collection", context)
            return Secrets(context, sealing.derive(root, "search"), sealing.derive(root, "payloads"))
        if context != material.context:
            raise PermissionDenied(
                "this reader key is revoked: the collection was rotated or re-created; ask for a new key"
            )
        return Secrets(context, material.search, material.payload)

    def reader(self, name: str, context: bytes, *, payloads: bool) -> "Key":
        """A reader key for one collection in one epoch. Programs call `Collection.reader_key` instead."""
        secrets = self.secrets(context)
        return Key(
            _Reader(name, self.slot(name), context, secrets.search, secrets.payload if payloads else None)
        )

    def _signer(self) -> Ed25519PrivateKey:
        self.require_owner()
        assert isinstance(self._material, _Owner)
        return Ed25519PrivateKey.from_private_bytes(self._material.signing)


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
