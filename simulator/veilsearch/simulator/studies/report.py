"""What every study leaves behind: Markdown tables, its runs as CSV, its settings, and plots."""

import importlib.util
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.files import write_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# One repeat of one setting. Its keys head the columns and label the axes, so they carry units: "time (s)".
# NaN stands for a value that does not exist.
Run: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Panel:
    x: str  # a column of numbers gives lines, and one of names gives bars
    y: str
    log_x: bool = False
    log_y: bool = False
    same_y: bool = False  # as the first panel's


class StudyReport:
    """Make it before the runs, so that a missing extra or an unusable folder is found at once."""

    def __init__(self, study: str, settings: Mapping[str, object], out: Path | None) -> None:
        self._study, self._out = study, out
        self._sections: list[str] = []
        if out is None:
            return
        if importlib.util.find_spec("matplotlib") is None:
            raise InvalidInput("--out draws plots, which need an extra: pip install 'veilsearch[plots]'")
        if out.is_file():
            raise InvalidInput(f"{out} is a file; --out takes a folder for the results")
        out.mkdir(parents=True, exist_ok=True)
        (out / f"{study}.json").write_text(json.dumps(settings, indent=2, default=str) + "\n", "utf-8")

    def add(
        self, name: str, title: str, runs: Sequence[Run], by: Sequence[str], panels: Sequence[Panel] = ()
    ) -> None:
        """Add a table of means, and write STUDY-NAME.csv and, with panels, STUDY-NAME.png.

        Runs that agree in the columns `by` are repeats, and all other columns hold numbers. The plot has a
        line for each value of the first of `by`.
        """
        columns = list(runs[0])
        measured = [column for column in columns if column not in by]
        lines = [
            [*setting, *(_number(fmean(run[column] for run in repeats)) for column in measured)]
            for setting, repeats in _grouped(runs, by).items()
        ]
        self.table(title, [*by, *measured], lines)
        if self._out is not None:
            cells = ([None if run[key] != run[key] else run[key] for key in columns] for run in runs)
            write_table(self._out / f"{self._study}-{name}.csv", columns, cells)
        if panels:
            with self.figure(name, title, len(panels), 2 if len(panels) == 4 else 3, by[0]) as all_axes:
                for axes, panel in zip(all_axes, panels, strict=False):
                    if panel.same_y and axes is not all_axes[0]:
                        axes.sharey(all_axes[0])
                    _draw(axes, panel, runs, by)

    def table(self, title: str, headings: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
        self._append(
            f"## {_text(title)}\n\n{_markdown(headings, [list(map(_text, line)) for line in lines])}"
        )

    def say(self, paragraph: str) -> None:
        self._append(_text(paragraph))

    @contextmanager
    def figure(
        self,
        name: str,
        title: str,
        panels: int,
        across: int,
        legend_title: str | None = None,
        footer: str = "Values are means; whiskers span the lowest and highest repeat.",
    ) -> Iterator[list["Axes"]]:
        """Panels to draw on, which become STUDY-NAME.png. Without a folder there are none."""
        if self._out is None:
            yield []
            return
        from matplotlib.figure import Figure

        across = min(panels, across)
        down = -(-panels // across)
        figure = Figure((4.2 * across + 2.2, 3.4 * down + 0.7), layout="constrained")
        yield [figure.add_subplot(down, across, position + 1) for position in range(panels)]
        legend: dict[str, Any] = {}
        for axes in figure.axes:
            axes.grid(alpha=0.3)
            axes.set_axisbelow(True)
            legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        figure.legend(legend.values(), legend.keys(), title=legend_title, loc="outside right center")
        figure.suptitle(title, parse_math=False)
        figure.supxlabel(footer, fontsize="small")
        figure.savefig(self._out / f"{self._study}-{name}.png", dpi=100)

    def __str__(self) -> str:
        """The tables so far, as they stand in STUDY.md, for the command to print."""
        return "\n\n".join(self._sections)

    def _append(self, section: str) -> None:
        self._sections.append(section)
        if self._out is not None:
            (self._out / f"{self._study}.md").write_text(f"{self}\n", "utf-8")


def narrowed(runs: Iterable[Run], *columns: str) -> list[Run]:
    return [{column: run[column] for column in columns} for run in runs]


def spread(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean, and how far the values reach below and above it."""
    low, high = min(values), max(values)
    mean = float(np.clip(fmean(values), low, high))  # rounding can put it outside equal values
    return mean, mean - low, high - mean


def _grouped(runs: Iterable[Run], by: Sequence[str]) -> dict[tuple[Any, ...], list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run[column] for column in by)].append(run)
    return groups


def _number(value: float) -> str:
    if math.isnan(value):
        return "–"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _text(value: object) -> str:
    """A label may come from a user's file, and must drive neither the terminal nor the Markdown."""
    return re.sub(r"[\\|<\[`*]", r"\\\g<0>", "".join(filter(str.isprintable, str(value))))


def _markdown(headings: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(headings, *lines, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in (headings, rule, *lines))


def _draw(axes: "Axes", panel: Panel, runs: Sequence[Run], by: Sequence[str]) -> None:
    names = list(dict.fromkeys(run[panel.x] for run in runs if isinstance(run[panel.x], str)))
    lines = _grouped(runs, by[:1])
    for number, (((label,), series), marker) in enumerate(zip(lines.items(), cycle("osD^vPX"))):
        settings = _grouped(series, by).values()
        y = np.array([spread([run[panel.y] for run in repeats]) for repeats in settings]).T
        if names:
            width = 0.8 if panel.x == by[0] else 0.8 / len(lines)  # bars that share a name stand side by side
            shift = 0 if panel.x == by[0] else (number + 0.5) * width - 0.4
            places = [names.index(repeats[0][panel.x]) + shift for repeats in settings]
            axes.bar(places, y[0], width, yerr=y[1:], error_kw={"elinewidth": 0.6}, label=str(label))
        else:
            x = np.array([spread([run[panel.x] for run in repeats]) for repeats in settings]).T
            axes.errorbar(x[0], y[0], y[1:], x[1:], marker=marker, ms=4, elinewidth=0.6, label=str(label))
    axes.set(xlabel=panel.x, ylabel=panel.y)
    axes.set(xscale="log" if panel.log_x else "linear", yscale="log" if panel.log_y else "linear")
    if names:
        axes.set_xticks(range(len(names)), [name.partition(" (")[0] for name in names], parse_math=False)
    elif all(isinstance(run[panel.x], int) for run in runs):
        if panel.log_x:
            values = sorted({run[panel.x] for run in runs})
            axes.set_xticks(values, list(map(str, values)))
            axes.set_xticks([], minor=True)
        else:
            axes.locator_params("x", integer=True, steps=[1, 2, 5, 10], nbins=6)
