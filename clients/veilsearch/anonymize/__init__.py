"""Publishes transactions so that a sensitive item is tied to a group of rows, and not to one of them."""

from veilsearch.anonymize.exposure import GuesserRates
from veilsearch.anonymize.measures import GuessRates
from veilsearch.anonymize.methods import DEFAULT_METHOD, METHODS
from veilsearch.anonymize.reading import Reading, read_transactions
from veilsearch.anonymize.release import anonymize
from veilsearch.anonymize.report import Report

__all__ = [
    "DEFAULT_METHOD",
    "METHODS",
    "GuessRates",
    "GuesserRates",
    "Reading",
    "Report",
    "anonymize",
    "read_transactions",
]
