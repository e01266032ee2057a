"""`emd-lsh` as a scheme: each record is a row of the server table, in the cells of its centroid."""

from collections.abc import Sequence
from typing import Literal

from veilsearch.client.errors import InvalidInput
from veilsearch.client.metrics import Matrix, emd
from veilsearch.client.metrics.disguises import DISGUISES
from veilsearch.client.schemes import lsh
from veilsearch.client.schemes.base import Options, Places
from veilsearch.client.schemes.emd_lsh.calibration import measure_neighbours
from veilsearch.client.schemes.emd_lsh.outsourcing import offer_outsourced
from veilsearch.client.schemes.lsh_scheme import LshRoot, LshScheme, Recall, Tables
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import Records
from veilsearch.client.store.snapshot import Draft
from veilsearch.client.store.steps import Steps, together
from veilsearch.client.store.table import NewRow

OUTSOURCED_IN_LOCKSTEP = 64  # searches, each of which holds its disguises until the solver answers


class EmdLshOptions(Options, frozen=True):
    recall: Recall = 0.92
    tables: Tables | None = None
    solver: Literal["local", "remote"] = "local"
    disguise: Literal["transport", "affine"] = "transport"


class EmdLshRoot(LshRoot):
    reach: float  # the widest radius that the cells were planned for


class EmdLsh(LshScheme[EmdLshRoot]):
    server_learns = (
        "which records share LSH buckets, and which buckets a query reads;"
        " a remote solver learns signatures' weights and the geometry of their costs"
    )
    options_type = EmdLshOptions
    query_options = frozenset({"solver", "disguise"})
    options: EmdLshOptions
    root_type = EmdLshRoot
    reads_cells = True

    @classmethod
    def check_metric(cls, metric: str, options: Options) -> None:
        if metric != "emd":
            raise InvalidInput(f'emd-lsh searches signatures under the metric "emd", not {metric}')

    @classmethod
    def leaks(cls, options: Options) -> bool:
        return isinstance(options, EmdLshOptions) and options.solver == "remote"

    def build(self, draft: Draft, records: Records) -> Steps[Places]:
        centroids = emd.centroids(records.objects)
        gaps, reach = measure_neighbours(self.snapshot.space, records, centroids)
        self.root = EmdLshRoot(
            lsh.plan(centroids, gaps, self.options.recall, self.options.tables), len(records), reach
        )
        return self.write_rows(draft, {}, records, self._rows(centroids))

    def edit(self, draft: Draft, removed: Places, added: Records) -> Steps[Places]:
        rows = self._rows(emd.centroids(added.objects)) if len(added) else []
        return self.write_rows(draft, removed, added, rows)

    def search(self, searches: Sequence[Nearest]) -> Steps[None]:
        if self.options.solver == "remote" and self.snapshot.state.options["solver"] != "remote":
            raise InvalidInput(
                "the solver would learn much about the signatures, which this collection does not allow;"
                ' create it with solver="remote" and allow_leakage'
            )
        step = OUTSOURCED_IN_LOCKSTEP if self.options.solver == "remote" else len(searches)
        for start in range(0, len(searches), step):
            yield from together(map(self._search, searches[start : start + step]))

    def _rows(self, centroids: Matrix) -> list[NewRow]:
        return [NewRow(tags=tags) for tags in self.lsh.tags(centroids)]

    def _search(self, nearest: Nearest) -> Steps[None]:
        """Only a search that its own cells cannot settle looks further: nearby, and at last everywhere."""
        table, within_reach = self.table, nearest.spec.radius <= self.root.reach
        seen: set[int] = set()
        if nearest.spec.k is not None or within_reach:
            for tags in self.lsh.widening(emd.centroids(nearest.query)[0]):
                cells = yield from table.in_cells(tags)
                yield from self._offer(nearest, {place for cell in cells.values() for place in cell}, seen)
                if nearest.full or within_reach or len(seen) == len(table):
                    return
        yield from self._offer(nearest, set((yield from table.locate(None))), seen)

    def _offer(self, nearest: Nearest, places: set[int], seen: set[int]) -> Steps[None]:
        decoded = yield from self.table.read(sorted(places - seen))
        seen |= places
        if self.options.solver == "remote":
            yield from offer_outsourced(nearest, decoded, DISGUISES[self.options.disguise])
        else:
            nearest.offer(decoded)
