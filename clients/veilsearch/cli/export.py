"""`veilsearch export`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

from typer import Argument, Option

from veilsearch.cli.options import ClientFlags, Name
from veilsearch.cli.terminal import note, printable, progress_bar
from veilsearch.client.errors import AlreadyExists
from veilsearch.client.support.wording import counted

if TYPE_CHECKING:
    from veilsearch.client import Collection, Record


def export(
    name: Name,
    connection: ClientFlags,
    out: Annotated[Path, Argument(metavar="FILE", help=".jsonl, .parquet, .csv or .xlsx.")],
    payloads_to: Annotated[
        Path | None, Option("--payloads", metavar="DIR", help="Also write the payloads to a new folder.")
    ] = None,
) -> None:
    """Write every record, decrypted, to a file that `add` reads back."""
    from veilsearch.client.files import write_records

    if payloads_to and payloads_to.exists():
        raise AlreadyExists(f"{payloads_to} exists; choose a new folder for the payloads")
    with connection.open() as client, progress_bar() as progress:
        collection = client.collection(name)
        info, written, payloads = collection.info(refresh=False), 0, 0

        def records() -> Iterator["Record"]:
            nonlocal written, payloads
            for written, record in enumerate(collection.export(), 1):
                payloads += record.payload_size is not None
                if written % 1000 == 0:
                    progress("exporting", written, info.count)
                yield record

        write_records(out, records(), info.columns)
        if payloads_to and payloads:
            _export_payloads(collection, payloads_to)
    print(printable(f"wrote {counted(written, 'record')} to {out}"))
    if payloads and not payloads_to:
        note(f"the file leaves out {counted(payloads, 'payload')}; --payloads DIR writes them")


def _export_payloads(collection: "Collection", folder: Path) -> None:
    """Files are numbered, since two ids may make the same name, and index.csv says which is whose."""
    from veilsearch.client.files import payloads, write_table

    names: dict[str, str] = {}

    def save(id: str, payload: BinaryIO) -> None:
        payloads.write_payload(
            payload, folder / names.setdefault(id, payloads.file_name(str(len(names)), id))
        )

    payloads.make_private_folder(folder)
    collection.export_payloads(save)
    write_table(folder / "index.csv", ["id", "file"], names.items())
