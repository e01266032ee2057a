"""Work beside the caller's. An executor would refuse it once the interpreter has begun to shut down."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Worker:
    """One thread for the length of a `with` block. A thread for each task would leave a heap behind."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        # A daemon, since a generator that is dropped inside the block may never leave it.
        self._thread = threading.Thread(target=self._run, name="veilsearch-build", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._tasks.put(None)
        self._thread.join()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        self._tasks.put((task, outcome))
        return outcome

    def _run(self) -> None:
        for task, outcome in iter(self._tasks.get, None):
            try:
                outcome.set_result(task())
            except BaseException as error:
                outcome.set_exception(error)
