"""The proxy's child process: it forwards and shapes bytes, and takes commands from its parent.

A chunk is stamped on arrival with the time at which its last byte would reach the far end of the link, and is
released then. Many chunks are in flight at once, so delay does not cap throughput.
"""

import asyncio
import math
import random
import select
import selectors
import socket
import struct
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import cast

from veilsearch.services.children import listen, reply

MIN_CHUNK_BYTES = 1460
MAX_CHUNK_BYTES = 256 * 1024
# How far ahead a connection may book the link, like a router's queue. It is long enough to keep the link busy
# when this process is scheduled late, and short enough that a bulk transfer does not shut the others out.
QUEUE_S = 0.05
# For each connection and direction. 600 ms at 1 Gbit/s is 75 MB.
MAX_IN_FLIGHT_BYTES = 96 * 1024 * 1024

_scratch = memoryview(bytearray(MAX_CHUNK_BYTES))


class PreciseSelector(selectors.DefaultSelector):
    """epoll rounds a timeout up to a millisecond, so wait on its descriptor with select, which does not."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is not None and timeout > 0:
            select.select([self], [], [], timeout)
            timeout = 0
        return super().select(timeout)


class Direction:
    """One direction of the link, shared by all connections."""

    def __init__(self) -> None:
        self.stalled = False
        self.delivered_bytes = 0
        self._free_at = 0.0
        self.shape(0, 0, None)

    def shape(self, rtt_ms: float, jitter_ms: float, mbit: float | None) -> None:
        self._delay_s = rtt_ms / 2000
        self._jitter_s = jitter_ms / 2000
        self._bytes_per_s = math.inf if mbit is None else mbit * 1e6 / 8
        # A millisecond's worth at a time, so that a slow link trickles and does not burst.
        self.chunk_bytes = int(min(max(self._bytes_per_s / 1000, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES))

    def book(self, size: int, now: float) -> tuple[float, float]:
        """Reserve the link for a chunk. Return when its last byte leaves, and when that byte arrives."""
        self._free_at = max(self._free_at, now) + size / self._bytes_per_s
        return self._free_at, self._free_at + self._delay_s + random.random() * self._jitter_s


class Endpoint(asyncio.BufferedProtocol):
    """One of a connection's two sockets. What it reads crosses `lane`, and is written by `peer`."""

    peer: "Endpoint"

    def __init__(self, lane: Direction, open_ends: set["Endpoint"]) -> None:
        self._loop = asyncio.get_running_loop()
        self._lane = lane
        self._open_ends = open_ends
        self._transport: asyncio.Transport | None = None
        # (deadline, bytes, action). Only the head is ever released, so order holds under jitter, and the end
        # of the stream is delayed and stalled like the data before it.
        self._in_flight: deque[tuple[float, int, Callable[[], None]]] = deque()
        self._in_flight_bytes = 0
        self._next_read_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._connecting = True
        self._write_blocked = self._read_ended = self._write_ended = False
        open_ends.add(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connecting = False
        if self not in self._open_ends:
            self.reset()  # it was cut while it connected
            return
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.peer.advance()

    def connection_failed(self) -> None:
        self._connecting = False
        self._read_ended = True
        self._send(0, self._hang_up)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _scratch[: self._lane.chunk_bytes]

    def buffer_updated(self, nbytes: int) -> None:
        self._send(nbytes, partial(self.peer._write, bytes(_scratch[:nbytes])))

    def eof_received(self) -> bool:
        self._read_ended = True
        self._send(0, self.peer._write_eof)
        return True  # the other direction stays open

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        if exc is not None and self in self._open_ends:
            self._send(0, self.cut)

    def pause_writing(self) -> None:
        self._write_blocked = True

    def resume_writing(self) -> None:
        self._write_blocked = False
        # Not at once: the transport is in the middle of a write, and must not be closed under it.
        self._loop.call_soon(self.peer.advance)

    def advance(self) -> None:
        """Release what is due, decide whether to read on, and set the timer for the next of either."""
        now = self._loop.time()
        held = self._lane.stalled or self.peer._connecting
        while self._in_flight and not held and self._in_flight[0][0] <= now:
            _, size, action = self._in_flight.popleft()
            self._in_flight_bytes -= size
            action()

        wake_at = self._in_flight[0][0] if self._in_flight and not held else math.inf
        if self._transport and not self._read_ended:
            if held or self.peer._write_blocked or self._in_flight_bytes >= MAX_IN_FLIGHT_BYTES:
                self._transport.pause_reading()
            elif self._next_read_at > now:
                self._transport.pause_reading()
                wake_at = min(wake_at, self._next_read_at)
            else:
                self._transport.resume_reading()

        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(wake_at, self.advance) if wake_at < math.inf else None

    def cut(self) -> None:
        self.reset()
        self.peer.reset()

    def reset(self) -> None:
        self._forget()
        if self._transport:
            # With no time to linger, closing sends RST instead of FIN.
            linger = struct.pack("ii", 1, 0)
            self._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self._transport.abort()

    def _send(self, size: int, action: Callable[[], None]) -> None:
        leaves_at, arrives_at = self._lane.book(size, self._loop.time())
        self._next_read_at = leaves_at - QUEUE_S
        self._in_flight.append((arrives_at, size, action))
        self._in_flight_bytes += size
        self.advance()

    def _write(self, chunk: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            # Commands run on this thread, so whoever has received a byte finds it counted.
            self.peer._lane.delivered_bytes += len(chunk)
            self._transport.write(chunk)

    def _write_eof(self) -> None:
        self._write_ended = True
        if self.peer._write_ended:
            self._hang_up()
        elif self._transport:
            try:
                self._transport.write_eof()
            except OSError:  # the socket was reset while it was not being read
                self._send(0, self.cut)

    def _hang_up(self) -> None:
        """Close both sockets once they have written what they hold."""
        for end in (self, self.peer):
            end._forget()
            if end._transport:
                end._transport.close()

    def _forget(self) -> None:
        self._open_ends.discard(self)
        self._in_flight.clear()


class Relay:
    """The link and its connections. `shape`, `stall`, `cut` and `count` are the parent's commands."""

    def __init__(self) -> None:
        self._up, self._down = Direction(), Direction()
        self._ends: set[Endpoint] = set()
        self._dials: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    def accept(self, host: str, port: int) -> Endpoint:
        client, target = Endpoint(self._up, self._ends), Endpoint(self._down, self._ends)
        client.peer, target.peer = target, client
        dial = asyncio.create_task(self._dial(target, host, port))
        self._dials.add(dial)
        dial.add_done_callback(self._dials.discard)
        return client

    @staticmethod
    async def _dial(target: Endpoint, host: str, port: int) -> None:
        try:
            await asyncio.get_running_loop().create_connection(lambda: target, host, port)
        except OSError:
            target.connection_failed()

    def shape(self, rtt_ms: float, down_mbit: float | None, up_mbit: float | None, jitter_ms: float) -> None:
        self._up.shape(rtt_ms, jitter_ms, up_mbit)
        self._down.shape(rtt_ms, jitter_ms, down_mbit)

    def stall(self, up: bool, down: bool) -> None:
        self._up.stalled, self._down.stalled = up, down
        for end in list(self._ends):
            end.advance()

    def cut(self) -> None:
        for end in list(self._ends):
            end.reset()

    def count(self) -> tuple[int, int]:
        return self._up.delivered_bytes, self._down.delivered_bytes


async def serve() -> None:
    loop, relay, commands = asyncio.get_running_loop(), Relay(), listen()
    host, first_port, listener_fds = commands.get()
    listeners = [socket.socket(fileno=fd) for fd in listener_fds]
    while True:
        serial, name, arguments = await asyncio.to_thread(commands.get)
        for _ in range(3):  # asyncio takes as many turns to set up a connection made before the command
            await asyncio.sleep(0)
        result = getattr(relay, name)(**arguments)
        # Accept only after the first command, which shapes the link.
        while listeners:
            accept = partial(relay.accept, host, first_port + len(listeners) - 1)
            await loop.create_server(accept, sock=listeners.pop(), backlog=socket.SOMAXCONN)
        await asyncio.sleep(0)  # close the sockets that the command reset
        reply((serial, result))


if __name__ == "__main__":
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(PreciseSelector())) as runner:
        runner.run(serve())
