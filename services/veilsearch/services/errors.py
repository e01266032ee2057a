"""How a service refuses a request. `status` is the name of the gRPC code that carries the refusal."""

from typing import ClassVar

# Trailing metadata, which tells a refusal from a status that gRPC made up for a broken connection.
REFUSED = ("veilsearch-refused", "1")


class Refusal(Exception):
    status: ClassVar[str]


class BadRequest(Refusal):
    status = "INVALID_ARGUMENT"


class Unauthenticated(Refusal):
    status = "UNAUTHENTICATED"


class Busy(Refusal):
    """The caller's other calls hold its share, so the same request may succeed later."""

    status = "RESOURCE_EXHAUSTED"


class Forbidden(Refusal):
    status = "PERMISSION_DENIED"


class CannotStore(Refusal):
    """The request is sound but the storage cannot serve it: a full disk, an expired lease, a newer format."""

    status = "FAILED_PRECONDITION"


class Damaged(CannotStore):
    """What is stored for one collection cannot be read. The others are not affected."""

    status = "DATA_LOSS"


class CannotSolve(Refusal):
    """The solver's libraries are missing, or its worker died."""

    status = "FAILED_PRECONDITION"


class TooSlow(Refusal):
    status = "DEADLINE_EXCEEDED"


def require_length(value: bytes, length: int, what: str) -> bytes:
    if len(value) != length:
        raise BadRequest(f"a {what} has {length} bytes, not {len(value)}")
    return value
