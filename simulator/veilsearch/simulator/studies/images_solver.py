"""The earth mover's distance solved on the client against outsourced, by signature size and by link."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from veilsearch.client.metrics import Signature
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.store.snapshot import Progress
from veilsearch.simulator.link import Link
from veilsearch.simulator.studies.images_corpus import Corpus
from veilsearch.simulator.studies.report import Panel, Run, StudyReport
from veilsearch.simulator.studies.testbed import KB, Querier, Testbed, TrialCollection
from veilsearch.simulator.studies.workload import Workload, as_given

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGES, K = 100, 10
SOLVERS: dict[str, dict[str, Any]] = {
    "local": {"solver": "local"},
    "remote, transport": {"disguise": "transport"},
    "remote, affine": {"disguise": "affine"},
}
BY = ["solver", "points"]


def add_solvers(
    report: StudyReport,
    testbed: Testbed,
    corpus: Corpus,
    sizes: Sequence[int],
    links: Mapping[str, Link],
    repeats: int,
    progress: Progress,
) -> None:
    images = [corpus.thumbnail(number) for number in range(IMAGES + repeats + 1)]
    costs: list[Run] = []
    times: list[Run] = []
    for done, points in enumerate(sizes):
        progress(f"solving, {points} points", done, len(sizes))
        signatures = boxed(_main_colours(image, points) for image in images)
        warm_up, *queries = np.split(signatures[IMAGES:], repeats + 1)
        workload = Workload("colours", "emd", signatures[:IMAGES], warm_up, queries)
        with testbed.built(workload, "emd-lsh", solver="remote", allow_leakage=True) as built:
            if not done:
                _start_workers(testbed, built, workload)
            by_link = []
            for name, link in links.items():
                with testbed.reader(built, link) as reader:
                    by_link.append(list(_measured(reader, workload, points, f"{name} (ms)")))
        costs += [cost for cost, _ in by_link[0]]
        for same in zip(*by_link, strict=True):
            times.append({column: value for _, time in same for column, value in time.items()})
    report.add("solver-bytes", f"One emd-lsh query among {IMAGES} signatures", costs, BY)
    report.add(
        "solver",
        f"Local against outsourced EMD: time for one query among {IMAGES} signatures",
        times,
        BY,
        [Panel("points", column, log_y=True) for column in times[0] if column not in BY],
    )


def _start_workers(testbed: Testbed, built: TrialCollection, workload: Workload) -> None:
    """The solver's workers start, and load each library, on first use. A batch gives them all some work."""
    with testbed.reader(built) as reader:
        for options in SOLVERS.values():
            reader.collection.query_many(as_given(workload.records[:K]), K, **options)


def _measured(
    reader: Querier, workload: Workload, points: int, time_column: str
) -> Iterator[tuple[Run, Run]]:
    """For each solver and query, what it costs on any link, and how long it takes on this one."""
    reader.collection.warm()
    reader.ask_each(workload.warm_up, K)
    local = [reader.ask(queries[0], K, solver="local")[0] for queries in workload.repeats]
    for solver, options in SOLVERS.items():
        for queries, truth in zip(workload.repeats, local, strict=True):
            [result], cost = reader.ask_each(queries, K, **options)
            error = max(abs(a.distance - b.distance) for a, b in zip(result, truth, strict=True))
            setting = {"solver": solver, "points": points}
            yield (
                {**setting, "rounds": cost.rounds, "KB": cost.nbytes / KB, "difference from local": error},
                {**setting, "client CPU (ms)": cost.cpu_s * 1e3, time_column: cost.seconds * 1e3},
            )


def _main_colours(image: "Image", count: int) -> Signature:
    reduced = image.quantize(count)
    used, pixels = np.unique(np.asarray(reduced), return_counts=True)
    return Signature(np.array(reduced.getpalette()).reshape(-1, 3)[used], pixels)
