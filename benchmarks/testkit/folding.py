"""Small writes wait in the log, and a scheme edits its index only in a fold. These bring the fold forward."""

import pytest

from veilsearch.client.engines.paged.engine import PagedEngine
from veilsearch.client.transport.meter import Meter

# For a test of small writes: it runs once with a fold after each, and once with the log as users have it.
folded_and_logged = pytest.mark.usefixtures("log_mode")
always_folded = pytest.mark.usefixtures("eager_folds")


def fold(collection):
    """Leave all of a collection's records in its indexes, and none in its log."""
    _fold(collection._engine)


def fold_after_each_write(monkeypatch):
    write = PagedEngine.write

    def write_and_fold(engine, *given):
        result = write(engine, *given)
        _fold(engine)
        return result

    monkeypatch.setattr(PagedEngine, "write", write_and_fold)


def _fold(engine):
    engine.settle()
    if engine.head(Meter()).state.log.tail:
        engine.fold()
