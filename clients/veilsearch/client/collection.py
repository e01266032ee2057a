"""A collection's public methods: each checks its arguments, then runs on one version of the data."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, BinaryIO, NoReturn

from veilsearch.client import arguments, documents, downloading, frames, iterating, rotating, verifying
from veilsearch.client.errors import InvalidInput, NotFound
from veilsearch.client.filters import Where, parse_filter
from veilsearch.client.images.album import Album
from veilsearch.client.keys import Key
from veilsearch.client.link.meter import Meter
from veilsearch.client.metrics import Batch
from veilsearch.client.reading import Reader
from veilsearch.client.results import Cost, Hit, Info, Record, Result, Verified
from veilsearch.client.schemes.nearest import Goal
from veilsearch.client.store.payload_file import PayloadFile
from veilsearch.client.store.payloads import Payload
from veilsearch.client.store.session import Session, View
from veilsearch.client.store.snapshot import Progress, no_progress
from veilsearch.client.writing import Upsert, Writer
from veilsearch.v1.chain import FORMAT


def not_copied(what: str) -> InvalidInput:
    return InvalidInput(
        f"a {what} cannot be pickled or copied; open one in the worker, from the location and key.dumps()"
    )


class Collection:
    """Sealed records that can be searched. Get one from a Client. Threads may share it."""

    _reader: type[Reader] = Reader
    _writer: type[Writer] = Writer

    def __init__(self, session: Session, album: Album | None = None) -> None:
        self._session, self._album = session, album

    def __reduce__(self) -> NoReturn:
        raise not_copied("Collection")

    @property
    def name(self) -> str:
        return self._session.slot.name

    def upsert(
        self,
        ids: Sequence[str] | None,
        objects: Any,
        metadata: Sequence[Mapping[str, Any] | None] | None = None,
        payloads: Sequence[Payload | None] | None = None,
        replace_where: Where | None = None,
        *,
        progress: Progress | None = None,
    ) -> list[str]:
        """Add or replace records, atomically and durably, and return their ids.

        With `ids=None` they are numbered from a counter. A record keeps the metadata and the payload that
        are omitted or None. `replace_where` also deletes the matching records that the batch lacks.
        In a collection of images, an image's file is its payload unless another is given.
        """

        def of(objects: Any, payloads: Sequence[Payload | None] | None) -> Upsert:
            return Upsert(ids, objects, metadata, payloads, replace_where, self._writer)

        draft = self._album.upsert(objects, payloads, of) if self._album else of(objects, payloads).draft
        return self._session.write(draft, progress)

    def update(self, ids: Sequence[str], metadata: Sequence[Mapping[str, Any]]) -> None:
        """Set keys in the metadata of existing records. Other keys stay, and None removes one."""
        checked, metadata = arguments.ids(ids, distinct=True), frames.as_dicts(metadata)
        patches = {
            id: documents.decode(documents.encode(patch, f"the metadata of {id!r}"))
            for id, patch in zip(checked, arguments.sequence(metadata, "metadata", len(checked)), strict=True)
        }
        self._session.write(lambda transaction: self._writer(transaction).update(patches))

    def delete(self, ids: Sequence[str] | None = None, where: Where | None = None) -> int:
        """Delete by id, by filter or by both at once, and return how many records went."""
        checked, predicate = None if ids is None else arguments.ids(ids), parse_filter(where)
        if predicate is None and (ids is None or where is not None):
            raise InvalidInput(
                "delete needs ids or a filter that is not empty; to delete all, drop the collection"
            )
        return self._session.write(lambda transaction: self._writer(transaction).delete(checked, predicate))

    def query(
        self,
        /,
        obj: Any = None,
        k: int | None = None,
        where: Where | None = None,
        radius: float | None = None,
        *,
        id: str | None = None,
        **options: Any,
    ) -> Result:
        """The k records nearest to an object or, with `id`, the k others nearest to that record.

        k is 10 by default, or unlimited with `radius`, which is inclusive.
        """
        if (obj is None) == (id is None):
            raise InvalidInput("a query takes either an object or id=")
        goal = arguments.goal(k, radius, where)
        if id is not None:
            goal = replace(goal, excluded=arguments.ids([id])[0])
        return self._search([obj], goal, options)[0]

    def query_many(
        self,
        /,
        objs: Any,
        k: int | None = None,
        where: Where | None = None,
        radius: float | None = None,
        **options: Any,
    ) -> list[Result]:
        """A result for each object. The queries share their rounds and see one version."""
        objects, goal = arguments.sequence(objs, "the queries"), arguments.goal(k, radius, where)
        return self._search(objects, goal, options) if len(objects) else []

    def query_payloads(
        self,
        /,
        obj: Any,
        k: int | None = None,
        where: Where | None = None,
        radius: float | None = None,
        **options: Any,
    ) -> list[tuple[Hit, bytes | None]]:
        """A query's hits, each with its payload or None.

        Under `anonymity` it downloads the payload of every candidate, so that the hits stay hidden.
        """
        goal, prepare = arguments.goal(k, radius, where), self._queries([obj])

        def search(view: View) -> list[tuple[Hit, bytes | None]]:
            reader = self._reader(view, options)
            return downloading.of_hits(reader, prepare(reader), goal)

        return self._session.read(search)

    def iter_nearest(self, /, obj: Any, where: Where | None = None, **options: Any) -> Iterator[Hit]:
        """Every record, nearest first, fetched as it is needed. No id comes twice.

        Under an approximate scheme, a record that only a wider search finds comes after further ones.
        """
        predicate, prepare = parse_filter(where), self._queries([obj])

        def search(view: View, goal: Goal) -> list[Hit]:
            reader = self._reader(view, options)
            return reader.search(prepare(reader), goal)[0]

        return iterating.nearest_first(self._session, search, predicate)

    def get(self, ids: Sequence[str] | None = None, where: Where | None = None) -> dict[str, Record]:
        """Records by id, by filter or by both, in the order asked for or by id. Missing ids are left out."""
        checked, predicate = None if ids is None else arguments.ids(ids), parse_filter(where)

        def read(view: View) -> dict[str, Record]:
            reader = self._reader(view)
            return {
                record.id: record
                for part in reader.select(checked, predicate)
                for record in reader.public(part)
            }

        found = self._session.read(read)
        return {id: found[id] for id in (sorted(found) if checked is None else checked) if id in found}

    def count(self, where: Where | None = None) -> int:
        """How many records there are. With a filter, it reads them all."""
        if (predicate := parse_filter(where)) is None:
            return self._session.read(lambda view: view.snapshot.state.count)
        return self._session.read(lambda view: sum(map(len, self._reader(view).select(None, predicate))))

    def export(self) -> Iterator[Record]:
        """Every record of one version, in no particular order, in bounded memory."""
        return iterating.every_record(self._session, self._reader)

    def open_payload(self, id: str) -> BinaryIO:
        """A record's payload as a seekable binary file. Each chunk is checked before it is released."""
        [checked] = arguments.ids([id])

        def reference(view: View) -> bytes:
            return downloading.pinned_by(self._reader(view), checked)

        def open_file(view: View) -> PayloadFile:
            pinned = reference(view)

            def check_still_pinned() -> None:
                if self._session.read(reference) != pinned:
                    raise NotFound(
                        f"the payload of {checked!r} was replaced while it was open; open it again"
                    )

            return PayloadFile(view, pinned, check_still_pinned)

        return io.BufferedReader(self._session.read(open_file))

    def get_payloads(self, ids: Sequence[str]) -> dict[str, bytes]:
        """The payloads of these records, fetched together. Ids with no record or no payload are left out."""
        checked = arguments.ids(ids)
        return self._session.read(lambda view: downloading.of_ids(self._reader(view), checked))

    def export_payloads(self, save: Callable[[str, BinaryIO], object]) -> None:
        """Call `save(id, file)` for every payload. If the version expires meanwhile, it begins again."""
        self._session.read(lambda view: downloading.of_all(self._reader(view), save))

    def warm(self) -> Cost:
        """Load every inner page, so that queries fetch only records. The cache on disk keeps them too."""

        def load(view: View) -> None:
            reader = self._reader(view)
            if reader.state.count:
                view.run(reader.scheme.warm())
                view.run(reader.id_map.load_branches())

        self._session.read(load, meter := Meter())
        return meter.cost()

    def info(self, *, refresh: bool = True) -> Info:
        """Without `refresh` it takes no round, and describes the newest version that this client has seen."""

        def describe(view: View) -> Info:
            state, scheme = view.snapshot.state, self._reader(view).scheme
            return Info(
                name=state.name,
                count=state.count,
                metric=state.metric,
                extractor=state.extractor,
                scheme=state.scheme,
                options=dict(state.options),
                exact=scheme.exact,
                server_learns=scheme.server_learns,
                form=state.layout.form if state.layout else None,
                dimensions=state.layout.width if state.layout else None,
                columns=list(state.columns) if state.columns else None,
                version=view.version.sequence,
                format=FORMAT,
            )

        return self._session.read(describe) if refresh else self._session.peek(describe)

    def verify(self, *, progress: Progress | None = None) -> Verified:
        """Read every page and payload from the server. Raise IntegrityError if one is lost or altered."""
        return self._session.read(lambda view: verifying.verify(view, progress or no_progress))

    def compact(self, *, progress: Progress | None = None) -> None:
        """Rebuild the index, and erase deleted data at once, on the server and in the local cache."""
        self._session.write(lambda transaction: self._writer(transaction).compact(), progress)

    def rotate(self, *, progress: Progress | None = None) -> None:
        """Seal everything again under new keys, in one commit. Every reader key so far stops working."""
        self._session.write(lambda transaction: rotating.rotate(transaction, self._writer), progress)

    def reader_key(self, payloads: bool = True) -> Key:
        """A key that searches and reads this collection and can change nothing."""
        key = self._session.slot.key
        return self._session.read(
            lambda view: key.reader(self.name, view.epoch.secrets.context, payloads=payloads)
        )

    def _accepted(self) -> None:
        """The user has gone back to an older version."""

    def _watch_signals(self) -> None:
        """Prepare to free on SIGTERM what the collection holds. It takes effect only on the main thread."""

    def _queries(self, objects: Sequence[Any]) -> Callable[[Reader], Batch]:
        """Prepares queries for a version. A search may restart on a newer one, and reads its images once."""

        def label(row: int) -> str:
            return f"query {row}" if len(objects) > 1 else "the query"

        if (album := self._album) is None:
            return lambda reader: reader.prepare(objects, label)
        features = cache(lambda vocabulary: album.features(objects, vocabulary, label))
        return lambda reader: reader.prepare(features(reader.state.vocabulary), label)

    def _search(self, objects: Sequence[Any], goal: Goal, options: Mapping[str, Any]) -> list[Result]:
        prepare = self._queries(objects)

        def search(view: View) -> tuple[list[list[Hit]], bool, list[int]]:
            reader = self._reader(view, options)
            if goal.excluded is None:
                queries = prepare(reader)
            elif not len(queries := reader.as_query(goal.excluded)):
                raise NotFound(f"there is no record {goal.excluded!r} to query by")
            return reader.search(queries, goal), reader.scheme.exact, reader.examined or [0] * len(queries)

        found, exact, examined = self._session.read(search, meter := Meter())
        cost = meter.cost()
        return [Result(hits, exact, cost, n) for hits, n in zip(found, examined, strict=True)]
