"""`verify`: read every page and payload from the server, and check that they fit together."""

from veilsearch.client.engines.paged.indexes import Indexes
from veilsearch.client.errors import IntegrityError
from veilsearch.client.results import Verified
from veilsearch.client.store import log as logs
from veilsearch.client.store.locations import PLACE, ROW_SHIFT, places_of
from veilsearch.client.store.metadata_editor import MetadataEditor
from veilsearch.client.store.payload_file import open_payloads
from veilsearch.client.store.snapshot import Progress


def verify(indexes: Indexes, progress: Progress) -> Verified:
    view, state, scheme = indexes.view, indexes.snapshot.state, indexes.scheme
    pages = view.audit()
    if (roster := view.epoch.roster) and roster.page not in view.slot.fetch(
        [roster.pin.address], None, view.meter
    )[0].values():
        view.check_unexpired()
        raise IntegrityError("the server left out or altered the roster; restore its data from a backup")
    log, unseen = view.run(logs.load(view.snapshot, state.log)), view.run(indexes.ids.items())
    if (
        log.shadowed != {id: unseen[id] for id in log.changes if id in unseen}
        or log.growth != state.log.growth
    ):
        raise _inconsistent("the log")
    addresses = {}
    if state.count:
        view.run(scheme.warm())
        view.run(scheme.audit())
        addresses = view.run(scheme.locate(set(places_of(unseen).values())))
    table = MetadataEditor(view.snapshot, view.run(indexes.metadata.root()))
    rows = {
        row: hash((place, frozenset(cells.items()))) for row, place, cells in view.run(table.stored_rows())
    }
    payloads, records = log.records.references(), 0
    for batch, decoded in indexes.scan():
        for address, page in zip(batch, decoded.by_page(), strict=True):
            for id, metadata, pinned in zip(page.ids, page.metadata, page.payloads, strict=True):
                if (location := unseen.pop(id, None)) is None or addresses.get(location & PLACE) != address:
                    raise _inconsistent("the map of ids")
                expected = hash((location & PLACE, frozenset(table.indexed(metadata).items())))
                if state.metadata and rows.pop(location >> ROW_SHIFT, None) != expected:
                    raise _inconsistent("the metadata index")
                if pinned and id not in log.shadowed:
                    payloads.add(pinned)
        records += len(decoded)
        progress("verifying", records, state.count)
    if unseen or rows or records != state.count:
        raise _inconsistent("the metadata index" if rows else "the map of ids")
    if not view.epoch.secrets.payload:  # a reader key made without payloads checks everything else
        payloads.clear()
    for done, (_, file) in enumerate(open_payloads(view, payloads), 1):
        file.check_whole()
        progress("verifying payloads", done, len(payloads))
    return Verified(state.total, len(pages), len(payloads))


def _inconsistent(what: str) -> IntegrityError:
    return IntegrityError(f"{what} disagrees with the records; `compact` rebuilds it")
