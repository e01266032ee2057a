"""Writes a search's images out: as the files that were stored, or side by side on a contact sheet."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from veilsearch.client.errors import AlreadyExists, InvalidInput, NotFound
from veilsearch.client.files.payloads import NAME_CHARACTERS, file_name, make_private_folder, write_payload
from veilsearch.client.files.writing import output_suffix, replacing
from veilsearch.client.results import Result
from veilsearch.client.support.extras import needs_extra

if TYPE_CHECKING:
    from veilsearch.client.collection import Collection

Opener = Callable[[str], BinaryIO]  # from an id to its payload

TILE, GAP, CAPTION, FONT_SIZE = 192, 10, 36, 13  # in pixels
HITS_PER_ROW, MOST_TILES = 5, 1000
SHEET_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def payload_opener(
    collection: "Collection", ids: Sequence[str], queries: Iterable[Any], **goal: Any
) -> Opener:
    """Opens the payloads of `ids`. They are fetched together, so that no order shows the ranking.

    Under anonymity no payload may be chosen, so each query fetches those of all its candidates.
    """

    @cache
    def files() -> Mapping[str, bytes | None]:
        if not collection.info(refresh=False).options.get("anonymity"):
            return collection.get_payloads(ids)
        return {hit.id: file for query in queries for hit, file in collection.query_payloads(query, **goal)}

    def open_payload(id: str) -> BinaryIO:
        if (file := files().get(id)) is None:
            raise NotFound(f"the payload of {id!r} is gone; query again")
        return io.BytesIO(file)

    return open_payload


def save_matches(open_payload: Opener, results: Sequence[Result], folder: Path) -> int:
    """Write each hit's payload to a new file, named by rank and id, and return how many there were."""
    targets = {}
    for number, result in enumerate(results, 1):
        query = f"q{_padded(number, len(results))}-" if len(results) > 1 else ""
        for rank, hit in enumerate(result, 1):
            if hit.payload_size is not None:
                targets[folder / file_name(query + _padded(rank, len(result)), hit.id)] = hit.id
    make_private_folder(folder)
    if taken := next((target for target in targets if target.exists() or target.is_symlink()), None):
        raise AlreadyExists(f"{taken} exists, so nothing was saved; choose another folder")
    for target, id in targets.items():
        write_payload(open_payload(id), target)
    return len(targets)


def write_sheet(
    open_payload: Opener, queries: Sequence[tuple[str, Any]], results: Sequence[Result], path: Path
) -> None:
    """Each query, then its hits. A query is a caption, and an image's path or the id of a record."""
    with needs_extra("images", "a contact sheet"):
        from PIL import Image, ImageDraw, ImageFont, ImageOps

    kind = SHEET_FORMATS[output_suffix(path, list(SHEET_FORMATS))]
    tiles = list(_tiles(queries, results))
    if not 0 < len(tiles) <= MOST_TILES:
        raise InvalidInput(f"a sheet holds from 1 to {MOST_TILES:,} images, not {len(tiles):,}")
    across, down = TILE + GAP, TILE + CAPTION + GAP
    columns, rows = max(tile[0] for tile in tiles) + 1, max(tile[1] for tile in tiles) + 1
    sheet = Image.new("RGB", (columns * across + GAP, rows * down + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(FONT_SIZE)
    for column, row, source, heading, name in tiles:
        left, top = GAP + column * across, GAP + row * down
        if image := _picture(open_payload, source):
            sheet.paste(ImageOps.pad(image, (TILE, TILE), color="whitesmoke"), (left, top))
        else:
            pen.text((left + TILE / 2, top + TILE / 2), "no image", "grey", font, "mm")
        name = "".join(filter(str.isprintable, name))[-NAME_CHARACTERS:]
        while font.getlength(name) > TILE:
            name = "…" + name[2:]
        pen.text((left, top + TILE + 3), f"{heading}\n{name}", "black", font)
    with replacing(path) as draft:
        sheet.save(draft, kind)


def _padded(number: int, largest: int) -> str:
    return str(number).zfill(len(str(largest)))


def _tiles(
    queries: Sequence[tuple[str, Any]], results: Sequence[Result]
) -> Iterator[tuple[int, int, Any, str, str]]:
    """For each tile: its column and row, what it shows, and two lines of caption."""
    row = 0
    for (caption, source), result in zip(queries, results, strict=True):
        yield 0, row, source, "query", caption
        for rank, hit in enumerate(result):
            below, beside = divmod(rank, HITS_PER_ROW)
            yield beside + 1, row + below, hit.id, f"{rank + 1}. distance {hit.distance:.4g}", hit.id
        row += max(1, -(-len(result) // HITS_PER_ROW))


def _picture(open_payload: Opener, source: Any) -> Any:
    """None for features without an image, and for a payload that is not one."""
    from veilsearch.client.images.decoding import decode

    try:
        if isinstance(source, str):
            with open_payload(source) as payload:
                return decode(payload, "the payload", 4 * TILE**2)
        return decode(source, "the query", 4 * TILE**2) if isinstance(source, Path) else None
    except (InvalidInput, NotFound):
        return None
