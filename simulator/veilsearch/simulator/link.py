"""The description of a network link, and the named profiles."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from types import MappingProxyType

from veilsearch.client.errors import InvalidInput

MAX_DELAY_MS = 3_600_000
MIN_MBIT = 0.001


@dataclass(frozen=True)
class Link:
    """A network link for a Proxy to simulate.

    Up is from the client to the target. A rate is in 10⁶ bits a second, and None is unlimited.
    An empty round trip takes from `rtt_ms` to `rtt_ms + jitter_ms`.
    """

    rtt_ms: float = 0.0
    down_mbit: float | None = None
    up_mbit: float | None = None
    jitter_ms: float = 0.0

    def __post_init__(self) -> None:
        for name in ("rtt_ms", "jitter_ms"):
            self._require(name, 0, MAX_DELAY_MS, f"from 0 to {MAX_DELAY_MS:,}")
        for name in ("down_mbit", "up_mbit"):
            if getattr(self, name) is not None:
                self._require(name, MIN_MBIT, math.inf, f"of at least {MIN_MBIT}, or left out for no limit")

    @staticmethod
    def named(profile: str) -> "Link":
        """The link of a profile: lan, wan, mobile or satellite. Any other name raises InvalidInput."""
        if profile not in PROFILES:
            raise InvalidInput(f"there is no profile {profile!r}; choose from {', '.join(PROFILES)}")
        return PROFILES[profile]

    def _require(self, name: str, low: float, high: float, wanted: str) -> None:
        value = getattr(self, name)
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
        if not (math.isfinite(number) and low <= number <= high):
            raise InvalidInput(f"{name} must be a number {wanted}; got {value!r}")
        object.__setattr__(self, name, number)  # a NumPy scalar would not go into JSON


PROFILES: Mapping[str, Link] = MappingProxyType(
    {
        "lan": Link(rtt_ms=1, down_mbit=1000, up_mbit=1000),
        "wan": Link(rtt_ms=40, down_mbit=100, up_mbit=100),
        "mobile": Link(rtt_ms=80, down_mbit=10, up_mbit=10),
        "satellite": Link(rtt_ms=600, down_mbit=20, up_mbit=20),
    }
)
