"""`veilsearch anonymize`, and the options that describe its input, which its study shares."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veilsearch.cli.options import comma_separated
from veilsearch.cli.terminal import note

if TYPE_CHECKING:
    from veilsearch.anonymize import Reading

File = Annotated[Path, typer.Argument(metavar="FILE", help="FIMI or CSV baskets, or a table.")]
Sensitive = Annotated[
    list[str] | None,
    typer.Option(metavar="ITEM,ITEM", help="The items to hide. Put one that holds a comma in double quotes."),
]
SensitiveColumn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN[=VALUE]",
        help="Read FILE as a table, and hide this column's values; or hide one, as in hiv=yes, "
        "and withhold the others.",
    ),
]
Pairs = Annotated[
    str | None,
    typer.Option(metavar="TRANSACTION,ITEM", help="Read FILE as a table of items, with these two columns."),
]
Drop = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Leave out a table's column, or an item of baskets.")
]
AsBaskets = Annotated[
    bool, typer.Option("--baskets", help="Read every line of FILE as a basket, whatever it looks like.")
]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="FILE's encoding, if it is not UTF-8.")]


def anonymize(
    file: File,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where groups.csv and rows.csv go.")],
    sensitive: Sensitive = None,
    sensitive_column: SensitiveColumn = None,
    p: Annotated[
        int, typer.Option("-p", help="At most 1 in p rows of a group has any one sensitive item.")
    ] = 10,
    pairs: Pairs = None,
    drop: Drop = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Publish this column, though it seems to identify people."),
    ] = None,
    max_guess: Annotated[
        float | None,
        typer.Option(
            metavar="RATE",
            help="How often a guesser that learns from the release may be right. "
            "By default, halfway from 1/p to 1.",
        ),
    ] = None,
    as_baskets: AsBaskets = False,
    encoding: Encoding = None,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="length-blocks (the default), or one that is easier to guess from: gray-cahd, band-cahd, "
            "gray-blocks, length-blocks-deferred, lsh, kd-tree, kd-tree-approx, spill-tree, random.",
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Make the release repeatable. For tests only.")] = None,
) -> None:
    """Publish transactions with their sensitive items hidden in groups."""
    from veilsearch import anonymize as library

    if not sensitive and not sensitive_column:
        raise typer.BadParameter("name what to hide, with --sensitive or --sensitive-column")
    gc.disable()  # it would walk every basket again and again, and this process makes no cycles to speak of
    reading = read_input(file, sensitive_column, pairs, drop, as_baskets, encoding)
    items = [*reading.sensitive, *split_lists(sensitive)]
    report = library.anonymize(
        reading.baskets,
        items,
        out,
        p=p,
        method=method or library.DEFAULT_METHOD,
        keep=split_lists(keep),
        max_guess=max_guess,
        seed=seed,
    )
    print(report)
    note(f"Wrote groups.csv and rows.csv in {out}")
    if seed is not None:
        note("Whoever guesses --seed can retrace the shuffles. Publish a release that was made without it.")


def read_input(
    file: Path,
    sensitive_columns: list[str] | None,
    pairs: str | None,
    drop: list[str] | None,
    as_baskets: bool,
    encoding: str | None,
) -> "Reading":
    from veilsearch.anonymize import read_transactions

    columns = split_lists([pairs or ""])
    if pairs is not None and len(columns) != 2:
        raise typer.BadParameter("name two columns, as in order_id,product", param_hint="--pairs")
    reading = read_transactions(
        file,
        pairs=(columns[0], columns[1]) if columns else None,
        sensitive_columns=split_lists(sensitive_columns),
        drop=split_lists(drop),
        as_baskets=as_baskets,
        encoding=encoding,
    )
    note(f"Read {file}: {reading.summary}")
    return reading


def split_lists(values: list[str] | None) -> list[str]:
    """The entries of an option that may be repeated, each time with a list that is split as a CSV line."""
    lines = (line for value in values or () for line in value.splitlines())
    return [entry.strip() for line in lines for entry in comma_separated(line) or () if entry.strip()]
