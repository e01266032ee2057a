"""A folder as a location: the services' own code, called in this process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from veilsearch.client.errors import InvalidInput
from veilsearch.client.support.extras import needs_extra
from veilsearch.client.transport.base import Interrupted, refusal
from veilsearch.services import blobs, index
from veilsearch.services.errors import Refusal
from veilsearch.services.settings import Settings
from veilsearch.services.storage.base import Unreachable
from veilsearch.services.storage.vault import Vault
from veilsearch.v1.blobs_pb2 import GetRequest, PutRequest
from veilsearch.v1.index_pb2 import DropRequest, ListReply, ListRequest, ReadReply, ReadRequest, WriteRequest
from veilsearch.v1.manifest_pb2 import Head
from veilsearch.v1.solver_pb2 import SolveReply, SolveRequest


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise Interrupted(str(error)) from error
    except Refusal as error:
        raise refusal(error.status, str(error)) from error


class FolderTransport:
    def __init__(self, folder: Path) -> None:
        folder = folder.expanduser().resolve()
        if folder.is_file():
            raise InvalidInput(f"{folder} is a file; a location is a folder, or grpc://HOST:PORT")
        self.replicas = [str(folder)]
        self._storage = Vault(folder)

    def read(self, requests: Sequence[ReadRequest]) -> list[ReadReply]:
        with _refusals():
            return [reply for request in requests for reply in index.read(self._storage, request)]

    def write(self, requests: Iterable[WriteRequest]) -> Head | None:
        with _refusals():
            return list(map(index.Write(self._storage).take, requests))[-1]

    def list_heads(self, answer: Callable[[bytes], ListRequest]) -> list[ListReply]:
        with _refusals():
            call = index.OwnerCall(self._storage)
            return call.listing(answer(call.challenge))

    def drop(self, answer: Callable[[bytes], DropRequest]) -> Head:
        with _refusals():
            call = index.OwnerCall(self._storage)
            return call.drop(answer(call.challenge))

    def put_blobs(self, requests: Iterable[PutRequest]) -> None:
        with _refusals(), closing(blobs.Upload(self._storage)) as upload:
            for request in requests:
                upload.take(request)
            upload.flush()

    def get_blobs(self, request: GetRequest) -> bytes:
        with _refusals():
            return b"".join(reply.data for reply in blobs.get(self._storage, request))

    def solve(self, requests: Sequence[SolveRequest]) -> list[SolveReply]:
        with needs_extra("emd", "the solver"):
            from veilsearch.services.solving import solve
        with _refusals():
            return [solve(request, Settings.solve_limit_s) for request in requests]

    def close(self) -> None:
        self._storage.close()
