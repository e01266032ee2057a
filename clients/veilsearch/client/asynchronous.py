"""AsyncClient: the same methods, awaited.

A search is distance arithmetic and decryption between rounds, which must not run on the caller's event
loop. So each call runs the one implementation in a worker thread, and cancelling it stops that thread
before its next round. A cancelled write is stored whole or not at all.
"""

import asyncio
import contextvars
import functools
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO, Concatenate, Generic, NoReturn, ParamSpec, Self, TypeVar, cast

from veilsearch.client.client import Client
from veilsearch.client.collection import Collection, not_copied
from veilsearch.client.inputs.batches import ITERATED_ROWS
from veilsearch.client.inputs.filters import Where
from veilsearch.client.metrics import Metric
from veilsearch.client.results import Verified
from veilsearch.client.store.payloads import Payload
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.transport.driver import cancellation

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")
C = TypeVar("C", bound=BinaryIO | Client)

CONCURRENT_CALLS = 64


class _Facade(Generic[S]):
    def __init__(self, blocking: S, workers: ThreadPoolExecutor) -> None:
        self._blocking, self._workers = blocking, workers

    def __reduce__(self) -> NoReturn:
        raise not_copied(type(self).__name__)

    async def _call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        context, cancelled = contextvars.copy_context(), threading.Event()
        context.run(cancellation.set, cancelled)
        work = functools.partial(context.run, function, *args, **kwargs)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._workers, work)
        except asyncio.CancelledError:
            cancelled.set()
            raise


def _awaited(
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[_Facade[S], P], Coroutine[Any, Any, T]]:
    return _opening(method, lambda result, workers: result)


def _opening(
    method: Callable[Concatenate[S, P], T], facade: Callable[[T, ThreadPoolExecutor], R]
) -> Callable[Concatenate[_Facade[S], P], Coroutine[Any, Any, R]]:
    @functools.wraps(method)
    async def call(self: _Facade[S], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return facade(await self._call(method, self._blocking, *args, **kwargs), self._workers)

    return call


def _iterated(
    method: Callable[Concatenate[S, P], Iterator[T]],
) -> Callable[Concatenate[_Facade[S], P], AsyncIterator[T]]:
    @functools.wraps(method)
    async def call(self: _Facade[S], /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        items, size = await self._call(method, self._blocking, *args, **kwargs), 1
        # Batches grow, so that a short iteration stays lazy and a long one does not change threads per item.
        while batch := await self._call(list, islice(items, size)):
            for item in batch:
                yield item
            size = min(2 * size, 1024)

    return call


def _pulled(
    items: AsyncIterator[T], loop: asyncio.AbstractEventLoop, ended: asyncio.Future[Any]
) -> Iterator[T]:
    """An async iterator's items for a worker thread. Once the call has `ended`, waiting for more raises."""

    async def take() -> list[T]:
        batch: list[T] = []
        with suppress(StopAsyncIteration):
            while len(batch) < ITERATED_ROWS:
                batch.append(await anext(items))
        return batch

    async def take_unless_ended() -> list[T]:
        taking = asyncio.ensure_future(take())
        await asyncio.wait([taking, ended], return_when=asyncio.FIRST_COMPLETED)
        taking.cancel()
        return await taking

    while batch := asyncio.run_coroutine_threadsafe(take_unless_ended(), loop).result():
        yield from batch


class _Closing(_Facade[C]):
    async def close(self) -> None:
        """Finish any work in the background and free what is held, as leaving `async with` does."""
        await asyncio.to_thread(self._blocking.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncPayload(_Closing[BinaryIO]):
    """An open payload, for `async with`."""

    async def read(self, size: int = -1) -> bytes:
        """Read and decrypt up to `size` bytes, by default all that remain."""
        return await self._call(self._blocking.read, size)

    async def seek(self, offset: int, whence: int = 0) -> int:
        """Move as a file's `seek` does, and return the new position."""
        return await self._call(self._blocking.seek, offset, whence)


class AsyncCollection(_Facade[Collection]):
    """A Collection whose methods are awaited. `iter_nearest` and `export` are for `async for`."""

    def __init__(self, blocking: Collection, workers: ThreadPoolExecutor) -> None:
        super().__init__(blocking, workers)
        blocking._engine.watch_signals()  # the workers cannot set a signal's handler

    @property
    def name(self) -> str:
        """The name that the collection was created with."""
        return self._blocking.name

    async def upsert(
        self,
        ids: Iterable[str] | AsyncIterable[str] | None,
        objects: Any,
        metadata: Iterable[Mapping[str, Any] | None] | AsyncIterable[Mapping[str, Any] | None] | None = None,
        payloads: Iterable[Payload | None] | AsyncIterable[Payload | None] | None = None,
        replace_where: Where | None = None,
        *,
        progress: Progress | None = None,
    ) -> list[str]:
        """Add or replace records, and return their ids, as `Collection.upsert` does.

        Any of the first four may also be an async iterator.
        """
        loop = asyncio.get_running_loop()
        ended = loop.create_future()

        def blocking(column: Any) -> Any:
            return _pulled(aiter(column), loop, ended) if isinstance(column, AsyncIterable) else column

        try:
            return await self._call(
                self._blocking.upsert,
                blocking(ids),
                blocking(objects),
                blocking(metadata),
                blocking(payloads),
                replace_where,
                progress=progress,
            )
        finally:
            ended.cancel()

    update = _awaited(Collection.update)
    delete = _awaited(Collection.delete)
    query = _awaited(Collection.query)
    query_many = _awaited(Collection.query_many)
    query_payloads = _awaited(Collection.query_payloads)
    iter_nearest = _iterated(Collection.iter_nearest)
    get = _awaited(Collection.get)
    count = _awaited(Collection.count)
    export = _iterated(Collection.export)
    open_payload = _opening(Collection.open_payload, AsyncPayload)
    get_payloads = _awaited(Collection.get_payloads)
    export_payloads = _awaited(Collection.export_payloads)
    warm = _awaited(Collection.warm)
    info = _awaited(Collection.info)
    verify = _awaited(Collection.verify)
    compact = _awaited(Collection.compact)
    rotate = _awaited(Collection.rotate)
    reader_key = _awaited(Collection.reader_key)
    grant = _awaited(Collection.grant)
    revoke = _awaited(Collection.revoke)
    members = _awaited(Collection.members)


def _constructing(constructor: Callable[P, Client]) -> Callable[Concatenate[_Facade[Client], P], None]:
    def initialise(self: _Facade[Client], /, *args: P.args, **kwargs: P.kwargs) -> None:
        _Facade.__init__(
            self, constructor(*args, **kwargs), ThreadPoolExecutor(CONCURRENT_CALLS, "veilsearch")
        )

    return functools.wraps(Client.__init__)(initialise)


class AsyncClient(_Closing[Client]):
    """A Client whose methods are awaited, for `async with`. It takes the same arguments."""

    __init__ = _constructing(Client)
    create_collection = _opening(Client.create_collection, AsyncCollection)
    collection = _opening(Client.collection, AsyncCollection)
    collections = _awaited(Client.collections)
    damaged_collections = _awaited(Client.damaged_collections)
    drop_collection = _awaited(Client.drop_collection)
    label = _awaited(Client.label)
    accept = _awaited(Client.accept)

    async def copy_collection(
        self,
        name: str,
        to: "AsyncClient | Client",
        *,
        metric: Metric | None = None,
        progress: Progress | None = None,
    ) -> Verified:
        """As `Client.copy_collection`, to a client of either kind."""
        target = cast(Client, to._blocking if isinstance(to, AsyncClient) else to)
        return await self._call(
            self._blocking.copy_collection, name, target, metric=metric, progress=progress
        )
