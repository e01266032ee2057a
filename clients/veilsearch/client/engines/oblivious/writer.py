"""Writing an oblivious collection: by whole operations, or by a new tree.

A write makes its first change in the operation that read its last ids, so a small one is a single operation.
"""

import numpy as np

from veilsearch.client.engines.oblivious.building import build
from veilsearch.client.engines.oblivious.oram import Edit, Oram
from veilsearch.client.engines.oblivious.reader import ObliviousReader
from veilsearch.client.errors import InvalidInput
from veilsearch.client.store.records import Records
from veilsearch.client.store.view import Transaction


class ObliviousWriter:
    def __init__(self, transaction: Transaction, reader: ObliviousReader) -> None:
        self.view, self.draft, self.reader = transaction, transaction.draft, reader
        self.state, self.client, self.options = reader.state, reader.client, reader.options

    def replace(self, old: Records, new: Records) -> None:
        self._check_room(new)
        oram, size = self.client.oram, max(self.reader.asked, len(old), len(new))
        if oram is None and not len(new):
            self.view.confirm_fresh()
        elif oram is None or self.reader.is_bulk(oram, size) or self._outgrows(oram, new):
            kept = self.reader.everything[~self.reader.everything.among(set(old.ids))]
            if len(old) or len(new):
                self.rebuild(Records.join([kept, new]))
        else:
            leaving = np.array([self.reader.numbers[id] for id in old.ids], np.int64)
            self.state.count += len(new) - len(old)
            step = self.options.batch
            with self.client.changing():
                for start in range(0, max(size, 1), step):
                    if not self.client.reading:
                        self.reader.idle()
                    part, last = slice(start, start + step), start + step >= size
                    self.client.write_back(Edit(leaving[part], new[part], last), self.state if last else None)

    def rebuild(self, records: Records) -> None:
        old = self.client.root
        if old.shape or len(records):
            # Nobody can be reading the old tree, and it is too large to keep for a grace period.
            self.draft.rebuilt, self.draft.purge, self.state.count = True, bool(old.shape), len(records)
            root = self.view.run(build(self.draft, records, self.options, old))
            self.state.index = root.within(self.state).index

    def _outgrows(self, oram: Oram, new: Records) -> bool:
        shape, count = oram.shape, self.state.count + len(new)  # old records keep their slots until the end
        return (
            count > shape.capacity
            or 0 < 2 * shape.trained_on < count
            or not shape.has_room_for(oram.form, new)
        )

    def _check_room(self, new: Records) -> None:
        room = self.options.metadata_bytes
        for id, metadata in zip(new.ids, new.metadata, strict=True):
            if (size := len(id.encode()) + len(metadata)) > room:
                raise InvalidInput(
                    f"the id and metadata of {id!r} take {size:,} bytes, and every record here has room for"
                    f" {room:,}; shorten them, or create a collection with a larger metadata_bytes"
                )
