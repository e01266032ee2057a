"""`fdh` as a scheme: each record is a row of the server table, with its bitmap as the key."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.metrics import Batch
from veilsearch.client.schemes import anchors
from veilsearch.client.schemes.anchor_scheme import AnchorOptions, AnchorRoot, AnchorScheme
from veilsearch.client.schemes.base import Places
from veilsearch.client.schemes.copies import nearest_staying
from veilsearch.client.schemes.fdh.bits import BIT, AnchorHash, Bitmaps
from veilsearch.client.schemes.fdh.calibration import Calibration, calibrate
from veilsearch.client.schemes.fdh.displacing import MOVES, Move, displaced
from veilsearch.client.schemes.gap import NO_ANCHOR, nearest_beyond, with_far_objects
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import Records, Rows
from veilsearch.client.store.snapshot import Draft
from veilsearch.client.store.steps import Steps, together
from veilsearch.client.store.table import NewRow

MOST_ANCHORS = 512  # unless the user asks for more: the server scans that many bits of every record
STAND_INS = 1024  # records sampled to stand in for objects that the metric cannot displace
RADIUS_HITS = 10  # how many hits a radius query expects, until it has seen some
WIDENING = 4
SPARED_PART = 10  # a search spends no round on making up for one candidate in this many


class FdhOptions(AnchorOptions, frozen=True):
    bits: Literal["pairs", "balls"] = "pairs"


class FdhRoot(AnchorRoot):
    bits: bytes
    built_on: int
    gap: float
    calibration: Calibration


class Fdh(AnchorScheme[FdhRoot]):
    exact = False
    server_learns = (
        "a neighbourhood graph of the records, at rest, and where in it each query falls, from their bitmaps"
    )
    options_type = FdhOptions
    options: FdhOptions
    root_type = FdhRoot

    @property
    def built_on(self) -> int:
        return self.root.built_on

    def breaks_gap(self, added: Batch) -> Steps[bool]:
        """Whether an added object has no anchor to stand in for it. A build looks further, or refuses."""
        if not self.root.gap or self._move:
            return False
        pool = (yield from self._hash()).anchors
        return NO_ANCHOR in nearest_beyond(self.snapshot.space, added, pool, self.root.gap)[0]

    def substitutes(self, chosen: Batch, rows: Rows, old: Records) -> Steps[Batch | None]:
        """The nearest records, which give most objects the same bits. So the stored bitmaps can stay."""
        return (yield from nearest_staying(self, chosen[rows], old))

    def build(self, draft: Draft, records: Records) -> Steps[Places]:
        space, objects = self.snapshot.space, records.objects
        gap = self.gap_for(objects)
        count = self.options.anchors or min(64 * math.ceil(math.sqrt(len(objects)) / 8), MOST_ANCHORS)
        hash = (AnchorHash.of_pairs if self.options.bits == "pairs" else AnchorHash.of_balls)(
            space, objects, count
        )
        pool = hash.anchors
        if gap and not self._move:
            pool = objects[anchors.sample(len(objects), STAND_INS)]
            pool = with_far_objects(space, objects, pool, gap, strict=self.must_be_feasible(len(objects)))
        bitmaps = self._bitmaps(hash, records, gap, pool)
        pages = anchors.write(draft, hash.anchors), draft.put(Kind.INDEX, hash.bits.tobytes())
        self.root = FdhRoot(*pages, len(objects), gap, calibrate(space, objects, hash, bitmaps))
        return (yield from self.write_rows(draft, {}, records, _rows(bitmaps)))

    def edit(self, draft: Draft, removed: Places, added: Records) -> Steps[Places]:
        hash = yield from self._hash()
        self.write_anchors(draft)
        bitmaps = self._bitmaps(hash, added, self.root.gap, hash.anchors)
        return (yield from self.write_rows(draft, removed, added, _rows(bitmaps)))

    def search(self, searches: Sequence[Nearest]) -> Steps[None]:
        bitmaps = (yield from self._hash()).bitmaps(np.concatenate([search.query for search in searches]))
        yield from together(map(self._search, searches, map(bytes, bitmaps)))

    def warm(self) -> Steps[None]:
        loads: list[Steps[object]] = [self._hash(), self.table.warm()]
        yield from together(loads)

    def _search(self, nearest: Nearest, bitmap: bytes) -> Steps[None]:
        spec, table, given, space = nearest.spec, self.table, self.options.candidates, nearest.space
        needed = self.root.calibration.candidates
        limit = max(given or needed(spec.k or RADIUS_HITS), spec.k or 0) + (spec.excluded is not None)
        plain = spec.k is not None and spec.where is None
        seen: set[int] = set()
        distances = np.empty(0)
        while True:
            places = [
                place for place in (yield from self._live_rows(nearest, bitmap, limit)) if place not in seen
            ]
            seen.update(places)
            nearest.offer(decoded := (yield from table.read(places)))
            if plain or limit >= len(table) or (given and math.isfinite(nearest.bound)):
                return
            # A filter or a radius reaches as far as a plain search for all that lies within its bound.
            distances = np.append(distances, space.distances(nearest.query, decoded.objects))
            wanted = needed(max(int((distances <= nearest.bound).sum()), 1))
            if wanted <= limit:
                return
            limit = max(wanted, WIDENING * limit)

    def _live_rows(self, nearest: Nearest, bitmap: bytes, limit: int) -> Steps[list[int]]:
        """The places of about `limit` nearest bitmaps, less those whose records the log has superseded."""
        shadowed, extra = nearest.log.shadowed_places, 0
        enough = max(
            limit - limit // SPARED_PART, (nearest.spec.k or 0) + (nearest.spec.excluded is not None)
        )
        while True:
            places = yield from self.table.by_hamming(bitmap, limit + extra)
            live: list[int] = np.setdiff1d(places, shadowed, assume_unique=True).tolist()
            if len(live) >= enough or len(places) < limit + extra or extra == len(shadowed):
                return live
            extra = min(WIDENING * (len(places) - len(live)), len(shadowed))

    def _hash(self) -> Steps[AnchorHash]:
        loads: list[Steps[Any]] = [
            self.load_anchors(),
            self.snapshot.index_pages([self.root.bits], lambda page: np.frombuffer(page, BIT)),
        ]
        chosen, [bits] = yield from together(loads)
        return AnchorHash(self.snapshot.space, chosen, bits)

    @property
    def _move(self) -> Move | None:
        state = self.snapshot.state
        return MOVES.get((state.metric, state.layout.form)) if state.layout else None

    def _bitmaps(self, hash: AnchorHash, records: Records, gap: float, pool: Batch) -> Bitmaps:
        """Under a gap, the bitmaps of stand-ins: displaced objects if the metric allows, else of `pool`."""
        if not gap or not len(records):
            return hash.bitmaps(records.objects)
        if move := self._move:
            secret = self.snapshot.secret("displacement")
            return hash.bitmaps(displaced(move, records.ids, records.objects, gap, secret))
        stand_ins, _ = nearest_beyond(self.snapshot.space, records.objects, pool, gap)
        used, which = np.unique(stand_ins, return_inverse=True)
        bitmaps = hash.bitmaps(pool[used])
        bitmaps[used == NO_ANCHOR] = 0
        return bitmaps[which]


def _rows(bitmaps: Bitmaps) -> list[NewRow]:
    return [NewRow(bitmap.tobytes()) for bitmap in bitmaps]
