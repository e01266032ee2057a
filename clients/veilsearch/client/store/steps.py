"""How code that does no I/O asks for pages, rows and solutions: it yields a Fetch, and is sent them."""

from collections.abc import Generator, Iterable, Mapping
from typing import Any, Final, Literal, TypeAlias, TypeVar

from veilsearch.client.crypto.sealing import Kind
from veilsearch.v1.index_pb2 import Answer, Lookup
from veilsearch.v1.solver_pb2 import Problem, Solution

T = TypeVar("T")

LOOKUP: Final = "lookup"
SOLVE: Final = "solve"

# A page is asked for by its address, and comes verified and opened. A lookup in the server table is asked
# for by its serialised self, and its Answer comes unchecked. A reply may hold more than was asked for.
# A problem is asked of the solver in the same way, and its Solution, too, comes unchecked.
Asked: TypeAlias = Kind | Literal["lookup", "solve"]
Fetch: TypeAlias = Mapping[bytes, Asked]
Fetched: TypeAlias = Mapping[bytes, bytes]
Steps: TypeAlias = Generator[Fetch, Fetched, T]


def fetch(addresses: Iterable[bytes], kind: Kind) -> Steps[list[bytes]]:
    wanted = list(addresses)
    if not wanted:
        return []
    pages = yield dict.fromkeys(wanted, kind)
    return [pages[address] for address in wanted]


def look_up(lookup: Lookup) -> Steps[Answer]:
    """Pages that come with the answer can then be fetched without a round. Schemes use `RowTable` instead."""
    asked = lookup.SerializeToString()
    return Answer.FromString((yield {asked: LOOKUP})[asked])


def solve(problems: Iterable[Problem]) -> Steps[list[Solution]]:
    asked = [problem.SerializeToString() for problem in problems]
    solutions = yield dict.fromkeys(asked, SOLVE)
    return [Solution.FromString(solutions[problem]) for problem in asked]


def together(branches: Iterable[Steps[T]]) -> Steps[list[T]]:
    """Run branches in lockstep, so that they share their rounds and fetch no page twice in one."""
    running = dict(enumerate(branches))
    results: list[Any] = [None] * len(running)
    pages: Any = None
    while True:
        merged: dict[bytes, Asked] = {}
        for number, branch in list(running.items()):
            try:
                merged.update(branch.send(pages))
            except StopIteration as done:
                results[number] = done.value
                del running[number]
        if not running:
            return results
        pages = yield merged
