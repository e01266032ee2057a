"""The client's memory, on disk, of the newest version that it has seen of each collection.

Without it, a server could show a new process any manifest that the owner had ever signed. A file for each
history holds that version. A file for each slot at each address names its history, so a collection that turns
up at another address is held to what was seen at the old one, and `accept` gives a copy a history of its own.
"""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

import msgspec

from veilsearch.client.crypto import sealing
from veilsearch.client.crypto.keys import Key
from veilsearch.client.crypto.sealing import Kind, PageCipher
from veilsearch.client.errors import IntegrityError, Unavailable
from veilsearch.client.store.rosters import Roster
from veilsearch.v1 import chain, disk
from veilsearch.v1.chain import NO_VERSION, Version
from veilsearch.v1.limits import HISTORY_LINKS
from veilsearch.v1.manifest_pb2 import Manifest

LOCK_TIMEOUT_S = 60


class History(msgspec.Struct, frozen=True):
    """The tip of one chain of versions in one slot."""

    file: str
    version: Version = NO_VERSION
    epochs: dict[bytes, bytes] = {}  # the newest of each collection that has had the slot, by its id
    sealed_name: bytes = b""
    roster: bytes = b""  # the address of the one that the tip pins

    def then(self, manifest: Manifest, version: Version) -> "History":
        epochs = self.epochs if manifest.dropped else self.epochs | {manifest.collection_id: manifest.epoch}
        return History(self.file, version, epochs, self.sealed_name, manifest.roster.address)

    def check_roster(self, name: str, manifest: Manifest, roster: Roster | None) -> None:
        """Refuse a later manifest unless it has the tip's roster, or one that the owner made from that.

        Links cannot show this: they hide who signed, so a revoked writer's commits chain like any others.
        """
        if manifest.dropped or manifest.roster.address == self.roster:
            return
        newer = not roster or roster.pin.sequence > self.version.sequence
        begins = not self.roster or manifest.collection_id not in self.epochs
        if not (newer and (begins or (roster and self.roster in roster.earlier))):
            raise _refused("{} has gone back to an earlier roster, which may have revoked members", name)


class Overtaken(Exception):
    """A version newer than the one in hand has another roster, so the server must be asked again."""


class Versions:
    """The histories of one key at one location. Each replica's name leads to them, so the list may change."""

    def __init__(self, folder: Path, replicas: Sequence[str], key: Key) -> None:
        self._folder, self._owner, self._histories = folder, key.owner, folder / "histories"
        self._places = [folder / sha256(key.owner + os.fsencode(name)).hexdigest()[:32] for name in replicas]
        self._lock = folder / ".lock"
        self._names = None if key.reader_of else PageCipher(key.secrets(b"state folder").search, b"")

    def place(self, slot: bytes) -> str:
        """A file name for this slot at this location."""
        return f"{self._places[0].name}-{chain.label_of(slot)}"

    def slots(self) -> set[bytes]:
        files = (file for folder in self._places for file in folder.glob("[0-9a-f]" * 32))
        return {self._owner + bytes.fromhex(file.name) for file in files}

    def name(self, slot: bytes) -> str | None:
        """The collection's name, if this machine has had it open with the owner's key."""
        sealed = self.recall(slot).sealed_name
        return self._names.open(Kind.STATE, sealed).decode() if self._names and sealed else None

    def recall(self, slot: bytes) -> History:
        with self._locked():
            return _newest(self._pointed_to(file, slot) for file in self._pointers(slot))

    def elsewhere(self, slot: bytes, collection_id: bytes) -> History | None:
        """The history in which this collection was last seen, if it is new to this location."""
        if not collection_id or collection_id in self.recall(slot).epochs:
            return None
        with self._locked():
            files = (self._histories / chain.label_of(slot)).glob("[0-9a-f]*")
            for file in sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True):
                with suppress(msgspec.DecodeError):  # its own location reports it
                    if collection_id in (history := _read(file)).epochs:
                        return history
        return None

    def join(self, slot: bytes, history: History) -> None:
        with self._locked():
            self._point(slot, history)

    def remember(
        self, slot: bytes, name: str, manifest: Manifest, version: Version, roster: Roster | None
    ) -> None:
        """Move the slot's history forward, and never back: another process may have seen more."""
        with self._locked():
            pointed_to = [self._pointed_to(file, slot) for file in self._pointers(slot)]
            known = _newest(pointed_to)
            if known.version.sequence == version.sequence and known.version != version:
                raise _refused("the server has shown this machine two histories of {}", name)
            if known.version < version:
                known.check_roster(name, manifest, roster)
            elif known.version > version and known.roster != manifest.roster.address:
                raise Overtaken
            newest = known.then(manifest, version) if known.version <= version else known
            # A history without epochs is not on the disk yet, or has only ever had a tombstone.
            if newest != known or not known.epochs or (self._names and not known.sealed_name):
                self._store(slot, name, newest)
            if not known.epochs or any(history.file != known.file for history in pointed_to):
                self._point(slot, newest)

    def kept_roster(self, slot: bytes) -> bytes:
        """The page last given to `keep_roster`, if any. It saves a new process a round."""
        with suppress(OSError):
            return (self._folder / "rosters" / chain.label_of(slot)).read_bytes()
        return b""

    def keep_roster(self, slot: bytes, page: bytes) -> None:
        with suppress(OSError):
            disk.make_folder(self._folder / "rosters")
            disk.replace(self._folder / "rosters" / chain.label_of(slot), page)

    def start_again(self, slot: bytes, name: str, history: History) -> None:
        """Give this location a history of its own. Other locations keep the one that they had."""
        with self._locked():
            self._store(slot, name, history := msgspec.structs.replace(history, file=uuid4().hex))
            self._point(slot, history)

    def mark_restored(self, generation: bytes) -> None:
        """Note, before going back to a version, that the server has seen its generation used further."""
        with self._errors():
            disk.make_folder(self._folder / "restored")
            disk.replace(self._folder / "restored" / generation.hex(), b"")

    def was_restored(self, generation: bytes) -> bool:
        with self._errors():
            return (self._folder / "restored" / generation.hex()).exists()

    def leave(self, slot: bytes) -> None:
        """Expect nothing in the slot. The history stays, in case its collection comes back."""
        with self._locked():
            for file in self._pointers(slot):
                file.unlink(missing_ok=True)

    def _store(self, slot: bytes, name: str, history: History) -> None:
        if self._names and not history.sealed_name:
            sealed = self._names.seal(Kind.STATE, name.encode(), os.urandom(sealing.SALT_BYTES))
            history = msgspec.structs.replace(history, sealed_name=sealed)
        disk.update(
            self._histories.joinpath(chain.label_of(slot), history.file), msgspec.msgpack.encode(history)
        )

    def _point(self, slot: bytes, history: History) -> None:
        for file in self._pointers(slot):
            if not file.exists() or file.read_bytes() != history.file.encode():
                disk.make_folder(file.parent)
                disk.replace(file, history.file.encode())

    def _pointers(self, slot: bytes) -> list[Path]:
        return [folder / chain.label_of(slot) for folder in self._places]

    def _pointed_to(self, pointer: Path, slot: bytes) -> History:
        if not pointer.exists():
            return History(uuid4().hex)
        try:
            words = pointer.read_bytes().decode().split()
            if len(words) == 2:  # the first release kept the version itself here
                return History(uuid4().hex, Version(int(words[0]), bytes.fromhex(words[1])))
            [file] = words
            return _read(self._histories.joinpath(chain.label_of(slot), file))
        except (ValueError, msgspec.DecodeError, FileNotFoundError):
            raise IntegrityError(f"{pointer} is damaged; `veilsearch accept NAME` resets it") from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._errors():
            disk.make_folder(self._folder)
            with disk.locked(
                self._lock, LOCK_TIMEOUT_S, partial(TimeoutError, 0, "another program keeps it locked")
            ):
                yield

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(
                f"cannot use the state folder {self._folder.parent}: {error.strerror};"
                " choose another with VEILSEARCH_STATE_DIR"
            ) from None


def _newest(histories: Iterable[History]) -> History:
    return max(histories, key=lambda history: history.version)


def _read(file: Path) -> History:
    return msgspec.msgpack.decode(file.read_bytes(), type=History)


def check_not_older(name: str | None, version: Version, known: Version) -> None:
    if known.sequence and not version.sequence:
        raise _refused("{}, which this machine has seen there, has vanished", name)
    if version.sequence < known.sequence:
        raise _refused(f"{{}} was rolled back from version {known.sequence} to {version.sequence}", name)
    if version.sequence == known.sequence and version != known:
        raise _forked(name)


def check_descends(name: str, links: Sequence[bytes], version: Version, known: Version) -> None:
    """`known` must date from before the request: a version learnt since may rightly be the newer one."""
    check_not_older(name, version, known)
    provable = known.sequence and 0 < version.sequence - known.sequence <= HISTORY_LINKS
    if provable and chain.follow(known, links) != version:
        raise _forked(name)


def _forked(name: str | None) -> IntegrityError:
    return _refused("the history of {} differs from what this machine has seen", name)


def _refused(what: str, name: str | None) -> IntegrityError:
    subject, argument = (f"the collection {name!r}", shlex.quote(name)) if name else ("a collection", "NAME")
    return IntegrityError(
        f"{what.format(subject)}; if that is intended, as after restoring a backup or in a copy,"
        f" run `veilsearch accept {argument}`"
    )
