"""Tables 5 to 7 and Figures 8 to 12 of the metric-search paper, measured here, beside its own values."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.metrics import Batch
from veilsearch.client.metrics.registry import NOT_METRICS, built_in
from veilsearch.client.store.snapshot import Progress
from veilsearch.simulator.studies import paper_methods as methods
from veilsearch.simulator.studies import published
from veilsearch.simulator.studies.paper_methods import (
    BUILD,
    COUNTED,
    DISTANCE,
    EMPTY,
    RANK,
    RATIO,
    WAITING,
    WIRE,
    Bench,
    Measured,
    PaperMethod,
)
from veilsearch.simulator.studies.published import paper_name
from veilsearch.simulator.studies.report import Panel, Run, StudyReport, narrowed
from veilsearch.simulator.studies.testbed import Deployment, Testbed
from veilsearch.simulator.studies.workload import Workload

ANCHORS = (20, 50, 100, 200, 500)  # those of Table 7
CANDIDATES, ORDERS = (50, 100, 200, 500, 1000, 2000), (1, 4, 16, 64, 256)
CLUSTER_DEVIATION = 0.05  # round centres in the unit cube; the paper does not give its own
EXACT_SYNTHETIC_QUERIES = 4  # a repeat; each reads megabytes, and about as many as the next
PUBLISHED = "published KB"


@dataclass(frozen=True)
class PaperSettings:
    metrics: dict[str, str]  # by file name; the sweeps use the last
    sizes: list[int]  # of the synthetic sets
    queries: int
    seed: int
    repeats: int

    def __post_init__(self) -> None:
        for metric in self.metrics.values():
            if built_in(metric) in NOT_METRICS:
                raise InvalidInput(f"{metric} is not a metric, as the paper's methods need; choose another")


def run_study(
    files: Mapping[str, Sequence[Any] | Batch],
    settings: PaperSettings,
    deployment: Deployment | None,
    out: Path | None,
    progress: Progress,
) -> StudyReport:
    report = StudyReport("paper", asdict(settings), out)
    drawing = settings.queries, settings.repeats, settings.seed
    workloads = [Workload.hold_out(name, settings.metrics[name], files[name], *drawing) for name in files]
    with Testbed(deployment) as testbed:
        bench, stages = Bench(testbed, settings.seed), len(workloads) + len(settings.sizes) + 3
        at_defaults: dict[tuple[str, str], Measured] = {}
        for done, workload in enumerate(workloads):
            progress(workload.name, done, stages)
            its = [methods.BRUTE, methods.ANONY, methods.ehi(workload), methods.MPT, methods.FDH, methods.DBH]
            for method in its + methods.DEFAULTS:
                for measured in bench.measure(workload, method):
                    at_defaults[workload.name, method.label] = measured
        _tables_5_and_6(report, at_defaults)

        last = workloads[-1]
        progress("anchors", len(workloads), stages)
        by_anchors = [
            run
            for method in (methods.MPT, methods.FDH, methods.DBH)
            for anchors in ANCHORS
            for run in _runs(bench, last, method.varied(anchors=anchors), {"A": anchors})
        ]
        _table_7(report, last.name, by_anchors)
        _figure_8(report, at_defaults)

        by_size: list[Run] = []
        for done, size in enumerate(settings.sizes, len(workloads) + 1):
            progress(f"SYN, {size:,} records", done, stages)
            synthetic = _synthetic(size, settings)
            for method in (methods.BRUTE, methods.ehi(synthetic), methods.MPT):
                by_size += _runs(bench, synthetic.shortened(EXACT_SYNTHETIC_QUERIES), method, {"N": size})
            by_size += _runs(bench, synthetic, methods.FDH, {"N": size})
        _figure(report, 9, "the number of records N, on SYN", "N", by_size)

        progress("candidates", stages - 2, stages)
        _figure(report, 10, f"θ (candidates), on {last.name}", "θ", _by_candidates(bench, last))
        no_dbh = [run for run in by_anchors if run["method"] != methods.DBH.label]
        _figure(report, 11, f"A (anchors), on {last.name}", "A", no_dbh)
        progress("δ-gap", stages - 1, stages)
        reference = at_defaults.get((last.name, "EHI"))
        _figure(
            report, 12, f"the order c of the δ-gap, on {last.name}", "c", _by_order(bench, last, reference)
        )
    if bench.left_out:
        report.table("Left out", ("method", "why"), bench.left_out.items())
    report.say(
        "The paper counts 4 bytes for an id and for each attribute. ANONY and DBH run in memory, so their "
        "wire bytes are those of their sealed pages. Waiting is a query's time outside the client's own "
        "computing, an upper bound on the server's. Figures 8 to 12 were published as plots, whose values "
        "cannot be read from the paper's text."
    )
    return report


def _runs(bench: Bench, workload: Workload, method: PaperMethod, setting: Run) -> Iterator[Run]:
    for measured in bench.measure(workload, method):
        yield from ({"method": method.label, **setting, **run} for run in measured.repeats)


def _tables_5_and_6(report: StudyReport, at_defaults: Mapping[tuple[str, str], Measured]) -> None:
    runs = []
    for (data, method), measured in at_defaults.items():
        key = paper_name(data) or "", method
        theirs = {
            PUBLISHED: published.QUERY_KB.get(key, math.nan),
            "published build (s)": published.BUILD_S.get(key, math.nan),
            "published server (ms)": published.SERVER_MS.get(key, math.nan),
        }
        if method != methods.DBH.label:
            runs += [{"method": method, "data": data, **theirs, **run} for run in measured.repeats]
    by = "method", "data"
    report.add(
        "table5",
        "Table 5: the cost of one nearest neighbour",
        narrowed(runs, *by, PUBLISHED, COUNTED, WIRE, "rounds", RANK),
        by,
        [Panel("data", column, log_y=True, same_y=True) for column in (PUBLISHED, COUNTED, WIRE)],
    )
    times = narrowed(runs, *by, "published build (s)", BUILD, "published server (ms)", WAITING)
    indexes = [run for run in times if run["method"] not in (methods.BRUTE.label, methods.ANONY.label)]
    if indexes:
        report.add("table6", "Table 6: build time and server time", indexes, by)


def _table_7(report: StudyReport, data: str, by_anchors: Iterable[Run]) -> None:
    theirs = published.HASHING_ON_GFC if paper_name(data) == "GFC" else {}
    names = "published empty (%)", "published distance", PUBLISHED
    runs = [
        {**run, **dict(zip(names, theirs.get((run["method"], run["A"]), [math.nan] * 3), strict=True))}
        for run in by_anchors
        if run["method"] != methods.MPT.label
    ]
    columns = "method", "A", names[0], EMPTY, names[1], DISTANCE, PUBLISHED, COUNTED, WIRE
    report.add(
        "table7", f"Table 7: DBH and FDH as A varies, on {data}", narrowed(runs, *columns), columns[:2]
    )


def _figure_8(report: StudyReport, at_defaults: Mapping[tuple[str, str], Measured]) -> None:
    shown = methods.DBH.label, methods.FDH.label, methods.DEFAULTS[-1].label
    ranks = {key: sorted(measured.ranks)[::-1] for key, measured in at_defaults.items() if key[1] in shown}
    title = "Figure 8: the rank of each query's result"
    summary = [
        {
            "data": data,
            "method": method,
            "rank 1 (%)": 100 * its.count(1) / len(its),
            "median rank": float(np.median(its)),
            "worst rank": its[0],
            "published worst rank": published.WORST_RANK.get((paper_name(data) or "", method), math.nan),
        }
        for (data, method), its in ranks.items()
    ]
    report.add("figure8", title, summary, ("data", "method"))
    names = list(dict.fromkeys(data for data, _ in ranks))
    footer = "An empty result has the rank of the last record."
    with report.figure("figure8", title, len(names), 2, "method", footer) as panels:
        for axes, data in zip(panels, names, strict=False):
            for method in shown:
                its = ranks.get((data, method), [])
                axes.plot(range(1, len(its) + 1), its, ".-", ms=3, lw=1, label=method)
            axes.set(xlabel="queries, worst first", ylabel="rank", yscale="log")
            axes.set_title(data, parse_math=False)


def _figure(report: StudyReport, number: int, varied: str, x: str, runs: Iterable[Run]) -> None:
    measures = COUNTED, WIRE, RATIO, RANK
    if kept := narrowed(runs, "method", x, *measures):
        panels = [Panel(x, measure, log_x=x != "N", log_y=measure != RATIO) for measure in measures]
        report.add(f"figure{number}", f"Figure {number}: {varied}", kept, ("method", x), panels)


def _synthetic(size: int, settings: PaperSettings) -> Workload:
    rng, total = np.random.default_rng(settings.seed), size + settings.queries * (settings.repeats + 1)
    centres = rng.random((published.SYNTHETIC_CLUSTERS, published.SYNTHETIC_DIMENSIONS))
    points = rng.normal(centres[rng.integers(len(centres), size=total)], CLUSTER_DEVIATION).astype(np.float32)
    return Workload.hold_out("SYN", "l1", points, settings.queries, settings.repeats, settings.seed)


def _by_candidates(bench: Bench, workload: Workload) -> Iterator[Run]:
    for method in (methods.MPT, methods.FDH):
        each = bench.measure(workload, method, [{"candidates": count} for count in CANDIDATES])
        for count, measured in zip(CANDIDATES, each, strict=False):
            yield from ({"method": method.label, "θ": count, **run} for run in measured.repeats)


def _by_order(bench: Bench, workload: Workload, ehi: Measured | None) -> Iterator[Run]:
    for order in ORDERS:
        yield from ({"method": "EHI", "c": order, **run} for run in (ehi.repeats if ehi else []))
        for method in (methods.MPT, methods.FDH):
            yield from _runs(
                bench, workload, method.varied(f"δ-{method.label}", gap_order=order), {"c": order}
            )
