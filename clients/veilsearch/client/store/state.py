"""What a manifest seals: the description of a collection, and the roots of all its pages."""

import os
import time
from typing import Any

import msgspec
from msgspec.structs import replace

from veilsearch.client.metrics import Layout

ANNOUNCED_S = 30.0  # how long an announcement lasts unless it is renewed


class LogRoot(msgspec.Struct, frozen=True, array_like=True):
    """The small writes that have not yet been folded into the indexes."""

    id: bytes = b""  # random, and new whenever the indexes change
    lists: tuple[bytes, ...] = ()  # pages that list the older entries, which keeps the manifest short
    tail: tuple[bytes, ...] = ()  # the newer entries
    records: int = 0  # how many the entries hold or delete
    nbytes: int = 0
    growth: int = 0  # what they add to the number of records
    supersedes: bool = False  # whether some stored page holds a record that has been replaced or deleted
    frees_payloads: bool = False  # whether a fold would erase any


class Announcement(msgspec.Struct, frozen=True, array_like=True):
    """A long write that is under way. Others append to the log meanwhile, and leave the indexes alone."""

    lease: bytes
    expires: float  # by its writer's clock; a wrong clock can waste its work, and do no other harm
    yields: bool  # it is only a fold, whose place another long write may take
    pause_s: float = 0.0  # it is about to commit, and asks the others to wait at most this long
    member: bytes | None = None  # its writer's public key, so that revoking them need not wait for it

    @property
    def live(self) -> bool:
        return 0 < self.expires - time.time() < 2 * ANNOUNCED_S


class State(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    name: str
    scheme: str
    options: dict[str, Any]
    metric: str
    layout: Layout | None = None
    columns: list[str] | None = None
    extractor: str | None = None  # the name of what turns images into objects
    vocabulary: bytes = b""  # what the extractor learnt from the first images
    count: int = 0  # of the records in the indexes, whatever the log says of them
    departed: int = 0  # how many objects have left the indexes since they were built
    next_id: str = "0"  # in decimal, because it passes every numeric id that a user gives, however long
    generation: bytes  # random, and new after each purge, which tells clients to empty their caches
    ids: bytes = b""  # the root of the map from an id to its record's location
    index: bytes = b""  # the scheme's own
    metadata: bytes = b""  # the root of the metadata index; indexes that were built in format 1 have none
    log: LogRoot = LogRoot()
    announced: Announcement | None = None
    copying: bool = False  # it is the target of a copy that has not finished, and counts as absent

    def emptied(self) -> "State":
        """With the same settings and id counter, and with no records. Every root of pages must go here."""
        return replace(
            self,
            count=0,
            departed=0,
            generation=os.urandom(8),
            ids=b"",
            index=b"",
            metadata=b"",
            log=LogRoot(),
            announced=None,
        )

    @property
    def total(self) -> int:
        """How many records there are."""
        return self.count + self.log.growth

    @property
    def shape(self) -> tuple[Layout | None, list[str] | None, bytes]:
        """What the first write fixes, and objects are prepared by."""
        return self.layout, self.columns, self.vocabulary
