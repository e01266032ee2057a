"""Drafting the next version of a collection, in whichever paged scheme: by an edit, or by a build."""

from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.store.payloads import Reference
from veilsearch.client.store.records import Records
from veilsearch.client.store.steps import Steps
from veilsearch.client.store.view import Transaction


class PagedWriter:
    def __init__(self, transaction: Transaction, reader: PagedReader) -> None:
        self.view, self.draft, self.reader = transaction, transaction.draft, reader
        self.state, self.scheme = reader.state, reader.scheme

    def replace(self, old: Records, new: Records) -> None:
        """Take out stored records and put in others. This is the only way in which records change."""
        if not len(old) and not len(new):
            return
        old_blobs, new_blobs = (set(filter(None, records.payloads)) for records in (old, new))
        self.draft.retire(Reference.decode(blob).address for blob in old_blobs - new_blobs)
        self.draft.added += [Reference.decode(blob).address for blob in new_blobs - old_blobs]
        if not self.view.run(self._prepare_edit(old, new)):
            gone = set(old.ids)
            self.rebuild(
                Records.join([*(part[~part.among(gone)] for part in self.reader.select(None, None)), new])
            )
            return
        removed = self.reader.places(old.ids)
        places = self.view.run(self.scheme.edit(self.draft, removed, new))
        self.state.ids = self.view.run(
            self.reader.id_map.updated(self.draft, dict.fromkeys(removed) | places)
        )
        self.state.count += len(new) - len(old)

    def _prepare_edit(self, old: Records, new: Records) -> Steps[bool]:
        """Return whether an edit can make this change. If not, it takes a build."""
        if self.scheme.wants_rebuild(max(len(old), len(new))):
            return False
        if len(old) and not (yield from self.scheme.forget(old, new)):
            return False
        return not (len(new) and (yield from self.scheme.has_drifted(new.objects)))

    def rebuild(self, records: Records) -> None:
        self.draft.rebuilt = True
        self.state.index, self.state.ids, self.state.count = b"", b"", len(records)
        if len(records):
            places = self.view.run(self.scheme.build(self.draft, records))
            self.state.ids = self.view.run(self.reader.id_map.updated(self.draft, places))
