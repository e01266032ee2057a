"""The commands that read, update and delete records, by id or by filter."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from veilsearch.cli.options import AsJson, ClientFlags, Name, WhereJson, parse_json
from veilsearch.cli.spelling import stored_ids
from veilsearch.cli.terminal import cell, print_json, print_table
from veilsearch.client.errors import AlreadyExists, InvalidInput, NotFound
from veilsearch.client.support.wording import counted

OBJECT_CHARACTERS = 80

Ids = Annotated[list[str] | None, Argument(metavar="[ID]...", show_default=False)]


def get(
    name: Name,
    connection: ClientFlags,
    ids: Ids = None,
    where: WhereJson = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=0, help="At most so many records, in order of id.")
    ] = None,
    after: Annotated[
        str | None, Option(metavar="ID", help="Only greater ids. Give the last id of the page before.")
    ] = None,
    as_json: AsJson = False,
    save_payload: Annotated[
        Path | None, Option(metavar="FILE", help="Write one record's payload to a new file.")
    ] = None,
) -> None:
    """Print records, by id, by filter or a page at a time."""
    is_paged = limit is not None or after is not None
    if not ids and where is None and not is_paged:
        raise InvalidInput("give ids, --where or --limit; `veilsearch export` writes out everything")
    if save_payload and (not ids or len(ids) > 1 or where or is_paged):
        raise InvalidInput("--save-payload takes exactly one id")
    with connection.open() as client:
        collection = client.collection(name)
        ids = stored_ids(collection, ids or [])
        if save_payload:
            from veilsearch.client.files.payloads import write_payload

            if save_payload.exists():
                raise AlreadyExists(f"{save_payload} exists; choose another name")
            write_payload(collection.open_payload(ids[0]), save_payload)
        found = collection.get(ids or None, parse_json(where, "--where"), limit=limit, after=after)
    if as_json:
        for record in found.values():
            print_json({"id": record.id, "object": record.object, "metadata": record.metadata})
    else:
        print_table(
            ["id", "object", "metadata"], [(r.id, _short(r.object), r.metadata or "") for r in found.values()]
        )
    if where is None and not is_paged and (missing := [id for id in ids if id not in found]):
        raise NotFound(f"{name} has no record {', '.join(map(repr, missing))}")


def _short(item: object) -> str:
    """The whole object is in --json."""
    text = cell(item)
    return text if len(text) <= OBJECT_CHARACTERS else text[: OBJECT_CHARACTERS - 1] + "…"


def update(
    name: Name,
    connection: ClientFlags,
    metadata: Annotated[
        str, Option(metavar="JSON", help="""The keys to set, such as '{"site": "b"}'. null removes a key.""")
    ],
    ids: Ids = None,
    where: WhereJson = None,
) -> None:
    """Set keys in the metadata of records, by id or by filter. Other keys stay."""
    patch, condition = parse_json(metadata, "--metadata"), parse_json(where, "--where")
    if not isinstance(patch, dict):
        raise InvalidInput("""--metadata takes a JSON object, such as '{"site": "b"}'""")
    if bool(ids) == (where is not None):
        raise InvalidInput("give either ids or --where")
    with connection.open() as client:
        collection = client.collection(name)
        if ids:
            ids = list(dict.fromkeys(stored_ids(collection, ids)))
            changed = collection.update(ids, [patch] * len(ids))
        else:
            changed = collection.update(where=condition, metadata=patch)
    print(f"updated {counted(changed, 'record')}")


def delete(name: Name, connection: ClientFlags, ids: Ids = None, where: WhereJson = None) -> None:
    """Delete records, by id or by filter."""
    with connection.open() as client:
        collection = client.collection(name)
        removed = collection.delete(
            stored_ids(collection, ids) if ids else None, parse_json(where, "--where")
        )
    print(f"deleted {counted(removed, 'record')}")
