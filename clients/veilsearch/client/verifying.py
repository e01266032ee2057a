"""`verify`: read every page and payload from the server, and check that they fit together."""

from veilsearch.client.errors import IntegrityError
from veilsearch.client.reading import Reader
from veilsearch.client.results import Verified
from veilsearch.client.store.payload_file import open_payloads
from veilsearch.client.store.session import View
from veilsearch.client.store.snapshot import Progress


def verify(view: View, progress: Progress) -> Verified:
    pages = view.audit()
    reader, records, payloads = Reader(view), 0, list[bytes]()
    if reader.state.count:
        view.run(reader.scheme.warm())
        view.run(reader.scheme.audit())
    unseen = view.run(reader.id_map.items())
    for places, shelf in reader.scan():
        for place, page in zip(places, shelf.by_page(), strict=True):
            if any(unseen.pop(id, None) != place for id in page.ids):
                raise _inconsistent()
            # A reader key made without payloads checks everything else.
            payloads += filter(None, page.payloads if view.epoch.secrets.payload else ())
        records += len(shelf)
        progress("verifying", records, reader.state.count)
    if unseen or records != reader.state.count:
        raise _inconsistent()
    for done, (_, file) in enumerate(open_payloads(view, payloads), 1):
        file.check_whole()
        progress("verifying payloads", done, len(payloads))
    return Verified(records, len(pages), len(payloads))


def _inconsistent() -> IntegrityError:
    return IntegrityError("the map of ids disagrees with the records; `compact` rebuilds it")
