"""`veilsearch serve`."""

import signal
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from veilsearch.cli.terminal import interrupt_on_stop_signals, note
from veilsearch.client.errors import InvalidInput
from veilsearch.services.settings import Settings

Service = StrEnum("Service", "index blobs lp")
LogLevel = StrEnum("LogLevel", "debug info warning error")


@dataclass(repr=False)
class StorageFlags:
    data: Annotated[Path | None, Option(metavar="DIR", help="Where the sealed data is kept.")] = None
    database: Annotated[
        str | None,
        Option(metavar="URL", envvar="VEILSEARCH_DATABASE", help="Or postgresql://..., with --objects."),
    ] = None
    objects: Annotated[
        str | None, Option(metavar="URL", envvar="VEILSEARCH_OBJECTS", help="s3://BUCKET/PREFIX.")
    ] = None


@dataclass(repr=False)
class ServeFlags(StorageFlags):
    host: Annotated[str, Option(help="The address to listen on.")] = Settings.host
    port: Annotated[int, Option(min=1, max=65533, help="The first of three consecutive ports.")] = (
        Settings.port
    )
    credentials: Annotated[
        Path | None,
        Option(metavar="DIR", envvar="VEILSEARCH_CREDENTIALS", help="Require TLS and tokens, from these."),
    ] = None
    grace_s: Annotated[
        float, Option(min=0, help="How long replaced data stays, for queries that began before.")
    ] = Settings.grace_s
    client_streams: Annotated[int, Option(min=1, help="Open calls of one token at one address.")] = (
        Settings.client_streams
    )
    client_memory_bytes: Annotated[int, Option(min=16 << 20, help="What those calls may hold.")] = (
        Settings.client_memory_bytes
    )
    page_cache_bytes: Annotated[int, Option(min=0, help="For pages from S3.")] = Settings.page_cache_bytes
    table_cache_bytes: Annotated[int, Option(min=0, help="For server tables.")] = Settings.table_cache_bytes
    solver_workers: Annotated[int | None, Option(min=1, help="By default, one for each core.")] = None
    solve_limit_s: Annotated[float, Option(min=0.1, help="For one request to the solver.")] = (
        Settings.solve_limit_s
    )
    metrics_port: Annotated[
        int | None, Option(min=1, max=65533, help="Serve Prometheus metrics on three ports from this one.")
    ] = None
    metrics_host: Annotated[str, Option(help="The address for metrics.")] = Settings.metrics_host
    log_level: Annotated[LogLevel, Option(help="`debug` logs every call.")] = LogLevel.info


def serve(
    flags: ServeFlags,
    service: Annotated[Service | None, Argument(help="Run this one alone, in this process.")] = None,
) -> None:
    """Run the services, each as its own process, until Ctrl-C or SIGTERM."""
    if service != "lp" and not (flags.data or flags.database or flags.objects):
        raise InvalidInput("give a folder with --data, or PostgreSQL and S3 with --database and --objects")
    given: dict[str, Any] = {
        name: str(value) if isinstance(value, Path | StrEnum) else value
        for name, value in vars(flags).items()
    }
    if service:
        import asyncio

        from veilsearch.services import server

        settings = Settings(**given)
        asyncio.run(
            server.serve(service, settings, lambda: note(f"{service} at {settings.address(service)}"))
        )
        return
    from veilsearch.services.launcher import Services

    interrupt_on_stop_signals()
    with suppress(KeyboardInterrupt), Services(**given) as services:
        note(f"serving {flags.data or 'PostgreSQL and S3'} at {services.location}")
        while True:
            signal.pause()
