"""Child processes: the services under the launcher, the solver's workers and the proxy's relay.

Parent and child exchange pickled messages on the child's stdin and stdout, which unlike a command line are
private. The pipe closes however the parent ends, SIGKILL included, so no child is ever orphaned.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any

CLOSED = (EOFError, OSError, ValueError, pickle.UnpicklingError)  # at either end, or inside a message


class Child(subprocess.Popen[bytes]):
    """Runs Python with these arguments. Ctrl-C reaches only the parent, which decides what stops first."""

    stdin: IO[bytes]
    stdout: IO[bytes]

    def __init__(self, *arguments: str, **options: Any) -> None:
        # -P: a folder called veilsearch in the working directory must not stand in for the package.
        command, pipe = [sys.executable, "-P", *arguments], subprocess.PIPE
        super().__init__(command, stdin=pipe, stdout=pipe, start_new_session=True, **options)

    def ask(self, message: object) -> Any:
        self.send(message)
        return self.receive()

    def send(self, message: object) -> None:
        with suppress(*CLOSED):  # `receive` reports it
            pickle.dump(message, self.stdin)
            self.stdin.flush()

    def receive(self) -> Any:
        """The child's next message. Raise it if it is an exception, or ChildProcessError if there is none."""
        try:
            message = pickle.load(self.stdout)
        except CLOSED:
            raise ChildProcessError(f"ended with status {self.stop(grace_s=1)}") from None
        if isinstance(message, Exception):
            raise message
        return message

    def stop(self, grace_s: float = 0) -> int:
        """Kill the child unless it ends by itself in time, close its pipes, and return its status."""
        with suppress(subprocess.TimeoutExpired):
            self.wait(grace_s)
        self.kill()
        with suppress(BrokenPipeError), self:
            pass
        return self.wait()


def listen(on_orphaned: Callable[[], object] = lambda: os._exit(0)) -> SimpleQueue[Any]:
    """In a child: the parent's messages. A thread reads them, so even a busy child sees the parent go."""
    inbox: SimpleQueue[Any] = SimpleQueue()

    def read() -> None:
        with suppress(*CLOSED), open(sys.stdin.fileno(), "rb", closefd=False) as pipe:
            while True:
                inbox.put(pickle.load(pipe))
        on_orphaned()

    threading.Thread(target=read, daemon=True).start()
    return inbox


def reply(message: object) -> None:
    """In a child: send a message to the parent, or an exception for it to raise."""
    with suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb", closefd=False) as pipe:
        pickle.dump(message, pipe)
