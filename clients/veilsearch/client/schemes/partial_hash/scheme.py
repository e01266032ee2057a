"""`partial-hash` as a scheme: each record is a row of the server table, with its hash as the key."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from veilsearch.client.errors import IntegrityError, InvalidInput
from veilsearch.client.metrics import Batch
from veilsearch.client.schemes.base import Options, Places
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.schemes.partial_hash import masks
from veilsearch.client.schemes.partial_hash.masks import Bits
from veilsearch.client.schemes.table_scheme import IndexRoot, TableScheme
from veilsearch.client.store.records import Records
from veilsearch.client.store.snapshot import Draft, Snapshot
from veilsearch.client.store.steps import Steps, together
from veilsearch.client.store.table import NewRow

MAX_BITS = 4096
MAX_PIECES = MAX_BITS // masks.PIECE_BITS
ROWS_PER_SCAN = 1 << 15
SPARE = 64  # candidates beyond 2k, so that those that tie with the k-th seldom take a second round

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_BITS)]
Length = Annotated[int, msgspec.Meta(ge=1, le=MAX_BITS)]
Lengths = Annotated[list[Length], msgspec.Meta(min_length=1, max_length=MAX_PIECES)]
Pieces = Annotated[int, msgspec.Meta(ge=1, le=MAX_PIECES)]


class PartialHashOptions(Options, frozen=True):
    pieces: Pieces | Lengths | None = None  # the paper's n, or each l
    omitted_bits: Count | list[Count] = 0  # b, for every piece or for each
    probe_radius: Count = 1  # r
    anonymity: Annotated[int, msgspec.Meta(ge=2, le=2**32)] | None = None

    def __post_init__(self) -> None:
        if self.anonymity and (self.pieces or self.omitted_bits):
            raise InvalidInput("anonymity chooses the bits to reveal; leave out pieces and omitted_bits")


class PartialHashRoot(IndexRoot):
    order: list[int]  # under anonymity, the bits to reveal: a mask is the first few


class PartialHash(TableScheme[PartialHashRoot]):
    exact = False
    leaky = True
    server_learns = "every hash, and the revealed bits of the query"
    options_type = PartialHashOptions
    query_options = frozenset({"omitted_bits", "probe_radius", "anonymity"})
    options: PartialHashOptions
    root_type = PartialHashRoot

    def __init__(self, snapshot: Snapshot, overrides: Mapping[str, Any] | None = None) -> None:
        super().__init__(snapshot, overrides)
        self._policy: int | None = snapshot.state.options["anonymity"]
        if self.options.anonymity and not self._policy:
            raise InvalidInput(
                "anonymity also governs gets and payloads, so set it when creating a collection"
            )
        if self._policy and (self.options.anonymity or 0) < self._policy:
            raise InvalidInput(f"the collection has anonymity={self._policy}, which a query can only raise")
        # Read now, since a rebuild clears the state's index and must keep the order.
        self._order = self.root.order if snapshot.state.index else []

    @classmethod
    def check_metric(cls, metric: str, options: Options) -> None:
        if metric not in ("hamming", "bits"):
            raise InvalidInput(
                f'partial-hash searches hashes under the metrics "hamming" and "bits", not {metric}'
            )

    @property
    def anonymous(self) -> bool:
        return self._policy is not None

    def wants_rebuild(self, changed: int) -> bool:
        """Under anonymity, twice the records allow one more bit, and choosing it takes all the hashes."""
        allowed = masks.bits_allowed(self.snapshot.state.count, self._policy) if self._policy else 0
        return super().wants_rebuild(changed) or len(self._order) < min(allowed, self._width)

    def admits(self, added: Records) -> Steps[bool]:
        self._bits(added.objects, added.ids)
        return super().admits(added)

    def build(self, draft: Draft, records: Records) -> Steps[Places]:
        hashes = self._bits(records.objects, records.ids)
        if self._policy:
            allowed = masks.bits_allowed(len(records), self._policy)
            self._order = masks.extended_order(hashes, self._order, allowed)
        self.root = PartialHashRoot(self._order)
        self._masks()  # pieces that do not fit are refused before anything is stored
        return self.write_rows(draft, {}, records, list(map(NewRow, _packed(hashes))))

    def edit(self, draft: Draft, removed: Places, added: Records) -> Steps[Places]:
        keys = _packed(self._bits(added.objects, added.ids)) if len(added) else []
        return self.write_rows(draft, removed, added, list(map(NewRow, keys)))

    def search(self, searches: Sequence[Nearest]) -> Steps[None]:
        queries, revealed = self._bits(np.concatenate([search.query for search in searches])), self._masks()
        spec = searches[0].spec
        if spec.where is None or spec.k is None:
            yield from together(map(self._look_up, searches, queries, [revealed] * len(searches)))
            return
        # The k nearest that pass a filter may lie anywhere. Reading everything finds them and reveals no bit.
        places = list((yield from self.table.locate(None)))
        for start in range(0, len(places), ROWS_PER_SCAN):
            decoded = yield from self.table.read(places[start : start + ROWS_PER_SCAN])
            for nearest in searches:
                nearest.offer(decoded)

    def _look_up(self, nearest: Nearest, query: Bits, revealed: Bits) -> Steps[None]:
        """If any bit is hidden, every candidate is fetched: a choice among them would tell of that bit.

        Otherwise the server can rank them, so it is first asked for only the nearest.
        """
        table, radius, k = self.table, self.options.probe_radius, nearest.spec.k
        [key], limits = _packed(query[None]), [len(table)]
        if k is not None and not self.anonymous and revealed.any(axis=0).all():
            limits.insert(0, 2 * k + SPARE)
        seen: set[int] = set()
        for limit in limits:
            places, nearest.offered = yield from table.within(key, _packed(revealed), radius, limit)
            if not len(decoded := (yield from table.read([place for place in places if place not in seen]))):
                return
            if not masks.matching(self._unpacked(decoded.objects), query, revealed, radius).all():
                raise IntegrityError("the server sent a record that does not match the query; run `verify`")
            distances = nearest.space.distances(nearest.query, decoded.objects)[0]
            nearest.rank(decoded, np.arange(len(decoded)), distances)
            if len(places) < limit or len(places) == len(table) or distances.max() > nearest.bound:
                return
            seen.update(places)

    @property
    def _width(self) -> int:
        """The length of a hash, in bits."""
        return (self.snapshot.space.form.width or 0) * (8 if self.snapshot.state.metric == "bits" else 1)

    def _unpacked(self, objects: Batch) -> Batch:
        """The hashes with a column for each bit."""
        return np.unpackbits(objects, axis=1) if self.snapshot.state.metric == "bits" else objects

    def _bits(self, objects: Batch, ids: Batch | None = None) -> Bits:
        return _checked(self._unpacked(objects), ids)

    def _masks(self) -> Bits:
        if anonymity := self.options.anonymity:
            return masks.anonymous_mask(self._order, self._width, self.snapshot.state.count, anonymity)
        lengths = masks.piece_lengths(self._width, self.options.pieces)
        return masks.piece_masks(self.snapshot.secret("masks"), lengths, self.options.omitted_bits)


def _checked(objects: Batch, ids: Batch | None) -> Bits:
    if objects.ndim != 2 or objects.dtype.kind not in "biuf" or objects.shape[1] > MAX_BITS:
        raise InvalidInput(
            f'partial-hash takes rows of up to {MAX_BITS:,} zeros and ones, or images with extractor="hash"'
        )
    if (bad := ((objects != 0) & (objects != 1)).any(axis=1)).any():
        culprit = "a query" if ids is None else f"the hash of {ids[bad.argmax()]!r}"
        raise InvalidInput(f"{culprit} holds a value other than 0 and 1; give a value for each bit")
    return objects.astype(bool)


def _packed(bits: Bits) -> list[bytes]:
    return list(map(bytes, np.packbits(bits, axis=1)))
