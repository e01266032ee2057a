"""The SQLite files that this process has open, which it closes before it forks or exits."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class OpenFile(Protocol):
    def disconnect(self) -> bool: ...

    def close(self) -> bool: ...


class Process:
    def __init__(self) -> None:
        # Reentrant, because the garbage collector may close a client at any moment.
        self.changed = threading.Condition()
        self.open_files: dict[OpenFile, None] = {}  # the least recently used first
        self._working: list[int] = []  # threads that have a connection or a lock
        self._forks = 0

    @contextmanager
    def no_fork(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self.changed:
            while self._forks and thread not in self._working:
                self.changed.wait()
            self._working.append(thread)
        try:
            yield
        finally:
            with self.changed:
                self._working.remove(thread)
                self.changed.notify_all()

    def before_fork(self) -> None:
        self.changed.acquire()
        self._forks += 1
        self.changed.wait_for(lambda: set(self._working) <= {threading.get_ident()})
        self.disconnect()

    def after_fork_in_parent(self) -> None:
        self._forks -= 1
        self.changed.notify_all()
        self.changed.release()

    def after_fork_in_child(self) -> None:
        self.changed, self._forks = threading.Condition(), 0

    def disconnect(self) -> None:
        for file in list(self.open_files):
            file.disconnect()


process = Process()
atexit.register(process.disconnect)  # the interpreter would close connections in any order
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=process.before_fork,
        after_in_parent=process.after_fork_in_parent,
        after_in_child=process.after_fork_in_child,
    )
