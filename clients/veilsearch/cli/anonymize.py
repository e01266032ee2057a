"""`veilsearch anonymize`, and the options that describe its input, which its study shares."""

import gc
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from veilsearch.cli.options import comma_separated
from veilsearch.cli.terminal import note

BasketFile = Annotated[Path, Argument(metavar="FILE", help="FIMI or CSV baskets, or a table.")]


@dataclass
class BasketFlags:
    sensitive: Annotated[
        list[str] | None,
        Option(metavar="ITEM,ITEM", help="The items to hide. Put one that holds a comma in double quotes."),
    ] = None
    sensitive_column: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN[=VALUE]",
            help="Read FILE as a table, and hide this column's values; or hide one, as in hiv=yes, "
            "and withhold the others.",
        ),
    ] = None
    pairs: Annotated[
        str | None,
        Option(metavar="TRANSACTION,ITEM", help="Read FILE as a table of items, with these two columns."),
    ] = None
    drop: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave out a table's column, or an item of baskets.")
    ] = None
    as_baskets: Annotated[
        bool, Option("--baskets", help="Read every line of FILE as a basket, whatever it looks like.")
    ] = False
    encoding: Annotated[str | None, Option(metavar="NAME", help="FILE's encoding, if it is not UTF-8.")] = (
        None
    )
    sheet_name: Annotated[
        str | None, Option(metavar="NAME", help="A workbook's sheet, if it has several.")
    ] = None

    def read(self, file: Path) -> tuple[Sequence[Collection[str]], list[str]]:
        """The file's baskets, and the items to hide."""
        from veilsearch.anonymize import read_transactions

        columns = split_lists([self.pairs or ""])
        if self.pairs is not None and len(columns) != 2:
            raise BadParameter("name two columns, as in order_id,product", param_hint="--pairs")
        reading = read_transactions(
            file,
            pairs=(columns[0], columns[1]) if columns else None,
            sensitive_columns=split_lists(self.sensitive_column),
            drop=split_lists(self.drop),
            as_baskets=self.as_baskets,
            encoding=self.encoding,
            sheet_name=self.sheet_name,
        )
        note(f"Read {file}: {reading.summary}")
        return reading.baskets, [*reading.sensitive, *split_lists(self.sensitive)]


def anonymize(
    file: BasketFile,
    out: Annotated[Path, Option(metavar="DIR", help="Where groups.csv and rows.csv go.")],
    flags: BasketFlags,
    p: Annotated[int, Option("-p", help="At most 1 in p rows of a group has any one sensitive item.")] = 10,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Publish this column, though it seems to identify people."),
    ] = None,
    max_guess: Annotated[
        float | None,
        Option(
            metavar="RATE",
            help="How often a guesser that learns from the release may be right. "
            "By default, halfway from 1/p to 1.",
        ),
    ] = None,
    method: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="length-blocks (the default), or one that is easier to guess from: gray-cahd, band-cahd, "
            "gray-blocks, length-blocks-deferred, lsh, kd-tree, kd-tree-approx, spill-tree, random.",
        ),
    ] = None,
    seed: Annotated[int | None, Option(help="Make the release repeatable. For tests only.")] = None,
) -> None:
    """Publish transactions with their sensitive items hidden in groups."""
    from veilsearch import anonymize as library

    if not flags.sensitive and not flags.sensitive_column:
        raise BadParameter("name what to hide, with --sensitive or --sensitive-column")
    gc.disable()  # it would walk every basket again and again, and this process makes no cycles to speak of
    baskets, items = flags.read(file)
    report = library.anonymize(
        baskets,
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


def split_lists(values: list[str] | None) -> list[str]:
    """The entries of an option that may be repeated, each time with a list that is split as a CSV line."""
    lines = (line for value in values or () for line in value.splitlines())
    return [entry.strip() for line in lines for entry in comma_separated(line) or () if entry.strip()]
