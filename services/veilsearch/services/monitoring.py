"""What an operator sees of a service: its log and its Prometheus metrics.

Neither holds a token, a password or anything from a request's body. Metrics name no client or collection.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from veilsearch.services.errors import Refusal
from veilsearch.services.settings import PORT_OFFSETS, CannotServe, Settings, is_loopback, join_address
from veilsearch.v1.text import printable, redacted

if TYPE_CHECKING:
    from veilsearch.services.credentials import Credentials
    from veilsearch.services.storage.base import Storage

CALLS = prometheus.Counter("veilsearch_calls", "Calls that have ended.", ["method", "status"])
OPEN_CALLS = prometheus.Gauge("veilsearch_open_calls", "Calls under way, idle streams included.")
HELD_BYTES = prometheus.Gauge("veilsearch_held_bytes", "Memory charged to all clients.")
RECEIVED_BYTES = prometheus.Counter("veilsearch_received_bytes", "Bytes of requests.", ["method"])
SENT_BYTES = prometheus.Counter("veilsearch_sent_bytes", "Bytes of replies.", ["method"])
REQUEST_SECONDS = prometheus.Histogram(
    "veilsearch_request_seconds",
    "From a request's arrival until the service is ready for the next.",
    ["method"],
    buckets=[0.00025 * 4**step for step in range(10)],
)
SWEEPS = prometheus.Counter("veilsearch_sweeps", "Passes that remove garbage.", ["outcome"])


class _SafeFormatter(logging.Formatter):
    """A message may quote a database or a bucket, so only a traceback may have several lines."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return "\n    ".join(map(printable, redacted(super().format(record)).split("\n")))


class _Gauges(Collector):
    """What is looked up at each scrape. A figure that cannot be had is left out, and not shown as 0."""

    def __init__(self, credentials: "Credentials | None", storage: "Storage | None") -> None:
        self._credentials, self._storage = credentials, storage

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if self._credentials:
            expiry = self._credentials.expiry.timestamp()
            yield GaugeMetricFamily("veilsearch_certificate_expiry_seconds", "In Unix time.", expiry)
        if self._storage:
            with suppress(Refusal):
                stored_bytes, backlog = self._storage.usage()
                yield GaugeMetricFamily("veilsearch_stored_bytes", "Of pages and payloads.", stored_bytes)
                yield GaugeMetricFamily("veilsearch_sweep_backlog", "Retired pages and payloads.", backlog)


def log_to_stderr(name: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_SafeFormatter(f"%(asctime)s {name} %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("veilsearch.services").setLevel(level.upper())  # libraries' debug logs stay off


@contextmanager
def exporting(
    service: str, settings: Settings, credentials: "Credentials | None", storage: "Storage | None"
) -> Iterator[None]:
    """Serve the metrics, if a port is set. Beyond loopback they need TLS and a token, as calls do."""
    if settings.metrics_port is None:
        yield
        return
    # BlobStore shares IndexService's storage, which is counted once.
    prometheus.REGISTRY.register(_Gauges(credentials, storage if service == "index" else None))
    host, port = settings.metrics_host, settings.metrics_port + PORT_OFFSETS[service]
    app, certificate, key = prometheus.make_wsgi_app(), None, None
    if credentials and not is_loopback(host):
        app = behind_token(app, credentials)
        certificate, key = map(str, credentials.files)
    try:
        # It starts with an empty registry, so nothing is served before the token is checked.
        server, _ = prometheus.start_http_server(port, host, prometheus.CollectorRegistry(), certificate, key)
    except OSError as error:
        raise CannotServe(f"cannot serve metrics on {join_address(host, port)}: {error.strerror}") from None
    server.set_app(app)
    with server:
        yield
        server.shutdown()


def behind_token(app: WSGIApplication, credentials: "Credentials") -> WSGIApplication:
    def checked(environment: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        try:
            credentials.authenticate(environment.get("HTTP_AUTHORIZATION"))
        except Refusal as refusal:
            respond("401 Unauthorized", [("WWW-Authenticate", "Bearer"), ("Content-Type", "text/plain")])
            return [str(refusal).encode()]
        return app(environment, respond)

    return checked
