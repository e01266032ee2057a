"""Partial hashes: which copies are found, and what omitted bits and `anonymity` hide from the server."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from veilsearch.client.metrics import Batch
from veilsearch.client.schemes.partial_hash import masks
from veilsearch.client.schemes.partial_hash.masks import Bits
from veilsearch.client.store.snapshot import Progress
from veilsearch.simulator.studies.images_corpus import EDITS, NEAR_DUPLICATES, RESHAPES, Corpus, Numbers
from veilsearch.simulator.studies.images_guesses import GUESSES, CuriousServer, Outcome
from veilsearch.simulator.studies.report import Panel, Run, StudyReport
from veilsearch.simulator.studies.testbed import KB, Testbed
from veilsearch.simulator.studies.workload import Workload

POLICIES = {"omitted bits": (0, 4, 8, 12, 14, 15), "anonymity": (2, 10, 30, 100)}
PROBE_RADII = (0, 1)  # the second is the scheme's default
STORED: dict[str, dict[str, Any]] = {
    "no bits omitted": {},
    "anonymity=10": {"anonymity": 10},
}
DISTINCT, DUPLICATED = "distinct", "near-duplicates"


@dataclass(frozen=True)
class Trial:
    """The hashes of a collection, and of the edited copies of its first few images."""

    hashes: Bits
    categories: Numbers
    copies: dict[str, Bits]
    repeats: list[Numbers]  # the images whose copies each repeat searches by


def add_privacy(
    report: StudyReport,
    testbed: Testbed,
    corpus: Corpus,
    size: int,
    repeats: list[Numbers],
    progress: Progress,
) -> None:
    hashes = corpus.features("hash", size)
    trial = Trial(hashes, corpus.categories(size), corpus.copies(sum(map(len, repeats))), repeats)
    among = f"among {size:,} images"
    progress("searching for copies", 0, 1)
    report.add(
        "copies", f"Copies whose original is the first hit, {among}", list(_found(testbed, trial)), ["policy"]
    )

    outcomes = _watched(trial, corpus.seed, progress)
    report.add(
        "privacy",
        f"Recall against privacy, {among} that are distinct",
        list(_trade_off(outcomes)),
        ["policy", "setting"],
        [
            Panel("best guess of the image", "recall"),
            Panel("candidates", "best guess of the image", log_x=True),
        ],
    )
    for policy in POLICIES:
        runs = list(_guesses(outcomes, policy))
        report.add(
            policy.split()[0],
            f"How often the server's guesses are right, by {policy}, {among}",
            runs,
            ["guess", policy],
            [Panel(policy, column, log_x=policy == "anonymity") for column in list(runs[0])[2:]],
        )


def _found(testbed: Testbed, trial: Trial) -> Iterator[Run]:
    """Real queries, on real services."""
    workload = Workload("hashes", "hamming", trial.hashes, trial.hashes[:0], [])
    for policy, options in STORED.items():
        with (
            testbed.built(workload, "partial-hash", allow_leakage=True, **options) as built,
            testbed.reader(built) as reader,
        ):
            reader.collection.warm()
            for rows in trial.repeats:
                run: dict[str, Any] = {"policy": policy}
                for edit in EDITS | RESHAPES:
                    results = reader.collection.query_many(trial.copies[edit][rows], 1)
                    firsts = [int(result[0].id) if result else -1 for result in results]
                    run[edit] = np.equal(firsts, rows).mean()
                results, cost = reader.ask_each(_queries(trial, rows), 1)
                candidates = np.mean([result.examined for result in results])
                yield run | {"candidates": candidates, "KB": cost.nbytes / KB, "rounds": cost.rounds}


# By collection, policy, its setting and the probe radius: for each repeat, the outcome of each query.
Outcomes = dict[tuple[str, str, int, int], list[list[Outcome]]]


def _watched(trial: Trial, seed: int, progress: Progress) -> Outcomes:
    """With the scheme's masks, but no service: a list of candidates can be the whole collection."""
    originals = np.concatenate(trial.repeats)
    duplicated = np.concatenate([np.arange(len(trial.hashes)), *[originals] * len(NEAR_DUPLICATES)])
    duplicates = [trial.copies[edit][originals] for edit in NEAR_DUPLICATES]
    collections = [
        (DISTINCT, trial.hashes, np.arange(len(trial.hashes)), PROBE_RADII),
        (DUPLICATED, np.concatenate([trial.hashes, *duplicates]), duplicated, PROBE_RADII[-1:]),
    ]
    outcomes: Outcomes = {}
    for done, (name, hashes, images, radii) in enumerate(collections):
        progress("guessing", done, len(collections))
        server = CuriousServer(hashes, images, trial.categories[images])
        for policy, setting, revealed in _masks(hashes, seed):
            for radius in radii:
                outcomes[name, policy, setting, radius] = [
                    [
                        server.watch(query, revealed, radius, row)
                        for query, row in zip(_queries(trial, rows), rows.tolist(), strict=True)
                    ]
                    for rows in trial.repeats
                ]
    return outcomes


def _masks(hashes: Bits, seed: int) -> Iterator[tuple[str, int, Bits]]:
    count, width = hashes.shape
    for omitted in POLICIES["omitted bits"]:
        lengths = masks.piece_lengths(width, None)
        yield "omitted bits", omitted, masks.piece_masks(str(seed).encode(), lengths, omitted)
    order = masks.extended_order(hashes, [], masks.bits_allowed(count, min(POLICIES["anonymity"])))
    for anonymity in POLICIES["anonymity"]:
        yield "anonymity", anonymity, masks.anonymous_mask(order, width, count, anonymity)


def _queries(trial: Trial, rows: Numbers) -> Batch:
    """A copy of each image, with the kinds of edit in turn."""
    return np.array([trial.copies[edit] for edit in EDITS])[rows % len(EDITS), rows]


def _trade_off(outcomes: Outcomes) -> Iterator[Run]:
    for (name, policy, setting, radius), repeats in sorted(outcomes.items()):
        for repeat in repeats if name == DISTINCT else ():
            yield {
                "policy": f"{policy}, radius {radius}",
                "setting": setting,
                "candidates": np.mean([outcome.candidates for outcome in repeat]),
                "recall": np.mean([outcome.found for outcome in repeat]),
                "best guess of the image": np.mean([outcome.image for outcome in repeat], axis=0).max(),
            }


def _guesses(outcomes: Outcomes, policy: str) -> Iterator[Run]:
    for number, guess in enumerate(GUESSES):
        for setting in POLICIES[policy]:
            both = [outcomes[name, policy, setting, PROBE_RADII[-1]] for name in (DISTINCT, DUPLICATED)]
            for repeat in zip(*both, strict=True):
                yield {"guess": guess, policy: setting} | {
                    f"{target}, {name}": np.mean([getattr(outcome, target)[number] for outcome in found])
                    for target in ("image", "category")
                    for name, found in zip((DISTINCT, DUPLICATED), repeat, strict=True)
                }
