"""The commands that change who has a collection: its members, or with `copy` its owner."""

import os
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from veilsearch.cli.keys import KeyFile, LockedByPrompt, ask_new_passphrase
from veilsearch.cli.options import AsJson, ClientFlags, Name, load_key
from veilsearch.cli.terminal import print_json, print_table, printable, progress_bar
from veilsearch.client.errors import AlreadyExists, InvalidInput
from veilsearch.client.support.wording import counted

MemberName = Annotated[str, Argument(metavar="MEMBER", help="Their name, which no service sees.")]


def grant(
    name: Name,
    member: MemberName,
    file: KeyFile,
    connection: ClientFlags,
    write: Annotated[bool, Option("--write", help="Let them change records, and compact.")] = False,
    payloads: Annotated[bool, Option(help="Whether they may open and store payloads.")] = True,
    locked: LockedByPrompt = False,
) -> None:
    """Add a member to a collection, and write their key."""
    # Checked first, since the key of a member who is already on the roster cannot be made again.
    if os.path.lexists(file):
        raise AlreadyExists(f"{file} exists, and a key file is never overwritten; pick a new name")
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise InvalidInput(f"cannot write a key file in {file.parent}; choose another folder")
    with connection.open() as client:
        collection, passphrase = client.collection(name), ask_new_passphrase() if locked else None
        key = collection.grant(member, write, payloads)
        try:
            key.save(file, passphrase)
        except (AlreadyExists, InvalidInput) as error:
            raise type(error)(
                f"{error}. {member!r} is a member with no key: revoke, and grant again"
            ) from None
    rights = f"{'reads and writes' if write else 'reads'} {name}{'' if payloads else ' but not its payloads'}"
    print(printable(f"wrote {file}, with which {member} {rights}"))


def revoke(name: Name, member: MemberName, connection: ClientFlags) -> None:
    """Remove a member, and seal the collection again under keys that only the others get."""
    with connection.open() as client, progress_bar() as progress:
        client.collection(name).revoke(member, progress=progress)
    print(printable(f"revoked {member}, and any key from `veilsearch share`; the other members carry on"))


def members(name: Name, connection: ClientFlags, as_json: AsJson = False) -> None:
    """List a collection's members, and what each may do."""
    with connection.open() as client:
        found = client.collection(name).members()
    if as_json:
        for each in found:
            print_json(asdict(each))
    else:
        print_table(["name", "write", "payloads"], list(map(astuple, found)))


def copy(
    name: Name,
    connection: ClientFlags,
    to: Annotated[
        str | None, Option(metavar="LOCATION", help="Where to. By default, the same place.")
    ] = None,
    to_key: Annotated[
        str | None,
        Option(
            metavar="FILE", envvar="VEILSEARCH_TO_KEY", help="The copy's owner key. By default, the same."
        ),
    ] = None,
    to_token: Annotated[
        str | None, Option(envvar="VEILSEARCH_TO_TOKEN", help="The access token at --to.")
    ] = None,
    to_ca_file: Annotated[
        Path | None, Option(metavar="FILE", help="The certificate to trust at --to.")
    ] = None,
    to_blobs_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="BlobStore at --to, if not on the next port.")
    ] = None,
) -> None:
    """Copy a collection to another location or another owner key, and verify it there."""
    from veilsearch.client import Client

    if to is None and to_key is None:
        raise InvalidInput("give another location with --to, another owner key with --to-key, or both")
    settings = connection.settings()
    if to is not None and to != connection.at:  # one server's token must never be shown to another
        settings |= dict.fromkeys(["token", "ca_file", "blobs_address", "solver_address"])
    given = {"token": to_token, "ca_file": to_ca_file, "blobs_address": to_blobs_address}
    settings |= {setting: value for setting, value in given.items() if value is not None}
    with connection.open() as client:
        key = client._key if to_key is None else load_key(to_key, "VEILSEARCH_TO_PASSPHRASE")
        location = str(connection.at if to is None else to)
        with Client(location, key, **settings) as target, progress_bar() as progress:
            found = client.copy_collection(name, target, progress=progress)
    contents = f"{counted(found.records, 'record')}, {counted(found.payloads, 'payload')}"
    print(printable(f"copied and verified {name}: {contents}"))
