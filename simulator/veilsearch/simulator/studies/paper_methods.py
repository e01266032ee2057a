"""The paper's methods at its settings, and one way to measure them all as it does: k = 1, with ranks."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from veilsearch.client import InvalidInput
from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.metrics import Batch, Matrix
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.view import View
from veilsearch.client.transport.meter import LinkTimes, Meter
from veilsearch.simulator.studies import published
from veilsearch.simulator.studies.baselines import Anony, Dbh
from veilsearch.simulator.studies.report import Run
from veilsearch.simulator.studies.testbed import KB, Querier, Testbed
from veilsearch.simulator.studies.workload import Workload

COUNTED, WIRE = "KB, paper's count", "KB on the wire"
BUILD, WAITING = "build (s)", "waiting (ms)"
EMPTY, DISTANCE, RATIO, RANK = "empty (%)", "distance", "distance ratio", "rank"


@dataclass(frozen=True)
class PaperMethod:
    label: str
    scheme: str  # one of the registry's, or `anony` or `dbh`
    options: Mapping[str, Any] = field(default_factory=dict)
    cached: bool = True

    def varied(self, label: str | None = None, **options: Any) -> "PaperMethod":
        return replace(self, label=label or self.label, options={**self.options, **options})


BRUTE, ANONY = PaperMethod("BRUTE", "brute"), PaperMethod("ANONY", "anony")
DBH = PaperMethod("DBH", "dbh", {"anchors": published.ANCHORS})
_ANCHORED = {"anchors": published.ANCHORS, "candidates": published.CANDIDATES}
MPT = PaperMethod("MPT", "mpt", {**_ANCHORED, "buckets": "equal"})
FDH = PaperMethod("FDH", "fdh", {**_ANCHORED, "bits": "balls"})
DEFAULTS = [PaperMethod(f"{scheme}, our defaults", scheme) for scheme in ("ehi", "mpt", "fdh")]


def ehi(workload: Workload) -> PaperMethod:
    options = {**published.ehi_options(workload), "nodes_per_round": published.NODES_PER_ROUND}
    return PaperMethod("EHI", "ehi", options, cached=False)


class _Outcome(NamedTuple):
    distance: float  # NaN if nothing came back
    objects: int  # how many crossed the link
    wire_bytes: float
    rounds: int
    waiting_s: float


class Measured(NamedTuple):
    repeats: list[Run]
    ranks: list[int]  # of each query's result among the records; the true neighbour's is 1


class Bench:
    def __init__(self, testbed: Testbed, seed: int) -> None:
        self._testbed, self._seed = testbed, seed
        self.left_out: dict[str, str] = {}

    def measure(
        self, workload: Workload, method: PaperMethod, queried_with: Sequence[Mapping[str, Any]] = ({},)
    ) -> list[Measured]:
        """Build once, and query with each set of options. A method that refuses the data gives nothing."""
        try:
            if method.scheme in ("anony", "dbh"):
                return [self._baseline(workload, method)]
            with (
                self._testbed.built(workload, method.scheme, **method.options) as built,
                self._testbed.reader(built, cached=method.cached) as reader,
            ):
                if method.cached:
                    reader.collection.warm()
                if method.scheme == "brute":  # whose cost is the same for every query
                    workload = workload.shortened(1)
                return [
                    _judge(workload, partial(_traced, reader, method, options), built.seconds)
                    for options in queried_with
                ]
        except InvalidInput as error:
            options = "".join(f", {name}={value}" for name, value in method.options.items())
            self.left_out[f"{method.label} on {workload.name}{options}"] = str(error)
            return []

    def _baseline(self, workload: Workload, method: PaperMethod) -> Measured:
        space, objects, rng = workload.space, workload.prepared, np.random.default_rng(self._seed)
        started = time.perf_counter()
        index = (
            Anony(workload.metric, space, objects, published.ANONYMITY, rng)
            if method.scheme == "anony"
            else Dbh(space, objects, method.options["anchors"], rng)
        )
        build_s, rounds = time.perf_counter() - started, 2 if method.scheme == "anony" else 1

        def ask(query: Batch) -> _Outcome:
            hits, crossed, sealed_bytes = index.search(query, 1)
            return _Outcome(hits[0][0] if hits else math.nan, crossed, sealed_bytes, rounds, math.nan)

        return _judge(workload, ask, build_s)


def _traced(reader: Querier, method: PaperMethod, options: Mapping[str, Any], query: Batch) -> _Outcome:
    """A query run a layer below `Collection.query`, which does not tell how many objects it fetched."""
    compared = 0

    def search(view: View) -> Nearest:
        space = view.snapshot.space

        def counting(some: Batch, others: Batch) -> Matrix:
            nonlocal compared
            compared += len(others)
            return space.distances(some, others)

        view.snapshot.space = replace(space, distances=counting)
        view.snapshot.times = LinkTimes()  # the paper ranks by bytes, so `auto` plans as on a short link
        nearest = Nearest(view.snapshot.space, query, QuerySpec(1))
        view.run(PagedReader(view, options).scheme.search([nearest]))
        return nearest

    before = reader.proxy.counters() if reader.proxy else None
    started_s, meter = time.thread_time(), Meter()
    nearest = reader.collection._engine.run(search, meter)
    cost, cpu_s = meter.cost(), time.thread_time() - started_s
    wire_bytes = cost.bytes_sent + cost.bytes_received
    if reader.proxy and before:
        wire_bytes = (reader.proxy.counters() - before).total
    # A client with no cache has also fetched every anchor that it compared the query with.
    objects = nearest.offered if method.cached else compared
    distance = nearest.best[0][0] if nearest.best else math.nan
    return _Outcome(distance, objects, wire_bytes, cost.rounds, cost.seconds - cpu_s)


def _judge(workload: Workload, ask: Callable[[Batch], _Outcome], build_s: float) -> Measured:
    object_bytes = published.object_bytes(workload) + published.VALUE_BYTES
    measured = Measured([], [])
    for batch in workload.repeats:
        outcomes = [ask(workload.prepare(boxed([query]))) for query in batch]
        ranks, found, true = [], [], []
        for query, outcome in zip(batch, outcomes, strict=True):
            if math.isnan(outcome.distance):
                ranks.append(len(workload.records))  # as in the paper
                continue
            distances = workload.distances(query)
            ranks.append(1 + int(np.count_nonzero(distances < outcome.distance)))
            found.append(outcome.distance)
            true.append(float(distances.min()))
        measured.ranks.extend(ranks)
        measured.repeats.append(
            {
                COUNTED: fmean(outcome.objects for outcome in outcomes) * object_bytes / KB,
                WIRE: fmean(outcome.wire_bytes for outcome in outcomes) / KB,
                "rounds": fmean(outcome.rounds for outcome in outcomes),
                BUILD: build_s,
                WAITING: 1e3 * fmean(outcome.waiting_s for outcome in outcomes),
                EMPTY: 100 * (1 - len(found) / len(batch)),
                DISTANCE: fmean(found) if found else math.nan,
                # A ratio of sums, since a duplicate's true distance is 0.
                RATIO: sum(found) / sum(true) if sum(true) else math.nan,
                RANK: fmean(ranks),
            }
        )
    return measured
