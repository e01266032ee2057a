"""What the studies share: their options, the link that they simulate, and how one is run."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from veilsearch.cli.options import ClientFlags, comma_separated
from veilsearch.cli.terminal import note, progress_bar
from veilsearch.client.errors import InvalidInput

if TYPE_CHECKING:
    from veilsearch.simulator import Link
    from veilsearch.simulator.studies.testbed import Deployment

File = Annotated[Path, Argument(metavar="FILE", help="Any file that `add` reads.", show_default=False)]
Metric = Annotated[str, Option(help="The distance, as for `add`.", show_default=False)]
Queries = Annotated[int, Option(min=1, help="Records held out as queries, for each repeat.")]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same data, draws and queries.")]
Repeats = Annotated[int, Option(min=1, help="Runs of each setting. Plots show their mean and range.")]
Out = Annotated[
    Path | None,
    Option(metavar="DIR", help="Also write the tables, CSV files, settings and plots in this folder."),
]


def whole_numbers(text: str, flag: str) -> list[int]:
    """In order, each once."""
    numbers = [number.strip() for number in comma_separated(text) or []]
    if not all(map(str.isdecimal, numbers)):
        raise InvalidInput(f"{flag} takes whole numbers with commas between them; got {text!r}")
    return sorted(set(map(int, numbers)))


def print_study(run_study: Callable[..., object], *arguments: Any) -> None:
    """`run_study` takes a progress callback last. SIGTERM unwinds it, so that it leaves nothing behind."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with progress_bar() as progress:
        report = run_study(*arguments, progress)
    print(report)


@dataclass
class LinkFlags:
    profile: Annotated[
        list[str] | None, Option(metavar="NAME", help="A simulated link: lan, wan, mobile or satellite.")
    ] = None
    rtt_ms: Annotated[float | None, Option(help="A link of your own: its round-trip delay.")] = None
    bandwidth_mbit: Annotated[float | None, Option(help="A link of your own: Mbit/s each way.")] = None

    def links(self, default: Sequence[str], at: str | None = None) -> dict[str, "Link"]:
        from veilsearch.simulator import Link

        names = [name.strip() for given in self.profile or [] for name in given.split(",")]
        own = self.rtt_ms is not None or self.bandwidth_mbit is not None
        if at is not None:
            if names or own:
                raise InvalidInput(
                    "--at or VEILSEARCH_AT measures your real link; give it or a simulated one"
                )
            return {"real": Link()}
        links = {name: Link.named(name) for name in names or ([] if own else default)}
        if own:
            links["custom"] = Link(self.rtt_ms or 0, self.bandwidth_mbit, self.bandwidth_mbit)
        return links


def deployment(connection: ClientFlags) -> "Deployment | None":
    """The user's deployment, if they named one."""
    from veilsearch.simulator.studies.testbed import Deployment

    if connection.at is None:
        return None
    key = connection.load_key()
    note(f"using temporary collections at {connection.at}, which will be dropped")
    return Deployment(connection.at, key, connection.settings())
