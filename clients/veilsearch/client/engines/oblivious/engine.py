"""The oblivious engine. A client claims the collection when it first uses records, until it closes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar, TypeVar

from veilsearch.client.engines.base import Capability, Engine, Overrides
from veilsearch.client.engines.changes import Change
from veilsearch.client.engines.oblivious import shutdown
from veilsearch.client.engines.oblivious.oram_client import OramClient
from veilsearch.client.engines.oblivious.reader import ObliviousReader
from veilsearch.client.engines.oblivious.writer import ObliviousWriter
from veilsearch.client.metrics import Metric
from veilsearch.client.store.records import Records
from veilsearch.client.store.slot import Slot
from veilsearch.client.store.snapshot import Progress
from veilsearch.client.store.view import Transaction, View
from veilsearch.client.transport.meter import Meter

T = TypeVar("T")


class ObliviousEngine(Engine):
    """Nothing is tried twice: no other client commits while this one holds the claim."""

    lacks: ClassVar[Mapping[Capability, str]] = {
        Capability.PAYLOADS: "oblivious stores no payloads or image files, since fetching one would show"
        " which record it is; use metadata, or another scheme",
        Capability.READER_KEYS: "oblivious has no reader keys, since every query writes; use another scheme",
        Capability.MEMBERS: "oblivious has no members, since one client holds it; use another scheme",
        Capability.ANY_K: "oblivious reads a fixed number of records, so it has no iter_nearest; use query",
    }

    def __init__(self, slot: Slot, collection_id: bytes, metric: Metric | None) -> None:
        super().__init__(slot, collection_id, metric)
        self.client = OramClient(slot, collection_id, partial(self._draft_tree, rekey=False))
        self.watch_signals()

    def run(self, operation: Callable[[View], T], meter: Meter | None = None) -> T:
        with self.client.turn(meter := meter or Meter()):
            return operation(self.client.view(meter))

    def reader(self, view: View, overrides: Overrides | None = None) -> ObliviousReader:
        return ObliviousReader(view, self.client, overrides)

    def write(self, change: Change[T], progress: Progress) -> T:
        def draft(transaction: Transaction) -> T:
            change.prepare(transaction, reader := self.reader(transaction))
            old, new = change.apply(Records.join(change.touched(reader)))
            ObliviousWriter(transaction, reader).replace(old, new)
            return change.result(len(old))

        with self.client.turn(meter := Meter()):
            return self.client.write(draft, meter, progress)

    def rebuild(self, progress: Progress, *, rekey: bool, without: bytes | None = None) -> None:
        with self.client.turn(meter := Meter()):
            self.client.write(partial(self._draft_tree, rekey=rekey), meter, progress)

    def take_over(self) -> None:
        """If another client held it, every leaf is drawn afresh."""
        with self.client.turn(Meter(), take_over=True):
            pass

    def after_rollback(self) -> None:
        """The server may have seen the present leaves before it was rolled back."""
        self.client.redraw_leaves()

    def watch_signals(self) -> None:
        shutdown.handle_stop_signals()

    def close(self) -> None:
        self.client.close()

    def _draft_tree(self, transaction: Transaction, *, rekey: bool) -> None:
        reader = self.reader(transaction)
        records = reader.everything
        if rekey:
            transaction.rekey()
        ObliviousWriter(transaction, reader).rebuild(records)
        transaction.draft.rebuilt |= rekey
        transaction.draft.purge = True


ENGINE = ObliviousEngine
