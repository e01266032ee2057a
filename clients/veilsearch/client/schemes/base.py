"""What every scheme declares, and what a paged one does.

A paged scheme keeps records in record pages, each with a *place*: a number that stays the same when the page
is rewritten. Ids, metadata, payloads, filters and commits are handled above it, once for all schemes.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs import frames
from veilsearch.client.metrics import Batch
from veilsearch.client.metrics.registry import NOT_METRICS
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import Records, RecordSource, Rows
from veilsearch.client.store.snapshot import Draft, Snapshot
from veilsearch.client.store.steps import Steps

Places = dict[str, int]  # by id


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A scheme's settings, stored with the collection."""


class Scheme:
    """A scheme as users choose it: its options, its metrics and what it shows the server."""

    engine: ClassVar[str]  # the package in `engines` that runs it
    exact: ClassVar[bool]
    server_learns: ClassVar[str]  # beyond timing, padded sizes, kinds of operation and payloads fetched
    options_type: ClassVar[type[Options]] = Options
    query_options: ClassVar[frozenset[str]] = frozenset()  # the options that one query may override
    leaky: ClassVar[bool] = False  # the server gets something close to the data, so users must opt in

    def __init__(self, snapshot: Snapshot, overrides: Mapping[str, Any] | None = None) -> None:
        if overrides and (fixed := overrides.keys() - self.query_options):
            allowed = ", ".join(sorted(self.query_options)) or "none"
            raise InvalidInput(
                f"{min(fixed)} is not an option of a query; {snapshot.state.scheme} has {allowed}"
            )
        self.snapshot = snapshot
        self.options: Any = self.parse_options({**snapshot.state.options, **(overrides or {})})

    @classmethod
    def parse_options(cls, given: Mapping[str, Any]) -> Options:
        try:
            return msgspec.convert(frames.plain_options(given), cls.options_type)
        except msgspec.ValidationError as error:
            known = ", ".join(cls.options_type.__struct_fields__) or "none"
            raise InvalidInput(f"bad option: {error}; this scheme's options are {known}") from None

    @classmethod
    def leaks(cls, options: Options) -> bool:
        """Whether users must opt in to the scheme with these options."""
        return cls.leaky

    @classmethod
    def check_metric(cls, metric: str, options: Options) -> None:
        """Raise InvalidInput if the scheme cannot search under this distance."""
        if metric in NOT_METRICS:
            raise InvalidInput(
                f'{metric} is not a metric, so this scheme cannot prune with it; use scheme="brute"'
            )

    @property
    def anonymous(self) -> bool:
        """Whether a search hides its hits in a crowd, so that no read may single out a record."""
        return False


class PagedScheme(Scheme, ABC):
    """A layout of records in pages, and a search of it."""

    engine = "paged"

    def wants_rebuild(self, changed: int) -> bool:
        """Whether to build afresh for a write of this many records, which would touch most pages anyway."""
        return 4 * changed >= self.snapshot.state.count

    def forget(self, old: Records, new: Records) -> Steps[bool]:
        """Prepare the `edit` in which `new` replaces `old` to leave no copy of an object that goes.

        Return False if that takes a build. A scheme that keeps objects outside its record pages must do this.
        """
        yield from ()
        return True

    def has_drifted(self, gone: Batch, come: Batch) -> Steps[bool]:
        """Whether the index, with these objects gone and come, is too unlike the one that was built.

        If not, the `edit` follows. A record that keeps its object is in neither.
        """
        yield from ()
        return False

    def admits(self, added: Records) -> Steps[bool]:
        """Whether these records may wait in the log, whose fold must not fail for their sake.

        Raise InvalidInput if the scheme cannot take them, and return False if only a build can tell.
        """
        yield from ()
        return True

    @abstractmethod
    def build_from(self, draft: Draft, source: RecordSource) -> Steps[Rows]:
        """Write an index, set `draft.state.index`, and return the records' places in the source's order."""

    @abstractmethod
    def edit(self, draft: Draft, removed: Places, added: Records) -> Steps[Places]:
        """Remove, then add; something remains. Return the places of the records added or moved."""

    # The rest are called only on a collection that holds records.

    @abstractmethod
    def search(self, searches: Sequence[Nearest]) -> Steps[None]:
        """Offer each search the records that could be among its nearest. They all have the same spec."""

    def searched_whole(self) -> Steps[list[bytes]]:
        """Every record page, opened, if each search reads them all; otherwise none."""
        yield from ()
        return []

    @abstractmethod
    def locate(self, places: Collection[int] | None) -> Steps[dict[int, bytes]]:
        """The address of the record page at each of these places, or at one place of every page."""

    def record_pages(self) -> Steps[Iterable[bytes]]:
        """The address of every record page."""
        return (yield from self.locate(None)).values()

    @abstractmethod
    def warm(self) -> Steps[None]:
        """Load every inner page that a query without a filter may need."""

    def audit(self) -> Steps[None]:
        """For `verify`: check whatever the scheme stores beside its records and the pages of `warm`."""
        yield from ()
