"""`veilsearch backup`, `restore` and `adopt`, which work on the storage itself and need no key."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option

from veilsearch.cli.serve import StorageFlags
from veilsearch.cli.terminal import describe_bytes, note, print_table, printable
from veilsearch.client.errors import AlreadyExists, Damaged, InvalidInput, NotFound, Unavailable
from veilsearch.client.support.wording import counted

if TYPE_CHECKING:
    from veilsearch.services.backup import Saved
    from veilsearch.services.storage.base import Storage
    from veilsearch.services.storage.scaled import ScaledStorage

File = Annotated[Path, Argument(metavar="FILE", help="The backup.", show_default=False)]
Only = Annotated[list[str] | None, Option(metavar="LABEL", help="Only this collection. Repeat it for more.")]


def backup(file: File, flags: StorageFlags, only: Only = None) -> None:
    """Copy every collection, still sealed, to a new file. The services may keep running.

    A damaged collection is left out and named, and the command then fails.
    """
    from veilsearch.services.backup import Incomplete, back_up

    if flags.data and not flags.data.is_dir():
        raise NotFound(f"there is no folder {flags.data}; name the one that holds the data")
    with _refusals(), _open(flags) as storage:
        try:
            _report(back_up(storage, file, only or ()), file)
        except Incomplete as error:
            _report(error.saved, file)
            raise


def restore(
    file: File,
    flags: StorageFlags,
    only: Only = None,
    replace: Annotated[
        bool, Option("--replace", help="Replace what is stored, even if it is newer or damaged.")
    ] = False,
    show: Annotated[bool, Option("--list", help="Only check the backup, and list what it holds.")] = False,
) -> None:
    """Load a backup into either kind of storage."""
    from veilsearch.services import backup as backups

    if not file.is_file():
        raise NotFound(f"there is no file {file}; name one that `veilsearch backup` wrote")
    with _refusals():
        if show:
            rows = [(each.label, each.version.sequence, _size(each)) for each in backups.contents(file)]
            print_table(["label", "version", "size"], rows)
            return
        with _open(flags) as storage:
            saved = backups.restore(storage, file, only or (), replace=replace)
    if not saved:
        print("the storage already holds these very versions; --replace writes them again")
        return
    print(f"restored {_summary(saved)}")
    note("a client that has seen a later version here refuses this one until `veilsearch accept`")


def adopt(flags: StorageFlags) -> None:
    """Make a restored or moved PostgreSQL database the one that may delete from its bucket.

    Stop the services of every other copy first: this one will delete objects that they need.
    """
    if flags.data:
        raise InvalidInput("a folder needs no adopting; name a database with --database and --objects")
    with _refusals(), _open(flags) as storage:
        cast("ScaledStorage", storage).adopt()
    print("this database is the live one, and no other copy of it may delete from the bucket")


def _open(flags: StorageFlags) -> "closing[Storage]":
    from veilsearch.services.storage import open_storage

    data = str(flags.data) if flags.data else None
    return closing(open_storage(data, flags.database, flags.objects, cache_bytes=0))


def _report(saved: "list[Saved]", file: Path) -> None:
    print(printable(f"backed up {_summary(saved)} to {file}"))


def _size(saved: "Saved") -> str:
    return "dropped" if saved.dropped else describe_bytes(saved.size_bytes)


def _summary(saved: "list[Saved]") -> str:
    size = describe_bytes(sum(each.size_bytes for each in saved))
    return f"{counted(sum(not each.dropped for each in saved), 'collection')} ({size})"


@contextmanager
def _refusals() -> Iterator[None]:
    from veilsearch.services import errors as refusals
    from veilsearch.services.backup import Taken

    try:
        yield
    except Taken as error:
        raise AlreadyExists(str(error)) from None
    except refusals.BadRequest as error:
        raise InvalidInput(str(error)) from None
    except refusals.Damaged as error:
        raise Damaged(str(error)) from None
    except refusals.Refusal as error:
        raise Unavailable(str(error)) from None
