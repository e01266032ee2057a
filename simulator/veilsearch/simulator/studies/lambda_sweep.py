"""How a query's time depends on λ, the pages fetched in each round, and how near `auto` comes to the best.

Each λ is first recorded on an unshaped link, which gives the cost model's prediction for every link. Only
those that could be near the best are then timed: the rest would take minutes a query by satellite.
"""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np

from veilsearch.client.metrics import Batch
from veilsearch.client.store.snapshot import Progress
from veilsearch.simulator.link import Link
from veilsearch.simulator.studies import published
from veilsearch.simulator.studies.lambda_report import AUTO, PAPER, RoundPlan, Sweep, write_report
from veilsearch.simulator.studies.report import StudyReport
from veilsearch.simulator.studies.testbed import Deployment, Querier, Sample, Testbed, TrialCollection
from veilsearch.simulator.studies.workload import Sampling, Workload

T = TypeVar("T")

LADDER = sorted({base << shift for base in (2, 3) for shift in range(1, 16)} | {1, 2})
FIRST_NODES, MOST_ROUNDS = 64, 24  # the sweep goes up from here to one round, and down to this many
SLOWEST, CLOSEST = 2.5, 3  # timed: powers of two predicted within this factor of the best, and the few best
PROBES, PROBE_NODES = 3, 1024
FEWEST_QUERIES, REPEAT_S = 8, 0.5  # on a long link a repeat keeps only the queries that fit, or this many
BUSY_SHARE, MOST_WORKERS = 0.15, 24  # clients run at once while the machine would stay this idle


@dataclass(frozen=True)
class LambdaSettings(Sampling):
    links: Mapping[str, Link]
    ks: list[int]


class _LinkModel(NamedTuple):
    round_s: float
    byte_s: float

    def predict_s(self, recorded: Sample) -> float:
        return recorded.rounds * self.round_s + recorded.nbytes * self.byte_s + recorded.cpu_s

    def formula(self, node_bytes: float) -> int:
        return math.ceil(self.round_s / (node_bytes * self.byte_s))


class _Recorder:
    """The rounds and bytes of the workload's queries on an unshaped link, each query asked once."""

    def __init__(self, workload: Workload, ours: Querier, papers: Querier) -> None:
        self._workload, self._ours, self._papers = workload, ours, papers
        self._samples: dict[tuple[RoundPlan, int, int], Sample] = {}
        ours.collection.warm()
        # With λ = 1 each round fetches one node.
        singly = [
            Sample.mean([reader.ask(query, 1, nodes_per_round=1)[1] for query in workload.warm_up[:PROBES]])
            for reader in (ours, papers)
        ]
        self.node_bytes, self.paper_node_bytes = (sample.nbytes / sample.rounds for sample in singly)

    def mean(self, setting: RoundPlan, queries: int) -> Sample:
        reader, samples = self._papers if setting.plan == PAPER else self._ours, []
        for repeat, batch in enumerate(self._workload.repeats):
            for row, query in enumerate(batch[:queries]):
                if (key := (setting, repeat, row)) not in self._samples:
                    self._samples[key] = reader.ask(query, setting.k, nodes_per_round=setting.nodes)[1]
                samples.append(self._samples[key])
        return Sample.mean(samples)

    def ladder(self, k: int, queries: int) -> Iterator[RoundPlan]:
        start = LADDER.index(FIRST_NODES)
        for nodes in LADDER[start:]:
            yield (setting := RoundPlan.fixed(k, nodes))
            if self.mean(setting, queries).rounds == 1 and nodes > FIRST_NODES:
                break
        for nodes in reversed(LADDER[:start]):
            yield (setting := RoundPlan.fixed(k, nodes))
            if self.mean(setting, queries).rounds > MOST_ROUNDS:
                break


def run_study(
    workload: Workload,
    settings: LambdaSettings,
    deployment: Deployment | None,
    out: Path | None,
    progress: Progress,
) -> StudyReport:
    report = StudyReport("lambda", asdict(settings), out)
    with ExitStack() as stack:

        def build(testbed: Testbed) -> tuple[TrialCollection, TrialCollection]:
            ours = stack.enter_context(testbed.built(workload, "ehi"))
            return ours, stack.enter_context(
                testbed.built(workload, "ehi", **published.ehi_options(workload))
            )

        progress("building", 0, 1)
        testbed = stack.enter_context(Testbed(None))
        ours, papers = build(testbed)
        recorder = _Recorder(
            workload,
            stack.enter_context(testbed.reader(ours)),
            stack.enter_context(testbed.reader(papers, cached=False)),
        )
        if deployment:
            testbed = stack.enter_context(Testbed(deployment))
            ours, papers = build(testbed)
        sweeper = _Sweeper(workload, recorder, testbed, ours, papers, shared_link=deployment is not None)
        sweeps = [
            sweeper.sweep(name, link, settings.ks, partial(progress, name))
            for name, link in settings.links.items()
        ]
    write_report(report, settings.data, sweeps)
    return report


@dataclass(frozen=True)
class _Sweeper:
    workload: Workload
    recorder: _Recorder
    testbed: Testbed
    ours: TrialCollection
    papers: TrialCollection
    shared_link: bool  # a real link's bandwidth would be split between clients that ran at once

    def sweep(self, name: str, link: Link, ks: list[int], progress: Callable[[int, int], None]) -> Sweep:
        progress(0, 1)
        times, recorder = self._probe(link), self.recorder
        queries = max(FEWEST_QUERIES, int(REPEAT_S / times.round_s))
        formula = times.formula(recorder.node_bytes)
        recorded: dict[RoundPlan, Sample] = {}
        timed: list[RoundPlan] = []
        for k in ks:
            ladder = list(recorder.ladder(k, queries))
            always = [
                RoundPlan.fixed(k, formula),
                RoundPlan(k, PAPER, times.formula(recorder.paper_node_bytes)),
            ]
            recorded |= {setting: recorder.mean(setting, queries) for setting in ladder + always}
            ladder.sort(key=lambda setting: times.predict_s(recorded[setting]))
            limit_s = SLOWEST * times.predict_s(recorded[ladder[0]])
            coarse = [
                setting
                for setting in ladder
                if int(setting.nodes).bit_count() == 1 and times.predict_s(recorded[setting]) <= limit_s
            ]
            timed += dict.fromkeys([*always, RoundPlan(k, AUTO, "auto"), *ladder[:CLOSEST], *coarse])

        predicted_s = {setting: times.predict_s(sample) for setting, sample in recorded.items()}
        idle = np.mean([predicted_s[s] / recorded[s].seconds for s in timed if s in recorded])
        workers = 1 if self.shared_link else int(np.clip(BUSY_SHARE * idle, 1, MOST_WORKERS))
        measured = self._time(link, timed, queries, workers, progress)
        node_s = recorder.node_bytes * times.byte_s
        return Sweep(name, times.round_s, node_s, formula, predicted_s, measured)

    def _probe(self, link: Link) -> _LinkModel:
        """τ_rtl from empty rounds, and the time of a byte from large ones."""
        with self.testbed.reader(self.ours, link) as reader:
            reader.collection.warm()
            empty_s: list[float] = []
            while len(empty_s) < PROBES or sum(empty_s) < REPEAT_S / 5:
                started = time.perf_counter()
                reader.collection.count()
                empty_s.append(time.perf_counter() - started)
            round_s, query = median(empty_s), self.workload.warm_up[0]
            large = [reader.ask(query, 1, nodes_per_round=PROBE_NODES)[1] for _ in range(PROBES)]
        byte_s = median((s.seconds - s.cpu_s - s.rounds * round_s) / s.nbytes for s in large)
        return _LinkModel(
            round_s, max(byte_s, 1e-10)
        )  # the transfer of a tiny collection is lost in the noise

    def _time(
        self,
        link: Link,
        timed: list[RoundPlan],
        queries: int,
        workers: int,
        progress: Callable[[int, int], None],
    ) -> dict[RoundPlan, list[Sample]]:
        """The mean of each repeat. Every setting has a client and a proxy to itself."""
        repeats = self.workload.repeats
        with ExitStack() as stack:
            readers = {
                setting: stack.enter_context(
                    self.testbed.reader(self.papers, link, cached=False)
                    if setting.plan == PAPER
                    else self.testbed.reader(self.ours, link)
                )
                for setting in timed
            }

            def ask(setting: RoundPlan, batch: Batch) -> Sample:
                return readers[setting].ask_each(batch, setting.k, nodes_per_round=setting.nodes)[1]

            def warm(setting: RoundPlan) -> None:
                if setting.plan != PAPER:
                    readers[setting].collection.warm()
                ask(setting, self.workload.warm_up[: queries if setting.plan == AUTO else 1])

            _in_parallel([partial(warm, setting) for setting in timed], workers)
            means: dict[RoundPlan, list[Sample]] = {setting: [] for setting in timed}
            for done, batch in enumerate(repeats, 1):
                progress(done, len(repeats) + 1)
                # Settings that cannot run at once take turns at each query, in a changing order, so that a
                # machine that slows down does so for them all.
                parts = np.array_split(batch := batch[:queries], len(batch) if workers == 1 else 1)
                turns = [(setting, part) for part in parts for setting in random.sample(timed, len(timed))]
                samples = _in_parallel([partial(ask, *turn) for turn in turns], workers)
                for setting in timed:
                    own = [sample for (its, _), sample in zip(turns, samples, strict=True) if its == setting]
                    means[setting].append(Sample.mean(own))
        return means


def _in_parallel(jobs: Sequence[Callable[[], T]], workers: int) -> list[T]:
    pool = ThreadPoolExecutor(workers)
    try:
        return list(pool.map(lambda job: job(), jobs))
    finally:  # after Ctrl-C, a running job ends when its client is closed
        pool.shutdown(wait=False, cancel_futures=True)
