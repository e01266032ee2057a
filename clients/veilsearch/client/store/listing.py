"""An owner's slots at a location, as one call lists them, beside what this machine remembers of them."""

from veilsearch.client.crypto.keys import Key
from veilsearch.client.errors import Damaged
from veilsearch.client.store import manifests
from veilsearch.client.store.manifests import Epoch
from veilsearch.client.store.versions import Versions, check_not_older
from veilsearch.client.transport.driver import Driver
from veilsearch.v1.chain import LISTING_CONTEXT, NO_VERSION, Version, label_of
from veilsearch.v1.index_pb2 import ListRequest
from veilsearch.v1.manifest_pb2 import Manifest


class Listing:
    def __init__(self, key: Key, driver: Driver, versions: Versions) -> None:
        self._key, self._versions = key, versions
        # Before the call, since a version that is learnt later may rightly be newer than the listed one.
        self._known = {slot: versions.recall(slot).version for slot in versions.slots()}
        replies = driver.list_heads(
            lambda challenge: ListRequest(owner=key.owner, signature=key.sign(LISTING_CONTEXT + challenge))
        )
        self.names: dict[bytes, str] = {}  # by slot, without tombstones and unfinished copies
        self._listed: dict[bytes, Version] = {}
        self._damaged = {reply.damaged for reply in replies if reply.damaged}
        for signed in (reply.signed for reply in replies if not reply.damaged):
            manifest, self._listed[manifest.slot] = manifests.verify(signed, key.owner)
            try:
                self._note_name(manifest)
            except Damaged:  # by a writer
                self._damaged.add(manifest.slot)

    def checked_names(self) -> tuple[list[str], list[str]]:
        """Of the sound collections and of the damaged ones. A rollback or an omission raises."""
        for slot in self._changed():
            check_not_older(self._versions.name(slot), self._listed.get(slot, NO_VERSION), self._known[slot])
        damaged = (self._versions.name(slot) or label_of(slot) for slot in self._damaged)
        return sorted(self.names.values()), sorted(damaged)

    def accept_absences(self) -> None:
        """Stop expecting the collections that the server lacks."""
        for slot in self._changed() - self.names.keys():
            self._versions.leave(slot)

    def _changed(self) -> set[bytes]:
        return {
            slot for slot, known in self._known.items() if self._listed.get(slot) != known
        } - self._damaged

    def _note_name(self, manifest: Manifest) -> None:
        if manifest.dropped:
            return
        state = Epoch.of(self._key, manifest.collection_id, manifest.epoch).open_state(manifest)
        if self._key.slot(state.name) != manifest.slot:
            raise Damaged("a writer has changed the collection's name")
        if not state.copying:
            self.names[manifest.slot] = state.name
