"""What carries messages to the services, and what their refusals mean to a user."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from veilsearch.client.errors import Damaged, InvalidInput, PermissionDenied, Unavailable, VeilsearchError
from veilsearch.v1.blobs_pb2 import GetRequest, PutRequest
from veilsearch.v1.index_pb2 import DropRequest, ListReply, ListRequest, ReadReply, ReadRequest, WriteRequest
from veilsearch.v1.manifest_pb2 import Head
from veilsearch.v1.solver_pb2 import SolveReply, SolveRequest
from veilsearch.v1.text import printable

STATUSES: dict[str, type[VeilsearchError]] = {
    "DATA_LOSS": Damaged,
    "INVALID_ARGUMENT": InvalidInput,
    "PERMISSION_DENIED": PermissionDenied,
    "UNAUTHENTICATED": PermissionDenied,
}


def refusal(status: str, details: str) -> VeilsearchError:
    return STATUSES.get(status, Unavailable)(f"the service says: {printable(details[:300])}")


class Unanswered(Unavailable):
    """No reply came, so the service may or may not have acted."""


class Interrupted(Unanswered):
    """The connection broke or the service is busy, and the call is worth repeating."""


class Transport(Protocol):
    """Each call is one round trip, and may come from any thread.

    `list_heads` and `drop` take a second one, for the `answer` to the service's challenge.
    """

    replicas: list[str]  # sorted and in a normal form, under which the client remembers what it saw there

    def read(self, requests: Sequence[ReadRequest]) -> list[ReadReply]: ...

    def write(self, requests: Iterable[WriteRequest]) -> Head | None: ...

    def list_heads(self, answer: Callable[[bytes], ListRequest]) -> list[ListReply]: ...

    def drop(self, answer: Callable[[bytes], DropRequest]) -> Head: ...

    def put_blobs(self, requests: Iterable[PutRequest]) -> None: ...

    def get_blobs(self, request: GetRequest) -> bytes: ...

    def solve(self, requests: Sequence[SolveRequest]) -> list[SolveReply]: ...

    def close(self) -> None: ...
