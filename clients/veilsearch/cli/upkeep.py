"""The commands that act on collections as wholes."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from veilsearch.cli.options import AsJson, ClientFlags, Name
from veilsearch.cli.terminal import describe_cost, print_json, print_table, printable, progress_bar
from veilsearch.client.errors import Damaged, InvalidInput
from veilsearch.client.support.wording import counted


def list_collections(connection: ClientFlags, as_json: AsJson = False) -> None:
    """List the collections that the key opens."""
    with connection.open() as client:
        found = [client.collection(name).info(refresh=False) for name in client.collections()]
        damaged = client.damaged_collections()
    headings = ["name", "count", "metric", "scheme"]
    if as_json:
        for each in found:
            print_json({heading: getattr(each, heading) for heading in headings})
    else:
        print_table(headings, [[getattr(each, heading) for heading in headings] for each in found])
    if damaged:
        raise Damaged(f"damaged on the server: {', '.join(damaged)}; restore each from a backup, or drop it")


def label(name: Name, connection: ClientFlags) -> None:
    """Print what the server calls a collection, for `restore --only`."""
    with connection.open() as client:
        print(client.label(name))


def info(name: Name, connection: ClientFlags, as_json: AsJson = False) -> None:
    """Describe a collection, and say what the server learns about it."""
    from veilsearch.client.schemes import scheme_class

    with connection.open() as client:
        facts = asdict(client.collection(name).info(refresh=False))
    if as_json:
        print_json(facts)
        return
    seen = "timing, padded sizes"
    if scheme_class(facts["scheme"]).engine == "paged":
        seen += ", the kind of each operation, which payload is fetched"
    facts |= {"the server sees": seen, "it also learns": facts.pop("server_learns")}
    rows = [(label, value) for label, value in facts.items() if value not in (None, {})]
    print_table(rows[0], rows[1:])


def drop(
    name: Name,
    connection: ClientFlags,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first at a terminal.")] = False,
) -> None:
    """Erase a collection and its payloads, for good."""
    with connection.open() as client:
        if not yes and sys.stdin.isatty():
            try:
                records = counted(client.collection(name).count(), "record")
            except Damaged:
                records = "damaged records"
            if not typer.confirm(printable(f"Erase {name} and its {records}?"), err=True):
                raise InvalidInput("nothing was dropped")
        client.drop_collection(name)
    print(printable(f"dropped {name}"))


def warm(name: Name, connection: ClientFlags) -> None:
    """Fill the cache on disk with the inner pages, so that later queries fetch only records."""
    with connection.open() as client:
        print(printable(f"{name} is warm: {describe_cost(client.collection(name).warm())}"))


def verify(name: Name, connection: ClientFlags) -> None:
    """Read everything back from the server, and check it against the owner's signature."""
    with connection.open() as client, progress_bar() as progress:
        found = client.collection(name).verify(progress=progress)
    parts = counted(found.records, "record"), counted(found.pages, "page"), counted(found.payloads, "payload")
    print(printable(f"{name} is sound: {', '.join(parts)}"))


def compact(name: Name, connection: ClientFlags) -> None:
    """Rebuild the index, and erase deleted data at once."""
    with connection.open() as client, progress_bar() as progress:
        client.collection(name).compact(progress=progress)
    print(printable(f"compacted {name}"))


def rotate(name: Name, connection: ClientFlags) -> None:
    """Seal a collection again under new keys, which revokes every reader key."""
    with connection.open() as client, progress_bar() as progress:
        client.collection(name).rotate(progress=progress)
    print(printable(f"rotated {name}; its members carry on, and keys from `veilsearch share` have ended"))


def take_over(name: Name, connection: ClientFlags) -> None:
    """Take an oblivious collection from a client that stopped without closing."""
    with connection.open() as client:
        client.collection(name, take_over=True)
    print(printable(f"{name} is free to use"))


def accept(
    connection: ClientFlags,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The collection.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Accept every collection of this key.")] = False,
    revoked: Annotated[
        bool, typer.Option("--revoked", help="Even a version from before a rotate, which revoked keys open.")
    ] = False,
) -> None:
    """Trust the version that the server holds now, as after restoring a backup."""
    with connection.open() as client:
        client.accept(name, all=every, revoked=revoked)
    print(printable(f"accepted the server's present version of {name or 'every collection'}"))
