"""Cutting a series into batches of about one size, as messages and rounds need."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def by_size(
    items: Iterable[T], size_of: Callable[[T], int], full_size: int, most_items: float = math.inf
) -> Iterator[list[T]]:
    """A batch ends with the item that fills it. None is empty."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= full_size or len(batch) >= most_items:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
