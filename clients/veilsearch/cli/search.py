"""`veilsearch query`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from veilsearch.cli import pictures
from veilsearch.cli.options import AsJson, ClientFlags, FileFlags, Name, SchemeFlags, WhereJson, parse_json
from veilsearch.cli.spelling import spellings, stored_ids
from veilsearch.cli.terminal import describe_cost, note, print_json, print_table
from veilsearch.client.errors import InvalidInput
from veilsearch.client.support.wording import counted

if TYPE_CHECKING:
    from veilsearch.client import Result


def query(
    name: Name,
    connection: ClientFlags,
    flags: FileFlags,
    tuning: SchemeFlags,
    file: Annotated[
        Path | None,
        Option(metavar="QUERIES", help="A file of queries, an image or a folder, read like `add`'s."),
    ] = None,
    id: Annotated[str | None, Option(help="Find the records nearest to this one.")] = None,
    text: Annotated[str | None, Option(help="One query that is a string.")] = None,
    vector: Annotated[str | None, Option(metavar="1,2.5,3", help="One query that is a vector.")] = None,
    k: Annotated[
        int | None, Option("-k", help="How many hits. 10 by default, or all within --radius.")
    ] = None,
    radius: Annotated[float | None, Option(help="The greatest distance of a hit.")] = None,
    where: WhereJson = None,
    as_json: AsJson = False,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the hits as .csv or .xlsx.")] = None,
    save: Annotated[Path | None, Option(metavar="DIR", help="Write the hits' decrypted files there.")] = None,
    sheet: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the hits' images on a .png or .jpg.")
    ] = None,
) -> None:
    """Find nearest neighbours."""
    if sum(source is not None for source in (file, id, text, vector)) != 1:
        raise InvalidInput("give one of --file, --id, --text and --vector")
    if file and file.resolve() in [path.resolve() for path in (out, sheet) if path]:
        raise InvalidInput(f"the hits would overwrite the queries in {file}; choose another name")
    goal = {"k": k, "radius": radius, "where": parse_json(where, "--where"), **tuning.given()}
    if out:
        from veilsearch.client.files.writing import TABLE_SUFFIXES, output_suffix, write_table

        output_suffix(out, TABLE_SUFFIXES)  # before the search, whose hits would be lost

    labels: Sequence[str | int]
    with connection.open() as client:
        collection = client.collection(name)
        info = collection.info(refresh=False)
        if info.form in ("vectors", "signatures", "graphs"):
            import_module("scipy.spatial")  # now, or it would count in the time that is reported
        if file is not None:
            queries = pictures.read(flags, file, info.metric, info, info.extractor)
            rows = range(len(queries)) if queries.kept is None else queries.kept.nonzero()[0].tolist()
            labels, objects = queries.ids or rows, queries.objects
            results = collection.query_many(objects, **goal)
        elif id is not None:
            [id] = stored_ids(collection, [id])
            labels, results = [id], [collection.query(id=id, **goal)]
        elif text is not None:
            objects = [each for each in spellings(text) if info.dimensions in (None, len(each))] or [text]
            labels, results = [0], [min(collection.query_many(objects, **goal), key=_least_distance)]
        else:
            labels, objects = [0], [_numbers(vector or "")]
            results = collection.query_many(objects, **goal)
        if sheet or save:
            if any(results) and all(hit.payload_size is None for result in results for hit in result):
                raise InvalidInput("no hit has an image or another payload, for --save or --sheet to write")
            from veilsearch.cli import matches

            wanted = {hit.id for result in results for hit in result}
            if id is not None:  # that record is among the hits of its own object
                objects, goal["k"] = [collection.get([id])[id].object], len(results[0]) + 1
                wanted.update([id] if sheet else [])
            open_payload = matches.payload_opener(collection, sorted(wanted), objects, **goal)
            if sheet:
                shown = [item if isinstance(item, Path) else id for item in objects[: len(labels)]]
                captioned = list(zip(map(str, labels), shown, strict=True))
                matches.write_sheet(open_payload, captioned, results, sheet)
            if save:
                note(f"saved {counted(matches.save_matches(open_payload, results, save), 'file')} in {save}")

    if out:
        write_table(out, *_table(labels, results))
    if as_json:
        _print_lines(labels, results)
    elif not out:
        print_table(*_table(labels, results))
    if results:
        kind = "exact" if results[0].exact else "approximate"
        note(f"{counted(len(results), 'query', 'queries')}, {kind}: {describe_cost(results[0].cost)}")


def _least_distance(result: "Result") -> float:
    return result[0].distance if result else math.inf


def _numbers(vector: str) -> list[float]:
    try:
        return [float(value) for value in vector.strip("[] ").split(",")]
    except ValueError:
        raise InvalidInput("--vector takes numbers with commas between them, such as 1,2.5,3") from None


def _print_lines(labels: Sequence[str | int], results: "list[Result]") -> None:
    for label, result in zip(labels, results, strict=True):
        hits = [{"id": hit.id, "distance": hit.distance, "metadata": hit.metadata} for hit in result]
        print_json({"query": label, "hits": hits, "exact": result.exact, "cost": asdict(result.cost)})


def _table(labels: Sequence[str | int], results: "list[Result]") -> tuple[list[str], Iterator[list[Any]]]:
    """A row for each hit, with a column for each key of the metadata."""
    fixed = ["query", "rank", "id", "distance"]
    keys = list({key: None for result in results for hit in result for key in hit.metadata})
    rows = (
        [label, rank, hit.id, hit.distance, *map(hit.metadata.get, keys)]
        for label, result in zip(labels, results, strict=True)
        for rank, hit in enumerate(result, 1)
    )
    return fixed + [f"metadata.{key}" if key in fixed else key for key in keys], rows
