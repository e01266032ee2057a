"""The commands beside `serve` that a deployment needs: its credentials, and a health check."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from veilsearch.cli.options import BlobsAddress, CaFile, SolverAddress
from veilsearch.cli.serve import Service
from veilsearch.cli.terminal import print_table, printable
from veilsearch.client.errors import AlreadyExists, InvalidInput, Unavailable


def credentials(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write them.")],
    name: Annotated[
        list[str] | None,
        Option(metavar="HOST", help="A name or address that clients will use, beside loopback. Repeatable."),
    ] = None,
    days: Annotated[int, Option(min=1, max=36_500, help="How long the certificate is valid.")] = 825,
) -> None:
    """Make a TLS certificate, a read token and a write token."""
    from veilsearch.services.credentials import create

    try:
        create(folder, name or [], days)
    except FileExistsError as error:
        path = error.filename or error
        raise AlreadyExists(f"{path} exists, and is never overwritten; pick a new folder") from None
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    print(printable(f"wrote {folder / 'server'}, for `serve --credentials`"))
    print(printable(f"wrote {folder / 'client'}, with ca.crt and the tokens; move it off the server"))


def health(
    at: Annotated[str, Option(metavar="LOCATION", envvar="VEILSEARCH_AT", help="As for any client.")],
    service: Annotated[Service | None, Argument(help="Check this one alone.")] = None,
    ca_file: CaFile = None,
    timeout_s: Annotated[float, Option(min=0.001, help="How long to wait for each.")] = 5.0,
    blobs_address: BlobsAddress = None,
    solver_address: SolverAddress = None,
) -> None:
    """Check that each service of each replica is serving. It needs no key and no token."""
    from veilsearch.client.transport.health import check

    services = [service] if service else list(Service)
    rows = check(at, services, ca_file, timeout_s, blobs=blobs_address, lp=solver_address)
    print_table(("service", "address", "status"), rows)
    if failing := [f"{name} at {address}" for name, address, status in rows if status != "SERVING"]:
        raise Unavailable(f"not serving: {', '.join(failing)}")
