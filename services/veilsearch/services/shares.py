"""Each client's share of a service: how many calls it may have open, and how much memory they may hold.

A client is a token at an IP address. A connection is free to open, a token may be shared by many machines,
and behind an ingress or a NAT everyone has the same address.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from veilsearch.services.errors import BadRequest, Busy, Forbidden

T = TypeVar("T")

# A call that holds less is not checked, which keeps a round cheap. The limit on calls bounds their sum.
SMALL_BYTES = 64 << 10

Hold = Callable[[int], None]  # as Call.hold


def unlimited(size: int) -> None:
    """For a folder location, where the memory is the client's own."""


class Call:
    def __init__(self, siblings: set["Call"], limit_bytes: int, may_write: bool) -> None:
        self._siblings, self._limit_bytes, self._may_write = siblings, limit_bytes, may_write
        self._request_bytes = self._work_bytes = 0
        self._waiting: asyncio.Timeout | None = None
        self.idle_since = math.inf

    @property
    def idle(self) -> bool:
        """Whether it is a query stream between rounds, which can be ended at no cost."""
        return self._waiting is not None

    @property
    def held_bytes(self) -> int:
        return self._request_bytes + self._work_bytes

    def require_writer(self) -> None:
        if not self._may_write:
            raise Forbidden("this is a read token, which cannot change anything; use a write token")

    def hold_request(self, size: int) -> None:
        self._request_bytes = size
        self._check()

    def hold(self, size: int) -> None:
        """Say, before using it, how much memory the work needs in all. It may come from any thread."""
        self._work_bytes = size
        self._check()

    async def wait_idle(self, request: Awaitable[T]) -> T:
        """Await a query stream's next request, and raise Busy if the call is evicted meanwhile.

        The last request stays charged, because gRPC and the servicer keep it until the next.
        """
        self.idle_since, self._work_bytes = time.monotonic(), 0
        try:
            async with asyncio.timeout(None) as self._waiting:
                arrived = await request
            if self in self._siblings:
                return arrived
        except TimeoutError:
            pass
        finally:
            self._waiting, self.idle_since = None, math.inf
        raise Busy("this idle stream has made room for another call; open a new one")

    def evict(self) -> None:
        """Only the wait is cancelled: after a cancelled write, gRPC may be unable to send a status."""
        assert self._waiting
        self._siblings.remove(self)
        self._waiting.reschedule(0)

    def _check(self) -> None:
        if self._request_bytes + self._work_bytes <= SMALL_BYTES:
            return
        limit = f"the {self._limit_bytes >> 20:,} MiB of memory that a client may hold"
        if self.held_bytes > self._limit_bytes:
            raise BadRequest(f"this needs more than {limit}; use smaller batches, or raise the limit")
        if sum(call.held_bytes for call in self._siblings.copy()) > self._limit_bytes:
            self._request_bytes = self._work_bytes = 0  # or two calls could each be refused for the other
            raise Busy(f"this client's other calls are using {limit}; try again")


current_call: ContextVar[Call] = ContextVar("current_call")


class Shares:
    def __init__(self, limit_calls: int, limit_bytes: int) -> None:
        self._limit_calls, self._limit_bytes = limit_calls, limit_bytes
        self._by_client: dict[Hashable, set[Call]] = {}

    def calls(self) -> list[Call]:
        return [call for calls in self._by_client.copy().values() for call in calls.copy()]

    @contextmanager
    def admit(self, client: Hashable, *, may_write: bool) -> Iterator[Call]:
        """At the limit, the stream that has been idle longest makes room."""
        siblings = self._by_client.setdefault(client, set())
        if len(siblings) >= self._limit_calls:
            idlest = min(siblings, key=lambda call: call.idle_since)
            if not idlest.idle:
                raise Busy(f"this client has {len(siblings):,} calls at work, which is the limit; try again")
            idlest.evict()
        siblings.add(call := Call(siblings, self._limit_bytes, may_write))
        try:
            yield call
        finally:
            siblings.discard(call)
            if not self._by_client.get(client):
                self._by_client.pop(client, None)
