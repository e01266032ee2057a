"""A form of object together with a distance: all that a scheme knows about the data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.metrics.forms import Batch, Form

Matrix = NDArray[np.float64]


def _unchanged(distances: Matrix) -> Matrix:
    return distances


@dataclass(frozen=True)
class Space:
    """Objects of one form under one distance. `open_space` gives the one for a collection."""

    form: Form
    # A matrix, from each object of one batch to each of another. A pair's distance never depends on the rest
    # of the batches, or equal objects would not tie.
    distances: Callable[[Batch, Batch], Matrix]
    # Where users' distance is not a metric but grows with one, schemes work in the metric, and convert.
    to_reported: Callable[[Matrix], Matrix] = _unchanged
    from_reported: Callable[[Matrix], Matrix] = _unchanged
    # Rounding lets computed distances break the triangle inequality, so bounds give way by this much.
    relative_slack: float = 1e-9
    absolute_slack: float = 1e-150
    # Raises InvalidInput if these objects show that the distance is not a metric.
    spot_check: Callable[[Batch], None] = lambda objects: None
    # For a costly distance: from a batch of one to each of another, a cheap value that is never above the
    # distance. A value beyond the given limit need not be tight.
    lower_bounds: Callable[[Batch, Batch, float], Matrix] | None = None
