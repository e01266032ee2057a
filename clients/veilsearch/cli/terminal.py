"""What commands print: results on stdout, notes and progress on stderr, and users' text as plain text."""

import json
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from veilsearch.cli.redaction import redacted
from veilsearch.client.support.wording import counted
from veilsearch.v1.text import printable as printable

if TYPE_CHECKING:
    from veilsearch.client import Cost


def _jsonable(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value, key=str)
    if isinstance(value, bytes):
        return value.hex()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def print_json(value: object) -> None:
    """One line, all ASCII, so that it is safe on a terminal too."""
    print(json.dumps(value, default=_jsonable))


def describe_bytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} KB"


def describe_cost(cost: "Cost") -> str:
    sent, received = describe_bytes(cost.bytes_sent), describe_bytes(cost.bytes_received)
    return f"{counted(cost.rounds, 'round')}, {sent} sent, {received} received, {cost.seconds * 1e3:,.1f} ms"


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, str | int):
        return printable(value)
    return "" if value is None else printable(json.dumps(value, default=_jsonable, ensure_ascii=False))


def interrupt_on_stop_signals() -> None:
    """Both raise KeyboardInterrupt, even in a script's background job, which starts with SIGINT ignored."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)


def note(message: str) -> None:
    print(printable(redacted(message)), file=sys.stderr)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def print_table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that an id can be copied whole."""
    lines = [list(map(cell, row)) for row in (headings, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (text + " " * (width - _width(text)) for text, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback of (stage, done, total) that draws a bar when stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)
