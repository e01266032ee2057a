"""A collection's public methods: each checks its arguments, and calls the engine."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, BinaryIO, NoReturn, Unpack

from veilsearch.client.crypto.keys import Key
from veilsearch.client.engines import members
from veilsearch.client.engines.base import Capability, Engine
from veilsearch.client.engines.changes import Delete, Update, UpdateWhere
from veilsearch.client.engines.reader import Queries
from veilsearch.client.engines.upsert import Upsert
from veilsearch.client.errors import InvalidInput
from veilsearch.client.images.converter import ImageConverter, ImageUpsert
from veilsearch.client.inputs import arguments, frames, json_values
from veilsearch.client.inputs.filters import Where, parse_filter
from veilsearch.client.options import QueryOptions
from veilsearch.client.results import Cost, Hit, Info, Member, Record, Result, Verified
from veilsearch.client.store.payloads import Payload
from veilsearch.client.store.snapshot import Progress, no_progress


def not_copied(what: str) -> InvalidInput:
    return InvalidInput(
        f"a {what} cannot be pickled or copied; open one in the worker, from the location and key.dumps()"
    )


class Collection:
    """Sealed records that can be searched. Get one from a Client. Threads may share it.

    A record has an id, an object to measure distances by, and optionally metadata and a payload. Each read
    sees one version, and each write is atomic and durable when it returns. A `where` is a filter on metadata,
    such as `{"site": "a", "age": {"$gte": 18}}`. `progress(stage, done, total)` is called during long work.
    """

    def __init__(self, engine: Engine, images: ImageConverter | None = None) -> None:
        self._engine, self._images = engine, images

    def __reduce__(self) -> NoReturn:
        raise not_copied("Collection")

    @property
    def name(self) -> str:
        """The name that the collection was created with."""
        return self._engine.slot.name

    def upsert(
        self,
        ids: Iterable[str] | None,
        objects: Any,
        metadata: Iterable[Mapping[str, Any] | None] | None = None,
        payloads: Iterable[Payload | None] | None = None,
        replace_where: Where | None = None,
        *,
        progress: Progress | None = None,
    ) -> list[str]:
        """Add or replace records, and return their ids.

        With `ids=None` they are numbered from a counter. A record keeps the metadata and the payload that
        are omitted or None. `replace_where` also deletes the matching records that the batch lacks.
        Any of the first four may be an iterator, for more records than fit in memory.
        In a collection of images, an image's file is its payload unless another is given.
        """
        if Capability.PAYLOADS in self._engine.lacks:
            given = () if payloads is None else arguments.sequence(payloads, "payloads")
            if self._images or any(payload is not None for payload in given):
                self._engine.require(Capability.PAYLOADS)
            payloads = given if len(given) else None
        kind = partial(ImageUpsert, self._images) if self._images else Upsert
        return self._engine.write(
            kind(ids, metadata, replace_where, objects, payloads), progress or no_progress
        )

    def update(
        self,
        ids: Sequence[str] | None = None,
        metadata: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
        *,
        where: Where | None = None,
    ) -> int:
        """Set keys in the metadata of existing records, and return how many there were.

        Give `ids` and a dict for each, or `where` and one dict for all the records that pass it. Other keys
        stay, and None removes one.
        """
        parsed = parse_filter(where)
        if (ids is None) == (parsed is None) or (where is not None and parsed is None) or metadata is None:
            raise InvalidInput("update takes metadata, and either ids or a filter that is not empty")
        if parsed:
            patch = json_values.decode(json_values.encode(metadata, "the metadata"))
            return self._engine.write(UpdateWhere(parsed, patch), no_progress)
        checked = arguments.ids(ids, distinct=True)
        documents = arguments.sequence(frames.as_dicts(metadata), "metadata", len(checked))
        patches = {
            id: json_values.decode(json_values.encode(patch, f"the metadata of {id!r}"))
            for id, patch in zip(checked, documents, strict=True)
        }
        return self._engine.write(Update(patches), no_progress)

    def delete(self, ids: Sequence[str] | None = None, where: Where | None = None) -> int:
        """Delete by id, by filter or by both at once, and return how many records went."""
        checked, parsed = None if ids is None else arguments.ids(ids), parse_filter(where)
        if parsed is None and (ids is None or where is not None):
            raise InvalidInput(
                "delete needs ids or a filter that is not empty; to delete all, drop the collection"
            )
        return self._engine.write(Delete(checked, parsed), no_progress)

    def query(
        self,
        /,
        obj: Any = None,
        k: int | None = None,
        where: Where | None = None,
        radius: float | None = None,
        *,
        id: str | None = None,
        **options: Unpack[QueryOptions],
    ) -> Result:
        """The k records nearest to an object or, with `id`, the k others nearest to that record.

        k is 10 by default, or unlimited with `radius`, which is inclusive. `options` override the scheme's
        for this query.
        """
        if (obj is None) == (id is None):
            raise InvalidInput("a query takes either an object or id=")
        spec = arguments.query_spec(k, radius, where)
        if id is not None:
            spec = replace(spec, excluded=arguments.ids([id])[0])
        return self._engine.search(self._queries([obj]), spec, options)[0]

    def query_many(
        self,
        /,
        objs: Any,
        k: int | None = None,
        where: Where | None = None,
        radius: float | None = None,
        **options: Unpack[QueryOptions],
    ) -> list[Result]:
        """What `query` gives for each object. The queries share their rounds and see one version."""
        objects, spec = arguments.sequence(objs, "the queries"), arguments.query_spec(k, radius, where)
        return self._engine.search(self._queries(objects), spec, options) if len(objects) else []

    def query_payloads(
        self,
        /,
        obj: Any,
        k: int | None = None,
        where: Where | None = None,
        radius: float | None = None,
        **options: Unpack[QueryOptions],
    ) -> list[tuple[Hit, bytes | None]]:
        """The hits of a `query`, each with its payload or None, in one more round.

        Under `anonymity` it downloads the payload of every candidate, so that the hits stay hidden.
        """
        spec = arguments.query_spec(k, radius, where)
        return self._engine.search_payloads(self._queries([obj]), spec, options)

    def iter_nearest(
        self, /, obj: Any, where: Where | None = None, **options: Unpack[QueryOptions]
    ) -> Iterator[Hit]:
        """Every record, nearest first, fetched as it is needed. No id comes twice.

        Under an approximate scheme, a record that only a wider search finds comes after further ones.
        """
        self._engine.require(Capability.ANY_K)
        return self._engine.iter_nearest(self._queries([obj]), parse_filter(where), options)

    def get(
        self,
        ids: Sequence[str] | None = None,
        where: Where | None = None,
        *,
        limit: int | None = None,
        after: str | None = None,
    ) -> dict[str, Record]:
        """Records by id, by filter or by both, in the order asked for or by id. Missing ids are left out.

        With `limit` or `after` they come in order of id: at most so many, whose ids are greater than `after`.
        So the last id of one page is the `after` of the next.
        """
        checked, parsed = None if ids is None else arguments.ids(ids), parse_filter(where)
        if limit is None and after is None:
            found = self._engine.select(checked, parsed)
            return {id: found[id] for id in (sorted(found) if checked is None else checked) if id in found}
        most = sys.maxsize if limit is None else arguments.whole_number(limit, "limit")
        return self._engine.page(checked, parsed, arguments.id_or_none(after, "after"), most)

    def count(self, where: Where | None = None) -> int:
        """How many records there are, or how many pass a filter."""
        parsed = parse_filter(where)
        return self._engine.count(parsed) if parsed else self.info().count

    def export(self) -> Iterator[Record]:
        """Every record of one version, in no particular order. If they are many, they wait sealed on disk."""
        return self._engine.export()

    def open_payload(self, id: str) -> BinaryIO:
        """A record's payload as a seekable binary file. Each chunk is checked before it is released."""
        return self._engine.open_payload(arguments.ids([id])[0])

    def get_payloads(self, ids: Sequence[str]) -> dict[str, bytes]:
        """The payloads of these records, fetched together. Ids with no record or no payload are left out."""
        return self._engine.get_payloads(arguments.ids(ids))

    def export_payloads(self, save: Callable[[str, BinaryIO], object]) -> None:
        """Call `save(id, file)` for every payload. If the version expires meanwhile, it begins again."""
        self._engine.export_payloads(save)

    def warm(self) -> Cost:
        """Load every inner page, so that queries fetch only records. The cache on disk keeps them too."""
        return self._engine.warm()

    def info(self, *, refresh: bool = True) -> Info:
        """Describe the collection. Without `refresh` it takes no round, and gives the newest version seen."""
        return self._engine.info(refresh=refresh)

    def verify(self, *, progress: Progress | None = None) -> Verified:
        """Read every page and payload from the server. Raise IntegrityError if one is lost or altered."""
        return self._engine.verify(progress or no_progress)

    def compact(self, *, progress: Progress | None = None) -> None:
        """Rebuild the index, and erase deleted data at once, on the server and in the local cache."""
        self._engine.rebuild(progress or no_progress, rekey=False)

    def rotate(self, *, progress: Progress | None = None) -> None:
        """Seal everything again under new keys, in one commit. Reader keys stop working; members' go on."""
        self._engine.slot.key.require_owner("rotate")
        self._engine.rebuild(progress or no_progress, rekey=True)

    def reader_key(self, payloads: bool = True) -> Key:
        """A key that searches and reads this collection, with or without payloads, and can change nothing."""
        self._engine.require(Capability.READER_KEYS)
        return self._engine.reader_key(payloads=payloads)

    def grant(self, name: str, write: bool = False, payloads: bool = True) -> Key:
        """Add a member, and return their key, of which there is no other copy. It takes the owner's key.

        A member searches and reads, with `write` also changes records and compacts, and without `payloads`
        can neither open nor store any. No service sees the name.
        """
        name = arguments.name(name, "a member's")
        write, payloads = arguments.flag(write, "write"), arguments.flag(payloads, "payloads")
        return members.grant(self._engine, name, write=write, payloads=payloads)

    def revoke(self, name: str, *, progress: Progress | None = None) -> None:
        """Remove a member by a `rotate`, which also ends every reader key. The other members carry on."""
        members.revoke(self._engine, arguments.name(name, "a member's"), progress or no_progress)

    def members(self) -> list[Member]:
        """Those who have been granted a key and not revoked, by name. Only the owner's key can list them."""
        return members.members(self._engine)

    def _queries(self, objects: Sequence[Any]) -> Queries:
        label = "query {}".format if len(objects) > 1 else "the query".format
        if (images := self._images) is None:
            return lambda vocabulary: (objects, label)
        # A search may start again on a newer version, and reads its images once.
        return cache(lambda vocabulary: (images.features(objects, vocabulary, label), label))
