"""How a deployment is configured. The launcher hands the same settings to every service."""

import ipaddress
from dataclasses import dataclass, field

from veilsearch.v1.text import redacted

# Each service listens this far above the deployment's port.
PORT_OFFSETS = {"index": 0, "blobs": 1, "lp": 2}
GRPC_NAMES = {
    "index": "veilsearch.v1.IndexService",
    "blobs": "veilsearch.v1.BlobStore",
    "lp": "veilsearch.v1.LPSolverService",
}
PORTS = 3  # how many consecutive ports a deployment sets aside
DRAIN_S = 8.0  # how long calls at work have after SIGTERM; container engines allow 10 s


class CannotServe(OSError):
    """A service could not start."""


@dataclass(frozen=True)
class Settings:
    data: str | None = None
    port: int = 7400
    host: str = "127.0.0.1"
    credentials: str | None = None  # the folder with the certificate, its key and the tokens' hashes
    database: str | None = field(default=None, repr=False)  # either URL may hold a password
    objects: str | None = field(default=None, repr=False)
    grace_s: float = 300.0
    solver_workers: int | None = None  # one for each core
    solve_limit_s: float = 20.0  # for one request; below a client's timeout, so that it hears the reason
    client_streams: int = 1024
    client_memory_bytes: int = 2 << 30
    page_cache_bytes: int = 512 << 20  # of pages from S3
    table_cache_bytes: int = 512 << 20
    metrics_port: int | None = None  # the first of three
    metrics_host: str = "127.0.0.1"
    log_level: str = "warning"

    def __post_init__(self) -> None:
        if self.data and "://" in self.data:  # which is not shown, since it may hold a password
            raise CannotServe("--data is a folder; give URLs with --database and --objects")
        for host in (self.host, self.metrics_host):
            if not (self.credentials or is_loopback(host)):
                raise CannotServe(
                    f"{redacted(host)!r} is not a loopback address, so it needs TLS and tokens;"
                    " make them with `veilsearch credentials`, and pass --credentials"
                )

    def address(self, service: str) -> str:
        return join_address(self.host, self.port + PORT_OFFSETS[service])


def join_address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """By its spelling alone: what a name resolves to can change."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
