"""The way in: a key and a location, and the collections that the key has there."""

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn, Self, Unpack
from weakref import WeakValueDictionary

import platformdirs

from veilsearch.client import settings
from veilsearch.client.collection import Collection, not_copied
from veilsearch.client.crypto.keys import Key, is_key_text
from veilsearch.client.engines import copying
from veilsearch.client.engines.base import Engine
from veilsearch.client.errors import (
    AlreadyExists,
    Damaged,
    IntegrityError,
    InvalidInput,
    NotFound,
    VeilsearchError,
)
from veilsearch.client.images.converter import ImageConverter, metric_for
from veilsearch.client.images.extractors import Extractor, resolve
from veilsearch.client.inputs import arguments, frames
from veilsearch.client.metrics import Metric
from veilsearch.client.options import SchemeOptions
from veilsearch.client.results import Verified
from veilsearch.client.schemes import DEFAULT_SCHEME, scheme_class
from veilsearch.client.store.cache import Cache
from veilsearch.client.store.heads import Contents, HeadChanged, TrustedHead
from veilsearch.client.store.listing import Listing
from veilsearch.client.store.manifests import Epoch
from veilsearch.client.store.slot import Slot
from veilsearch.client.store.snapshot import Progress, no_progress
from veilsearch.client.store.state import State
from veilsearch.client.store.versions import Versions
from veilsearch.client.transport.base import Transport
from veilsearch.client.transport.driver import Driver
from veilsearch.client.transport.meter import Meter
from veilsearch.v1.chain import label_of
from veilsearch.v1.text import redacted

log = logging.getLogger("veilsearch")

PathLike = str | os.PathLike[str]


class Client:
    """Opens a key's collections at a location. Threads may share it, and it works inside an event loop.

    `location` is `grpc://HOST:PORT`, `grpcs://HOST:PORT`, `https://HOST` or a folder, and
    `grpcs://a:7400,b:7400` names two replicas. `token` and `ca_file` come from `veilsearch credentials`.
    `timeout_s` is how long a service may stay silent. `state_dir` holds the sealed cache and the memory of
    versions that exposes a rollback.
    BlobStore and LPSolverService are on the next two ports, unless their addresses are given as HOST:PORT.
    """

    def __init__(
        self,
        location: PathLike,
        key: Key,
        *,
        token: str | None = None,
        ca_file: PathLike | None = None,
        timeout_s: float = 30.0,
        cache_bytes: int = 256 << 20,
        state_dir: PathLike | None = None,
        blobs_address: str | None = None,
        solver_address: str | None = None,
    ) -> None:
        if not isinstance(key, Key):
            raise InvalidInput("key must be a Key, from Key.load(path) or Key.generate()")
        timeout_s, cache_bytes = (
            frames.plain(timeout_s, "timeout_s"),
            frames.plain(cache_bytes, "cache_bytes"),
        )
        if not all(isinstance(setting, int | float) for setting in (timeout_s, cache_bytes)):
            raise InvalidInput("timeout_s and cache_bytes must be numbers")
        if not timeout_s > 0 or cache_bytes < 0:
            raise InvalidInput("timeout_s must be above 0, and cache_bytes at least 0")
        transport: Transport
        if _is_remote(location):
            from veilsearch.client.transport.remote import RemoteTransport

            transport = RemoteTransport(
                str(location),
                blobs_address=blobs_address,
                solver_address=solver_address,
                token=token,
                ca_file=ca_file,
                timeout_s=timeout_s,
            )
        else:
            from veilsearch.client.transport.folder import FolderTransport

            transport = FolderTransport(Path(location))
        default_dir = os.environ.get("VEILSEARCH_STATE_DIR") or platformdirs.user_state_dir("veilsearch")
        folder = Path(state_dir or default_dir).expanduser().absolute()
        self._key, self._driver = key, Driver(transport, timeout_s)
        self._versions = Versions(folder / "versions", transport.replicas, key)
        self._cache = Cache(folder / "cache", cache_bytes)
        self._slots: dict[str, Slot] = {}
        # An engine lasts while a handle, a claim or a thread needs it.
        self._engines: WeakValueDictionary[tuple[bytes, int], Engine] = WeakValueDictionary()
        self._opening = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise not_copied("Client")

    def close(self) -> None:
        """Finish any work in the background, free what this client holds, and close its connections."""
        try:
            for engine in list(self._engines.values()):
                engine.close()
        finally:
            self._driver.close()

    def create_collection(
        self,
        /,
        name: str,
        metric: str | Metric | None = None,
        scheme: str | None = None,
        *,
        extractor: str | Extractor | None = None,
        exist_ok: bool = False,
        columns: Sequence[str] | None = None,
        allow_leakage: bool = False,
        **options: Unpack[SchemeOptions],
    ) -> Collection:
        """Create a collection, by default with the `ehi` scheme. `columns` names the values of its rows.

        With `extractor` it holds images, and the metric is the extractor's unless another is given.
        With `exist_ok`, an existing one is returned if it has this metric and any other settings given.
        """
        self._key.require_owner("create a collection")
        name, given = arguments.name(name), frames.plain_options(options)
        metric, scheme = arguments.choice(metric, "metric", Metric), arguments.choice(scheme, "scheme")
        exist_ok = arguments.flag(exist_ok, "exist_ok")
        allow_leakage = arguments.flag(allow_leakage, "allow_leakage")
        if (extractor := arguments.choice(extractor, "extractor", Extractor)) is not None:
            extractor, metric = resolve(extractor), metric_for(extractor, metric)
        if metric is None:
            raise InvalidInput('a collection needs a metric, such as "l2", or for images extractor="global"')
        slot = self._slot(name)
        while True:
            head = _without_unfinished_copy(slot)
            if head.contents and not exist_ok:
                raise AlreadyExists(f"the collection {name!r} exists; open it, or pass exist_ok=True")
            if head.contents:
                settings.check_same(head.contents.state, metric, scheme, given)
                return self._open(slot, head.contents.epoch, head.contents.state, metric, extractor)
            state = settings.initial_state(
                name, metric, scheme or DEFAULT_SCHEME, columns, allow_leakage, given
            )
            state.extractor = extractor.name if extractor else None
            with suppress(HeadChanged):
                return self._open(slot, slot.create(head.version, state), state, metric, extractor)

    def collection(
        self,
        name: str,
        metric: Metric | None = None,
        *,
        extractor: Extractor | None = None,
        take_over: bool = False,
    ) -> Collection:
        """Open a collection. One with a metric or an extractor of your own needs that again.

        `take_over` takes an oblivious collection from a client that stopped without closing.
        """
        slot, metric = self._slot(name), arguments.choice(metric, "metric", Metric)
        extractor = arguments.choice(extractor, "extractor", Extractor)
        take_over = arguments.flag(take_over, "take_over")
        contents = self._existing(slot, slot.refresh(Meter()).contents)
        if contents.state.copying:
            raise NotFound(
                f"the copy of {name!r} has not finished; wait for it or, if it was cut, copy again"
            )
        collection = self._open(
            slot, contents.epoch, contents.state, metric, None if extractor is None else resolve(extractor)
        )
        if take_over:
            collection._engine.take_over()
        return collection

    def copy_collection(
        self, name: str, to: "Client", *, metric: Metric | None = None, progress: Progress | None = None
    ) -> Verified:
        """Copy one version of a collection to another client's location and owner key, and verify it there.

        The copy has the same settings, records, payloads and id counter, new keys, and no members. It appears
        whole or not at all. A collection with a metric of your own needs that again.
        """
        if not isinstance(to, Client):
            raise InvalidInput("to must be a Client, opened with the new location and its owner key")
        to._key.require_owner("receive a copy")
        source, slot = self.collection(name, metric)._engine, to._slot(name)
        taken = AlreadyExists(f"the target already has a collection {name!r}; drop that one first")
        if (head := _without_unfinished_copy(slot)).contents:
            raise taken
        reader, parts = source.everything()
        state = reader.state.emptied()
        state.copying = True
        try:
            epoch = slot.create(head.version, state)
        except HeadChanged:
            raise taken from None
        target = _new_engine(slot, epoch, state, source.metric)
        try:
            return copying.fill(target, reader, parts, progress or no_progress)
        except Exception:
            with suppress(VeilsearchError, HeadChanged):  # else the next copy or create of this name drops it
                if (head := target.head(Meter(), refresh=True)).state.copying:
                    slot.drop(head.version)
            raise

    def collections(self) -> list[str]:
        """The names of the collections that this key opens, sorted. Damaged ones are logged and left out."""
        names, damaged = self._listing()
        for name in damaged:
            log.warning(
                "the collection %r is damaged on the server; restore it from a backup, or drop it", name
            )
        return names

    def damaged_collections(self) -> list[str]:
        """The collections that the server cannot read: by name, or by label if this machine never saw it."""
        return self._listing()[1]

    def label(self, name: str) -> str:
        """What the server calls a collection, whose name it cannot read. `restore --only` takes it."""
        return label_of(self._slot(name).address)

    def drop_collection(self, name: str) -> None:
        """Erase a collection and its payloads at once, even if it is damaged."""
        self._key.require_owner("drop a collection")
        slot = self._slot(name)
        while True:
            try:
                head = slot.refresh(Meter())
            except Damaged:
                with suppress(HeadChanged):
                    return slot.drop(slot.remembered())
                slot.refresh(Meter())  # it has been mended since, or raises again
                continue
            self._existing(slot, head.contents)
            with suppress(HeadChanged):
                return slot.drop(head.version)

    def accept(self, name: str | None = None, *, all: bool = False, revoked: bool = False) -> None:
        """Trust the version that the server holds now, as after restoring a backup, and guard that one.

        Name one collection, or pass `all=True`. A version from before a `rotate` raises IntegrityError, since
        revoked reader keys open it, unless `revoked=True`.
        """
        if (name is None) != bool(all):
            raise InvalidInput("accept takes the name of one collection, or --all (all=True)")
        names = [only] if (only := name or self._key.reader_of) else self._accept_absences()
        refusals = []
        for each in names:
            slot = self._slot(each)
            try:
                if slot.accept(revoked=revoked) and (contents := slot.head(Meter()).contents):
                    self._engine(slot, contents.epoch, contents.state, None).after_rollback()
            except IntegrityError as refusal:
                refusals.append(str(refusal))
        if refusals:
            raise IntegrityError(". ".join(refusals))

    def _listing(self) -> tuple[list[str], list[str]]:
        """The names of the sound collections and of the damaged ones."""
        if not (name := self._key.reader_of):
            return Listing(self._key, self._driver, self._versions).checked_names()
        try:
            return [name] if self._slot(name).refresh(Meter()).contents else [], []
        except Damaged:
            return [], [name]

    def _accept_absences(self) -> list[str]:
        """Stop expecting the collections that the server lacks, and return the names of those that it has."""
        (listing := Listing(self._key, self._driver, self._versions)).accept_absences()
        for known in list(self._slots.values()):
            if known.address not in listing.names:
                known.forget()
        return sorted(listing.names.values())

    def _open(
        self, slot: Slot, epoch: Epoch, state: State, metric: str | Metric | None, extractor: Extractor | None
    ) -> Collection:
        engine = self._engine(slot, epoch, state, settings.own_metric(state, metric, extractor))
        return Collection(engine, ImageConverter(state, extractor) if state.extractor else None)

    def _engine(self, slot: Slot, epoch: Epoch, state: State, metric: Metric | None) -> Engine:
        """Handles on one collection share an engine, which is imported only when a scheme needs it."""
        with self._opening:
            if (engine := self._engines.get(key := (epoch.collection_id, id(metric)))) is None:
                self._engines[key] = engine = _new_engine(slot, epoch, state, metric)
            return engine

    def _slot(self, name: str) -> Slot:
        name = arguments.name(name)
        return self._slots.setdefault(name, Slot(name, self._key, self._driver, self._versions, self._cache))

    def _existing(self, slot: Slot, contents: Contents | None) -> Contents:
        if contents is None:
            raise NotFound(
                f"this key has no collection {slot.name!r} at {self._driver.location};"
                " check the name, the key and the location"
            )
        return contents


def _new_engine(slot: Slot, epoch: Epoch, state: State, metric: Metric | None) -> Engine:
    module = import_module(f"veilsearch.client.engines.{scheme_class(state.scheme).engine}.engine")
    engine: Engine = module.ENGINE(slot, epoch.collection_id, metric)
    return engine


def _without_unfinished_copy(slot: Slot) -> TrustedHead:
    """The newest head, once any such copy is dropped. No one can have used it, and it has a source."""
    while (head := slot.refresh(Meter())).contents and head.state.copying:
        with suppress(HeadChanged):
            slot.drop(head.version)
    return head


def _is_remote(location: PathLike) -> bool:
    if isinstance(location, os.PathLike):
        return False
    if is_key_text(location) or redacted(location) != str(location):
        raise InvalidInput(
            "the location holds a key, a token or a password; give only an address or a folder"
        )
    host, _, port = str(location).rpartition(":")
    # Without its grpc://, an address would quietly become a folder with that name.
    if not isinstance(location, str) or not location or (host and port.isdigit() and "/" not in host):
        raise InvalidInput("a location is grpc://HOST:PORT, grpcs://HOST:PORT or a folder, such as ./vault")
    return "://" in location
