"""Every scheme that fits the data, side by side on one link, and which of them to use."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from veilsearch.client import InvalidInput, Result
from veilsearch.client.schemes import DEFAULT_SCHEME, SCHEMES, scheme_class
from veilsearch.client.store.snapshot import Progress
from veilsearch.simulator.link import Link
from veilsearch.simulator.studies.report import Panel, Run, StudyReport
from veilsearch.simulator.studies.testbed import KB, Deployment, Testbed
from veilsearch.simulator.studies.workload import Sampling, Workload

EVERYTHING = "brute"
PLOTTED = ("time (ms)", "KB", "rounds", "recall", "warm-up KB", "build (s)")
# A scheme that comes later in the order of preference has to be this many times faster, if exact or if not.
EXACT_GAIN, APPROXIMATE_GAIN, LEAST_RECALL = 1.5, 2.0, 0.9


@dataclass(frozen=True)
class CompareSettings(Sampling):
    link_name: str
    link: Link
    schemes: list[str]  # if empty, all
    allow_leakage: bool  # whether a leaky scheme may be built in the user's own deployment
    k: int


def run_study(
    workload: Workload,
    settings: CompareSettings,
    deployment: Deployment | None,
    out: Path | None,
    progress: Progress,
) -> StudyReport:
    for name in set(settings.schemes) - SCHEMES.keys():
        scheme_class(name)  # refuses it
    names = list(dict.fromkeys([*(settings.schemes or SCHEMES), EVERYTHING]))
    report = StudyReport("compare", asdict(settings), out)
    k = min(settings.k, len(workload.records))
    bars = [[np.partition(workload.distances(q), k - 1)[k - 1] for q in batch] for batch in workload.repeats]
    runs: dict[str, list[Run]] = {}
    left_out: dict[str, str] = {}
    with Testbed(deployment) as testbed:
        for done, name in enumerate(names):
            progress(name, done, len(names))
            try:
                if scheme_class(name).leaky and deployment and not settings.allow_leakage:
                    raise InvalidInput(
                        "it would show your server much of the data; --allow-leakage accepts that"
                    )
                runs[name] = _measure(testbed, workload, name, settings.link, k, bars)
            except ImportError as error:
                left_out[name] = f"it needs {error.name}, which is not installed"
            except InvalidInput as error:
                if name == EVERYTHING:  # which takes any data, so the fault is in the file
                    raise
                left_out[name] = str(error)

    report.add(
        "schemes",
        f"Schemes on {settings.data}: {len(workload.records):,} records, k = {k}, {settings.link_name} link",
        [run for repeats in runs.values() for run in repeats],
        ("scheme",),
        [Panel("scheme", column) for column in PLOTTED],
    )
    report.table("What the server learns", ("scheme", "answer", "the server learns"), map(_leakage, runs))
    if left_out:
        report.table("Left out", ("scheme", "why"), left_out.items())
    report.say(recommend(runs))
    return report


def _measure(
    testbed: Testbed, workload: Workload, name: str, link: Link, k: int, bars: list[list[float]]
) -> list[Run]:
    leaky = scheme_class(name).leaky
    with testbed.built(workload, name, allow_leakage=leaky) as built:
        with testbed.reader(built, link) as reader:
            _, cold = reader.ask_each(workload.warm_up[:1], k)
        with testbed.reader(built, link) as reader:
            warming = reader.collection.warm()
            reader.ask_each(workload.warm_up[: 1 if name == EVERYTHING else None], k)
            repeats = [reader.ask_each(batch, k) for batch in workload.repeats]
    return [
        {
            "scheme": _label(name),
            "time (ms)": 1e3 * mean.seconds,
            "rounds": mean.rounds,
            "KB": mean.nbytes / KB,
            "recall": fmean(map(_found, results, its_bars)) / k,
            "cold rounds": cold.rounds,
            "cold KB": cold.nbytes / KB,
            "warm-up KB": (warming.bytes_sent + warming.bytes_received) / KB,
            "build (s)": built.seconds,
        }
        for (results, mean), its_bars in zip(repeats, bars, strict=True)
    ]


def _found(result: Result, bar: float) -> int:
    """A hit that ties with the true k-th neighbour counts."""
    return sum(hit.distance <= bar or math.isclose(hit.distance, bar, abs_tol=1e-12) for hit in result)


def _label(name: str) -> str:
    if name == EVERYTHING:
        return f"{name} (download everything)"
    return f"{name} (leaky)" if scheme_class(name).leaky else name


def _leakage(name: str) -> tuple[str, str, str]:
    scheme = scheme_class(name)
    return _label(name), "exact" if scheme.exact else "approximate", scheme.server_learns


def recommend(runs: dict[str, list[Run]]) -> str:
    """Prefer the scheme whose queries show nothing, then the default, then exact ones. Never a leaky one."""
    time_ms, recall = (
        {name: fmean(run[column] for run in repeats) for name, repeats in runs.items()}
        for column in ("time (ms)", "recall")
    )
    exact = {name: scheme_class(name).exact for name in runs}
    fit = [name for name in runs if not scheme_class(name).leaky and recall[name] >= LEAST_RECALL]
    chosen = EVERYTHING
    for name in sorted(fit, key=lambda name: (name != DEFAULT_SCHEME, not exact[name], time_ms[name])):
        if time_ms[name] * (EXACT_GAIN if exact[name] else APPROXIMATE_GAIN) <= time_ms[chosen]:
            chosen = name
    if chosen == EVERYTHING:
        return f"Use {chosen}. Its queries show the server nothing, and no safe scheme is much faster here."
    answers = "It is exact" if exact[chosen] else f"It finds {recall[chosen]:.0%} of the true neighbours"
    gain = time_ms[EVERYTHING] / time_ms[chosen]
    return f"Use {chosen}. {answers}, and {gain:.1f} times as fast here as downloading everything."
