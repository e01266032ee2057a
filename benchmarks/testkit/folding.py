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
    _after_each_write(monkeypatch, _fold)


def settle_after_each_write(monkeypatch):
    """Folds come when they are due, and how far one has got never depends on the machine's speed."""
    _after_each_write(monkeypatch, PagedEngine.settle)


def _after_each_write(monkeypatch, then):
    write = PagedEngine.write

    def write_and_then(engine, *given):
        result = write(engine, *given)
        then(engine)
        return result

    monkeypatch.setattr(PagedEngine, "write", write_and_then)


def _fold(engine):
    engine.settle()
    if engine.head(Meter()).state.log.tail:
        engine.fold()
