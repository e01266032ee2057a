"""What a sweep of λ found on each link, as tables and a plot."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from veilsearch.simulator.studies.report import Run, StudyReport, spread
from veilsearch.simulator.studies.testbed import KB, Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIXED, AUTO, PAPER = "fixed", "auto", "paper's EHI"


class RoundPlan(NamedTuple):
    k: int
    plan: str
    nodes: int | str  # the value of `nodes_per_round`

    @classmethod
    def fixed(cls, k: int, nodes: int) -> Self:
        return cls(k, FIXED, nodes)


@dataclass(frozen=True)
class Sweep:
    link: str
    round_s: float
    node_s: float
    formula: int
    predicted_s: Mapping[RoundPlan, float]
    measured: Mapping[RoundPlan, Sequence[Sample]]  # a mean for each repeat

    def mean_ms(self, setting: RoundPlan) -> float:
        return 1e3 * Sample.mean(self.measured[setting]).seconds

    def timed(self, k: int, plan: str) -> list[RoundPlan]:
        return sorted(setting for setting in self.measured if setting[:2] == (k, plan))

    def best(self, k: int, plan: str = FIXED) -> RoundPlan:
        return min(self.timed(k, plan), key=self.mean_ms)


def write_report(report: StudyReport, data: str, sweeps: Sequence[Sweep]) -> None:
    ks = sorted({setting.k for setting in sweeps[0].measured})
    runs = [run for sweep in sweeps for run in _runs(sweep)]
    report.add("sweep", f"Every λ that was timed on {data}", runs, ("link", "k", "plan", "λ"))
    summary = [_summary(sweep, k) for sweep in sweeps for k in ks]
    report.add("summary", f"The best λ and auto on {data}", summary, ("link", "k"))
    report.say(
        "The formula is ⌈τ_rtl / τ_node⌉. The paper's EHI has balls alone, leaves of a disk block, no cache "
        "and λ by the formula for its own nodes; every other client is warm."
    )
    with report.figure(
        "sweep", f"Query time against λ on {data}", len(sweeps) * len(ks), len(sweeps)
    ) as panels:
        for axes, (k, sweep) in zip(panels, ((k, sweep) for k in ks for sweep in sweeps), strict=False):
            _draw(axes, sweep, k)


def _runs(sweep: Sweep) -> Iterator[Run]:
    for setting in sorted(sweep.measured):
        for sample in sweep.measured[setting]:
            yield {
                "link": sweep.link,
                "k": setting.k,
                "plan": setting.plan,
                "λ": setting.nodes,
                "rounds": sample.rounds,
                "KB": sample.nbytes / KB,
                "time (ms)": 1e3 * sample.seconds,
                "predicted (ms)": 1e3 * sweep.predicted_s.get(setting, math.nan),
            }


def _summary(sweep: Sweep, k: int) -> Run:
    best_ms, auto_ms, paper_ms = (sweep.mean_ms(sweep.best(k, plan)) for plan in (FIXED, AUTO, PAPER))
    return {
        "link": sweep.link,
        "k": k,
        "τ_rtl (ms)": 1e3 * sweep.round_s,
        "τ_node (ms)": 1e3 * sweep.node_s,
        "formula λ": sweep.formula,
        "formula (ms)": sweep.mean_ms(RoundPlan.fixed(k, sweep.formula)),
        "best λ": sweep.best(k).nodes,
        "best (ms)": best_ms,
        "auto (ms)": auto_ms,
        "auto / best": auto_ms / best_ms,
        "paper's EHI (ms)": paper_ms,
        "paper's EHI / auto": paper_ms / auto_ms,
    }


def _draw(axes: "Axes", sweep: Sweep, k: int) -> None:
    def spread_ms(setting: RoundPlan) -> tuple[float, float, float]:
        return spread([1e3 * sample.seconds for sample in sweep.measured[setting]])

    modelled = sorted(setting for setting in sweep.predicted_s if setting[:2] == (k, FIXED))
    predicted_ms = [1e3 * sweep.predicted_s[setting] for setting in modelled]
    axes.plot([int(s.nodes) for s in modelled], predicted_ms, color="grey", lw=1, label="cost model")
    timed, best = sweep.timed(k, FIXED), sweep.best(k)
    times = np.array([spread_ms(setting) for setting in timed]).T
    axes.errorbar([int(s.nodes) for s in timed], times[0], times[1:], fmt="o", ms=4, label="fixed λ")
    axes.plot(best.nodes, sweep.mean_ms(best), "*", color="C3", ms=13, zorder=3, label="best fixed λ")
    axes.axvline(sweep.formula, color="black", ls=":", label="⌈τ_rtl / τ_node⌉")
    for plan, colour in ((AUTO, "C2"), (PAPER, "C1")):
        mean, below, above = spread_ms(sweep.best(k, plan))
        axes.axhline(mean, color=colour, ls="--", label=plan)
        axes.axhspan(mean - below, mean + above, color=colour, alpha=0.15, lw=0)
    top_ms = 1.15 * max(2.5 * sweep.mean_ms(best), *(sweep.mean_ms(s) for s in sweep.measured if s.k == k))
    axes.set(title=f"{sweep.link}, k = {k}", xlabel="λ", ylabel="time (ms)", xscale="log", ylim=(0, top_ms))
