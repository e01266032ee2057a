"""Frees this process's claims when SIGTERM or SIGHUP is about to end it."""

import os
import signal
import threading
from collections.abc import Callable

GRACE_S = 5.0  # how long a silent server can delay a signal's effect; container engines allow 10 s
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]

_releases: set[Callable[[], None]] = set()


def register(release: Callable[[], None]) -> None:
    """Call `release` before a stop signal ends the process. The program's threads keep running meanwhile."""
    _releases.add(release)
    handle_stop_signals()


def unregister(release: Callable[[], None]) -> None:
    _releases.discard(release)


def handle_stop_signals() -> None:
    """Leave alone a signal that the program handles or ignores. Only the main thread can set a handler."""
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, _on_stop_signal)


def _release_all() -> None:
    for release in list(_releases):
        release()


def _on_stop_signal(number: int, _frame: object) -> None:
    """The work is left to a thread, since the interrupted code may hold locks that a release needs."""
    signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_release_and_die, args=[number], name="veilsearch-stop", daemon=False).start()


def _release_and_die(number: int) -> None:
    releasing = threading.Thread(target=_release_all, name="veilsearch-release")
    releasing.start()
    releasing.join(GRACE_S)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process is immune to a signal's default action
