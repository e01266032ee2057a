"""Which record numbers an operation wants, worked out from the directory alone: by id, filter or vector."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.engines.oblivious.directory import LIVE, Directory
from veilsearch.client.engines.oblivious.tree import Integers
from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.inputs.filters import Filter
from veilsearch.client.metrics import Batch
from veilsearch.client.schemes.sketch.calibration import K, Plan
from veilsearch.client.schemes.sketch.model import Coded, Model
from veilsearch.client.schemes.sketch.ranking import NONE, Ranker, by_cell
from veilsearch.client.store.records import Records

RECALL_FORGONE = 0.003  # for a shorter scan


class Shortlister(NamedTuple):
    """The trained model of `sketch`, and how much of its codes a query scans."""

    model: Model
    plan: Plan

    @classmethod
    def for_shortlist(cls, model: Model, plans: list[Plan], candidates: int) -> "Shortlister":
        """Choose how many codes to scan. The shortlist's length, which the server sees, stays fixed."""
        possible = [plan for plan in plans if plan.shortlist <= candidates] or plans[:1]
        plan = next(plan for plan in possible if plan.recall >= possible[-1].recall - RECALL_FORGONE)
        return cls(model, plan._replace(shortlist=candidates))


class _Eligible(NamedTuple):
    where: Filter | None
    mask: NDArray[np.bool_]
    sizes: Integers  # by cell


class Finder:
    def __init__(self, directory: Directory, tag_key: bytes, sketch: Shortlister | None) -> None:
        self._directory, self._tag_key, self._sketch = directory, tag_key, sketch
        self._ranker = Ranker(sketch.model) if sketch else None
        self._eligible: _Eligible | None = None

    def enter(self, numbers: Integers, records: Records, coded: Coded | None = None) -> None:
        """Describe new records in the directory. A write calls this even if it only deletes."""
        directory, self._eligible = self._directory, None
        if not len(records):
            return
        directory.tags[numbers] = self.tags(records.ids)
        if self._sketch:
            coded = coded or self._sketch.model.code(records.objects)
            directory.cells[numbers], directory.codes[numbers] = coded.cells, coded.codes
        if room := directory.metadata.shape[1]:
            directory.metadata.view(f"S{room}")[numbers, 0] = records.metadata

    def tags(self, ids: Iterable[str]) -> NDArray[np.uint32]:
        digests = (blake2b(id.encode(), digest_size=4, key=self._tag_key).digest() for id in ids)
        return np.frombuffer(b"".join(digests), "<u4")

    def named(self, ids: Iterable[str]) -> Integers:
        """The records with these ids and, rarely, another that shares a tag."""
        tagged = np.flatnonzero(np.isin(self._directory.tags, self.tags(ids)))
        numbers: Integers = tagged[self._directory.status[tagged] == LIVE]
        return numbers

    def passing(self, where: Filter | None) -> NDArray[np.bool_]:
        mask: NDArray[np.bool_] = self._directory.status == LIVE
        if where is not None:
            stored = self._directory.metadata[mask]
            mask[mask.copy()] = list(map(where.matcher(), stored.view(f"S{stored.shape[1]}")[:, 0].tolist()))
        return mask

    def nearest(self, query: Batch, spec: QuerySpec, growth: float) -> Integers:
        """The shortlist or, without a sketch, every record that passes the filter."""
        directory, ranker, eligible = self._directory, self._ranker, self._eligible_for(spec)
        if self._sketch is None or ranker is None or eligible.sizes.sum() <= self._sketch.plan.shortlist:
            return np.flatnonzero(eligible.mask)
        model, plan = self._sketch
        points = model.points(query)
        probes = ranker.probes(points, eligible.sizes, plan.scaled(K, growth).scanned)
        probed = np.zeros(len(model.centroids), bool)
        probed[probes.cells[probes.cells != NONE]] = True
        rows = np.flatnonzero(probed[directory.cells] & eligible.mask)
        # faiss holds a cell only for the length of a query, or the codes would be in memory twice.
        cells = by_cell(directory.cells[rows])
        for cell, members in cells.items():
            ranker.fill(cell, rows[members], directory.codes[rows[members]])
        [ranked] = ranker.rank(points, probes, plan.shortlist)
        for cell in cells:
            ranker.fill(cell, rows[:0], directory.codes[:0])
        # The ranker returns too few rows when their codes are equal, so any probed rows fill the list.
        listed = dict.fromkeys([*ranked[ranked != NONE].tolist(), *rows[: plan.shortlist].tolist()])
        return np.array(list(listed)[: plan.shortlist], np.int64)

    def _eligible_for(self, spec: QuerySpec) -> _Eligible:
        known = self._eligible
        if known is None or known.where != spec.where:
            mask, cells = self.passing(spec.where), len(self._sketch.model.centroids) if self._sketch else 1
            known = _Eligible(spec.where, mask, np.bincount(self._directory.cells[mask], minlength=cells))
            self._eligible = known
        return known
