"""The handle on a shaping proxy: it starts the relay process and sends it commands.

The bytes never pass through the caller's process, so forwarding does not compete for the caller's GIL.
"""

import itertools
import threading
import weakref
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

from veilsearch.client.errors import InvalidInput, Unavailable
from veilsearch.services.children import Child
from veilsearch.services.settings import join_address
from veilsearch.simulator.link import Link
from veilsearch.simulator.ports import bind_listeners, split_address

UNSHAPED = Link()


@dataclass(frozen=True)
class Counters:
    """TCP payload bytes that have crossed the link. Subtract two snapshots for the bytes between them."""

    bytes_up: int = 0
    bytes_down: int = 0

    @property
    def total(self) -> int:
        """The bytes in both directions."""
        return self.bytes_up + self.bytes_down

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(self.bytes_up - earlier.bytes_up, self.bytes_down - earlier.bytes_down)


class Proxy:
    """Forwards `ports` consecutive ports to as many from `target`, over one simulated link, until closed.

    `listen=0` finds free ports. Every method has taken effect when it returns, and is safe to call from any
    thread or from a running event loop.
    """

    def __init__(
        self, target: str, link: Link = UNSHAPED, *, listen: int = 0, ports: int = 3, host: str = "127.0.0.1"
    ) -> None:
        self._lock = threading.RLock()
        self._serials = itertools.count()
        self._final: Counters | None = None
        destination = split_address(target)
        with ExitStack() as stack:
            listeners = [stack.enter_context(s) for s in bind_listeners(host, listen, ports, destination)]
            ip, port = listeners[0].getsockname()[:2]
            fds = [listener.fileno() for listener in listeners]
            self._relay = Child("-m", "veilsearch.simulator.relay", pass_fds=fds)
        self._stop = weakref.finalize(self, self._relay.stop)
        self._relay.send((*destination, fds))
        self.port: int = port
        self.address = join_address(ip, port)
        try:
            self.link = link
        except BaseException:
            self._stop()
            raise

    @property
    def link(self) -> Link:
        """The simulated link. Assign to it to shape the next bytes, on open connections too."""
        return self._link

    @link.setter
    def link(self, link: Link) -> None:
        if not isinstance(link, Link):
            raise InvalidInput(f"link must be a Link, such as PROFILES['wan']; got {link!r}")
        with self._lock:
            self._command("shape", **asdict(link))
            self._link = link

    def counters(self) -> Counters:
        """The bytes delivered so far, over all connections. After `close`, the final count."""
        with self._lock:
            return self._final or Counters(*self._command("count"))

    def stall(self, *, up: bool = True, down: bool = True) -> None:
        """Hold every byte until `resume`. With `up=False`, requests get through and replies do not."""
        self._command("stall", up=up, down=down)

    def resume(self) -> None:
        """End a `stall`, and deliver the bytes that it held."""
        self.stall(up=False, down=False)

    def cut(self) -> None:
        """Reset every open connection and drop its bytes in flight. New connections are accepted."""
        self._command("cut")

    def close(self) -> None:
        """Stop forwarding, drop every connection and free the ports. `counters` keeps the final count."""
        with self._lock:
            try:
                with suppress(Unavailable):
                    self._final = self.counters()
            finally:
                self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _command(self, name: str, **arguments: object) -> Any:
        with self._lock:
            if not self._stop.alive:
                raise Unavailable("the proxy is closed; start a new one")
            try:
                answered, result = self._relay.ask((serial := next(self._serials), name, arguments))
                while answered != serial:  # it is the reply to a call that Ctrl-C interrupted
                    answered, result = self._relay.receive()
            except ChildProcessError as error:
                raise Unavailable(f"the proxy's process {error}; start a new proxy") from None
            return result
