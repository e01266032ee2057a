"""Lets one client's threads share the download of an inner page that several of them lack."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

Pages = dict[bytes, bytes]  # sealed, by address


class Downloads:
    def __init__(self) -> None:
        self._under_way: dict[bytes, Future[Pages]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def sharing(self, addresses: Iterable[bytes], came: Pages) -> Iterator[list[bytes]]:
        """Give the addresses that no other thread is fetching, for the caller to fetch into `came`.

        Afterwards `came` gains what the others fetched, which lacks the pages of a thread that failed.
        """
        ours: Future[Pages] = Future()
        with self._lock:
            owners = {address: self._under_way.setdefault(address, ours) for address in addresses}
        claimed = [address for address, owner in owners.items() if owner is ours]
        try:
            yield claimed
        finally:
            with self._lock:
                for address in claimed:
                    del self._under_way[address]
            ours.set_result({address: came[address] for address in claimed if address in came})
        for address, owner in owners.items():
            if owner is not ours and address in (theirs := owner.result()):
                came[address] = theirs[address]
