"""A deployment's certificate and tokens: making them, and what a service loads to check callers."""

import hmac
import ipaddress
import os
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from veilsearch.services.errors import Unauthenticated
from veilsearch.services.settings import CannotServe

CERTIFICATE, PRIVATE_KEY, TOKENS = "tls.crt", "tls.key", "tokens"
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
PEM = serialization.Encoding.PEM


class Token(NamedTuple):
    """A line of the `tokens` file. A token is 256 random bits, so a plain hash cannot be reversed."""

    may_write: bool
    sha256: bytes


@dataclass(frozen=True)
class Credentials:
    files: tuple[Path, Path]  # of the certificate and its key
    certificate: bytes
    expiry: datetime
    private_key: bytes = field(repr=False)
    tokens: list[Token] = field(repr=False)

    @classmethod
    def load(cls, folder: Path) -> Self:
        files = folder / CERTIFICATE, folder / PRIVATE_KEY
        try:
            certificate, key = map(Path.read_bytes, files)
            tokens = (folder / TOKENS).read_text("utf-8-sig", "replace")
        except OSError as error:
            # What names no folder may be a secret that was given in its place.
            what = error.filename if os.path.isdir(folder) else "the folder of credentials"  # noqa: PTH112
            raise CannotServe(
                f"cannot read {what}: {error.strerror};"
                " give the `server` folder that `veilsearch credentials` makes"
            ) from None
        expiry = _checked_expiry(folder, certificate, key)
        return cls(files, certificate, expiry, key, _parse_tokens(folder / TOKENS, tokens))

    def authenticate(self, authorization: str | None) -> Token:
        """Refuse anything but a listed token. One that is listed in both roles may write."""
        if not authorization:
            raise Unauthenticated("no token was given, and one is needed; set VEILSEARCH_TOKEN or token=")
        given = _hash(authorization.removeprefix("Bearer "))
        listed = [token for token in self.tokens if hmac.compare_digest(given, token.sha256)]
        if not listed:
            raise Unauthenticated("the token is wrong or revoked; ask the operator for a new one")
        return max(listed)


def create(folder: Path, names: Iterable[str], days: int) -> None:
    """Write `server` and `client` folders. Raise FileExistsError, having written nothing, if a file exists.

    Raise ValueError for a name that a certificate cannot hold.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = _self_signed(key, dict.fromkeys([*names, *LOOPBACK_NAMES]), days).public_bytes(PEM)
    tokens = {role: f"vs{role[0]}_{secrets.token_urlsafe(32)}" for role in ("read", "write")}
    listing = "".join(f"{role} {_hash(token).hex()}\n" for role, token in tokens.items())
    files = {
        folder / "server" / CERTIFICATE: certificate,
        folder / "server" / PRIVATE_KEY: key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
        folder / "server" / TOKENS: listing.encode(),
        folder / "client" / "ca.crt": certificate,
        **{folder / "client" / f"{role}.token": f"{token}\n".encode() for role, token in tokens.items()},
    }
    for path in filter(os.path.lexists, files):
        raise FileExistsError(path)
    for path, content in files.items():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)


def _hash(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


def _self_signed(key: ec.EllipticCurvePrivateKey, names: Iterable[str], days: int) -> x509.Certificate:
    subject, now = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "veilsearch")]), datetime.now(UTC)
    return (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # for clocks that run behind
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectAlternativeName(map(_general_name, names)), critical=False)
        # Not an authority, so that a client which trusts it trusts these names and no others.
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        if not re.fullmatch(r"(\*\.)?[\w.-]{1,253}", name, re.ASCII):
            raise ValueError(f"{name!r} is not a host name or an IP address; leave out any port") from None
        return x509.DNSName(name)


def _checked_expiry(folder: Path, certificate: bytes, key: bytes) -> datetime:
    """gRPC would report any of these faults as a port that it cannot bind, or not until a client calls."""
    try:
        leaf = x509.load_pem_x509_certificates(certificate)[0]
        public_key = serialization.load_pem_private_key(key, None).public_key()
    except (ValueError, TypeError):
        raise CannotServe(
            f"{CERTIFICATE} and {PRIVATE_KEY} in {folder} must be a certificate and an unlocked key, in PEM"
        ) from None
    if leaf.public_key() != public_key:
        raise CannotServe(f"{folder / PRIVATE_KEY} is not the key of {CERTIFICATE}")
    if (expiry := leaf.not_valid_after_utc) < datetime.now(UTC):
        raise CannotServe(f"{folder / CERTIFICATE} expired on {expiry:%Y-%m-%d}; replace it")
    return expiry


def _parse_tokens(path: Path, text: str) -> list[Token]:
    found = []
    for number, line in enumerate(text.splitlines(), 1):
        entry = line.partition("#")[0].strip()
        if match := re.fullmatch(r"(read|write)\s+([0-9a-fA-F]{64})", entry):
            found.append(Token(match[1] == "write", bytes.fromhex(match[2])))
        elif entry:  # which is not shown, since it may be a token
            raise CannotServe(f"line {number} of {path} must be `read` or `write`, then a token's SHA-256")
    if not found:
        raise CannotServe(f"{path} lists no token, so nobody could call the services")
    return found
