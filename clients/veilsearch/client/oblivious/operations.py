"""The Reader and the Writer of an oblivious collection: each call becomes whole operations, or a full scan.

How many operations a call takes follows from how many records it names, and not from what it finds. A write
makes its first change in the operation that read its last ids, so a small one is a single operation.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from veilsearch.client.errors import IntegrityError, InvalidInput
from veilsearch.client.filters import Filter
from veilsearch.client.metrics import Batch
from veilsearch.client.oblivious.holder import Holder
from veilsearch.client.reading import Reader
from veilsearch.client.results import Hit, Verified
from veilsearch.client.schemes.nearest import Goal, Nearest
from veilsearch.client.schemes.oblivious.building import build
from veilsearch.client.schemes.oblivious.directory import LIVE
from veilsearch.client.schemes.oblivious.layout import Blocks, ObliviousOptions, shelved
from veilsearch.client.schemes.oblivious.oram import Edit, Oram
from veilsearch.client.schemes.oblivious.tree import BUCKET_SLOTS, STASH_SLOTS, Integers
from veilsearch.client.store.records import Records
from veilsearch.client.store.session import Transaction, View
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.writing import Writer

NOTHING = np.zeros(0, np.int64)


class ObliviousReader(Reader):
    def __init__(self, view: View, options: Mapping[str, Any] | None = None) -> None:
        Reader.__init__(self, view, options)
        self.holder: Holder = view.slot.holder
        self.options: ObliviousOptions = self.scheme.options
        self._numbers: dict[str, int] = {}  # record numbers by id, for the records read so far
        self._asked = 0  # how many ids the call has named, which sets how many operations a write takes

    def get(self, ids: Iterable[str]) -> Records:
        wanted = list(dict.fromkeys(ids))
        oram, self._asked = self.holder.oram, self._asked + len(wanted)
        if oram is None or self._is_bulk(oram, len(wanted)):
            records = self._everything
        else:
            records = Records.join(self._read(oram, oram.finder.named(part)) for part in self._parts(wanted))
        return records[records.among(set(wanted))]

    def select(self, ids: list[str] | None, where: Filter | None) -> Iterator[Records]:
        """Read every match before returning, because the caller's next operation moves the records."""
        self.check_filter(where)
        if ids is not None:
            return iter(list(super().select(ids, where)))
        if where is None or (oram := self.holder.oram) is None:
            return iter([self._everything])
        numbers = np.flatnonzero(passing := oram.finder.passing(where))
        if self._is_bulk(oram, len(numbers)):
            return iter([self._everything[passing[[self._numbers[id] for id in self._everything.ids]]]])
        return iter([self._read(oram, part) for part in self._parts(numbers)])

    def count(self, where: Filter) -> int:
        self.check_filter(where)
        self.idle()
        return int(self.holder.oram.finder.passing(where).sum()) if self.holder.oram else 0

    def check_goal(self, goal: Goal) -> None:
        self.check_filter(goal.where)
        if goal.k is None or goal.radius < math.inf:
            raise InvalidInput("oblivious reads a fixed number of records, so it takes k and no radius")
        if goal.k > (most := self.options.candidates - (goal.excluded is not None)):
            raise InvalidInput(
                f"k is at most {most} here; for more, create a collection with more candidates"
            )

    def search(self, queries: Batch, goal: Goal) -> list[list[Hit]]:
        if (oram := self.holder.oram) is None:
            self.idle()
            return [[] for _ in queries]
        hits, growth = [], self.state.count / (oram.shape.trained_on or 1)
        for row in range(len(queries)):
            nearest = Nearest(self.snapshot.space, queries[row : row + 1], goal)
            numbers = oram.finder.nearest(nearest.query, goal, growth)
            nearest.offer(shelved(oram.form, self._blocks(numbers)))
            self.examined.append(nearest.offered)
            hits.append([self.hit(*found) for found in nearest.best])
        return hits

    def idle(self) -> None:
        """Run a dummy operation, which the server cannot tell from a real one."""
        if self.holder.oram:
            self._blocks(NOTHING)
        else:
            self.view.confirm_fresh()

    def verify(self, progress: Progress) -> Verified:
        """Load the state from the server alone, and check that it leads to each record, once."""
        pages, root, records = self.view.audit(), self.holder.root, 0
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
                        oram.finder.tags(shelved(oram.form, blocks).records().ids) != directory.tags[numbers]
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
    def _everything(self) -> Records:
        """Every record, by a full scan. The server can tell a scan from an operation."""
        self.holder.write_back()
        oram, view, parts = self.holder.oram, self.holder.view(self.view.meter), []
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
        blocks = self.holder.read(numbers, self.view.meter)
        found: Blocks = blocks[np.isin(blocks["number"], numbers)]
        if len(found) != len(numbers):
            raise _inconsistent()
        return found

    def _noted(self, oram: Oram, blocks: Blocks) -> Records:
        """Decode blocks, and remember each record's number for a write that replaces it."""
        records = shelved(oram.form, blocks).records()
        self._numbers.update(zip(records.ids, blocks["number"].tolist(), strict=True))
        return records

    def _parts(self, items: Any) -> Sequence[Any]:
        """Split items into one part for each operation. No items still make one part."""
        step = self.options.batch
        return [items[start : start + step] for start in range(0, max(len(items), 1), step)]

    def _is_bulk(self, oram: Oram, count: int) -> bool:
        """Whether operations on this many records would move more than a pass over the whole tree does."""
        tree, operations = oram.shape.tree, -(-count // self.options.batch)
        each = self.options.candidates * tree.levels + STASH_SLOTS // BUCKET_SLOTS
        return operations > 1 and 2 * operations * each > tree.buckets


class ObliviousWriter(ObliviousReader, Writer):
    def __init__(self, transaction: Transaction) -> None:
        super().__init__(transaction)
        self.draft = transaction.draft

    def replace(self, old: Records, new: Records) -> None:
        self._check_room(new)
        oram, size = self.holder.oram, max(self._asked, len(old), len(new))
        if oram is None and not len(new):
            self.view.confirm_fresh()
        elif oram is None or self._is_bulk(oram, size) or self._outgrows(oram, new):
            kept = self._everything[~self._everything.among(set(old.ids))]
            if len(old) or len(new):
                self.rebuild(Records.join([kept, new]))
        else:
            leaving = np.array([self._numbers[id] for id in old.ids], np.int64)
            self.state.count += len(new) - len(old)
            step = self.options.batch
            with self.holder.changing():
                for start in range(0, max(size, 1), step):
                    if not self.holder.reading:
                        self.idle()
                    part, last = slice(start, start + step), start + step >= size
                    self.holder.write_back(Edit(leaving[part], new[part], last), self.state if last else None)

    def rebuild(self, records: Records) -> None:
        old = self.holder.root
        if old.shape or len(records):
            # Nobody can be reading the old tree, and it is too large to keep for a grace period.
            self.draft.rebuilt, self.draft.purge, self.state.count = True, bool(old.shape), len(records)
            root = self.view.run(build(self.draft, records, self.options, old))
            self.state.index = root.within(self.state).index

    def _outgrows(self, oram: Oram, new: Records) -> bool:
        shape, count = oram.shape, self.state.count + len(new)  # old records keep their slots until the end
        return (
            count > shape.capacity
            or 0 < 2 * shape.trained_on < count
            or not shape.has_room_for(oram.form, new)
        )

    def _check_room(self, new: Records) -> None:
        room = self.options.metadata_bytes
        for id, metadata in zip(new.ids, new.metadata, strict=True):
            if (size := len(id.encode()) + len(metadata)) > room:
                raise InvalidInput(
                    f"the id and metadata of {id!r} take {size:,} bytes, and every record here has room for"
                    f" {room:,}; shorten them, or create a collection with a larger metadata_bytes"
                )


def _inconsistent() -> IntegrityError:
    return IntegrityError("the client's state disagrees with the records; `compact` rebuilds it")
