"""The image study: search as a collection grows, outsourced EMD, and the privacy of partial hashes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.store.snapshot import Progress
from veilsearch.simulator.link import Link
from veilsearch.simulator.studies.images_corpus import FEWEST_PICTURES, Corpus, Numbers
from veilsearch.simulator.studies.images_growth import add_growth
from veilsearch.simulator.studies.images_privacy import add_privacy
from veilsearch.simulator.studies.images_solver import add_solvers
from veilsearch.simulator.studies.report import StudyReport
from veilsearch.simulator.studies.testbed import Testbed

PARTS = ("growth", "solver", "privacy")
MOST_POINTS = 256  # a palette holds no more colours, and the affine disguise takes no more points


@dataclass(frozen=True)
class ImageSettings:
    parts: Sequence[str]
    sizes: Sequence[int]  # of the collection; the part on privacy takes the largest
    points: Sequence[int]  # in a signature
    links: Mapping[str, Link]
    queries: int  # in each repeat
    seed: int
    repeats: int

    def __post_init__(self) -> None:
        if not self.parts or not set(self.parts) <= set(PARTS):
            raise InvalidInput(f"the study's parts are {', '.join(PARTS)}; choose one or more")
        if min(self.sizes, default=0) < max(FEWEST_PICTURES, self.repeats):
            raise InvalidInput(f"each size must be at least {max(FEWEST_PICTURES, self.repeats)} images")
        if not self.points or not all(1 <= points <= MOST_POINTS for points in self.points):
            raise InvalidInput(f"signatures in this study have from 1 to {MOST_POINTS} points")


def run_study(folder: Path, settings: ImageSettings, out: Path | None, progress: Progress) -> StudyReport:
    """It runs on services of its own, since every scheme in it shows the server much of the data."""
    corpus = Corpus(folder, settings.seed, progress)
    report, rng = StudyReport("images", asdict(settings), out), np.random.default_rng(settings.seed)
    sizes, wanted = settings.sizes, settings.queries * settings.repeats

    def by_repeat(numbers: Numbers) -> list[Numbers]:
        return np.array_split(numbers[:wanted], settings.repeats)

    with Testbed(None) as testbed:
        if "growth" in settings.parts:
            samples = {size: by_repeat(rng.permutation(size)) for size in sizes}
            add_growth(report, testbed, corpus, samples, progress)
        if "solver" in settings.parts:
            add_solvers(report, testbed, corpus, settings.points, settings.links, settings.repeats, progress)
        if "privacy" in settings.parts:
            pictures = np.arange(min(max(len(corpus.files), settings.repeats), max(sizes)))
            add_privacy(report, testbed, corpus, max(sizes), by_repeat(pictures), progress)
    return report
