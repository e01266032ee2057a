"""What `aspe` and `emd-lsh` share: a row for each record, in LSH cells that each build plans afresh."""

from typing import Annotated, TypeVar

import msgspec

from veilsearch.client.metrics import Batch
from veilsearch.client.schemes.lsh import Lsh, LshPlan
from veilsearch.client.schemes.table_scheme import IndexRoot, TableScheme
from veilsearch.client.store.steps import Steps

MOST_DEPARTED = 1 / 4  # of the records that the cells were planned for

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

    def has_drifted(self, gone: Batch, come: Batch) -> Steps[bool]:
        """The cells were planned for the distances between neighbours, which move as records come and go."""
        yield from ()
        state, planned_for = self.snapshot.state, self.root.planned_for
        return state.count >= 2 * planned_for or state.departed >= MOST_DEPARTED * planned_for
