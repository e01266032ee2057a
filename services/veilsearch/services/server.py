"""One service as a grpc.aio server, with health checks and reflection, until it is told to stop."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
from grpc_reflection.v1alpha import reflection

from veilsearch.services import health, monitoring
from veilsearch.services.errors import Refusal
from veilsearch.services.gate import Gate
from veilsearch.services.settings import DRAIN_S, GRPC_NAMES, CannotServe, Settings
from veilsearch.services.shares import Shares
from veilsearch.v1.blobs_pb2_grpc import add_BlobStoreServicer_to_server
from veilsearch.v1.index_pb2_grpc import add_IndexServiceServicer_to_server
from veilsearch.v1.limits import MAX_MESSAGE_BYTES
from veilsearch.v1.solver_pb2_grpc import add_LPSolverServiceServicer_to_server
from veilsearch.v1.text import redacted

if TYPE_CHECKING:
    from veilsearch.services.credentials import Credentials
    from veilsearch.services.storage.base import Storage

log = logging.getLogger("veilsearch.services")

OPTIONS = [
    ("grpc.so_reuseport", 0),  # otherwise a second server shares a port in use, and takes half its clients
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),  # clients ping on idle streams
    ("grpc.keepalive_time_ms", 120_000),  # so that a client which has vanished gives up its share
    ("grpc.http2.max_pings_without_data", 0),
]
# A piece of a blob is a part or less, and at the end the hashes of up to 5 GiB of chunks.
MESSAGE_BYTES = {"index": MAX_MESSAGE_BYTES, "blobs": 4 << 20, "lp": MAX_MESSAGE_BYTES}
READER_THREADS, WRITER_THREADS = 16, 8
FLUSH_S = 0.05  # for the last replies to leave
SHORTEST_SWEEP_S = 1.0  # between sweeps, however short the grace period


# Each of these adds its service to a server and gives its storage. A process imports only its own.


@asynccontextmanager
async def _index(server: grpc.aio.Server, settings: Settings) -> AsyncIterator["Storage"]:
    from veilsearch.services import tables
    from veilsearch.services.servicers import IndexServicer

    tables.cache.resize(settings.table_cache_bytes)
    with _storing(settings, on_purge=tables.cache.forget) as (storage, writers):
        add_IndexServiceServicer_to_server(IndexServicer(storage, writers), server)
        sweeper = asyncio.create_task(_sweep(storage, writers, settings.grace_s))
        yield storage
        sweeper.cancel()


@asynccontextmanager
async def _blobs(server: grpc.aio.Server, settings: Settings) -> AsyncIterator["Storage"]:
    from veilsearch.services.servicers import BlobServicer

    with _storing(settings) as (storage, writers):
        add_BlobStoreServicer_to_server(BlobServicer(storage, writers), server)
        yield storage


@asynccontextmanager
async def _lp(server: grpc.aio.Server, settings: Settings) -> AsyncIterator[None]:
    from veilsearch.services.solver import SolverServicer, WorkerPool

    pool = WorkerPool(settings.solver_workers, settings.solve_limit_s)
    add_LPSolverServiceServicer_to_server(SolverServicer(pool), server)
    yield
    pool.close()


SERVICES = {"index": _index, "blobs": _blobs, "lp": _lp}


@contextmanager
def _storing(settings: Settings, **hooks: Any) -> Iterator[tuple["Storage", Executor]]:
    """The storage, and the threads that write to it. They finish before it closes."""
    from veilsearch.services.storage import open_storage
    from veilsearch.services.storage.base import Retention

    places = settings.data, settings.database, settings.objects
    try:
        storage = open_storage(*places, Retention(settings.grace_s), settings.page_cache_bytes, **hooks)
    except Refusal as refusal:
        raise CannotServe(redacted(refusal)) from None
    with closing(storage), ThreadPoolExecutor(WRITER_THREADS, "writer") as writers:
        yield storage, writers


async def serve(service: str, settings: Settings, on_ready: Callable[[], None]) -> None:
    """Serve until SIGINT or SIGTERM."""
    monitoring.log_to_stderr(service, settings.log_level)
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(READER_THREADS, "reader"))
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)

    credentials = _load_credentials(settings)
    shares = Shares(settings.client_streams, settings.client_memory_bytes)
    gate = Gate(credentials, shares, measuring=settings.metrics_port is not None)
    options = [*OPTIONS, ("grpc.max_receive_message_length", MESSAGE_BYTES[service])]
    server = grpc.aio.server(interceptors=[gate], options=options)
    async with SERVICES[service](server, settings) as storage:
        name, checks = GRPC_NAMES[service], health.Health(storage.check if storage else lambda: None)
        server.add_generic_rpc_handlers(checks.handlers(name))
        reflection.enable_server_reflection([name, health.NAME, reflection.SERVICE_NAME], server)
        _listen(server, settings.address(service), credentials)
        with monitoring.exporting(service, settings, credentials, storage):
            await server.start()
            on_ready()
            await stop.wait()
            checks.stopping = True
            await _stop(server, gate)


def _load_credentials(settings: Settings) -> "Credentials | None":
    if not settings.credentials:
        return None
    from veilsearch.services.credentials import Credentials

    return Credentials.load(Path(settings.credentials))


def _listen(server: grpc.aio.Server, address: str, credentials: "Credentials | None") -> None:
    try:
        if credentials:
            pair = credentials.private_key, credentials.certificate
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise CannotServe(
            f"cannot listen on {address}: the port is in use, or the address is not this machine's"
        ) from None


async def _stop(server: grpc.aio.Server, gate: Gate) -> None:
    """Take no new call, and let those at work finish. gRPC alone would also wait for idle streams."""
    log.info("stopping")
    refusing = asyncio.create_task(server.stop(DRAIN_S))
    with suppress(TimeoutError):
        await asyncio.wait_for(gate.drain(), DRAIN_S)
    await server.stop(FLUSH_S)
    await refusing


async def _sweep(storage: "Storage", writers: Executor, grace_s: float) -> None:
    """Each commit sweeps its own collection. This reaches the ones that nobody writes to any more."""
    while True:
        await asyncio.sleep(max(grace_s, SHORTEST_SWEEP_S))
        try:
            await asyncio.wrap_future(writers.submit(storage.sweep))
            monitoring.SWEEPS.labels("done").inc()
        except Exception as error:  # if this loop ended, the disk would fill with nothing in the log
            monitoring.SWEEPS.labels("failed").inc()
            log.warning("could not remove garbage: %s", error, exc_info=not isinstance(error, Refusal))
