"""Measurements of the link: what one operation cost, and what a round and a byte cost in general."""

import time
from collections import deque
from dataclasses import dataclass, field
from operator import itemgetter
from statistics import median_low
from typing import NamedTuple

from veilsearch.client.results import Cost

SHORT_ROUND_S = 0.001  # loopback is quicker than this
# A busy machine can delay one round by this much on any link, and the quickest of n rounds by an n-th of it.
BUSY_ROUND_S = 0.05
ASSUMED_BYTE_S, LEAST_BYTE_S = 8 / 10e6, 8 / 10e9  # 10 Mbit/s until measured, and at most 10 Gbit/s
GROUP_ROUNDS, TELLING_BYTES = 16, 8192  # bandwidth comes from the smallest and the largest rounds


@dataclass
class Meter:
    """The running totals of one operation."""

    rounds: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    started: float = field(default_factory=time.perf_counter)

    def cost(self) -> Cost:
        return Cost(self.rounds, self.bytes_sent, self.bytes_received, time.perf_counter() - self.started)


class Prices(NamedTuple):
    round_s: float  # the paper's τ_rtl
    byte_s: float  # times a page's size, its τ_node


class LinkTimes:
    """What a round and a byte cost on this link, estimated from recent rounds."""

    def __init__(self) -> None:
        self._rounds: deque[tuple[float, int]] = deque(maxlen=64)
        self._byte_s = ASSUMED_BYTE_S
        self._prices: Prices | None = None
        self._unpriced = 0

    def observe(self, seconds: float, received_bytes: int) -> None:
        self._rounds.append((seconds, received_bytes))
        self._unpriced += 1

    def prices(self) -> Prices | None:
        """None unless the rounds have shown that the link is long enough for a round to be worth bytes."""
        # On a LAN, estimating for every query would take a hundredth of its time.
        if self._unpriced > len(self._rounds) // 8:
            self._unpriced, self._prices = 0, self._estimate()
        return self._prices

    def _estimate(self) -> Prices | None:
        rounds = sorted(self._rounds.copy(), key=itemgetter(1))
        # Queues and busy machines only ever add time, so the quickest rounds are the nearest to the truth.
        if group := min(len(rounds) // 2, GROUP_ROUNDS):
            (small_s, small_bytes), (large_s, large_bytes) = min(rounds[:group]), min(rounds[-group:])
            # Rounds of one size cannot tell delay from bandwidth, and then the last estimate stands.
            if large_bytes > 1.5 * small_bytes + TELLING_BYTES:
                self._byte_s = max((large_s - small_s) / (large_bytes - small_bytes), LEAST_BYTE_S)
        typical_s = median_low(seconds - size * self._byte_s for seconds, size in rounds)
        # A long link delays every round alike. A busy machine scatters them, and lifts even the quickest.
        quickest_s = min(rounds)[0]
        scatter_s = median_low(seconds for seconds, _ in rounds[:GROUP_ROUNDS]) - quickest_s
        if min(quickest_s - scatter_s / 3, typical_s) <= max(SHORT_ROUND_S, BUSY_ROUND_S / len(rounds)):
            return None
        return Prices(typical_s, self._byte_s)
