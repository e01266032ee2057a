"""Flags that several commands share, each group declared once as a dataclass."""

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from veilsearch.cli.redaction import refuse_misplaced_key
from veilsearch.cli.terminal import note
from veilsearch.client.errors import IntegrityError, InvalidInput, NotFound

if TYPE_CHECKING:
    from veilsearch.client import Client, Info, Key
    from veilsearch.client.files import Dataset, Kind

Name = Annotated[str, typer.Argument(metavar="NAME", help="The collection.", show_default=False)]
WhereJson = Annotated[str | None, Option(metavar="JSON", help="""A filter, such as '{"site": "a"}'.""")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, one line for each result.")]
BlobsAddress = Annotated[str | None, Option(metavar="HOST:PORT", help="BlobStore, if not on the next port.")]
SolverAddress = Annotated[str | None, Option(metavar="HOST:PORT", help="The solver, if not two ports up.")]
CaFile = Annotated[
    Path | None,
    Option(metavar="FILE", envvar="VEILSEARCH_CA_FILE", help="The certificate that TLS should trust."),
]

PASSPHRASE_VARIABLE = "VEILSEARCH_PASSPHRASE"


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show each dataclass parameter of a command to typer as that dataclass's fields."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [p for p in own if p.name not in groups] + [p for group in fields.values() for p in group.values()]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, value in given.items():
            refuse_misplaced_key(name, value)
        values = {
            name: groups[name](**{field: given.pop(field) for field in fields[name]}) for name in groups
        }
        command(**given, **values)

    run.__annotations__ = {p.name: p.annotation for p in flat}
    run.__dict__["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    return run


def load_key(given: str, variable: str = PASSPHRASE_VARIABLE) -> "Key":
    """From a path or a key's text. A locked key's passphrase comes from `variable`, or else a prompt."""
    from veilsearch.client.crypto.keys import Key, PassphraseNeeded, is_key_text

    load, label = (Key.loads, "the key") if is_key_text(given) else (Key.load, given)
    try:
        return load(given, os.environ.get(variable))
    except PassphraseNeeded:
        if not sys.stdin.isatty():
            raise PassphraseNeeded(f"{label} is locked; set {variable}") from None
        return load(given, typer.prompt(f"Passphrase for {label}", hide_input=True, err=True))


@dataclass(repr=False)
class ClientFlags:
    at: Annotated[
        str | None,
        Option(
            metavar="LOCATION",
            envvar="VEILSEARCH_AT",
            help="grpc://HOST:PORT, grpcs://..., https://... or a folder.",
        ),
    ] = None
    key: Annotated[
        str | None, Option(metavar="FILE", envvar="VEILSEARCH_KEY", help="The key file, or its text.")
    ] = None
    token: Annotated[str | None, Option(envvar="VEILSEARCH_TOKEN", help="The services' access token.")] = None
    ca_file: CaFile = None
    timeout_s: Annotated[float, Option(help="How long a service may stay silent.")] = 30.0
    cache_bytes: Annotated[int, Option(help="The limit of the cache of inner pages.")] = 256 << 20
    state_dir: Annotated[
        Path | None,
        Option(metavar="DIR", envvar="VEILSEARCH_STATE_DIR", help="For the cache and the versions seen."),
    ] = None
    blobs_address: BlobsAddress = None
    solver_address: SolverAddress = None

    def load_key(self) -> "Key":
        if self.key is None:
            raise InvalidInput("give a key file with --key or VEILSEARCH_KEY; `veilsearch keygen` makes one")
        return load_key(self.key)

    def settings(self) -> dict[str, Any]:
        """The keyword arguments of a Client."""
        return {name: value for name, value in vars(self).items() if name not in ("at", "key")}

    def open(self, *, create: bool = False) -> "Client":
        """Without `create`, a folder that does not exist is a slip of the hand and not an empty store."""
        if self.at is None:
            raise InvalidInput("give a location with --at or VEILSEARCH_AT: grpc://HOST:PORT or a folder")
        key = self.load_key()
        from veilsearch.client import Client

        client = Client(self.at, key, **self.settings())
        if not create and "://" not in self.at and not Path(self.at).expanduser().exists():
            # A store that this client has seen has vanished, which is for the command to report or accept.
            with suppress(IntegrityError):
                client.collections()
                client.close()
                raise NotFound(
                    f"there is no store at {self.at}; check --at, or make one with `veilsearch add`"
                )
        return client


KINDS: dict[str | None, "Kind"] = {
    "vectors": "vector",
    "bits": "vector",
    "strings": "text",
    "sets": "set",
    "categories": "categories",
}


@dataclass
class FileFlags:
    id_column: Annotated[str | None, Option(metavar="COLUMN", help="The ids. By default, `id`.")] = None
    columns: Annotated[
        str | None, Option(metavar="A,B,C", help="The object's columns; FIRST:LAST is a run of them.")
    ] = None
    metadata_columns: Annotated[str | None, Option(metavar="A,B,C", help="Columns kept as metadata.")] = None
    text_columns: Annotated[
        str | None, Option(metavar="A,B,C", help="Metadata that stays text, even if it is digits.")
    ] = None
    ids_file: Annotated[Path | None, Option(metavar="FILE", help="Ids, matched by row.")] = None
    metadata_file: Annotated[Path | None, Option(metavar="FILE", help="Metadata, matched by row.")] = None
    encoding: Annotated[str | None, Option(metavar="NAME", help="The text's encoding, if not UTF-8.")] = None
    header: Annotated[
        bool | None,
        Option("--header/--no-header", help="Whether the first row is one, if the file does not show it."),
    ] = None
    sheet_name: Annotated[
        str | None, Option(metavar="NAME", help="A workbook's sheet, if it has several.")
    ] = None
    skip_incomplete: Annotated[
        bool, Option("--skip-incomplete", help="Leave out, and count, rows that lack a part of the object.")
    ] = False

    def for_metadata(self) -> dict[str, Any]:
        """The arguments that reading objects and reading images share."""
        names = {name: comma_separated(getattr(self, name)) for name in ("metadata_columns", "text_columns")}
        return names | {
            name: getattr(self, name) for name in ("id_column", "metadata_file", "encoding", "sheet_name")
        }

    def read(
        self, file: Path, metric: str, like: "Info | None" = None, scratch: Path | None = None
    ) -> "Dataset":
        """With `like`, the file is read as that collection's first was. A long table waits in `scratch`."""
        from veilsearch.client.files import read_objects

        dataset = read_objects(
            file,
            metric=metric,
            columns=comma_separated(self.columns),
            ids_file=self.ids_file,
            match_columns=like.columns if like else None,
            kind=KINDS.get(like.form) if like else None,
            header=self.header,
            skip_incomplete=self.skip_incomplete,
            scratch=scratch,
            **self.for_metadata(),
        )
        note(f"{file.name}: {dataset.summary}")
        return dataset


@dataclass
class SchemeFlags:
    nodes_per_round: Annotated[str | None, Option(metavar="N|auto", help="ehi: pages in each round.")] = None
    candidates: Annotated[int | None, Option(help="How many records an approximate search fetches.")] = None
    recall: Annotated[float | None, Option(help="The share of the true neighbours to aim for.")] = None
    anchors: Annotated[int | None, Option(help="mpt, fdh: how many anchors.")] = None
    min_gap: Annotated[float | None, Option(help="mpt, fdh: the δ-gap.")] = None
    anonymity: Annotated[int | None, Option(metavar="K", help="partial-hash: hide a query among K.")] = None
    omitted_bits: Annotated[int | None, Option(help="partial-hash: bits of each piece kept back.")] = None
    capacity: Annotated[int | None, Option(help="oblivious: how many records to make room for.")] = None
    solver: Annotated[str | None, Option(metavar="local|remote", help="emd-lsh: where to solve.")] = None
    option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Any other option of the scheme. Repeatable.")
    ] = None

    def given(self) -> dict[str, Any]:
        options = {name: value for name, value in vars(self).items() if value is not None}
        for pair in options.pop("option", []):
            name, equals, value = pair.partition("=")
            if not equals:
                raise InvalidInput("--option takes NAME=VALUE, such as --option anchors=16")
            options[name.replace("-", "_")] = value
        return {name: _number_or_text(value) for name, value in options.items()}


def _number_or_text(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def comma_separated(names: str | None) -> list[str] | None:
    import csv

    return None if names is None else next(csv.reader([names], skipinitialspace=True), [])


def parse_json(text: str | None, flag: str) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"""{flag} is not JSON ({error}); quote it like '{{"site": "a"}}'""") from None
