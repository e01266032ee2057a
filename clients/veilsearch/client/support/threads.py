"""Work beside the caller's. An executor would refuse it once the interpreter has begun to shut down."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def beside(work: Callable[[], T]) -> Iterator[Future[T]]:
    """Run `work` on a thread of its own. Leaving the block waits for it, and raises what it raised."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="veilsearch-build")
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread after the main one has ended
        run()
    try:
        yield outcome
    finally:
        outcome.exception()
    outcome.result()
