"""What reading a file of objects gives, and which kinds of object each metric takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

from veilsearch.client.files.chunks import Column

# vector: a row of a 2-D array; text: a str; set: a set of items; categories: a list of str;
# signature: points and weights; graph: node labels and edges; image: a path.
Kind = Literal["vector", "text", "set", "categories", "signature", "graph", "image"]

_KINDS: dict[str, tuple[Kind, ...]] = {
    "edit": ("text",),
    "emd": ("signature",),
    "graph": ("graph",),
    "jaccard": ("set", "categories", "vector"),
    "bits": ("text", "vector"),
    "hamming": ("vector", "categories", "text"),
}


def kinds_for(metric: str) -> tuple[Kind, ...]:
    return _KINDS.get(metric, ("vector",))


@dataclass
class Dataset:
    """The records of one file. Its `repr` shows none of them."""

    objects: Column = field(repr=False)
    kind: Kind
    summary: str
    ids: Sequence[str] | None = field(default=None, repr=False)
    metadata: Sequence[dict[str, Any]] | None = field(default=None, repr=False)
    columns: list[str] | None = field(default=None, repr=False)  # the names of the object's columns
    ignored: Sequence[str] = field(default=(), repr=False)  # the columns that were given no role
    kept: NDArray[Any] | None = field(default=None, repr=False)  # which rows were read, if some were skipped

    def __len__(self) -> int:
        return len(self.objects)
