"""Extractors, built in or a user's own, and running one over many images on all cores."""

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.metrics import Label, Metric
from veilsearch.client.store.snapshot import Progress, no_progress

IMAGES_PER_CALL = 16  # of a batched function
IMAGES_PER_TASK = 8
TASKS_AHEAD = 4  # for each core: enough to keep it busy, few enough to bound the decoded images held
TRAINING_IMAGES = 100


@dataclass(frozen=True)
class Extractor:
    """A function from an RGB Pillow image to an object that `metric` compares.

    Only its name is stored, so pass it again when you open the collection. Several threads call
    `function` at once; with `batched=True`, one thread calls it with a list of images, for an object each.
    With `pixels`, images are first scaled to about that many, which is much quicker for large JPEGs.
    """

    name: str
    function: Callable[..., Any]
    metric: str | Metric = "cosine"
    pixels: int | None = None
    batched: bool = False


def _feature(name: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        from veilsearch.client.images import features

        return getattr(features, name)(*arguments)

    return call


SIFT = Extractor("sift", _feature("bag_of_words"), "emd", 384 * 256)  # the one that needs a vocabulary
EXTRACTORS = {
    extractor.name: extractor
    for extractor in [
        Extractor("global", _feature("colour_and_texture"), "l2", 96 * 64),
        Extractor("clusters", _feature("colour_clusters"), "emd", 96 * 64),
        SIFT,
        Extractor("hash", _feature("robust_hash"), "hamming", 192 * 128),
    ]
}
DEFAULT_EXTRACTOR = "global"


def resolve(extractor: str | Extractor) -> Extractor:
    if isinstance(extractor, Extractor):
        if not isinstance(extractor.name, str) or not extractor.name:
            raise InvalidInput("an extractor's name must be a string that is not empty")
        if EXTRACTORS.get(extractor.name, extractor) is not extractor:
            raise InvalidInput("an extractor of your own needs a name that no built-in extractor has")
        return extractor
    if not isinstance(extractor, str) or extractor not in EXTRACTORS:
        raise InvalidInput(
            f"there is no extractor {extractor!r}; choose from {', '.join(EXTRACTORS)}, or pass an Extractor"
        )
    return EXTRACTORS[extractor]


def is_image(item: Any) -> bool:
    """Whether this is an image, as opposed to features that were extracted before."""
    if hasattr(item, "ndim"):  # an array or a tensor
        return bool(item.ndim == 3)
    return isinstance(item, str | bytes | os.PathLike) or hasattr(item, "getexif")


def extract(
    images: Sequence[Any],
    extractor: str | Extractor = DEFAULT_EXTRACTOR,
    *,
    vocabulary: bytes = b"",
    label: Label = "image {}".format,
    progress: Progress = no_progress,
) -> list[Any]:
    """The features of each image, which is a path, a file's bytes, a Pillow image or an array of pixels."""
    extractor = resolve(extractor)
    if extractor is SIFT and not vocabulary:
        raise InvalidInput("sift needs a vocabulary; make one with learn_vocabulary(images)")
    call = partial(_apply, extractor, vocabulary)
    found: list[Any] = []
    with closing(_each(images, label, extractor.pixels, None if extractor.batched else call)) as results:
        while batch := list(islice(results, IMAGES_PER_CALL)):
            made = call(batch, f"a batch from {label(len(found))} on") if extractor.batched else batch
            if not hasattr(made, "__len__") or len(made) != len(batch):
                raise InvalidInput(f"the extractor {extractor.name!r} must give one object for each image")
            found.extend(made)
            progress("reading images", len(found), len(images))
    return found


def learn_vocabulary(images: Sequence[Any], label: Label = "image {}".format) -> bytes:
    """The visual words that `sift` counts, learnt from a sample of these images."""
    from veilsearch.client.images import features

    rows = np.random.default_rng().permutation(len(images))[:TRAINING_IMAGES].tolist()
    sample = [images[row] for row in rows]
    found = _each(sample, lambda n: label(rows[n]), SIFT.pixels, lambda image, _: features.descriptors(image))
    return features.cluster_words(list(found))


def _apply(extractor: Extractor, vocabulary: bytes, image: Any, name: str) -> Any:
    if extractor.name in EXTRACTORS:
        return extractor.function(image, vocabulary) if extractor is SIFT else extractor.function(image)
    try:
        return extractor.function(image)
    except Exception as error:
        raise InvalidInput(
            f"the extractor {extractor.name!r} failed on {name}: {type(error).__name__}"
        ) from error


def _each(
    images: Sequence[Any], label: Label, pixels: int | None, then: Callable[[Any, str], Any] | None
) -> Generator[Any, None, None]:
    """Decode in threads, since Pillow and OpenCV let go of the interpreter. Results come in order."""
    from veilsearch.client.images.decoding import decode

    def one(row: int) -> Any:
        source = images[row]
        name = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else label(row)
        image = decode(source, name, pixels)
        return then(image, name) if then else image

    cores = os.cpu_count() or 1
    # Whole images wait for a batched function, so few may be decoded ahead of it.
    step = IMAGES_PER_TASK if then and len(images) > IMAGES_PER_TASK * cores else 1
    tasks = (range(len(images))[start : start + step] for start in range(0, len(images), step))
    pool = ThreadPoolExecutor(cores, "veilsearch-images")
    try:
        submitted = (pool.submit(lambda rows: list(map(one, rows)), rows) for rows in tasks)
        running = list(islice(submitted, TASKS_AHEAD * cores))
        while running:
            yield from running.pop(0).result()
            running += islice(submitted, 1)
    finally:
        pool.shutdown(cancel_futures=True)
