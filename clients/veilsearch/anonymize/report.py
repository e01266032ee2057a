"""What the publisher is told about a release."""

from dataclasses import dataclass

from veilsearch.anonymize.exposure import GuesserRates
from veilsearch.anonymize.measures import GuessRates
from veilsearch.client.support.wording import listed

NOT_HIDDEN = """\
What the release does not hide
- Every row's public items. Whoever knows some of a person's items can find the row and read the rest.
- That a person is in the data.
- How often each sensitive item occurs, and that a group with no count of an item has no row with it.
- That a row with no public item has a sensitive one, unless the input has empty baskets.
- What public items imply. A reader who knows more than the release can beat the guesser.
- Which part of a large group holds its sensitive rows, where the sort order points to that part.
- Anything from someone who knows the other rows of a group, or who has a second release of the same rows."""


@dataclass(frozen=True)
class Report:
    """A release's figures, for its publisher alone.

    The guess rates and KL are scored on the truth, so beside the release they can point to a row.
    """

    method: str
    p: int
    degree: float
    rows: int
    groups: int
    largest_group: int
    public_items: int
    sensitive_items: int
    kl: float
    guesses: GuessRates
    guesser: GuesserRates
    max_guess: float
    merged: int  # how many of the method's groups were joined into one to meet `max_guess`
    withheld_columns: tuple[str, ...]  # of these, only the counts of the sensitive values are published

    def __str__(self) -> str:
        merged = f", with {self.merged} groups merged into one to meet the bound" * (self.merged > 1)
        columns = listed(self.withheld_columns)
        withheld = f"\nWithheld        the other values of {columns}" if columns else ""
        about = f" about {self.guesser.column[:40]!r}" if self.guesser.column else ""
        is_over = max(self.guesser.overall, self.guesser.surest_tenth) > self.max_guess
        luck = "\nWith so few guesses, luck explains a rate above the bound." * is_over
        return f"""\
Keep this report private: it is scored on the truth, and can point to a row.

Method          {self.method}{merged}
Degree reached  {self.degree:.2f} (p = {self.p}), checked on the written files
Rows            {self.rows:,} in {self.groups:,} groups, the largest of {self.largest_group:,}
Items           {self.public_items:,} public, {self.sensitive_items:,} sensitive{withheld}
KL divergence   {self.kl:.3f} (0 is no loss to analysts)

How often naive Bayes, fitted to the release alone, is right{about} (the bound is {self.max_guess:.3f})
{f"All {self.guesser.guesses:,} guesses":<26}{self.guesser.overall:.3f}
The surest tenth          {self.guesser.surest_tenth:.3f}{luck}

How often a fixed rule finds a group's sensitive row (chance is at most {1 / self.p:.3f})
The medoid                {self.guesses.medoid:.3f}
The longest row           {self.guesses.longest:.3f}
The most outlying row     {self.guesses.outlier:.3f}
The first in sort order   {self.guesses.earliest:.3f}

{NOT_HIDDEN}"""
