"""The gate that every call passes: its token, its client's share, metrics and the log."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, aclosing
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext

from veilsearch.services import monitoring
from veilsearch.services.errors import REFUSED, BadRequest, Refusal
from veilsearch.services.shares import Call, Shares, current_call
from veilsearch.v1.text import redacted

if TYPE_CHECKING:
    from veilsearch.services.credentials import Credentials

log = logging.getLogger("veilsearch.services")

Context = ServicerContext[bytes, bytes]

# Any other method needs a write token, so a new one is closed until it is listed.
READING = {"Read", "List", "Get", "Solve", "Watch", "ServerReflectionInfo"}
# Probes carry no token. To read one's request would let anyone make gRPC buffer the largest message.
PROBE, PROBES_AT_ONCE = "Check", 64
OPERATORS_FAULTS = {"FAILED_PRECONDITION", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}
REQUEST_COPIES = 3  # as it came, parsed, and as the Python objects that are taken from it


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, credentials: "Credentials | None", shares: Shares, *, measuring: bool) -> None:
        self._credentials, self._shares = credentials, shares
        self._probes = Shares(PROBES_AT_ONCE, 0)
        self._measuring = measuring  # a round is spared the cost of metrics that nobody collects
        self._draining = False
        monitoring.OPEN_CALLS.set_function(lambda: len(shares.calls()))
        monitoring.HELD_BYTES.set_function(lambda: sum(call.held_bytes for call in shares.calls()))

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if handler is None:
            return handler
        method = details.method.rpartition("/")[2]

        async def serve(_: AsyncIterator[bytes], context: Context) -> None:
            await self._serve(method, handler, context)

        # On the wire every kind of call is two streams of bytes, so nothing is parsed for a stranger.
        return grpc.stream_stream_rpc_method_handler(serve)

    async def drain(self) -> None:
        """Wait until no call is at work. Query streams end after their present round."""
        self._draining = True
        while not all(call.idle for call in self._shares.calls()):
            await asyncio.sleep(0.02)

    def _admit(self, method: str, context: Context) -> AbstractContextManager[Call]:
        if method == PROBE:
            return self._probes.admit(_address(context), may_write=False)
        metadata: Any = context.invocation_metadata()
        token = self._credentials and self._credentials.authenticate(dict(metadata).get("authorization"))
        return self._shares.admit((_address(context), token), may_write=not token or token.may_write)

    async def _serve(self, method: str, handler: Any, context: Context) -> None:
        client, status, reason = _address(context), "CANCELLED", ""
        try:
            with self._admit(method, context) as call:
                current_call.set(call)
                await self._run(method, handler, context, call)
            status = "OK"
        except Refusal as refusal:
            status, reason = refusal.status, redacted(refusal)
        except grpc.aio.BaseError:
            pass  # the client has left, or the server has stopped
        except Exception:
            status, reason = "INTERNAL", "it failed; see its log"
            log.exception("%s from %s failed", method, client)
        finally:
            monitoring.CALLS.labels(method, status).inc()
            log.log(_level(status), "%s from %s: %s %s", method, client, status, reason)
        if status not in ("OK", "CANCELLED"):
            await context.abort(grpc.StatusCode[status], reason, (REFUSED,))

    async def _requests(self, method: str, handler: Any, context: Context, call: Call) -> AsyncIterator[Any]:
        received = monitoring.RECEIVED_BYTES.labels(method)
        seconds = monitoring.REQUEST_SECONDS.labels(method)
        rests = method in ("Read", "Append")
        while isinstance(body := await (call.wait_idle(context.read()) if rests else context.read()), bytes):
            started = time.perf_counter()
            call.hold_request(REQUEST_COPIES * len(body))
            try:
                request = handler.request_deserializer(body)
            except DecodeError:
                raise BadRequest(f"the request is not a well-formed message for {method}") from None
            yield request
            if self._measuring:
                received.inc(len(body))
                seconds.observe(time.perf_counter() - started)
            if rests and self._draining:
                return

    async def _run(self, method: str, handler: Any, context: Context, call: Call) -> None:
        if method == PROBE:
            await context.write(handler.response_serializer(await handler.unary_unary()))
            return
        if method not in READING:
            call.require_writer()
        requests, sent = self._requests(method, handler, context, call), monitoring.SENT_BYTES.labels(method)
        argument = requests if handler.request_streaming else await anext(requests, None)
        if argument is None:
            raise BadRequest(f"{method} needs a request")
        if handler.response_streaming:
            behaviour = handler.stream_stream or handler.unary_stream
            async with aclosing(behaviour(argument, context)) as replies:
                async for reply in replies:
                    await context.write(body := handler.response_serializer(reply))
                    if self._measuring:
                        sent.inc(len(body))
        else:
            reply = await (handler.stream_unary or handler.unary_unary)(argument, context)
            await context.write(handler.response_serializer(reply))
        if not handler.request_streaming:
            await anext(requests, None)  # which ends the timing of the one request


def _address(context: Context) -> str:
    return context.peer().rpartition(":")[0]


def _level(status: str) -> int:
    if status in ("OK", "CANCELLED"):
        return logging.DEBUG
    return logging.WARNING if status in OPERATORS_FAULTS else logging.INFO
