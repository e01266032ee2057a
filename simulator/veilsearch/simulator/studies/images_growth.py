"""Precision, recall and cost against a linear scan, as a collection of images grows."""

from collections.abc import Iterator

import numpy as np

from veilsearch.client import Result
from veilsearch.client.metrics import Matrix
from veilsearch.client.store.snapshot import Progress
from veilsearch.simulator.link import PROFILES
from veilsearch.simulator.studies.images_corpus import Corpus, Numbers
from veilsearch.simulator.studies.report import Panel, Run, StudyReport, narrowed
from veilsearch.simulator.studies.testbed import KB, Testbed
from veilsearch.simulator.studies.workload import Workload, as_given

K = 10
TIMED_QUERIES = 3  # of each repeat, asked one at a time; the rest go in one batch
LINK = "lan"
SEARCHES = [("global", "l2", "aspe"), ("clusters", "emd", "emd-lsh")]  # an extractor, its metric, a scheme
BY = ["search", "images"]


def add_growth(
    report: StudyReport,
    testbed: Testbed,
    corpus: Corpus,
    samples: dict[int, list[Numbers]],
    progress: Progress,
) -> None:
    """`samples` gives, for each size of collection, the images that each repeat searches by."""
    runs: list[Run] = []
    for extractor, metric, scheme in SEARCHES:
        for done, (size, repeats) in enumerate(samples.items()):
            features = corpus.features(extractor, size)
            progress(f"{scheme}, {size:,} images", done, len(samples))
            workload = Workload(
                extractor, metric, features, features[:1], [features[rows] for rows in repeats]
            )
            runs += _compared(testbed, workload, scheme, repeats, corpus.categories(size))
    quality = ["precision", "recall", "share examined", "KB"]
    report.add(
        "growth",
        "The ten nearest other images, as the collection grows",
        narrowed(runs, *BY, *quality, "rounds"),
        BY,
        [Panel("images", name, log_x=True, log_y=name == "KB") for name in quality],
    )
    times = ["query (ms)", "build (s)"]
    report.add(
        "time",
        f"Time as the collection grows, over the {LINK} link",
        narrowed(runs, *BY, *times),
        BY,
        [Panel("images", name, log_x=True, log_y=True) for name in times],
    )


def _compared(
    testbed: Testbed, workload: Workload, scheme: str, repeats: list[Numbers], categories: Numbers
) -> Iterator[Run]:
    """The scan goes first, since its answers are the truth. A query's own image is left out of its hits."""
    reach: list[list[float]] = []
    for name, label in (("brute", f"scan, {workload.metric}"), (scheme, scheme)):
        with (
            testbed.built(workload, name, allow_leakage=True) as built,
            testbed.reader(built, PROFILES[LINK]) as reader,
        ):
            reader.collection.warm()
            reader.ask_each(workload.warm_up, K)
            for repeat, (rows, queries) in enumerate(zip(repeats, workload.repeats, strict=True)):
                results = reader.collection.query_many(as_given(queries), K + 1)
                ids, distances = _others(results, rows)
                if name == "brute":
                    reach.append(distances[:, -1].tolist())
                _, cost = reader.ask_each(queries[:TIMED_QUERIES], K)
                yield {
                    "search": label,
                    "images": len(categories),
                    "precision": (categories[ids] == categories[rows, None]).mean(),
                    "recall": (reach[repeat] >= distances.T).mean(),
                    "share examined": np.mean([result.examined for result in results]) / len(categories),
                    "KB": cost.nbytes / KB,
                    "rounds": cost.rounds,
                    "query (ms)": cost.seconds * 1e3,
                    "build (s)": built.seconds,
                }


def _others(results: list[Result], rows: Numbers) -> tuple[Numbers, Matrix]:
    hits = [
        [hit for hit in result if int(hit.id) != row][:K] for result, row in zip(results, rows, strict=True)
    ]
    return (
        np.array([[int(hit.id) for hit in found] for found in hits]),
        np.array([[hit.distance for hit in found] for found in hits]),
    )
