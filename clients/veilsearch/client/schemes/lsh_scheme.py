"""What `aspe` and `emd-lsh` share: a row for each record, in LSH cells that each build plans afresh."""

from typing import Annotated, TypeVar

import msgspec

from veilsearch.client.schemes.lsh import Lsh, LshPlan
from veilsearch.client.schemes.table_scheme import IndexRoot, TableScheme

Recall = Annotated[float, msgspec.Meta(gt=0, lt=1)]  # of the ten nearest
Tables = Annotated[int, msgspec.Meta(ge=1, le=256)]


class LshRoot(IndexRoot):
    plan: LshPlan
    planned_for: int  # how many records there were


R = TypeVar("R", bound=LshRoot)


class LshScheme(TableScheme[R]):
    exact = False

    @property
    def lsh(self) -> Lsh:
        return Lsh(self.snapshot.secret("lsh"), self.root.plan, self.snapshot.space.form.width or 0)

    def wants_rebuild(self, changed: int) -> bool:
        """The cells were planned for the distances between neighbours, which move with the count."""
        count = self.snapshot.state.count
        return super().wants_rebuild(changed) or not count / 2 < self.root.planned_for < 2 * count
