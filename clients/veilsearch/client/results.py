"""What the library returns. No `repr` here shows an object or its metadata, since reprs end up in logs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, overload


@dataclass(frozen=True, slots=True)
class Cost:
    """What an operation took. Bytes are those of its messages, without HTTP/2 and TCP framing."""

    rounds: int
    bytes_sent: int
    bytes_received: int
    seconds: float


@dataclass(slots=True, eq=False)  # not frozen, which would triple the time to make one
class Record:
    """A stored object with its id and metadata, decrypted. `payload_size` is in bytes, or None."""

    id: str
    object: Any = field(repr=False)
    metadata: dict[str, Any] = field(repr=False)
    payload_size: int | None = field(repr=False)


@dataclass(slots=True, eq=False)
class Hit(Record):
    """A record that a search found, with its `distance` from the query under the collection's metric."""

    distance: float


@dataclass(frozen=True, slots=True, eq=False)
class Result(Sequence[Hit]):
    """A search's hits, as a sequence ordered by (distance, id).

    `exact` is whether they are sure to be the true nearest. `examined` counts the records that were compared
    with the query, or that an `aspe` server ranked. The results of one `query_many` share one `cost`.
    """

    hits: list[Hit]
    exact: bool
    cost: Cost
    examined: int = 0

    @overload
    def __getitem__(self, index: int) -> Hit: ...
    @overload
    def __getitem__(self, index: slice) -> list[Hit]: ...
    def __getitem__(self, index: int | slice) -> Hit | list[Hit]:
        return self.hits[index]

    def __len__(self) -> int:
        return len(self.hits)


@dataclass(frozen=True, slots=True)
class Info:
    """A collection's size and settings, and what its scheme shows the server, from `Collection.info`."""

    name: str
    count: int
    metric: str
    extractor: str | None  # None unless it is a collection of images
    scheme: str
    options: dict[str, Any]
    exact: bool
    server_learns: str
    form: str | None  # how objects are stored; None until the first is
    dimensions: int | None
    columns: list[str] | None = field(repr=False)
    version: int  # how many commits there have been under this name
    format: int


@dataclass(frozen=True, slots=True)
class Verified:
    """How many records, pages and payloads `Collection.verify` read and found sound."""

    records: int
    pages: int
    payloads: int


@dataclass(frozen=True, slots=True)
class Member:
    """One who was granted a key to a collection: whether they may `write`, and may open `payloads`."""

    name: str
    write: bool
    payloads: bool
