"""A gRPC channel to the replicas of one service, on which every call has a deadline and every failure a name.

The deadline is on silence, not on a call's whole length: a large reply over a slow link is not a fault,
and a long-lived stream has no length. gRPC has no such deadline, so a watchdog thread enforces it.
"""

import os
import random
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import grpc

from veilsearch.client.errors import IntegrityError, InvalidInput, Unavailable, VeilsearchError
from veilsearch.client.transport.base import Interrupted, Unanswered, refusal
from veilsearch.client.transport.location import Location
from veilsearch.services.errors import REFUSED
from veilsearch.services.settings import is_loopback
from veilsearch.v1.limits import MAX_MESSAGE_BYTES
from veilsearch.v1.text import printable

OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit the old one's dead connection
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.keepalive_time_ms", 60_000),  # so that a NAT does not forget an idle stream
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_retries", 0),  # the driver retries, and gRPC would keep a copy of each stream to do so
]
# gRPC otherwise obeys https_proxy and the like, and a proxy could read all that TLS does not cover.
NO_PROXY = [("grpc.enable_http_proxy", 0), ("grpc.address_http_proxy_enabled_addresses", "")]
BUSY = ("UNAVAILABLE", "RESOURCE_EXHAUSTED")  # the service's refusals that are worth another try
# What a proxy answers when another try would fare no better, and what to change in it.
PROXY_REFUSALS = {
    "400": "check that the location has its TLS port, as https://HOST:PORT",
    "401": "let it pass calls on with their own authorization header",
    "403": "let it pass this client's calls on",
    "404": "route each service's path to it",
    "413": "lift its limit on the size of a request's body",
}
CLOSING_S = 5

_grpc_process = cache(os.getpid)  # the process that first used gRPC, whose threads a fork does not copy


@dataclass(eq=False)
class ActiveCall:
    """A call in progress, and when the service last spoke in it."""

    address: str
    channel: grpc.Channel
    heard_at: float = field(default_factory=time.monotonic)
    timed_out: bool = False

    def progress(self) -> None:
        self.heard_at = time.monotonic()


class Channel:
    """Calls go to one replica, picked at random to spread the load, until it fails, and then to the next.

    `reached` is the addresses that have answered, and a client's channels share it. A failure at one of them
    is worth repeating, and at any other the address is probably wrong.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: grpc.ChannelCredentials | None,
        timeout_s: float,
        reached: set[str],
    ) -> None:
        if _grpc_process() != os.getpid():
            raise Unavailable('gRPC does not survive a fork; start worker processes with the "spawn" method')
        self._credentials, self._timeout_s = credentials, timeout_s
        order = random.SystemRandom().sample(addresses, len(addresses))
        self._channels = {address: connect(address, credentials) for address in order}  # each is lazy
        self._after = dict(zip(order, [*order[1:], order[0]], strict=True))
        self._address = order[0]
        self._failed: set[str] = set()  # since the last call that was answered
        self._reached = reached
        self._watches: set[ActiveCall] = set()
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="veilsearch-deadlines", daemon=True)
        self._watchdog.start()

    @contextmanager
    def call(self) -> Iterator[ActiveCall]:
        watch = ActiveCall(address := self._address, self._channels[address])
        self._watches.add(watch)
        try:
            yield watch
            self._reached.add(address)
            self._failed.clear()
        except grpc.RpcError as error:
            raise self._explain(watch, error) from None
        except StopIteration:  # the service ended a stream
            raise self._explain(watch, None) from None
        except ValueError:
            if watch.channel is self._channels[address] and not self._closed.is_set():
                raise  # it is the caller's own, and not gRPC's for a channel that has been closed
            raise self._explain(watch, None) from None
        finally:
            self._watches.discard(watch)

    def close(self) -> None:
        """Close in the watchdog's thread, which Ctrl-C cannot interrupt, or gRPC would hang at exit."""
        self._closed.set()
        if threading.current_thread() is not self._watchdog:  # as it may be, when garbage is collected
            self._watchdog.join(CLOSING_S)

    def _watch(self) -> None:
        while not self._closed.wait(min(self._timeout_s / 20, 0.25)):
            overdue = time.monotonic() - self._timeout_s
            for watch in self._watches.copy():
                if watch.heard_at < overdue and not watch.timed_out:
                    # A silent connection may never speak again, so the next call gets a new one.
                    watch.timed_out = True
                    self._leave(watch.address)
                    if watch.channel is self._channels[watch.address]:
                        self._channels[watch.address] = connect(watch.address, self._credentials)
                    watch.channel.close()
        for channel in self._channels.values():
            channel.close()

    def _leave(self, address: str) -> None:
        self._failed.add(address)
        if self._address == address:  # or another thread has moved on already
            self._address = self._after[address]

    def _explain(self, watch: ActiveCall, error: Any) -> VeilsearchError:
        """The error for a failed call. A status without REFUSED came from gRPC or a proxy, not a service."""
        status, details = (error.code().name, error.details() or "") if error else ("CANCELLED", "")
        refused = bool(error) and REFUSED in (error.trailing_metadata() or ())
        if not watch.timed_out and (
            final := _permanent_error(watch.address, status, details, refused=refused)
        ):
            return final
        self._leave(watch.address)
        others_left = len(self._failed) < len(self._channels)
        if not others_left:
            self._failed.clear()
        where = " or ".join(sorted(self._channels))
        if watch.timed_out:
            return (Interrupted if others_left else Unanswered)(
                f"{watch.address} was silent for {self._timeout_s:g} s; check the link, or raise the timeout"
            )
        if refused:
            return Interrupted(*refusal(status, details).args)
        cause = cause_of(details)
        if status not in ("UNAVAILABLE", "CANCELLED"):
            return Interrupted(
                f"a call to {where} was reset; check that the service is up, and that no proxy before it"
                f" limits the size of a request's body ({cause})"
            )
        if not self._reached.isdisjoint(self._channels) or error is None:
            return Interrupted(f"the connection to {where} was lost; check that the service is up")
        return (Interrupted if others_left else Unavailable)(
            f"cannot reach {where}; {_advice(cause, secure=self._credentials is not None)} ({cause})"
        )


def connect(address: str, credentials: grpc.ChannelCredentials | None) -> grpc.Channel:
    target = f"dns:///{address}"  # so that a host called `unix` is a host
    if credentials is None:
        return grpc.insecure_channel(target, OPTIONS + NO_PROXY)
    local = is_loopback(address.rpartition(":")[0])  # a proxy would connect to its own loopback
    return grpc.secure_channel(target, credentials, OPTIONS + NO_PROXY if local else OPTIONS)


def tls(location: Location, ca_file: str | os.PathLike[str] | None) -> grpc.ChannelCredentials | None:
    if not ca_file:
        return grpc.ssl_channel_credentials() if location.secure else None
    if not location.secure:
        raise InvalidInput("a CA file is for TLS; use a grpcs:// location")
    from cryptography import x509

    try:
        trusted = Path(ca_file).read_bytes()
    except (OSError, TypeError, ValueError) as error:  # what names no file may be a secret, so is not shown
        cause = error.strerror if isinstance(error, OSError) else "it is not a path"
        raise InvalidInput(f"cannot read the CA file: {cause}; give the path of ca.crt") from None
    try:
        x509.load_pem_x509_certificates(trusted)
    except ValueError:
        raise InvalidInput(f"the CA file {ca_file} holds no certificate in PEM") from None
    return grpc.ssl_channel_credentials(trusted)


def cause_of(details: str) -> str:
    """The end of gRPC's account of a failure, which the other side may have written."""
    return printable(details.rpartition("last error: ")[2][:200])


def _permanent_error(address: str, status: str, details: str, *, refused: bool) -> VeilsearchError | None:
    """The error for a failure that another try would not mend."""
    if refused and status == "INTERNAL":  # the service failed partway, perhaps after a commit
        return Unanswered(*refusal(status, details).args)
    if refused:
        return None if status in BUSY else refusal(status, details)
    if status == "INTERNAL" and "deserializing response" in details:
        return IntegrityError(f"{address} sent a malformed reply; check that it is veilsearch")
    if (http := re.search(r"http2 header with status: (\d+)", details)) and http[1] in PROXY_REFUSALS:
        return Unanswered(f"a proxy at {address} answered HTTP {http[1]}; {PROXY_REFUSALS[http[1]]}")
    if status == "UNIMPLEMENTED":
        return Unavailable(f"{address} does not know this call; check the address, or upgrade the services")
    if status == "DEADLINE_EXCEEDED":
        return Unanswered(f"a call to {address} did not end in time; use smaller batches")
    return None


def _advice(cause: str, *, secure: bool) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        return "its certificate is not trusted or has expired, so check the CA file"
    if "verification" in cause.lower() or "not in peer certificate" in cause:  # by gRPC's version
        return "its certificate is not for this host name"
    if "handshake" in cause.lower() and secure:
        return "it may not use TLS, so try grpc://"
    if "http2 header with status" in cause:
        return "a proxy answers there, so check that `veilsearch serve` runs behind it"
    if "refused" in cause or "resolv" in cause.lower() or secure:
        return "check that `veilsearch serve` runs there"
    return "check that `veilsearch serve` runs there, and use grpcs:// if it has TLS"
