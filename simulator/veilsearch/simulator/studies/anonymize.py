"""The anonymising methods as p varies, and the kd-tree, spill tree and LSH as neighbour indexes."""

import pickle
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import scipy.sparse.csgraph
import scipy.spatial  # noqa: F401  The methods import these two on first use, which must not be timed.

from veilsearch.anonymize.exposure import default_bound, limit_exposure, measure_exposure
from veilsearch.anonymize.measures import guess_rates, kl_divergence, privacy_degree
from veilsearch.anonymize.methods import DEFAULT_METHOD, METHODS, find_method
from veilsearch.anonymize.neighbours import Index, KdTree, MinHashTables, Similarity, SpillTree
from veilsearch.anonymize.transactions import Matrix, Rows, Transactions
from veilsearch.client.errors import InvalidInput
from veilsearch.client.store.snapshot import Progress
from veilsearch.simulator.studies.report import Panel, Run, StudyReport

QUERIES = 200
NEIGHBOURS = 10
CANDIDATES = 60


class _Scan:
    """The exact answer, from one sparse product a query: what an index has to beat."""

    def __init__(self, public: Matrix, rng: np.random.Generator) -> None:
        self._similarity = Similarity(public)

    def candidates(self, rows: Rows, count: int) -> Iterator[Rows]:
        for scores in map(self._similarity, rows):
            yield np.argpartition(-scores, min(count, len(scores) - 1))[: count + 1]


INDEXES: dict[tuple[str, str], Callable[[Matrix, np.random.Generator], Index]] = {
    **{("kd-tree", f"eps {eps}"): partial(KdTree, eps=eps) for eps in (0, 1, 2, 8)},
    **{
        ("spill-tree", f"overlap {share}"): partial(SpillTree, overlap=share)
        for share in (0, 0.005, 0.01, 0.02)
    },
    **{("lsh", f"tables {tables}"): partial(MinHashTables, tables=tables) for tables in (2, 4, 8, 16)},
    ("scan", "exact"): _Scan,
}


@dataclass(frozen=True)
class AnonymizeSettings:
    data: str
    sensitive: list[str]  # if empty, each repeat draws `draw` items
    draw: int
    degrees: list[int]
    methods: list[str]  # if empty, all
    memory: bool
    indexes: bool
    seed: int
    repeats: int


def run_study(
    baskets: Sequence[Collection[str]],
    settings: AnonymizeSettings,
    out: Path | None,
    progress: Progress,
) -> StudyReport:
    # Random grouping is the yardstick for KL, so it always runs.
    methods = list(dict.fromkeys([*(settings.methods or METHODS), "random"]))
    for name in methods:
        find_method(name)
    report = StudyReport("anonymize", asdict(settings), out)
    method_runs: list[Run] = []
    release_runs: list[Run] = []
    index_runs: list[Run] = []
    for repeat in range(settings.repeats):
        seed = [settings.seed, repeat]
        data = Transactions.from_baskets(baskets, settings.sensitive or _draw(baskets, settings, seed))
        for p in settings.degrees:
            data.require_feasible(p)
        for p in settings.degrees:
            for name in methods:
                progress(name, len(method_runs), settings.repeats * len(settings.degrees) * len(methods))
                method_runs.append(_run_method(data, name, p, seed, settings.memory))
            if DEFAULT_METHOD in methods:
                release_runs.append(_run_release(data, p, seed))
        if settings.indexes:
            index_runs += _run_indexes(data.public, seed)

    method_runs, release_runs = (
        _beside_random(method_runs, method_runs),
        _beside_random(release_runs, method_runs),
    )
    panels = [Panel("p", column, log_y=column.endswith(")")) for column in list(method_runs[0])[3:]]
    report.add("methods", f"Methods on {settings.data}", method_runs, ("method", "p"), panels)
    if release_runs:
        report.add("releases", f"Default releases of {settings.data}", release_runs, ("p",))
    if index_runs:
        panels = [
            Panel("query (ms)", f"recall@{NEIGHBOURS}", log_x=True),
            Panel("build (s)", "index (MB)", log_x=True, log_y=True),
        ]
        report.add(
            "indexes", f"Neighbour indexes on {settings.data}", index_runs, ("index", "setting"), panels
        )
    return report


def _draw(baskets: Sequence[Collection[str]], settings: AnonymizeSettings, seed: list[int]) -> list[str]:
    """Items drawn uniformly from those that every degree in the study can hide."""
    counts, p = Counter(chain.from_iterable(baskets)), max(settings.degrees)
    eligible = sorted(item for item, count in counts.items() if count * p <= len(baskets))
    if len(eligible) < settings.draw:
        raise InvalidInput(
            f"only {len(eligible)} items are rare enough to hide at p = {p}; lower --draw or -p"
        )
    return [eligible[i] for i in np.random.default_rng(seed).choice(len(eligible), settings.draw, False)]


def _run_method(data: Transactions, name: str, p: int, seed: list[int], memory: bool) -> Run:
    start = time.process_time()
    groups, ranks = METHODS[name].group(data, p, np.random.default_rng([*seed, 1]))
    cpu_s = time.process_time() - start
    guesses = asdict(guess_rates(data, groups, ranks))
    learnt = measure_exposure(data, groups, np.random.default_rng([*seed, 5])).rates
    run = {
        "method": name,
        "p": p,
        "degree": privacy_degree(data, groups),
        "KL": kl_divergence(data, groups, np.random.default_rng([*seed, 2])),  # the same queries for all
        **{f"{rule} guess": rate for rule, rate in guesses.items()},
        "guesser": learnt.overall,
        "surest tenth": learnt.surest_tenth,
        "CPU time (s)": cpu_s,
    }
    if memory:  # apart from the timed run, which tracing would slow
        tracemalloc.start()
        try:
            METHODS[name].group(data, p, np.random.default_rng([*seed, 1]))
            run["peak memory (MB)"] = tracemalloc.get_traced_memory()[1] / 1e6
        finally:
            tracemalloc.stop()
    return run


def _run_release(data: Transactions, p: int, seed: list[int]) -> Run:
    """What `anonymize` makes of the default method's groups. A refusal has the figures of those groups."""
    groups, _ = METHODS[DEFAULT_METHOD].group(data, p, np.random.default_rng([*seed, 1]))
    try:
        released = limit_exposure(data, groups, p, default_bound(p), np.random.default_rng([*seed, 5]))
    except InvalidInput:
        released = None
    exposure = released or measure_exposure(data, groups, np.random.default_rng([*seed, 5]))
    return {
        "p": p,
        "released": int(released is not None),
        "merged": exposure.merged,
        "guesser": exposure.rates.overall,
        "surest tenth": exposure.rates.surest_tenth,
        "KL": kl_divergence(data, exposure.groups, np.random.default_rng([*seed, 2])),
    }


def _beside_random(runs: list[Run], method_runs: list[Run]) -> list[Run]:
    """Add each KL over the mean of random grouping's, so that the column's mean is a ratio of means."""
    baselines = {
        p: np.mean([run["KL"] for run in method_runs if (run["method"], run["p"]) == ("random", p)])
        for p in {run["p"] for run in runs}
    }
    return [{**run, "KL / random": run["KL"] / (baselines[run["p"]] or np.nan)} for run in runs]


def _run_indexes(public: Matrix, seed: list[int]) -> Iterator[Run]:
    """Recall counts a row that ties with the true k-th neighbour as found."""
    size = public.shape[0]
    k, similarity = min(NEIGHBOURS, size - 1), Similarity(public)
    queries = np.random.default_rng([*seed, 3]).choice(size, min(QUERIES, size), replace=False)
    # A row is as similar to itself as any can be, so its k-th neighbour is the (k + 1)-th best of all.
    bars = [np.partition(similarity(row), -k - 1)[-k - 1] for row in queries]
    for (name, setting), build in INDEXES.items():
        start = time.process_time()
        index = build(public, np.random.default_rng([*seed, 4]))
        built = time.process_time()
        found = zip(queries, index.candidates(queries, CANDIDATES), strict=True)
        scores = [similarity(row, others[others != row]) for row, others in found]
        query_s = (time.process_time() - built) / len(queries)
        hits = [min(k, int(np.sum(score >= bar))) for score, bar in zip(scores, bars, strict=True)]
        yield {
            "index": name,
            "setting": setting,
            f"recall@{NEIGHBOURS}": np.mean(hits) / k,
            "query (ms)": query_s * 1e3,
            "build (s)": built - start,
            "index (MB)": len(pickle.dumps(index)) / 1e6,  # tracemalloc cannot see SciPy's nodes
        }
