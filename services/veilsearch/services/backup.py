"""Backup files: the ciphertext of every collection, made and restored with no key. See docs/backups.md."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, NamedTuple

from cryptography.exceptions import InvalidSignature
from google.protobuf.message import DecodeError

from veilsearch.services.errors import BadRequest, CannotStore, Damaged, Refusal
from veilsearch.services.storage.base import Part, Piece, Storage, Vanished
from veilsearch.services.storage.ledger import require_format
from veilsearch.v1 import chain
from veilsearch.v1.chain import label_of
from veilsearch.v1.disk import sync_folder
from veilsearch.v1.limits import MAX_MESSAGE_BYTES, OWNER_BYTES
from veilsearch.v1.manifest_pb2 import Manifest, SignedManifest

MAGIC = b"veilsearch backup\0"
FORMAT = 1
FRAME = struct.Struct(">BI")  # a Part or one of the kinds below, and the length of the body
CHECKSUM = 254  # ends a collection, with the SHA-256 of its frames
END = 255  # ends the file, with the number of collections
ATTEMPTS = 3


class Taken(BadRequest):
    """A file or a collection is in the way, and was left as it is."""


class Unsigned(BadRequest):
    """A manifest is malformed, or its signature is wrong."""


class Saved(NamedTuple):
    """One collection in a backup."""

    slot: bytes
    version: chain.Version
    dropped: bool  # only its tombstone is left, which its clients expect to find
    offset: int
    size_bytes: int

    @property
    def label(self) -> str:
        return label_of(self.slot)


class Incomplete(Damaged):
    """The backup was written, and holds every collection but the damaged ones."""

    def __init__(self, saved: list[Saved], damaged: list[str]) -> None:
        super().__init__(f"the backup lacks what is damaged, so keep an earlier one: {_damage(damaged)}")
        self.saved = saved


def back_up(storage: Storage, path: Path, only: Sequence[str] = ()) -> list[Saved]:
    """Write one committed version of each collection to a new file, which appears whole or not at all.

    If some are damaged, write the others and then raise Incomplete.
    """
    if os.path.lexists(path):
        raise _exists(path)
    if not path.parent.is_dir():
        raise BadRequest(f"there is no folder {path.parent}; make it first")
    slots = _chosen(sorted(storage.slots()), only)
    scratch = NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False)  # noqa: SIM115
    try:
        with scratch as file:
            file.write(MAGIC + FORMAT.to_bytes(4))
            saved, damaged = _save_all(storage, slots, file)
            if damaged and not saved:
                raise Damaged(f"no backup was written, since all is damaged: {_damage(damaged)}")
            if not saved:
                raise BadRequest("no collection is stored there; check the folder or the database")
            file.write(_frame(END, len(saved).to_bytes(8)))
            file.flush()
            os.fsync(file.fileno())
        _publish(Path(scratch.name), path)
    except OSError as error:
        raise CannotStore(f"the backup failed: {error.strerror}; check its folder and its disk") from error
    finally:
        Path(scratch.name).unlink(missing_ok=True)
    if damaged:
        raise Incomplete(saved, damaged)
    return saved


def contents(path: Path) -> list[Saved]:
    """Read a backup through, and refuse it unless it is whole."""
    with path.open("rb") as file:
        return _checked(file)


def restore(storage: Storage, path: Path, only: Sequence[str] = (), *, replace: bool = False) -> list[Saved]:
    """Load a backup, and return the collections that were not there already.

    Nothing changes unless the whole file is sound and, without `replace`, no other version is in the way.
    """
    with path.open("rb") as file:  # once, so that the file that is loaded is the one that was checked
        everything = {saved.slot: saved for saved in _checked(file)}
        wanted = [everything[slot] for slot in _chosen(list(everything), only)]
        if not replace:
            wanted = _absent(storage, wanted)
        for saved in wanted:
            file.seek(saved.offset)
            try:
                storage.load(saved.slot, _pieces(file), replace=replace)
            except (Refusal, OSError) as error:
                raise CannotStore(f"the collection {saved.label} was not restored: {error}") from error
    return wanted


def _checked(file: IO[bytes]) -> list[Saved]:
    if file.read(len(MAGIC)) != MAGIC:
        raise BadRequest(f"{file.name} is not a veilsearch backup; if it is compressed, unpack it first")
    if (found := int.from_bytes(_read(file, 4))) != FORMAT:
        raise BadRequest(f"the backup has format {found}, and this version reads {FORMAT}; upgrade")
    saved: list[Saved] = []
    while True:
        offset = file.tell()
        kind, body = _next_frame(file)
        if kind == END and body == len(saved).to_bytes(8) and not file.read(1):
            return saved
        if kind != Part.HEAD:
            raise _damaged()
        file.seek(offset)
        for _ in _pieces(file):
            pass
        saved.append(_described(body, offset, file.tell()))


def _absent(storage: Storage, wanted: list[Saved]) -> list[Saved]:
    """Those that the storage lacks. Refuse if it holds another version of any."""
    absent, taken = [], []
    for saved in wanted:
        try:
            if not (head := storage.head(saved.slot)):
                absent.append(saved)
            elif head.version != saved.version:
                taken.append(saved.label)
        except Damaged:
            taken.append(f"{saved.label} (damaged)")
    if taken:
        listed = ", ".join(taken[:5]) + (f" and {len(taken) - 5} more" if len(taken) > 5 else "")
        raise Taken(
            f"the storage holds another version of {listed}, and nothing was changed;"
            " restore to an empty one, or pass --replace to erase what is there"
        )
    return absent


def _publish(scratch: Path, path: Path) -> None:
    """By a link, because a rename would overwrite a file that has appeared meanwhile."""
    try:
        path.hardlink_to(scratch)
    except OSError:  # that file, or a disk such as exFAT that has no links
        if os.path.lexists(path):
            raise _exists(path) from None
        scratch.rename(path)
    sync_folder(path.parent)


def _chosen(slots: list[bytes], only: Sequence[str]) -> list[bytes]:
    if unknown := set(only).difference(map(label_of, slots)):
        raise BadRequest(
            f"no collection is labelled {min(unknown)}; `restore --list` shows a backup's labels"
        )
    return [slot for slot in slots if not only or label_of(slot) in only]


def _save_all(storage: Storage, slots: list[bytes], file: IO[bytes]) -> tuple[list[Saved], list[str]]:
    """Return what was saved, and the labels of the damaged, of which nothing stays in the file."""
    saved, damaged = [], []
    for slot in slots:
        offset = file.tell()
        try:
            if found := _save(storage, slot, file):
                saved.append(found)
        except (Damaged, Unsigned):
            file.seek(file.truncate(offset))
            damaged.append(label_of(slot))
    return saved, damaged


def _damage(labels: list[str]) -> str:
    return f"{', '.join(labels)}; mend each with `restore EARLIER_BACKUP --only LABEL --replace`, or drop it"


def _save(storage: Storage, slot: bytes, file: IO[bytes]) -> Saved | None:
    """A purge outranks a backup: what it erases is cut from the file, and the collection starts again."""
    offset = file.tell()
    for _ in range(ATTEMPTS):
        checksum, signed = sha256(), b""
        try:
            with closing(storage.dump(slot)) as pieces:
                for part, body in pieces:
                    signed = signed or body
                    checksum.update(frame := _frame(part, body))
                    file.write(frame)
        except Vanished as error:
            if (head := storage.head(slot)) and head.signed == signed:
                raise Damaged(str(error)) from None
            file.seek(file.truncate(offset))
            continue
        if not signed:
            return None
        file.write(_frame(CHECKSUM, checksum.digest()))
        return _described(signed, offset, file.tell())
    raise CannotStore(f"the collection {label_of(slot)} keeps losing data to purges; back it up again later")


def _described(head: bytes, offset: int, end: int) -> Saved:
    try:
        signed = SignedManifest.FromString(head)
        manifest = chain.open_manifest(signed, Manifest.FromString(signed.manifest).slot[:OWNER_BYTES])
    except (DecodeError, InvalidSignature):
        raise Unsigned("a manifest is not signed by its owner; use an earlier backup") from None
    if manifest.format not in chain.MANIFEST_FORMATS:
        require_format(manifest.format, chain.MANIFEST_FORMATS[-1])
    return Saved(manifest.slot, chain.version_of(signed, manifest), manifest.dropped, offset, end - offset)


def _pieces(file: IO[bytes]) -> Iterator[Piece]:
    """One collection's. They are sound only if this ends without an error."""
    checksum, parts = sha256(), {part.value: part for part in Part}
    while True:
        kind, body = _next_frame(file)
        if kind == CHECKSUM and body == checksum.digest():
            return
        if kind not in parts:
            raise _damaged()
        checksum.update(_frame(kind, body))
        yield parts[kind], body


def _frame(kind: int, body: bytes) -> bytes:
    return FRAME.pack(kind, len(body)) + body


def _next_frame(file: IO[bytes]) -> tuple[int, bytes]:
    kind, length = FRAME.unpack(_read(file, FRAME.size))
    return kind, _read(file, length)


def _read(file: IO[bytes], length: int) -> bytes:
    if length > MAX_MESSAGE_BYTES or len(data := file.read(length)) < length:
        raise _damaged()
    return data


def _exists(path: Path) -> Taken:
    return Taken(f"{path} exists; name a new file")


def _damaged() -> BadRequest:
    return BadRequest("the backup is damaged or cut short; copy it again, or use another")
