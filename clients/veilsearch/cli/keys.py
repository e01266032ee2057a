"""The commands that make key files."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veilsearch.cli.options import PASSPHRASE_VARIABLE, ClientFlags, Name
from veilsearch.cli.terminal import printable

if TYPE_CHECKING:
    from veilsearch.client import Key

KeyFile = Annotated[Path, typer.Argument(metavar="FILE", help="The key file to write.")]
Locked = Annotated[
    bool,
    typer.Option("--passphrase", help=f"Lock the file with one, from {PASSPHRASE_VARIABLE} or a prompt."),
]


def keygen(file: KeyFile, locked: Locked = False) -> None:
    """Make an owner key."""
    from veilsearch.client import Key

    _save(Key.generate(), file, os.environ.get(PASSPHRASE_VARIABLE), locked)
    print(printable(f"wrote {file}; keep a copy, because nothing else can open your data"))


def share(
    name: Name,
    file: KeyFile,
    connection: ClientFlags,
    payloads: Annotated[bool, typer.Option(help="Whether the reader may open payloads.")] = True,
    locked: Annotated[
        bool, typer.Option("--passphrase", help="Lock the file, with one from a prompt.")
    ] = False,
) -> None:
    """Make a reader key, which searches one collection and changes nothing."""
    with connection.open() as client:
        # Never the passphrase in the environment: that one is the owner's.
        _save(client.collection(name).reader_key(payloads), file, None, locked)
    print(printable(f"wrote {file}, which reads {name}{'' if payloads else ' but not its payloads'}"))


def _save(key: "Key", file: Path, passphrase: str | None, locked: bool) -> None:
    if locked and passphrase is None:
        passphrase = typer.prompt("New passphrase", hide_input=True, confirmation_prompt=True, err=True)
    key.save(file, passphrase if locked else None)
