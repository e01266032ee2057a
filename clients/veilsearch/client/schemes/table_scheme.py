"""What the schemes share that keep their record pages as the rows of a server table."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

import msgspec
import numpy as np

from veilsearch.client.schemes.base import PagedScheme, Places
from veilsearch.client.store.records import Records, RecordSource, Rows
from veilsearch.client.store.snapshot import Draft
from veilsearch.client.store.steps import Steps
from veilsearch.client.store.table import NewRow, RowTable, TableRoot


class IndexRoot(msgspec.Struct, array_like=True, kw_only=True):
    """What such a scheme keeps in its state. The table is stored after a subclass's own fields."""

    table: TableRoot = TableRoot()


R = TypeVar("R", bound=IndexRoot)


class TableScheme(PagedScheme, Generic[R]):
    root_type: type[R]
    reads_cells: ClassVar[bool] = False  # whole, by `RowTable.in_cells`; only then does a write pin them

    @cached_property
    def root(self) -> R:
        """A build sets a new one."""
        return msgspec.msgpack.decode(self.snapshot.state.index, type=self.root_type)

    @property
    def table(self) -> RowTable:
        return RowTable(self.snapshot, self.root.table)

    def build_from(self, draft: Draft, source: RecordSource) -> Steps[Rows]:
        """These schemes calibrate on all the records, so a build holds them in memory."""
        records = Records.join(source.parts())
        places = yield from self.build(draft, records)
        return np.fromiter(map(places.__getitem__, records.ids), np.intp, len(records))

    @abstractmethod
    def build(self, draft: Draft, records: Records) -> Steps[Places]:
        """Write an index of one or more records, and set `draft.state.index`."""

    def locate(self, places: Collection[int] | None) -> Steps[dict[int, bytes]]:
        return self.table.locate(places)

    def warm(self) -> Steps[None]:
        return self.table.warm()

    def audit(self) -> Steps[None]:
        return self.table.audit()

    def write_rows(
        self, draft: Draft, removed: Places, added: Records, rows: Sequence[NewRow]
    ) -> Steps[Places]:
        """Remove records, add others with a row for each, and set the draft's index."""
        self.root.table, places = yield from self.table.write(
            draft, added, rows, removed.values(), pin_cells=self.reads_cells
        )
        draft.state.index = msgspec.msgpack.encode(self.root)
        return dict(zip(added.ids, places, strict=True))
