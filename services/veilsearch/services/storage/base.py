"""What the services ask of a storage backend. Every method is thread-safe and raises only a Refusal."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

from veilsearch.services.errors import CannotStore
from veilsearch.v1.chain import NO_VERSION, Version
from veilsearch.v1.manifest_pb2 import Manifest


class Unreachable(CannotStore):
    """A server behind the storage did not answer, so the request is worth repeating, here or at a replica."""

    status = "UNAVAILABLE"


class Vanished(CannotStore):
    """Something that a dump listed is no longer stored."""


@dataclass(frozen=True)
class Retention:
    grace_s: float = 300.0  # how long a retired item stays readable, for queries on an older snapshot
    lease_s: float = 86_400.0  # how long an upload waits for its commit


class StoredHead(NamedTuple):
    version: Version
    signed: bytes  # a serialised SignedManifest


class Usage(NamedTuple):
    """What the storage holds, over all collections."""

    stored_bytes: int  # including what waits for the sweep
    sweep_backlog: int  # the retired pages and blobs that a sweep has yet to remove


StoredRow = tuple[int, bytes, bytes, bytes]  # the number, address, key and tags of a Row


class RowChanges(NamedTuple):
    retired: Sequence[int]  # the numbers of the rows that were live before and are not after
    born: Sequence[StoredRow]  # the rows that are live after and were not before


@dataclass(frozen=True)
class Commit:
    """A manifest whose signature has been checked, with the lists that it pins."""

    manifest: Manifest
    head: StoredHead
    link: bytes
    added: Sequence[bytes]
    retired: Sequence[bytes]
    rows: Sequence[StoredRow] = ()  # each names an added page, and is retired and removed with it
    pages: Sequence[bytes] = ()  # to be staged, unless it has already lost

    def follows(self, head: StoredHead | None) -> bool:
        return (head.version if head else NO_VERSION) == (self.manifest.sequence - 1, self.manifest.parent)


class Part(IntEnum):
    """What a piece of a dump holds, in the order in which they come. Backup files store these numbers."""

    HEAD = 1  # a serialised SignedManifest
    LINK = 2  # oldest first, ending with the head's
    PAGE = 3
    ROW = 4  # a serialised Row, among the pages
    BLOB = 5  # an address
    DATA = 6  # the next bytes of the blob last named


Piece = tuple[Part, bytes]


class BlobWriter(Protocol):
    def write(self, data: bytes) -> None: ...

    def finish(self) -> None:
        """Make the blob durable, and only then fit to be committed."""

    def close(self) -> None: ...


class Storage(Protocol):
    remote: bool  # whether reads may wait for the network, and so must stay off an event loop

    def slots(self, owner: bytes | None = None) -> list[bytes]: ...

    def head(self, slot: bytes) -> StoredHead | None: ...

    def links(self, slot: bytes, after: int, last: int) -> list[bytes]: ...

    def pages(self, slot: bytes, addresses: Sequence[bytes]) -> Iterator[bytes]:
        """Those that are stored, in any order."""

    def rows(self, slot: bytes, before: int, after: int) -> RowChanges | None:
        """How the server table changed between two sequences, where it is empty at 0.

        None if a row that was live at either of them may have been removed since.
        """

    def stage(self, slot: bytes, lease: bytes, pages: Sequence[bytes]) -> None:
        """Store pages under a lease. One that is already stored stays as it is."""

    def commit(self, commit: Commit) -> StoredHead | None:
        """Apply it atomically and durably if its parent is the head, and return the head either way."""

    def abandon(self, slot: bytes, lease: bytes) -> None:
        """End a lease now. What a commit has added under it stays."""

    def create_blob(self, slot: bytes, lease: bytes, address: bytes) -> BlobWriter: ...

    def put_blobs(self, slot: bytes, lease: bytes, blobs: Sequence[tuple[bytes, bytes]]) -> None:
        """Store short blobs whole and durably, each an address and its bytes."""

    def read_blob(self, slot: bytes, address: bytes, offset: int, length: int) -> bytes:
        """Fewer bytes at the end of the blob, and none if it is not stored."""

    def sweep(self) -> None:
        """Remove what has outlived its grace period or its lease, and finish any purge that was cut short."""

    def dump(self, slot: bytes) -> Generator[Piece, None, None]:
        """The newest version, however many commits follow. Raise Vanished if a purge takes part of it."""

    def load(self, slot: bytes, pieces: Iterable[Piece], *, replace: bool = False) -> None:
        """Store a dump, which appears whole or not at all.

        With `replace`, what the slot holds, even if it is damaged, stays until then and is erased afterwards.
        """

    def check(self) -> None:
        """Raise a Refusal if the storage cannot be used. Cheap enough for every health probe."""

    def usage(self) -> Usage:
        """Cheap enough for every scrape of the metrics."""

    def close(self) -> None: ...
