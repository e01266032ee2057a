"""A remote location: the calls to the services, over gRPC."""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.message import Message

from veilsearch.client.errors import IntegrityError, InvalidInput
from veilsearch.client.transport.channel import ActiveCall, Channel, tls
from veilsearch.client.transport.location import Location
from veilsearch.v1.blobs_pb2 import GetRequest, PutRequest
from veilsearch.v1.blobs_pb2_grpc import BlobStoreStub
from veilsearch.v1.index_pb2 import DropRequest, ListReply, ListRequest, ReadReply, ReadRequest, WriteRequest
from veilsearch.v1.index_pb2_grpc import IndexServiceStub
from veilsearch.v1.limits import ADDRESS_BYTES
from veilsearch.v1.manifest_pb2 import Head
from veilsearch.v1.solver_pb2 import SolveReply, SolveRequest
from veilsearch.v1.solver_pb2_grpc import LPSolverServiceStub

T = TypeVar("T")

IDLE_STREAMS = 32
# To a proxy, all the rounds on a stream are one request's body, which nginx limits to 1 MiB by default.
STREAM_BYTES, PREFIX_BYTES = 512 << 10, 5
LONGEST_CALL_S = 3600  # for calls that a service could otherwise keep alive for ever without finishing


class _Stream:
    """A bidirectional call. Closing it also ends gRPC's thread that sends from the queue."""

    def __init__(self, channel: grpc.Channel, start: Callable[[Iterator[Any]], Any]) -> None:
        self.channel, self.sent_bytes = channel, 0
        self.outbox: SimpleQueue[Any] = SimpleQueue()
        self.replies = start(iter(self.outbox.get, None))

    def close(self) -> None:
        self.outbox.put(None)
        self.replies.cancel()


class RemoteTransport:
    def __init__(
        self,
        location: str,
        *,
        blobs_address: str | None,
        solver_address: str | None,
        token: str | None,
        ca_file: str | os.PathLike[str] | None,
        timeout_s: float,
    ) -> None:
        place = Location.parse(location, blobs=blobs_address, lp=solver_address)
        if token and not place.secure and not place.on_loopback:
            raise InvalidInput("a token would cross the network in the clear; use a grpcs:// location")
        credentials, self.replicas = tls(place, ca_file), place.addresses("index")
        self._metadata = (("authorization", f"Bearer {_checked(token)}"),) if token else ()
        reached: set[str] = set()
        self._index, self._blobs, self._solver = (
            Channel(place.addresses(service), credentials, timeout_s, reached)
            for service in ("index", "blobs", "lp")
        )
        self._idle: dict[str, deque[_Stream]] = {"Read": deque(), "Append": deque()}

    def read(self, requests: Sequence[ReadRequest]) -> list[ReadReply]:
        """A round has a stream to itself, so a long reply delays no other, and giving up closes only that."""
        with self._reused("Read", requests) as (stream, watch):
            return [reply for request in requests for reply in _replies(stream, request, watch)]

    def write(self, requests: Iterable[WriteRequest]) -> Head | None:
        requests = iter(requests)
        if (first := next(requests)).retries and first.HasField(
            "commit"
        ):  # the last request, so the only one
            with self._reused("Append", [first]) as (stream, watch):
                give_up = time.monotonic() + LONGEST_CALL_S
                while not (reply := next(stream.replies)).HasField("head"):
                    if time.monotonic() < give_up:
                        watch.progress()
                return cast(Head, reply.head)
        head = None
        with self._index.call() as watch, _feeding(chain([first], requests), watch) as feed:
            write = IndexServiceStub(watch.channel).Write
            for reply in write(feed, metadata=self._metadata, timeout=LONGEST_CALL_S):
                watch.progress()
                head = reply.head if reply.HasField("head") else None
        return head

    def list_heads(self, answer: Callable[[bytes], ListRequest]) -> list[ListReply]:
        return self._challenged("List", answer)

    def drop(self, answer: Callable[[bytes], DropRequest]) -> Head:
        return next((reply.head for reply in self._challenged("Drop", answer)), Head())

    def put_blobs(self, requests: Iterable[PutRequest]) -> None:
        with self._blobs.call() as watch, _feeding(requests, watch) as feed:
            BlobStoreStub(watch.channel).Put(feed, metadata=self._metadata)

    def get_blobs(self, request: GetRequest) -> bytes:
        data, asked = bytearray(), sum(span.length for span in request.ranges)
        with self._blobs.call() as watch:
            for reply in BlobStoreStub(watch.channel).Get(request, metadata=self._metadata):
                watch.progress()
                data += (piece := reply.data)
                if not piece or len(data) > asked:
                    raise IntegrityError("the server sent more of a payload than was asked for")
        return bytes(data)

    def solve(self, requests: Sequence[SolveRequest]) -> list[SolveReply]:
        replies = []
        with self._solver.call() as watch:
            stream = LPSolverServiceStub(watch.channel).Solve(iter(requests), metadata=self._metadata)
            try:
                for _ in requests:
                    replies.append(next(stream))
                    watch.progress()
            finally:
                stream.cancel()
        return replies

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()
        self._index.close()
        self._blobs.close()
        self._solver.close()

    def _challenged(self, method: str, answer: Callable[[bytes], Any]) -> list[Any]:
        """The replies to a call in which the service speaks first, without its heartbeats."""
        with self._index.call() as watch:
            call, replies = getattr(IndexServiceStub(watch.channel), method), []
            start = partial(call, timeout=LONGEST_CALL_S, metadata=self._metadata)
            with closing(_Stream(watch.channel, start)) as stream:
                stream.outbox.put(answer(next(stream.replies).challenge))
                for reply in stream.replies:
                    watch.progress()
                    if reply.WhichOneof("kind"):
                        replies.append(reply)
            return replies

    @contextmanager
    def _reused(self, method: str, requests: Sequence[Message]) -> Iterator[tuple[_Stream, ActiveCall]]:
        """Send requests on a long-lived stream, which is theirs alone until the block ends."""
        size, idle = sum(PREFIX_BYTES + request.ByteSize() for request in requests), self._idle[method]
        with self._index.call() as watch:
            stream = _with_room(idle, watch.channel, size) or _Stream(
                watch.channel,
                partial(getattr(IndexServiceStub(watch.channel), method), metadata=self._metadata),
            )
            stream.sent_bytes += size
            try:
                for request in requests:
                    stream.outbox.put(request)
                yield stream, watch
            except BaseException:
                stream.close()
                raise
        if len(idle) < IDLE_STREAMS and stream.sent_bytes < STREAM_BYTES:
            idle.append(stream)
        else:
            stream.close()


def _with_room(idle: deque[_Stream], channel: grpc.Channel, size: int) -> _Stream | None:
    """An idle stream that can take so many more bytes of requests."""
    with suppress(IndexError):
        while size <= STREAM_BYTES:
            stream = idle.pop()
            if (
                stream.sent_bytes + size <= STREAM_BYTES
                and stream.channel is channel
                and not stream.replies.done()
            ):
                return stream
            stream.close()
    return None


def _replies(stream: _Stream, request: ReadRequest, watch: ActiveCall) -> list[ReadReply]:
    replies: list[ReadReply] = []
    allowance = len(request.addresses) // ADDRESS_BYTES
    allowance += sum(4 * lookup.limit + 1 for lookup in request.lookups)  # their pages and answers
    while not replies or replies[-1].more:
        replies.append(next(stream.replies))
        watch.progress()
        allowance -= max(len(replies[-1].pages), replies[-1].more)
        if allowance < 0:
            raise IntegrityError("the server sent more pages than were asked for")
    return replies


@contextmanager
def _feeding(requests: Iterable[T], watch: ActiveCall) -> Iterator[Iterator[T]]:
    """gRPC draws requests in a thread of its own, which hides errors and outlives a broken call.

    That thread must be done before the call is repeated, or both would read the same file of the user's.
    """
    source, failures = iter(requests), []
    drawing, wanted, exhausted = threading.Lock(), True, False

    def draw() -> T | None:
        nonlocal exhausted
        with drawing:
            try:
                return next(source) if wanted else None
            except StopIteration:
                exhausted = True
            except Exception as error:
                failures.append(error)
            finally:
                watch.progress()
        return None

    try:
        yield iter(draw, None)
    finally:
        wanted = False
        with drawing:
            pass
    if failures:
        raise failures[0]
    if not exhausted:
        raise IntegrityError("the server ended an upload before it had all of it")


def _checked(token: str) -> str:
    """gRPC's own complaint about a stray character would quote the token."""
    token = token.strip().removeprefix("\ufeff") if isinstance(token, str) else ""
    if not re.fullmatch("[!-~]{1,1024}", token):
        raise InvalidInput("a token is one word of ASCII; give the contents of a .token file")
    return token
