"""A study's data: records to store, queries held out from them, and the true distances between the two."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.metrics import Batch, Matrix, Space, infer_layout, open_space
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.metrics.registry import built_in


@dataclass(frozen=True)
class Workload:
    name: str
    metric: str
    records: Batch
    warm_up: Batch  # queries that are never measured, for a client to learn its link from
    repeats: list[Batch]  # each repeat has queries of its own

    @classmethod
    def hold_out(
        cls, name: str, metric: str, objects: Sequence[Any] | Batch, queries: int, repeats: int, seed: int
    ) -> Self:
        """Shuffle, and set aside `queries` for each repeat: fewer if that would take over half the data."""
        groups = repeats + 1
        if not (queries := min(queries, len(objects) // (2 * groups))):
            raise InvalidInput(
                f"{name} has {len(objects)} records, but {repeats} repeats need {2 * groups}; use more data"
            )
        shuffled = (objects if isinstance(objects, np.ndarray) else boxed(objects))[
            np.random.default_rng(seed).permutation(len(objects))
        ]
        warm_up, *measured = np.split(shuffled[: groups * queries], groups)
        return cls(name, metric, shuffled[groups * queries :], warm_up, measured)

    def shortened(self, queries: int) -> Self:
        return replace(self, repeats=[batch[:queries] for batch in self.repeats])

    @cached_property
    def space(self) -> Space:
        return open_space(self.metric, infer_layout(self.metric, as_given(self.records), _label))

    @cached_property
    def prepared(self) -> Batch:
        return self.prepare(self.records)

    def prepare(self, objects: Batch) -> Batch:
        return self.space.form.prepare(as_given(objects), _label)

    def distances(self, query: Any) -> Matrix:
        """From a query to every record, by brute force, as a client would report them."""
        return self.space.to_reported(self.space.distances(self.prepare(boxed([query])), self.prepared)[0])


@dataclass(frozen=True)
class Sampling:
    """The settings that make a workload of one file."""

    data: str  # the file's name
    metric: str
    queries: int
    repeats: int
    seed: int

    def __post_init__(self) -> None:
        built_in(self.metric)

    def hold_out(self, objects: Sequence[Any] | Batch) -> Workload:
        return Workload.hold_out(self.data, self.metric, objects, self.queries, self.repeats, self.seed)


def as_given(objects: Batch) -> Any:
    """Objects as a user would pass them: an array of vectors, or a list of anything else."""
    return objects.tolist() if objects.dtype == object else objects


def _label(row: int) -> str:
    return "a record of the file"
