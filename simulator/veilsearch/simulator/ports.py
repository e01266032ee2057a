"""The proxy's addresses: reading the target's, and binding a run of consecutive ports."""

import ipaddress
import os
import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from veilsearch.client.errors import InvalidInput, Unavailable
from veilsearch.services.settings import join_address

MAX_PORT = 65535
MAX_PORTS = 64
ATTEMPTS = 100


def split_address(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and parts.username is None:
            return parts.hostname, parts.port
    raise InvalidInput("the target must be HOST:PORT, such as 127.0.0.1:7400")


def bind_listeners(host: str, first: int, count: int, target: tuple[str, int]) -> list[socket.socket]:
    """Listen on `count` ports from `first`, or on any free run if it is 0, but never on the target's own."""
    target_host, target_port = target
    if not isinstance(count, int) or not 1 <= count <= MAX_PORTS:
        raise InvalidInput(f"ports must be a whole number from 1 to {MAX_PORTS}; got {count!r}")
    highest = MAX_PORT - count + 1
    for name, port in (("listen", first), ("target", target_port)):
        if not isinstance(port, int) or not 0 <= port <= highest:
            raise InvalidInput(f"the {name} port must be from 0 to {highest} for {count} ports; got {port!r}")

    own, targets = _resolve(host)[0], _resolve(target_host)
    same_host = any(
        ip == own or ip.is_unspecified or (own.is_unspecified and ip.is_loopback) for ip in targets
    )
    # A proxy that listened on one of these would forward to itself.
    looping = range(target_port - count + 1, target_port + count) if same_host else range(0)
    if first:
        if first in looping:
            raise InvalidInput(f"the {count} ports from {first} overlap the target's; listen on other ports")
        return _listen(str(own), range(first, first + count))

    for _ in range(ATTEMPTS):
        (head,) = _listen(str(own), range(1))
        first = head.getsockname()[1]
        if first <= highest and first not in looping:
            with suppress(Unavailable):
                return [head, *_listen(str(own), range(first + 1, first + count))]
        head.close()
    raise Unavailable(f"found no {count} consecutive free ports on {host}; name a port to listen on")


def _resolve(host: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot resolve the host {host!r}: {error}") from None
    return [ipaddress.ip_address(address[0]) for *_, address in found]


def _listen(ip: str, ports: range) -> list[socket.socket]:
    """Bind all the ports or none."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    listeners = []
    with ExitStack() as undo:
        for port in ports:
            try:
                listeners.append(undo.enter_context(socket.create_server((ip, port), family=family)))
            except OSError as error:
                cause = os.strerror(error.errno or 0).lower()
                raise Unavailable(
                    f"cannot listen on {join_address(ip, port)}: {cause}; choose another address"
                ) from None
        undo.pop_all()
    return listeners
