"""The gRPC faces of IndexService and BlobStore: they move messages, and keep slow work off the event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import aclosing
from itertools import count, repeat
from typing import Any

from grpc.aio import ServicerContext

from veilsearch.services import blobs, index
from veilsearch.services.shares import current_call
from veilsearch.services.storage.base import Storage
from veilsearch.services.turns import Turns
from veilsearch.v1.blobs_pb2 import GetReply, GetRequest, PutReply, PutRequest
from veilsearch.v1.blobs_pb2_grpc import BlobStoreServicer
from veilsearch.v1.index_pb2 import (
    DropReply,
    DropRequest,
    ListReply,
    ListRequest,
    ReadReply,
    ReadRequest,
    WriteReply,
    WriteRequest,
)
from veilsearch.v1.index_pb2_grpc import IndexServiceServicer

HEARTBEAT_S = 0.25
BUCKET_READERS = 32


class IndexServicer(IndexServiceServicer):
    """Writes have threads of their own, so that those which wait for a lock hold up no query."""

    def __init__(self, storage: Storage, writers: Executor) -> None:
        self._storage, self._writers, self._turns = storage, writers, Turns()

    async def Read(
        self, requests: AsyncIterator[ReadRequest], context: ServicerContext[Any, Any]
    ) -> AsyncIterator[ReadReply]:
        # On SQLite, reads stay on the event loop: its readers never wait, and a hop to a thread costs more
        # than a round's pages. A long reply gives way to other streams after each part.
        call = current_call.get()
        async for request in requests:
            if commits := request.HasField("commit"):
                call.require_writer()
            replies, more = index.read(self._storage, request, call.hold), True
            # A lookup may load or scan a large table, and a commit waits for the disk.
            blocks = self._storage.remote or commits or bool(request.lookups)
            while more:
                reply = await asyncio.to_thread(replies.__next__) if blocks else next(replies)
                blocks, more = self._storage.remote, reply.more
                yield reply
            replies.close()

    def Write(
        self, requests: AsyncIterator[WriteRequest], context: ServicerContext[Any, Any]
    ) -> AsyncIterator[WriteReply]:
        return self._writes(requests, repeat(index.Write(self._storage, current_call.get().hold)))

    def Append(
        self, requests: AsyncIterator[WriteRequest], context: ServicerContext[Any, Any]
    ) -> AsyncIterator[WriteReply]:
        return self._writes(requests, (index.Write(self._storage, current_call.get().hold) for _ in count()))

    async def _writes(
        self, requests: AsyncIterator[WriteRequest], writes: Iterator[index.Write]
    ) -> AsyncIterator[WriteReply]:
        """Give each request to the next of `writes`."""
        async for request in requests:
            write = next(writes)
            if turn := self._turns.at(request.slot) if request.retries else None:
                await turn.take(request.lease)
            try:
                async with aclosing(_heartbeats(work := self._writers.submit(write.take, request))) as beats:
                    async for _ in beats:
                        yield WriteReply()
            finally:
                if turn and write.lost:
                    turn.keep_for(request.lease)
                elif turn:
                    turn.release()
            if request.abandon:
                self._turns.at(request.slot).give_up(request.lease)
            yield WriteReply(head=work.result())

    async def List(
        self, requests: AsyncIterator[ListRequest], context: ServicerContext[Any, Any]
    ) -> AsyncIterator[ListReply]:
        call = index.OwnerCall(self._storage)
        yield ListReply(challenge=call.challenge)
        if request := await anext(requests, None):
            for reply in await asyncio.to_thread(call.listing, request):
                yield reply

    async def Drop(
        self, requests: AsyncIterator[DropRequest], context: ServicerContext[Any, Any]
    ) -> AsyncIterator[DropReply]:
        call = index.OwnerCall(self._storage)
        yield DropReply(challenge=call.challenge)
        if request := await anext(requests, None):
            async with aclosing(_heartbeats(work := self._writers.submit(call.drop, request))) as beats:
                async for _ in beats:
                    yield DropReply()
            yield DropReply(head=work.result())


class BlobServicer(BlobStoreServicer):
    def __init__(self, storage: Storage, writers: Executor) -> None:
        self._storage, self._writers = storage, writers
        self._readers = ThreadPoolExecutor(BUCKET_READERS, "veilsearch-blobs") if storage.remote else None

    async def Put(self, requests: AsyncIterator[PutRequest], context: ServicerContext[Any, Any]) -> PutReply:
        upload, work = blobs.Upload(self._storage), None
        try:
            async for request in requests:
                await asyncio.wrap_future(work := self._writers.submit(upload.take, request))
            await asyncio.wrap_future(work := self._writers.submit(upload.flush))
        finally:
            if work:  # which may still be running, if the client has left
                work.add_done_callback(lambda _: self._writers.submit(upload.close))
        return PutReply()

    async def Get(self, request: GetRequest, context: ServicerContext[Any, Any]) -> AsyncIterator[GetReply]:
        replies = blobs.get(self._storage, request, self._readers, current_call.get().hold)
        while (reply := await asyncio.to_thread(next, replies, None)) is not None:
            yield reply


async def _heartbeats(work: Future[Any]) -> AsyncGenerator[None, None]:
    """Yield now and then until the work is done, so that the client does not take it for silence."""
    waited = asyncio.wrap_future(work)
    try:
        while not (await asyncio.wait([waited], timeout=HEARTBEAT_S))[0]:
            yield
        waited.result()
    finally:
        waited.cancel()  # if the client has left, and only if the work has not begun
