"""What `mpt` and `fdh` share: their options, their anchors' upkeep, and how wide a δ-gap they keep."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from veilsearch.client.inputs.limits import MAX_MAGNITUDE
from veilsearch.client.metrics import Batch
from veilsearch.client.schemes import anchors
from veilsearch.client.schemes.base import Options
from veilsearch.client.schemes.copies import orphaned
from veilsearch.client.schemes.table_scheme import IndexRoot, TableScheme
from veilsearch.client.store.records import Records, Rows
from veilsearch.client.store.snapshot import Draft, Snapshot
from veilsearch.client.store.steps import Steps

PROBES = 256  # objects over which the distance to the c-th neighbour is averaged
MOST_REPLACED = 1 / 8  # of the anchors; more would cost `fdh` its recall, so a build then draws them again


class AnchorOptions(Options, frozen=True):
    anchors: Annotated[int, msgspec.Meta(ge=1, le=4096)] | None = None
    candidates: Annotated[int, msgspec.Meta(ge=1, le=2**32)] | None = None
    min_gap: Annotated[float, msgspec.Meta(ge=0, le=MAX_MAGNITUDE)] | None = None
    gap_order: Annotated[int, msgspec.Meta(ge=1, le=1000)] | None = None

    def __post_init__(self) -> None:
        if self.min_gap is not None and self.gap_order is not None:
            raise ValueError("give min_gap or gap_order, not both")


class _Counted(IndexRoot, kw_only=True):
    replaced: int = 0  # how many anchors were replaced since the build; in the format it follows the table


class AnchorRoot(_Counted):
    anchors: bytes  # the address of their page


R = TypeVar("R", bound=AnchorRoot)


class AnchorScheme(TableScheme[R]):
    query_options = frozenset({"candidates"})
    options: AnchorOptions

    def __init__(self, snapshot: Snapshot, overrides: Mapping[str, Any] | None = None) -> None:
        super().__init__(snapshot, overrides)
        self._count_before = snapshot.state.total
        self._renewed: Batch | None = None  # all the anchors, once `forget` has replaced some

    @property
    @abstractmethod
    def built_on(self) -> int:
        """How many records there were when the anchors were chosen."""

    def wants_rebuild(self, changed: int) -> bool:
        """Anchors are chosen again each time that the collection doubles, at a constant cost a record."""
        return super().wants_rebuild(changed) or self.snapshot.state.count >= 2 * self.built_on

    @abstractmethod
    def breaks_gap(self, added: Batch) -> Steps[bool]:
        """Whether any of these objects has no anchor that is δ away."""

    def admits(self, added: Records) -> Steps[bool]:
        return not (self.snapshot.state.count and (yield from self.breaks_gap(added.objects)))

    def has_drifted(self, gone: Batch, come: Batch) -> Steps[bool]:
        return len(come) > 0 and (yield from self.breaks_gap(come))

    def forget(self, old: Records, new: Records) -> Steps[bool]:
        chosen = yield from self.load_anchors()
        if not len(rows := (yield from orphaned(self, chosen, old, new))):
            return True
        self.root.replaced += len(rows)
        if self.root.replaced > MOST_REPLACED * len(chosen):
            return False
        if (substitutes := (yield from self.substitutes(chosen, rows, old))) is None:
            return False
        self._renewed = chosen.astype(np.result_type(chosen, substitutes))
        self._renewed[rows] = substitutes
        return True

    @abstractmethod
    def substitutes(self, chosen: Batch, rows: Rows, old: Records) -> Steps[Batch | None]:
        """What replaces the anchors at these rows, which go with `old`; or None if that takes a build."""

    def load_anchors(self) -> Steps[Batch]:
        if self._renewed is not None:
            return self._renewed
        return (yield from anchors.load(self.snapshot, self.root.anchors))

    def write_anchors(self, draft: Draft) -> None:
        """For an edit: store the anchors, if `forget` has replaced any."""
        if self._renewed is not None:
            draft.retire([self.root.anchors])
            self.root.anchors = anchors.write(draft, self._renewed)

    def gap_for(self, objects: Batch) -> float:
        """δ, or 0 for none."""
        if not (order := min(self.options.gap_order or 0, len(objects) - 1)):
            return self.options.min_gap or 0.0
        space = self.snapshot.space
        _, distances = anchors.neighbours(space, objects, anchors.sample(len(objects), PROBES), order)
        return float(space.to_reported(distances[:, -1]).mean())

    def must_be_feasible(self, count: int) -> bool:
        """Whether a build of this many records is refused if one of them has no other δ away.

        A delete must never fail, and a collection has to start somewhere. In those cases such a record is
        stored with nothing at all to stand for it.
        """
        return count > max(self._count_before, 1, 2 * (self.options.gap_order or 0))
