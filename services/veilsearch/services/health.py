"""gRPC's standard health service. A process runs one service, so every name gets the same status."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

log = logging.getLogger("veilsearch.services")

NAME = "grpc.health.v1.Health"
FRESH_S = 1.0  # anyone may ask, so the storage is probed at most this often
PATIENCE_S = 3.0  # below the default timeout of `veilsearch health`


class Health:
    """SERVING while `probe` returns in time, and the process is not stopping."""

    def __init__(self, probe: Callable[[], None]) -> None:
        self.stopping = False
        self._probe, self._prober = probe, ThreadPoolExecutor(1, "prober")  # so that it waits behind no query
        self._probing: asyncio.Future[bool] | None = None
        self._probed_at, self._well = 0.0, True

    def handlers(self, service: str) -> list[grpc.GenericRpcHandler]:
        """`Check` is also under the service's own name, where an ingress that routes by path can find it."""
        codecs = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        check = grpc.unary_unary_rpc_method_handler(self._check, *codecs)
        watch = grpc.unary_stream_rpc_method_handler(self._watch, *codecs)
        return [
            grpc.method_handlers_generic_handler(NAME, {"Check": check, "Watch": watch}),
            grpc.method_handlers_generic_handler(service, {"Check": check}),
        ]

    async def _check(self, *_: object) -> HealthCheckResponse:
        if not self._probing or (self._probing.done() and time.monotonic() > self._probed_at + FRESH_S):
            self._probing = asyncio.wrap_future(self._prober.submit(self._is_well))
        await asyncio.wait([probing := self._probing], timeout=PATIENCE_S)
        well = probing.done() and probing.result() and not self.stopping
        return HealthCheckResponse(status="SERVING" if well else "NOT_SERVING")

    async def _watch(self, *_: object) -> AsyncIterator[HealthCheckResponse]:
        last = None
        while True:
            if (reply := await self._check()) != last:
                yield (last := reply)
            if self.stopping:
                return
            await asyncio.sleep(FRESH_S)

    def _is_well(self) -> bool:
        """The cause goes to the log, once, and not to callers, who have shown no token."""
        try:
            self._probe()
            self._well = True
        except Exception as error:
            if self._well:
                log.warning("not serving: %s", error)
            self._well = False
        self._probed_at = time.monotonic()
        return self._well
