"""The entry point: it registers the commands and turns errors into a line on stderr."""

import atexit
import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from veilsearch.cli import backup, deploy, keys, records, studies, team, upkeep
from veilsearch.cli.add import add
from veilsearch.cli.anonymize import anonymize
from veilsearch.cli.demo import demo
from veilsearch.cli.export import export
from veilsearch.cli.options import grouped
from veilsearch.cli.proxy import proxy
from veilsearch.cli.redaction import RedactingGroup
from veilsearch.cli.search import query
from veilsearch.cli.serve import serve
from veilsearch.cli.terminal import note
from veilsearch.client.errors import VeilsearchError

Commands = dict[str, Callable[..., None]]

COMMANDS: Commands = {
    "demo": demo,
    "keygen": keys.keygen,
    "serve": serve,
    "add": add,
    "query": query,
    "get": records.get,
    "update": records.update,
    "delete": records.delete,
    "export": export,
    "list": upkeep.list_collections,
    "info": upkeep.info,
    "label": upkeep.label,
    "warm": upkeep.warm,
    "verify": upkeep.verify,
    "compact": upkeep.compact,
    "drop": upkeep.drop,
    "accept": upkeep.accept,
    "share": keys.share,
    "grant": team.grant,
    "revoke": team.revoke,
    "members": team.members,
    "copy": team.copy,
    "passphrase": keys.change_passphrase,
    "rotate": upkeep.rotate,
    "take-over": upkeep.take_over,
    "credentials": deploy.credentials,
    "health": deploy.health,
    "backup": backup.backup,
    "restore": backup.restore,
    "adopt": backup.adopt,
    "proxy": proxy,
    "anonymize": anonymize,
}
STUDIES: Commands = {
    "lambda": studies.study_lambda,
    "compare": studies.study_compare,
    "paper": studies.study_paper,
    "images": studies.study_images,
    "anonymize": studies.study_anonymize,
}

app = typer.Typer(
    cls=RedactingGroup,
    help="Similarity search on data that the server cannot read.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"max_content_width": 110},
    rich_markup_mode=None,  # rich would double the time that --help takes
    pretty_exceptions_enable=False,  # its tracebacks can print keys and plaintext held in locals
)
study = typer.Typer(help="Run a repeatable experiment.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(study, name="study")
for group, commands in ((app, COMMANDS), (study, STUDIES)):
    for name, command in commands.items():
        group.command(name)(grouped(command))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"veilsearch {version('veilsearch')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    # Imports make many objects and next to no garbage. Looking for it, there and at exit, is a fifth of
    # a short command's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal's encoding may lack a stored character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (VeilsearchError, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)
