"""LPSolverService: a stream of requests, handed to a pool of worker processes.

Workers start with the first request, so a deployment that outsources nothing never loads a solver. They
are processes because only killing one reliably ends a solve that is out of time.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from grpc.aio import ServicerContext

from veilsearch.services.children import Child
from veilsearch.services.errors import CannotSolve, TooSlow
from veilsearch.v1.solver_pb2 import SolveReply, SolveRequest
from veilsearch.v1.solver_pb2_grpc import LPSolverServiceServicer

START_TIMEOUT_S = 120.0
# POT would otherwise import whichever of these is installed, which takes seconds.
WORKER_ENVIRONMENT = {
    **{f"POT_BACKEND_DISABLE_{name}": "1" for name in ("PYTORCH", "JAX", "CUPY", "TENSORFLOW")},
    "OMP_NUM_THREADS": "1",
}


class WorkerPool:
    def __init__(self, workers: int | None, time_limit_s: float) -> None:
        self.size, self._time_limit_s = workers or os.cpu_count() or 1, time_limit_s
        self._turns, self._waiters = asyncio.Semaphore(self.size), ThreadPoolExecutor(self.size, "waiter")
        self._idle: list[Child] = []

    async def solve(self, request: SolveRequest) -> SolveReply:
        async with self._turns:
            worker = await self._worker()
            try:
                reply: SolveReply = await self._wait(worker, lambda: worker.ask(request), self._time_limit_s)
                return reply
            finally:
                self._idle.append(worker)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().stop()

    async def _worker(self) -> Child:
        while self._idle:
            if (worker := self._idle.pop()).poll() is None:
                return worker
        arguments = "-m", "veilsearch.services.solver_worker", str(self._time_limit_s)
        worker = Child(*arguments, env=os.environ | WORKER_ENVIRONMENT)
        await self._wait(worker, worker.receive, START_TIMEOUT_S)
        return worker

    async def _wait(self, worker: Child, exchange: Callable[[], Any], timeout_s: float) -> Any:
        """A worker that does not answer is killed, also when it is the client that has left."""
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._waiters.submit(exchange)), timeout_s)
        except ChildProcessError:
            raise CannotSolve("a worker of the solver died; try again") from None
        except TimeoutError:
            worker.stop()
            raise TooSlow(
                f"the problems were not solved within {timeout_s:g} s; solve them locally"
            ) from None
        except (CannotSolve, asyncio.CancelledError):
            worker.stop()
            raise


class SolverServicer(LPSolverServiceServicer):
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool

    async def Solve(
        self, requests: AsyncIterator[SolveRequest], context: ServicerContext[Any, Any]
    ) -> AsyncIterator[SolveReply]:
        # A stream reads only as far ahead as there are workers, which bounds its memory and its share.
        pending: asyncio.Queue[asyncio.Task[SolveReply] | None] = asyncio.Queue()
        room = asyncio.Semaphore(self._pool.size)

        async def take() -> None:
            try:
                async for request in requests:
                    await room.acquire()
                    pending.put_nowait(asyncio.create_task(self._pool.solve(request)))
            finally:
                pending.put_nowait(None)

        taking = asyncio.create_task(take())
        try:
            while solving := await pending.get():
                yield await solving
                room.release()
            await taking  # which raises the refusal of a request, if that is what ended it
        finally:
            left = [taking, *filter(None, (pending.get_nowait() for _ in range(pending.qsize())))]
            for task in left:
                task.cancel()
            await asyncio.gather(*left, return_exceptions=True)
