"""The commands that make and change key files."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veilsearch.cli.options import PASSPHRASE_VARIABLE, ClientFlags, Name, load_key
from veilsearch.cli.terminal import printable
from veilsearch.client.errors import InvalidInput
from veilsearch.v1 import disk

if TYPE_CHECKING:
    from veilsearch.client import Key

KeyFile = Annotated[Path, typer.Argument(metavar="FILE", help="The key file to write.")]
Locked = Annotated[
    bool,
    typer.Option("--passphrase", help=f"Lock the file with one, from {PASSPHRASE_VARIABLE} or a prompt."),
]
# Never with the passphrase in the environment: that one is the owner's.
LockedByPrompt = Annotated[bool, typer.Option("--passphrase", help="Lock the file, with one from a prompt.")]

NEW_PASSPHRASE_VARIABLE = "VEILSEARCH_NEW_PASSPHRASE"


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
    locked: LockedByPrompt = False,
) -> None:
    """Make a reader key, which searches one collection and changes nothing."""
    with connection.open() as client:
        _save(client.collection(name).reader_key(payloads), file, None, locked)
    print(printable(f"wrote {file}, which reads {name}{'' if payloads else ' but not its payloads'}"))


def change_passphrase(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The key file to change.")],
    remove: Annotated[bool, typer.Option("--remove", help="Leave the file with no passphrase.")] = False,
) -> None:
    """Lock a key file with a new passphrase, from VEILSEARCH_NEW_PASSPHRASE or a prompt."""
    key, passphrase = load_key(str(file)), None if remove else os.environ.get(NEW_PASSPHRASE_VARIABLE)
    if passphrase is None and not remove:
        if not sys.stdin.isatty():
            raise InvalidInput(f"set {NEW_PASSPHRASE_VARIABLE}, or give --remove")
        passphrase = ask_new_passphrase()
    disk.replace(file.resolve(), f"{key.dumps(passphrase)}\n".encode())  # a link stays one
    print(printable(f"{'unlocked' if remove else 'locked'} {file}; its copies are as they were"))


def ask_new_passphrase() -> str:
    return str(typer.prompt("New passphrase", hide_input=True, confirmation_prompt=True, err=True))


def _save(key: "Key", file: Path, passphrase: str | None, locked: bool) -> None:
    if locked and passphrase is None:
        passphrase = ask_new_passphrase()
    key.save(file, passphrase if locked else None)
