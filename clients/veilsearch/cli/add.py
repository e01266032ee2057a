"""`veilsearch add`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from veilsearch.cli import pictures
from veilsearch.cli.metadata_types import keep_one_type
from veilsearch.cli.options import ClientFlags, FileFlags, Name, SchemeFlags, comma_separated, parse_json
from veilsearch.cli.terminal import printable, progress_bar
from veilsearch.client.errors import InvalidInput, NotFound
from veilsearch.client.support.wording import counted, listed

if TYPE_CHECKING:
    from veilsearch.client import Info


def add(
    name: Name,
    file: Annotated[
        Path,
        Argument(metavar="FILE", help="A table, an array, sequences, words, baskets, images or graphs."),
    ],
    connection: ClientFlags,
    flags: FileFlags,
    tuning: SchemeFlags,
    metric: Annotated[
        str | None,
        Option(
            help="For a new collection: l1, l2, linf, cosine, dot, hamming, bits, jaccard, edit, emd, graph."
        ),
    ] = None,
    scheme: Annotated[
        str | None, Option(help="For a new collection. By default ehi, which is exact.")
    ] = None,
    extractor: Annotated[
        str | None,
        Option(help="For a new collection of images: global (the default), clusters, sift or hash."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Let an image replace a different one of the same name.")
    ] = False,
    allow_leakage: Annotated[
        bool, Option("--allow-leakage", help="Accept a scheme that shows the server much of the data.")
    ] = False,
    replace_where: Annotated[
        str | None, Option(metavar="JSON", help="Also delete the matching records that FILE lacks.")
    ] = None,
) -> None:
    """Seal a file's records and store them, creating the collection if needed."""
    replaced, options = parse_json(replace_where, "--replace-where"), tuning.given()
    with connection.open(create=True) as client:
        try:
            collection = client.collection(name)
            existing = collection.info(refresh=False)
        except NotFound:
            existing = None
            extractor = extractor or pictures.implied_extractor(file, metric, scheme)
        metric = _metric(name, metric, existing, extractor)
        like = existing if existing and existing.metric == metric else None
        in_use = existing.extractor if existing else extractor
        data = pictures.read(flags, file, metric, like, in_use, client._cache.scratch)
        if data.ignored and flags.columns is None and flags.metadata_columns is None:
            raise InvalidInput(
                f"{listed(data.ignored)} would not be stored; keep it with --metadata-columns,"
                " or leave it out by naming the object's --columns"
            )
        # An oblivious server would know `add` by any round that other commands lack.
        if not like or not _has_settings(like, scheme, extractor, options):
            collection = client.create_collection(
                name,
                metric,
                scheme,
                extractor=extractor,
                exist_ok=True,
                columns=data.columns,
                allow_leakage=allow_leakage,
                **options,
            )
        if existing and data.kind == "image" and not overwrite:
            pictures.refuse_namesakes(collection, existing, data)
        if existing:
            keep_one_type(collection, existing, data, comma_separated(flags.text_columns) or ())
        try:
            with progress_bar() as progress:
                ids = collection.upsert(
                    _streamed(data.ids),
                    _streamed(data.objects),
                    _streamed(data.metadata),
                    replace_where=replaced,
                    progress=progress,
                )
        except InvalidInput:
            if existing is None and not collection.count():  # so that the corrected command starts afresh
                client.drop_collection(name)
            raise
        count = collection.info(refresh=False).count
    numbered = f" as ids {ids[0]} to {ids[-1]}" if ids and data.ids is None else ""
    print(printable(f"stored {counted(len(ids), 'record')}{numbered}; {name} holds {count:,}"))


def _streamed(column: Any) -> Any:
    """An upsert would make a list of any sequence, and reads an iterator in batches."""
    from veilsearch.client.files.chunks import Chunked

    return iter(column) if isinstance(column, Chunked) else column


def _has_settings(info: "Info", scheme: str | None, extractor: str | None, options: dict[str, Any]) -> bool:
    has_options = all(info.options.get(name) == value for name, value in options.items())
    return has_options and scheme in (None, info.scheme) and extractor in (None, info.extractor)


def _metric(name: str, given: str | None, existing: "Info | None", extractor: str | None) -> str:
    """The metric decides how the file is read, so a misspelt one must not be blamed on the file."""
    from veilsearch.client.images.converter import metric_for
    from veilsearch.client.metrics.registry import built_in

    if existing and given in (None, existing.metric):
        return existing.metric
    if extractor and not existing:
        return str(metric_for(extractor, given))
    if given is None:
        raise InvalidInput(f"there is no collection {name!r} yet; give --metric to create it")
    return built_in(given)
