"""Fair turns at a slot's head.

Under compare-and-swap alone, a writer on a long link or a busy machine would lose to quicker ones for ever.
So commits that will be retried queue, and one that loses keeps the turn for its retry. Turns only order
commits: whether one is stored never depends on them.
"""

import asyncio
from weakref import WeakValueDictionary

KEPT_S = 0.5  # how long a loser's retry is waited for, which is also what a killed writer costs the others


class Turn:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()  # it wakes its waiters in order
        self._kept: dict[bytes, asyncio.TimerHandle] = {}  # by lease; there is at most one

    async def take(self, lease: bytes) -> None:
        if timer := self._kept.pop(lease, None):
            timer.cancel()
        else:
            await self._lock.acquire()

    def keep_for(self, lease: bytes) -> None:
        self._kept[lease] = asyncio.get_running_loop().call_later(KEPT_S, self.release)

    def give_up(self, lease: bytes) -> None:
        """The loser will not retry after all."""
        if timer := self._kept.get(lease):
            timer.cancel()
            self.release()

    def release(self) -> None:
        self._kept.clear()
        self._lock.release()


class Turns:
    def __init__(self) -> None:
        self._turns: WeakValueDictionary[bytes, Turn] = WeakValueDictionary()

    def at(self, slot: bytes) -> Turn:
        return self._turns.setdefault(slot, Turn())
