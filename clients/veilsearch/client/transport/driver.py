"""The one place where messages leave the client: it counts rounds and bytes, and repeats broken calls."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

from google.protobuf.message import Message

from veilsearch.client.errors import IntegrityError, InvalidInput, Unavailable, VeilsearchError
from veilsearch.client.transport.base import Interrupted, Transport, Unanswered
from veilsearch.client.transport.meter import LinkTimes, Meter
from veilsearch.v1.batches import by_size
from veilsearch.v1.blobs_pb2 import GetRequest, PutRequest
from veilsearch.v1.index_pb2 import DropRequest, ListReply, ListRequest, ReadReply, ReadRequest, WriteRequest
from veilsearch.v1.limits import PART_BYTES
from veilsearch.v1.manifest_pb2 import Head
from veilsearch.v1.solver_pb2 import Problem, Solution, SolveRequest

T = TypeVar("T")
M = TypeVar("M", bound=Message)

PROBLEMS_PER_REQUEST = 32  # enough to outweigh a message's cost, few enough to keep several workers busy

# Set by a caller that may lose interest. Once its event is set, the operation sends nothing more.
cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


class Driver:
    def __init__(self, transport: Transport, timeout_s: float) -> None:
        self.location, self.timeout_s = ",".join(transport.replicas), timeout_s
        self.times = LinkTimes()
        self._transport, self._process = transport, os.getpid()
        self.close = weakref.finalize(self, _close, transport, self._process)

    def read(self, requests: Sequence[ReadRequest], meter: Meter) -> list[ReadReply]:
        def attempt() -> list[ReadReply]:
            started = time.perf_counter()
            replies = self._transport.read(list(_counted(requests, meter)))
            seconds, received = time.perf_counter() - started, sum(reply.ByteSize() for reply in replies)
            self.times.observe(seconds, received)
            meter.bytes_received += received
            return replies

        return self._round(attempt, meter)

    def write(self, requests: Callable[[], Iterable[WriteRequest]], meter: Meter) -> Head | None:
        head = self._change(lambda: self._transport.write(_counted(requests(), meter)), meter)
        meter.bytes_received += head.ByteSize() if head else 0
        return head

    def list_heads(self, answer: Callable[[bytes], ListRequest]) -> list[ListReply]:
        return self._round(lambda: self._transport.list_heads(answer), Meter())

    def drop(self, answer: Callable[[bytes], DropRequest]) -> Head:
        return self._change(lambda: self._transport.drop(answer), Meter())

    def put_blobs(self, requests: Callable[[], Iterable[PutRequest]], meter: Meter) -> None:
        self._round(lambda: self._transport.put_blobs(_counted(requests(), meter)), meter)

    def get_blobs(self, request: GetRequest) -> bytes:
        return self._round(lambda: self._transport.get_blobs(request), Meter())

    def solve(self, problems: Iterable[Problem], meter: Meter) -> list[Solution]:
        """A solution for each problem, in one round. They are unchecked: a disguise checks its own."""
        batches = by_size(problems, Problem.ByteSize, PART_BYTES, PROBLEMS_PER_REQUEST)
        requests = [SolveRequest(problems=batch) for batch in batches]
        replies = self._round(lambda: self._transport.solve(list(_counted(requests, meter))), meter)
        meter.bytes_received += sum(reply.ByteSize() for reply in replies)
        if [len(reply.solutions) for reply in replies] != [len(request.problems) for request in requests]:
            raise IntegrityError("the solver did not answer each problem once")
        return [solution for reply in replies for solution in reply.solutions]

    def check_usable(self) -> None:
        if os.getpid() != self._process:
            raise Unavailable(
                'a Client does not survive a fork; start workers with "spawn", and open one there'
            )
        if not self.close.alive:
            raise InvalidInput("the client is closed; open a new one")
        if (cancelled := cancellation.get()) and cancelled.is_set():
            raise Unavailable("the call was cancelled")

    def _change(self, attempt: Callable[[], T], meter: Meter) -> T:
        """A round that may commit. Once an attempt has broken, no later error shows that it had no effect."""
        broke = False

        def noting_breaks() -> T:
            nonlocal broke
            try:
                return attempt()
            except Interrupted:
                broke = True
                raise

        try:
            return self._round(noting_breaks, meter)
        except VeilsearchError as error:
            if broke and not isinstance(error, Unanswered):
                raise Unanswered(f"a call was cut, and then {error}") from None
            raise

    def _round(self, attempt: Callable[[], T], meter: Meter) -> T:
        """Every call can be repeated safely. One that breaks is, until the timeout has passed."""
        give_up, pause_s = None, 0.0
        while True:
            self.check_usable()
            meter.rounds += 1
            try:
                return attempt()
            except Interrupted:
                give_up = give_up or time.monotonic() + self.timeout_s
                if time.monotonic() + pause_s > give_up:
                    raise
                time.sleep(pause_s)
                pause_s = min(2 * pause_s + 0.01, 0.5)


def _counted(messages: Iterable[M], meter: Meter) -> Iterator[M]:
    for message in messages:
        meter.bytes_sent += message.ByteSize()
        yield message


def _close(transport: Transport, process: int) -> None:
    if os.getpid() == process:  # in a forked child the connections are the parent's
        transport.close()
