"""Reads that go on as their caller iterates, and so may outlive the version that they began on.

Each makes its first request at once, so that a fault is raised by the call and not by the first item.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from veilsearch.client.errors import Unavailable
from veilsearch.client.filters import Filter
from veilsearch.client.reading import Reader
from veilsearch.client.results import Hit, Record
from veilsearch.client.schemes import scheme_class
from veilsearch.client.schemes.nearest import Goal
from veilsearch.client.store.records import Records
from veilsearch.client.store.session import Session, View
from veilsearch.client.store.slot import Moved

FIRST_NEAREST, NEAREST_GROWTH = 16, 4


def nearest_first(
    session: Session, search: Callable[[View, Goal], list[Hit]], where: Filter | None
) -> Iterator[Hit]:
    """Search again for more hits whenever they run out. If the version expires, go on in the newest.

    An exact scheme keeps its order, so it skips a record that has since been stored nearer than the last hit.
    An approximate one gives a hit late if only a wider search finds it.
    """

    def begin(goal: Goal, view: View) -> tuple[Goal, View, list[Hit]]:
        return goal, view, search(view, goal)

    def widening(goal: Goal, view: View, hits: list[Hit]) -> Iterator[Hit]:
        given: set[str] = set()
        last, exact = (-math.inf, ""), scheme_class(view.snapshot.state.scheme).exact
        while True:
            for hit in hits:
                if hit.id not in given and (not exact or (hit.distance, hit.id) >= last):
                    given.add(hit.id)
                    last = hit.distance, hit.id
                    yield hit
            if len(hits) != goal.k:
                return
            goal = replace(goal, k=len(hits) * NEAREST_GROWTH)
            try:
                hits = search(view, goal)
            except Moved:
                goal, view, hits = session.read(partial(begin, goal))

    return widening(*session.read(partial(begin, Goal(FIRST_NEAREST, where=where))))


def every_record(session: Session, reader_of: Callable[[View], Reader]) -> Iterator[Record]:
    """All from one version, so it is an error if that expires."""

    def begin(view: View) -> tuple[Reader, Records, Iterator[Records]]:
        reader = reader_of(view)
        parts = reader.select(None, None)
        return reader, next(parts, Records.none()), parts

    def stream(reader: Reader, first: Records, rest: Iterator[Records]) -> Iterator[Record]:
        yield from reader.public(first)
        try:
            for part in rest:
                yield from reader.public(part)
        except Moved:
            raise Unavailable(
                "the version being exported was replaced and has expired; export again"
            ) from None

    return stream(*session.read(begin))
