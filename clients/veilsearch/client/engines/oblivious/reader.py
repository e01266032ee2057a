"""Reading an oblivious collection: each call becomes whole operations, or a full scan.

How many operations a call takes follows from how many records it names, and not from what it finds.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from veilsearch.client.engines.oblivious.directory import LIVE
from veilsearch.client.engines.oblivious.layout import Blocks, as_pages
from veilsearch.client.engines.oblivious.oram import Oram
from veilsearch.client.engines.oblivious.oram_client import OramClient
from veilsearch.client.engines.oblivious.tree import BUCKET_SLOTS, STASH_SLOTS, Integers
from veilsearch.client.engines.reader import Found, Reader
from veilsearch.client.errors import IntegrityError, InvalidInput
from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.inputs.filters import Filter
from veilsearch.client.metrics import Batch
from veilsearch.client.results import Verified
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.schemes.oblivious import Oblivious, ObliviousOptions
from veilsearch.client.store.records import Records
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.store.view import View

NOTHING = np.zeros(0, np.int64)


class ObliviousReader(Reader):
    def __init__(self, view: View, client: OramClient, overrides: Mapping[str, Any] | None = None) -> None:
        super().__init__(view)
        self.client, self.scheme = client, Oblivious(self.snapshot, overrides)
        self.options: ObliviousOptions = self.scheme.options
        self.numbers: dict[str, int] = {}  # record numbers by id, for the records read so far
        self.asked = 0  # how many ids the call has named, which sets how many operations a write takes

    def get(self, ids: Iterable[str]) -> Records:
        wanted = list(dict.fromkeys(ids))
        oram, self.asked = self.client.oram, self.asked + len(wanted)
        if oram is None or self.is_bulk(oram, len(wanted)):
            records = self.everything
        else:
            records = Records.join(self._read(oram, oram.finder.named(part)) for part in self._parts(wanted))
        return records[records.among(set(wanted))]

    def select(self, ids: list[str] | None, where: Filter | None) -> Iterator[Records]:
        """Read every match before returning, because the caller's next operation moves the records."""
        self.check_filter(where)
        if ids is not None:
            return iter([self.get(ids).passing(where)])
        if where is None or (oram := self.client.oram) is None:
            return iter([self.everything])
        numbers = np.flatnonzero(passing := oram.finder.passing(where))
        if self.is_bulk(oram, len(numbers)):
            return iter([self.everything[passing[[self.numbers[id] for id in self.everything.ids]]]])
        return iter([self._read(oram, part) for part in self._parts(numbers)])

    def count(self, where: Filter) -> int:
        self.check_filter(where)
        self.idle()
        return int(self.client.oram.finder.passing(where).sum()) if self.client.oram else 0

    def check_spec(self, spec: QuerySpec) -> None:
        self.check_filter(spec.where)
        if spec.k is None or spec.radius < math.inf:
            raise InvalidInput("oblivious reads a fixed number of records, so it takes k and no radius")
        if spec.k > (most := self.options.candidates - (spec.excluded is not None)):
            raise InvalidInput(
                f"k is at most {most} here; for more, create a collection with more candidates"
            )

    def search(self, queries: Batch, spec: QuerySpec) -> list[Found]:
        self.check_spec(spec)
        if (oram := self.client.oram) is None:
            self.idle()
            return [Found([], 0) for _ in queries]
        found, growth = [], self.state.count / (oram.shape.trained_on or 1)
        for row in range(len(queries)):
            nearest = Nearest(self.snapshot.space, queries[row : row + 1], spec)
            numbers = oram.finder.nearest(nearest.query, spec, growth)
            nearest.offer(as_pages(oram.form, self._blocks(numbers)))
            found.append(Found(nearest.best, nearest.offered))
        return found

    def as_query(self, id: str, spec: QuerySpec) -> Batch:
        """A query by id is two operations, or none if it is refused, whether or not the record exists."""
        self.check_spec(spec)
        if not len(objects := self.get([id]).objects):
            self.idle()
        return objects

    def warm(self) -> None:
        """The claim has loaded the client's state."""

    def idle(self) -> None:
        """Run a dummy operation, which the server cannot tell from a real one."""
        if self.client.oram:
            self._blocks(NOTHING)
        else:
            self.view.confirm_fresh()

    def verify(self, progress: Progress) -> Verified:
        pages, root, records = self.view.audit(), self.client.root, 0
        if root.shape:
            oram = self.view.run(Oram.load(self.snapshot, root))
            directory, tree = oram.directory, oram.shape.tree
            unseen = directory.status == LIVE
            for buckets, blocks in self._scan(oram, self.view):
                numbers = blocks["number"]
                paths = tree.bucket(directory.leaves[numbers][:, None], np.arange(tree.levels))
                if (
                    not unseen[numbers].all()
                    or (len(buckets) and not ((buckets[0] <= paths) & (paths <= buckets[-1])).any(1).all())
                    or (
                        oram.finder.tags(as_pages(oram.form, blocks).records().ids) != directory.tags[numbers]
                    ).any()
                ):
                    raise _inconsistent()
                unseen[numbers], records = False, records + len(numbers)
                progress("verifying", records, self.state.count)
            if unseen.any():
                raise _inconsistent()
        if records != self.state.count:
            raise _inconsistent()
        self.view.confirm_fresh()
        return Verified(records, len(pages), 0)

    def check_filter(self, where: Filter | None) -> None:
        if where is not None and not self.options.filters:
            raise InvalidInput(
                "oblivious can filter only if the client holds all metadata; create the collection with"
                " filters=True"
            )

    @cached_property
    def everything(self) -> Records:
        """Every record, by a full scan. The server can tell a scan from an operation."""
        self.client.write_back()
        oram, view, parts = self.client.oram, self.client.view(self.view.meter), []
        if oram:
            parts = [self._noted(oram, blocks) for _, blocks in self._scan(oram, view)]
        view.confirm_fresh()
        return Records.join(parts)

    def _scan(self, oram: Oram, view: View) -> Iterator[tuple[Integers, Blocks]]:
        yield NOTHING, oram.stashed()
        for buckets in oram.runs():
            yield buckets, view.run(oram.read_run(buckets))

    def _read(self, oram: Oram, numbers: Integers) -> Records:
        return self._noted(oram, self._blocks(numbers))

    def _blocks(self, numbers: Integers) -> Blocks:
        blocks = self.client.read(numbers, self.view.meter)
        self.view.fresh = True  # the operation has committed on it
        found: Blocks = blocks[np.isin(blocks["number"], numbers)]
        if len(found) != len(numbers):
            raise _inconsistent()
        return found

    def _noted(self, oram: Oram, blocks: Blocks) -> Records:
        """Decode blocks, and remember each record's number for a write that replaces it."""
        records = as_pages(oram.form, blocks).records()
        self.numbers.update(zip(records.ids, blocks["number"].tolist(), strict=True))
        return records

    def _parts(self, items: Any) -> Sequence[Any]:
        """Split items into one part for each operation. No items still make one part."""
        step = self.options.batch
        return [items[start : start + step] for start in range(0, max(len(items), 1), step)]

    def is_bulk(self, oram: Oram, count: int) -> bool:
        """Whether operations on this many records would move more than a pass over the whole tree does."""
        tree, operations = oram.shape.tree, -(-count // self.options.batch)
        each = self.options.candidates * tree.levels + STASH_SLOTS // BUCKET_SLOTS
        return operations > 1 and 2 * operations * each > tree.buckets


def _inconsistent() -> IntegrityError:
    return IntegrityError("the client's state disagrees with the records; `compact` rebuilds it")
