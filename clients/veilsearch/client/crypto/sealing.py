"""All the encryption that veilsearch does: HKDF-SHA256, AES-256-GCM, HPKE and scrypt, from `cryptography`.

docs/format.md gives the layouts. Nothing here keeps nonce state: each write seals under a subkey from a
fresh salt, so forks and restored backups cannot repeat a nonce.
"""

import hmac
import os
from enum import Enum
from functools import lru_cache, partial

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from veilsearch.client.errors import IntegrityError, InvalidInput, PermissionDenied

VERSION = b"\x01"
SALT_BYTES, NONCE_BYTES, TAG_BYTES, LENGTH_BYTES = 16, 12, 16, 4
NONCE_AT = len(VERSION) + SALT_BYTES
BODY_AT = NONCE_AT + NONCE_BYTES
PAGE_OVERHEAD = BODY_AT + LENGTH_BYTES + TAG_BYTES
SMALLEST_PAGE = 256

_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_WRAPPING = b"veilsearch member\0"


class Kind(bytes, Enum):
    """What a ciphertext holds. It is bound as associated data, so one kind never opens as another."""

    STATE = b"S"
    INDEX = b"I"  # the only kind that clients cache
    RECORDS = b"R"
    IDS = b"M"
    PAYLOAD = b"P"

    __hash__ = bytes.__hash__  # Enum's is written in Python, and this one runs for every page


def derive(secret: bytes, purpose: str, salt: bytes = b"") -> bytes:
    return HKDF(SHA256(), 32, salt, b"veilsearch " + purpose.encode()).derive(secret)


def keyed_tag(secret: bytes, message: bytes) -> bytes:
    return hmac.digest(secret, message, "sha256")[:16]


def size_class(size: int) -> int:
    """The next of 256, 384, 512, 768, 1024...: all that a page's length says about its content."""
    step = 1 << (max(size, SMALLEST_PAGE) - 1).bit_length() - 2
    return -(-max(size, SMALLEST_PAGE) // step) * step


def padme(size: int) -> int:
    """Padmé (Nikitin et al., 2019): a length that gives away O(log log size) bits."""
    size = max(size, SMALLEST_PAGE)
    exponent = size.bit_length() - 1
    step = 1 << exponent - exponent.bit_length()
    return -(-size // step) * step


def _page_subkey(search_secret: bytes, version_and_salt: bytes) -> AESGCM:
    if not version_and_salt.startswith(VERSION):
        raise InvalidInput("a page has a format that this version does not know; upgrade veilsearch")
    return AESGCM(derive(search_secret, "pages", version_and_salt[len(VERSION) :]))


class PageCipher:
    """Seals and opens the pages of one collection in one epoch."""

    def __init__(self, search_secret: bytes, context: bytes) -> None:
        self._associated = {kind: VERSION + context + kind.value for kind in Kind}
        self._subkey = lru_cache(4096)(partial(_page_subkey, search_secret))

    def seal(self, kind: Kind, plaintext: bytes, salt: bytes, size: int | None = None) -> bytes:
        """`size` stands in for the size class when every page of a kind has the same length."""
        size = size or size_class(len(plaintext) + PAGE_OVERHEAD)
        padded = (
            len(plaintext).to_bytes(LENGTH_BYTES) + plaintext + bytes(size - PAGE_OVERHEAD - len(plaintext))
        )
        nonce = os.urandom(NONCE_BYTES)
        return (
            VERSION
            + salt
            + nonce
            + self._subkey(VERSION + salt).encrypt(nonce, padded, self._associated[kind])
        )

    def open(self, kind: Kind, page: bytes) -> bytes:
        subkey = self._subkey(page[:NONCE_AT])
        try:
            padded = subkey.decrypt(page[NONCE_AT:BODY_AT], page[BODY_AT:], self._associated[kind])
        except (InvalidTag, ValueError):
            raise IntegrityError("a page does not open with this key; check the key file") from None
        return padded[LENGTH_BYTES : LENGTH_BYTES + int.from_bytes(padded[:LENGTH_BYTES])]


class ChunkCipher:
    """Seals and opens the chunks of one blob. Its address is random and used once, so it is the salt."""

    def __init__(self, payload_secret: bytes, context: bytes, address: bytes) -> None:
        self._cipher = AESGCM(derive(payload_secret, "blob", address))
        self._associated = VERSION + context + Kind.PAYLOAD.value

    def seal(self, number: int, last: bool, chunk: bytes) -> bytes:
        return self._cipher.encrypt(self._nonce(number, last), chunk, self._associated)

    def open(self, number: int, last: bool, sealed: bytes) -> bytes:
        try:
            return self._cipher.decrypt(self._nonce(number, last), sealed, self._associated)
        except InvalidTag:
            raise IntegrityError("a payload does not open with this key; check the key file") from None

    @staticmethod
    def _nonce(number: int, last: bool) -> bytes:
        return number.to_bytes(NONCE_BYTES - 1) + bytes([last])


def wrap(secrets: bytes, public_key: bytes, context: bytes) -> bytes:
    """Seal to a member. Anyone can, so only the owner's signature of the roster says who did."""
    return _HPKE.encrypt(secrets, X25519PublicKey.from_public_bytes(public_key), info=_WRAPPING + context)


def unwrap(wrapped: bytes, private_key: bytes, context: bytes) -> bytes:
    try:
        return _HPKE.decrypt(
            wrapped, X25519PrivateKey.from_private_bytes(private_key), info=_WRAPPING + context
        )
    except InvalidTag:
        raise IntegrityError("the roster's entry does not open with this key; check the key file") from None


def _passphrase_cipher(passphrase: str, salt: bytes) -> AESGCM:
    return AESGCM(Scrypt(salt, 32, n=1 << 17, r=8, p=1).derive(passphrase.encode()))


def lock(secrets: bytes, passphrase: str) -> bytes:
    salt, nonce = os.urandom(SALT_BYTES), os.urandom(NONCE_BYTES)
    return VERSION + salt + nonce + _passphrase_cipher(passphrase, salt).encrypt(nonce, secrets, VERSION)


def unlock(locked: bytes, passphrase: str) -> bytes:
    cipher = _passphrase_cipher(passphrase, locked[len(VERSION) : NONCE_AT])
    try:
        return cipher.decrypt(locked[NONCE_AT:BODY_AT], locked[BODY_AT:], VERSION)
    except (InvalidTag, ValueError):
        raise PermissionDenied("the passphrase does not open this key file") from None
