"""The image study's data: a folder's pictures, as many collages of them as it needs, and edited copies."""

import io
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.errors import InvalidInput
from veilsearch.client.files.pictures import read_pictures
from veilsearch.client.images import extract
from veilsearch.client.images.decoding import decode
from veilsearch.client.metrics import Batch
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.store.snapshot import Progress, no_progress
from veilsearch.client.support.extras import needs_extra

with needs_extra("images", "reading images"):
    from PIL import Image, ImageEnhance, ImageFilter, ImageOps

Numbers = NDArray[np.intp]

FEWEST_PICTURES = 40
MOST_SOURCES, SOURCE_PIXELS = 2000, 192 * 128  # what collages are cut from, held in memory
COLLAGE_SIZE = (96, 64)  # no extractor but SIFT uses much more
IMAGES_AT_ONCE = 512


def _recompressed(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return decode(file.getvalue(), "a copy")


Edits = dict[str, Callable[[Image.Image], Image.Image]]

EDITS: Edits = {  # what a hash should survive
    "halved": lambda image: ImageOps.scale(image, 0.5) if min(image.size) > 1 else image,
    "30% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "JPEG 20": lambda image: _recompressed(image, 20),
}
RESHAPES: Edits = {  # what moves an image's frequencies, and so many of its bits
    "5% cropped": lambda image: ImageOps.fit(image, image.size, bleed=0.025),
    "turned 3°": lambda image: image.rotate(3, Image.Resampling.BILINEAR),
}
NEAR_DUPLICATES: Edits = {  # stored beside an original
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "JPEG 50": lambda image: _recompressed(image, 50),
    "blurred": lambda image: image.filter(ImageFilter.BoxBlur(1)),
}


class Corpus:
    """An endless numbered series: the pictures, shuffled, and then collages from one category at a time.

    A picture's category is the folder that it is in.
    """

    def __init__(self, folder: Path, seed: int, progress: Progress = no_progress) -> None:
        files: list[Path] = list(read_pictures(folder).objects)
        if len(files) < FEWEST_PICTURES:
            raise InvalidInput(
                f"{folder} holds {len(files)} images, and the study needs {FEWEST_PICTURES};"
                " give a folder that has a subfolder of images for each category"
            )
        self.files = [files[n] for n in np.random.default_rng(seed).permutation(len(files))]
        self._categories = np.unique([str(file.parent) for file in self.files], return_inverse=True)[1]
        self.seed, self._progress = seed, progress
        self._source = lru_cache(MOST_SOURCES)(self._decode_source)
        self._features: dict[str, list[Any]] = {}

    def categories(self, count: int) -> Numbers:
        numbers = np.arange(count)
        return self._categories[np.where(numbers < len(self.files), numbers, numbers % self._sources)]

    def image(self, number: int) -> Image.Image:
        if number < len(self.files):
            return decode(self.files[number], repr(str(self.files[number])))
        rng, first = np.random.default_rng([self.seed, number]), number % self._sources
        second = rng.choice(np.flatnonzero(self._categories[: self._sources] == self._categories[first]))
        # A random part of one picture lies over a random part of another, at a random place.
        collage = _part(self._source(first), COLLAGE_SIZE, rng)
        size = np.multiply(COLLAGE_SIZE, rng.uniform(0.5, 0.85, 2)).astype(int)
        corner = rng.integers(COLLAGE_SIZE - size + 1)
        collage.paste(_part(self._source(int(second)), tuple(size.tolist()), rng), tuple(corner.tolist()))
        return collage

    def features(self, extractor: str, count: int) -> Batch:
        """Those of the first `count` images. None is extracted twice."""
        known = self._features.setdefault(extractor, [])
        while len(known) < count:
            numbers = range(len(known), min(len(known) + IMAGES_AT_ONCE, count))
            known += extract(
                [self.files[n] if n < len(self.files) else self.image(n) for n in numbers], extractor
            )
            self._progress(f"extracting {extractor}", len(known), count)
        return np.array(known[:count]) if isinstance(known[0], np.ndarray) else boxed(known[:count])

    def copies(self, count: int) -> dict[str, Batch]:
        """For each kind of edit, the hashes of the first `count` images after it."""
        edits, rows = EDITS | RESHAPES | NEAR_DUPLICATES, []
        for image in map(self.image, range(count)):
            rows.append(extract([edit(image) for edit in edits.values()], "hash"))
            self._progress("editing copies", len(rows), count)
        return dict(zip(edits, np.array(rows).swapaxes(0, 1), strict=True))

    def thumbnail(self, number: int) -> Image.Image:
        return self.image(number).resize(COLLAGE_SIZE, Image.Resampling.BOX)

    @property
    def _sources(self) -> int:
        return min(len(self.files), MOST_SOURCES)

    def _decode_source(self, number: int) -> Image.Image:
        return decode(self.files[number], repr(str(self.files[number])), SOURCE_PIXELS)


def _part(image: Image.Image, size: tuple[int, ...], rng: np.random.Generator) -> Image.Image:
    width, height = np.multiply(image.size, rng.uniform(0.5, 0.95, 2))
    left, top = rng.uniform(0, np.subtract(image.size, (width, height)))
    part = image.resize((size[0], size[1]), Image.Resampling.BOX, (left, top, left + width, top + height))
    return part.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.integers(2) else part
