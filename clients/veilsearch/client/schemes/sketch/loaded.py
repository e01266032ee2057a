"""The part of a sketch that a client has loaded: the model, and the cells that its queries have probed."""

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.schemes.sketch.calibration import Plan
from veilsearch.client.schemes.sketch.layout import SLOTS, Block, Directory, Root
from veilsearch.client.schemes.sketch.model import Floats, Integers, Model
from veilsearch.client.schemes.sketch.ranking import NONE, Probes, Ranker
from veilsearch.client.store.addresses import ADDRESS
from veilsearch.client.store.snapshot import Snapshot
from veilsearch.client.store.steps import Steps, together

CELLS_PER_ROUND = 32  # of `warm`, which bounds its memory


class Eligible(NamedTuple):
    """The records that a search may find, in one version."""

    directory: Directory
    sizes: Integers  # by cell: how many it counts for, towards the number that a search must scan
    total: int
    bits: NDArray[np.uint8] | None = None  # by label; None for all


def encode_model_page(model: Model, plans: list[Plan]) -> bytes:
    return msgspec.msgpack.encode((model.encode(), plans))


class LoadedCodes:
    """It stands in the cache for the model page, so the cache's limit counts it and a purge erases it.

    A model outlives many versions. Codes are held once, inside faiss, and a cell's are replaced when a search
    comes with a directory that names other pages for it. Which cells are held never affects an answer.
    """

    def __init__(self, model_page: bytes, root: Root, records: int) -> None:
        model, self.plans = msgspec.msgpack.decode(model_page, type=tuple[bytes, list[Plan]])
        self.model = Model.decode(model)
        self.ranker = Ranker(self.model)
        self.nbytes = self.ranker.nbytes(records) + records * ADDRESS.itemsize // root.page_records
        self._page_records, self._lock = root.page_records, threading.Lock()
        self._latest: Eligible | None = None
        self._directory = Directory((), [])
        self._held: set[int] = set()  # cells, as `_directory` has them
        self._addresses = np.zeros(0, ADDRESS)  # by place

    @classmethod
    def load(cls, snapshot: Snapshot, root: Root) -> Steps[tuple["LoadedCodes", Eligible]]:
        def decode(page: bytes) -> LoadedCodes:
            return cls(page, root, snapshot.state.count)

        cached = snapshot.cache.load(root.model, decode)
        if cached and (latest := cached._latest) and latest.directory.pages == root.directory:
            return cached, latest
        loads: list[Steps[Any]] = [snapshot.index_pages([root.model], decode), Directory.load(snapshot, root)]
        [loaded], directory = yield from together(loads)
        sizes = directory.per_cell(
            (entry.records for entry in directory.entries), len(loaded.model.centroids)
        )
        loaded._latest = everything = Eligible(directory, sizes, int(sizes.sum()))
        return loaded, everything

    def shortlists(
        self, snapshot: Snapshot, eligible: Eligible, points: Floats, plan: Plan, shadowed: Integers
    ) -> Steps[list[list[bytes]] | None]:
        """The record pages that each query should read, or None if the codes cannot tell records apart.

        The `shadowed` labels, whose records the log has replaced or deleted, take no room in a shortlist.
        """
        probes = self.ranker.probes(points, eligible.sizes, plan.scanned)
        cells, pages = set(probes.cells.ravel().tolist()) - {NONE}, dict[bytes, bytes]()
        while True:
            # The lock is never held across a round, so a search of another version may come between.
            with self._lock:
                if not (missing := self._hold(eligible.directory, cells, pages)):
                    return self._ranked(
                        points, probes, min(plan.shortlist, eligible.total), eligible, shadowed
                    )
            pages.update(zip(missing, (yield from snapshot.index_plaintexts(missing)), strict=True))

    def warm(self, snapshot: Snapshot, directory: Directory) -> Steps[None]:
        for start in range(0, len(self.model.centroids), CELLS_PER_ROUND):
            cells = directory.blocks.keys() & range(start, start + CELLS_PER_ROUND)
            with self._lock:
                missing = self._hold(directory, cells, {})
            pages = dict(zip(missing, (yield from snapshot.index_plaintexts(missing)), strict=True))
            with self._lock:
                self._hold(directory, cells, pages)

    def _ranked(
        self, points: Floats, probes: Probes, count: int, eligible: Eligible, shadowed: Integers
    ) -> list[list[bytes]] | None:
        labels = self.ranker.rank(points, probes, count, eligible.bits)
        if labels.min() == NONE:
            return None
        if len(shadowed) and not set(shadowed.tolist()).isdisjoint(labels.ravel().tolist()):
            wider = self.ranker.rank(points, probes, count + len(shadowed), eligible.bits)
            rows = (row[(row != NONE) & ~np.isin(row, shadowed)][:count] for row in wider)
            return [self._addresses[row // self._page_records].tolist() for row in rows]
        addresses: list[list[bytes]] = self._addresses[labels // self._page_records].tolist()
        return addresses

    def _hold(self, directory: Directory, cells: set[int], pages: dict[bytes, bytes]) -> list[bytes]:
        """Take in these cells, or return the inner pages that are needed for it and not given."""
        if directory.pages != self._directory.pages:
            self._held = {
                cell for cell in self._held if directory.filled(cell) == self._directory.filled(cell)
            }
            self._directory = directory
            if (short := len(directory.entries) * SLOTS // self._page_records - len(self._addresses)) > 0:
                self._addresses = np.append(self._addresses, np.zeros(short, ADDRESS))
        absent = {cell: directory.filled(cell) for cell in cells - self._held}
        missing = [
            address for blocks in absent.values() for address in blocks.values() if address not in pages
        ]
        if not missing:
            for cell, blocks in absent.items():
                self._fill(cell, ((number, pages[address]) for number, address in blocks.items()))
        return missing

    def _fill(self, cell: int, blocks: Iterable[tuple[int, bytes]]) -> None:
        labels, codes = [np.zeros(0, np.int64)], [np.zeros((0, self.model.code_bytes), np.uint8)]
        for number, page in blocks:
            block = Block.decode(page, self._page_records)
            slots, places = block.slots, len(block.addresses)
            self._addresses[number * places : (number + 1) * places] = block.addresses
            labels.append(number * SLOTS + slots)
            codes.append(block.codes[slots])
        self.ranker.fill(cell, np.concatenate(labels), np.concatenate(codes))
        self._held.add(cell)
