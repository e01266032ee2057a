"""`oblivious`: its options and its metrics. Records have no lasting place, so it has an engine of its own."""

from typing import Annotated

import msgspec

from veilsearch.client.errors import InvalidInput
from veilsearch.client.schemes.base import Options, Scheme
from veilsearch.client.schemes.sketch.model import METRICS


class ObliviousOptions(Options, frozen=True):
    candidates: Annotated[int, msgspec.Meta(ge=16, le=512)] = 72  # the paths that each operation reads
    capacity: Annotated[int, msgspec.Meta(ge=0, le=2**24)] = 0  # the least; it grows as needed
    metadata_bytes: Annotated[int, msgspec.Meta(ge=16, le=16_384)] = 120  # for a record's id and metadata
    filters: bool = False  # whether the client holds all metadata

    @property
    def batch(self) -> int:
        """How many records one operation can get, replace or delete."""
        return min(self.candidates // 4, 64)


class Oblivious(Scheme):
    engine = "oblivious"
    exact = False
    server_learns = "nothing more, and not whether an operation is a query, a get or a write"
    options_type = ObliviousOptions
    options: ObliviousOptions

    @classmethod
    def check_metric(cls, metric: str, options: Options) -> None:
        if metric not in METRICS:
            raise InvalidInput(
                f'oblivious takes {", ".join(METRICS)}, not {metric}; scheme="brute" hides queries under any'
            )
