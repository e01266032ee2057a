"""What the schemes share that keep their record pages as the rows of a server table."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

import msgspec

from veilsearch.client.schemes.base import PagedScheme, Places
from veilsearch.client.store.records import Records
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
