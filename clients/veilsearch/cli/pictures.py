"""What `add` and `query` do differently for images."""

from collections.abc import Iterator
from pathlib import Path
from random import SystemRandom
from typing import TYPE_CHECKING

from veilsearch.cli.options import FileFlags
from veilsearch.cli.terminal import note
from veilsearch.client.errors import AlreadyExists, InvalidInput
from veilsearch.client.support.wording import counted
from veilsearch.v1.batches import by_size

if TYPE_CHECKING:
    from veilsearch.client import Collection, Info
    from veilsearch.client.files import Dataset

COMPARED_BYTES = 64 << 20  # of stored images, in memory at once
EXTRACTOR_FOR = {"emd": "clusters", "emd-lsh": "clusters", "hamming": "hash", "partial-hash": "hash"}


def implied_extractor(file: Path, metric: str | None, scheme: str | None) -> str | None:
    """For a new collection: the extractor that suits its metric and scheme, if it is to hold images."""
    from veilsearch.client.files.pictures import holds_pictures
    from veilsearch.client.images import DEFAULT_EXTRACTOR

    if metric == "graph" or not holds_pictures(file):
        return None
    return EXTRACTOR_FOR.get(metric or scheme or "", DEFAULT_EXTRACTOR)


def read(
    flags: FileFlags,
    file: Path,
    metric: str,
    like: "Info | None",
    extractor: str | None,
    scratch: Path | None = None,
) -> "Dataset":
    """A collection of images also takes tables and arrays of their features, as `export` writes."""
    from veilsearch.client.files.arrays import ARRAYS
    from veilsearch.client.files.pictures import holds_pictures, read_pictures
    from veilsearch.client.files.source import Source
    from veilsearch.client.files.table_formats import TABLES

    if extractor is None:
        if like and metric != "graph" and holds_pictures(file):
            raise InvalidInput(f"{like.name} was not created for images; `add` them under a new name")
        return flags.read(file, metric, like, scratch)
    if not holds_pictures(file) and Source(file).suffix in TABLES | ARRAYS:
        return flags.read(file, metric, like, scratch)
    if flags.ids_file or flags.columns:
        raise InvalidInput("--ids-file and --columns are not for images, whose ids are their paths")
    dataset = read_pictures(file, **flags.for_metadata())
    note(f"{file.name or file}: {dataset.summary}")
    return dataset


def refuse_namesakes(collection: "Collection", info: "Info", pictures: "Dataset") -> None:
    """Cameras reuse file names, so the same id is no sign that a stored image is meant to be replaced."""
    files = dict(zip(pictures.ids or (), pictures.objects, strict=True))
    stored = collection.get(list(files)).values()
    sizes = {record.id: record.payload_size for record in stored if record.payload_size is not None}
    anonymous = info.options.get("anonymity")  # which lets no payload be fetched to compare
    clashes = [id for id, size in sizes.items() if anonymous or size != files[id].stat().st_size]
    for batch in [] if clashes else _shuffled_batches(sizes):
        clashes += [
            id for id, payload in collection.get_payloads(batch).items() if payload != files[id].read_bytes()
        ]
    if clashes:
        raise AlreadyExists(
            f"{counted(len(clashes), 'image')} would replace one of the same name, first {min(clashes)!r};"
            " add the parent folder so that the ids differ, or pass --overwrite"
        )


def _shuffled_batches(sizes: dict[str, int]) -> Iterator[list[str]]:
    """Batches cut in the folder's order would show the server which images lie together."""
    return by_size(SystemRandom().sample(list(sizes), len(sizes)), sizes.__getitem__, COMPARED_BYTES)
