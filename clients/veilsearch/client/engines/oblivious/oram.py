"""The client's side of the Path ORAM (Stefanov et al.), for a batch of paths at a time.

A record's block is in the stash or on the path to its leaf. A leaf is drawn at random, shown to the server
once, and then drawn again. Every operation shows the leaves of the same number of different entries, so the
server sees that many independent, uniform paths whatever the entries are.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple, Self

import msgspec
import numpy as np

from veilsearch.client.crypto.sealing import PAGE_OVERHEAD, Kind
from veilsearch.client.engines.oblivious.directory import ARRIVING, FREE, LEAVING, Directory, JournalEntry
from veilsearch.client.engines.oblivious.finding import Finder, Shortlister
from veilsearch.client.engines.oblivious.layout import Blocks, Root, Shape
from veilsearch.client.engines.oblivious.tree import BUCKET_SLOTS, STASH_SLOTS, STASHED, Integers
from veilsearch.client.metrics.forms import Form
from veilsearch.client.schemes.oblivious import ObliviousOptions
from veilsearch.client.schemes.sketch.calibration import Plan
from veilsearch.client.schemes.sketch.model import Model
from veilsearch.client.store.records import Records
from veilsearch.client.store.snapshot import Draft, Snapshot
from veilsearch.client.store.steps import Steps, fetch
from veilsearch.v1.chain import split_addresses
from veilsearch.v1.limits import ADDRESS_BYTES

SCAN_BYTES = 8 << 20
FRAMING_BYTES = 32


class Access(NamedTuple):
    """An operation between its read and its write-back."""

    numbers: Integers
    blocks: Blocks  # those of the paths and of the stash


class Edit(NamedTuple):
    """One operation's share of a write."""

    leaving: Integers
    arriving: Records
    last: bool


class Oram:
    def __init__(self, snapshot: Snapshot, shape: Shape, sketch: Shortlister | None) -> None:
        self.shape, self.options = shape, msgspec.convert(snapshot.state.options, ObliviousOptions)
        self.form: Form = snapshot.space.form
        self.directory = Directory(shape, self.options)
        self.finder = Finder(self.directory, snapshot.secret("oblivious ids"), sketch)
        self.stash = shape.vacant(0)
        self.ring: list[bytes] = []  # the journal's pages, oldest first
        self._turn = 0  # which slice of the directory the oldest journal page holds
        self._rolled_back = False

    @classmethod
    def load(cls, snapshot: Snapshot, root: Root) -> Steps[Self]:
        """Load the client's state. The pages fetched depend only on how many operations the cache missed."""
        assert root.shape
        [page] = yield from fetch([root.stash], Kind.RECORDS)
        turn, joined, stash = msgspec.msgpack.decode(page, type=tuple[int, bytes, bytes])
        ring, sketch = split_addresses(joined), None
        if root.model:
            [page] = yield from snapshot.index_plaintexts([root.model])
            model, plan = msgspec.msgpack.decode(page, type=tuple[bytes, Plan])
            sketch = Shortlister(Model.decode(model), plan)
        oram = cls(snapshot, root.shape, sketch)
        step = SCAN_BYTES // oram.directory.page_bytes + 1
        for start in range(0, len(ring), step):
            pages = yield from snapshot.index_plaintexts(ring[start : start + step])
            oram.directory.replay(turn + start, pages)
        oram._rolled_back = oram.directory.roll_back()
        oram.stash, oram.ring, oram._turn = root.shape.blocks_in([stash]), ring, turn
        return oram

    def padded(self, wanted: Integers) -> Integers:
        """Exactly `candidates` record numbers: those wanted, free ones for a write to fill, then any."""
        count = self.options.candidates
        free = np.flatnonzero(self.directory.status == FREE)[:count]
        return np.array(list(dict.fromkeys(chain(wanted.tolist(), free.tolist(), range(count))))[:count])

    def addresses(self, numbers: Integers) -> list[bytes]:
        addresses: list[bytes] = self.directory.addresses[self._paths(numbers)].tolist()
        return addresses

    def opened(self, numbers: Integers, buckets: list[bytes]) -> Access:
        return Access(numbers, self._living(np.concatenate([self.stash, self.shape.blocks_in(buckets)])))

    def write_back(self, draft: Draft, access: Access, edit: Edit | None) -> bytes:
        """Give the entries new leaves and draft their old paths again. Return the new stash page."""
        directory, tree = self.directory, self.shape.tree
        (numbers, blocks), buckets = access, self._paths(access.numbers)
        draft.retire([*self.addresses(numbers), self.ring.pop(0)])
        directory.leaves[numbers] = tree.random_leaves(len(numbers))
        if edit:
            # A new record takes a number whose path has just been read, so no deleted block has it.
            free = numbers[directory.status[numbers] == FREE][: len(edit.arriving)]
            self.finder.enter(free, edit.arriving)
            directory.status[free], directory.status[edit.leaving] = ARRIVING, LEAVING
            if edit.last:
                directory.settle()
            blocks = self._living(np.concatenate([blocks, self.shape.blocks(self.form, free, edit.arriving)]))
            numbers = np.concatenate([numbers, edit.leaving])

        slots = tree.place(directory.leaves[blocks["number"]], buckets)
        self.write_buckets(draft, buckets, blocks[slots != STASHED], slots[slots != STASHED])
        self.stash = blocks[slots == STASHED]
        change = JournalEntry(self._rolled_back, numbers, bool(edit and edit.last), buckets)
        self.ring.append(directory.write(draft, self._turn, change))
        self._turn, self._rolled_back = (self._turn + 1) % directory.pages, False
        return self.write_stash(draft)

    def write_buckets(self, draft: Draft, buckets: Integers, blocks: Blocks, slots: Integers) -> None:
        filled = self.shape.vacant(len(buckets) * BUCKET_SLOTS)
        filled[slots] = blocks
        size = BUCKET_SLOTS * filled.itemsize
        plaintexts = filled.view(f"V{size}").tolist()
        addresses = b"".join(draft.put(Kind.RECORDS, bucket, size + PAGE_OVERHEAD) for bucket in plaintexts)
        self.directory.addresses[buckets] = np.frombuffer(addresses, self.directory.addresses.dtype)

    def write_stash(self, draft: Draft) -> bytes:
        """Seal the stash. Past its bound the page grows, which the server sees, but no block is lost."""
        size = max(len(self.stash), STASH_SLOTS) * self.stash.itemsize + len(self.ring) * ADDRESS_BYTES
        page = msgspec.msgpack.encode((self._turn, b"".join(self.ring), self.stash.tobytes()))
        return draft.put(Kind.RECORDS, page, size + FRAMING_BYTES + PAGE_OVERHEAD)

    def runs(self) -> Iterator[Integers]:
        """All the buckets, a few megabytes at a time."""
        count, step = self.shape.tree.buckets, SCAN_BYTES // (BUCKET_SLOTS * self.stash.itemsize) + 1
        return (np.arange(start, min(start + step, count)) for start in range(0, count, step))

    def read_run(self, buckets: Integers) -> Steps[Blocks]:
        """The live blocks of some buckets. Only for a full scan, since the server sees which are read."""
        pages = yield from fetch(self.directory.addresses[buckets].tolist(), Kind.RECORDS)
        return self._living(self.shape.blocks_in(pages))

    def stashed(self) -> Blocks:
        return self._living(self.stash)

    def _paths(self, numbers: Integers) -> Integers:
        return self.shape.tree.paths(self.directory.leaves[numbers])

    def _living(self, blocks: Blocks) -> Blocks:
        living: Blocks = blocks[self.directory.status[blocks["number"]] != FREE]
        return living
