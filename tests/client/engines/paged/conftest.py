from contextlib import ExitStack

import pytest

from testkit.histories import items_after_sweep
from veilsearch.client import Client
from veilsearch.client.engines.paged import engine
from veilsearch.client.engines.paged.writer import PagedWriter
from veilsearch.services.storage import Retention


class Vault:
    """A folder with one collection, which each client opens with a state folder of its own."""

    def __init__(self, stack, folder, key):
        self._stack, self._folder, self._key, self._clients = stack, folder, key, 0

    def client(self):
        self._clients += 1
        state_dir = self._folder / f"state-{self._clients}"
        return self._stack.enter_context(Client(self._folder / "vault", self._key, state_dir=state_dir))

    def open(self):
        return self.client().collection("c")

    def stored(self):
        """How many pages and blobs there are once the grace period has passed. No lease expires."""
        return items_after_sweep(self._folder / "vault", Retention(grace_s=0))

    def assert_only_live_items(self):
        stored, live = self.stored(), self.open().verify()
        assert stored == (live.pages, live.payloads)


@pytest.fixture
def vault(tmp_path, key):
    with ExitStack() as stack:
        yield Vault(stack, tmp_path, key)


@pytest.fixture
def no_background_folds(monkeypatch):
    monkeypatch.setattr(engine, "_is_due", lambda state: False)


@pytest.fixture
def builds(monkeypatch):
    """Gains an item whenever the indexes are built afresh."""
    made, build = [], PagedWriter._build
    monkeypatch.setattr(PagedWriter, "_build", lambda *arguments: made.append(build(*arguments)))
    return made
