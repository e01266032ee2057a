"""What an image collection does before any scheme sees it: images become features, and files payloads."""

import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from veilsearch.client.engines.changes import Change, Upsert
from veilsearch.client.engines.reader import Reader
from veilsearch.client.errors import InvalidInput
from veilsearch.client.images.extractors import (
    EXTRACTORS,
    SIFT,
    Extractor,
    extract,
    is_image,
    learn_vocabulary,
    resolve,
)
from veilsearch.client.inputs import arguments
from veilsearch.client.metrics import Label, Metric
from veilsearch.client.store.records import Records
from veilsearch.client.store.snapshot import Progress, no_progress
from veilsearch.client.store.state import State
from veilsearch.client.store.view import Transaction

VECTOR_METRICS = ("l2", "l1", "linf", "cosine", "dot")


def metric_for(extractor: str | Extractor, metric: str | Metric | None) -> str | Metric:
    """The metric of a new collection: the one asked for if it suits the extractor, or the extractor's."""
    extractor = resolve(extractor)
    suitable = VECTOR_METRICS if extractor.metric in VECTOR_METRICS else (extractor.metric,)
    if isinstance(metric, str) and extractor.name in EXTRACTORS and metric not in suitable:
        raise InvalidInput(
            f"the extractor {extractor.name!r} is for {' or '.join(map(str, suitable))}, not {metric}"
        )
    return extractor.metric if metric is None else metric


class ImageConverter:
    """Applies a collection's extractor. Objects that are not images pass through as features."""

    def __init__(self, state: State, given: str | Extractor | None) -> None:
        assert state.extractor
        self._name = state.extractor
        self.extractor = EXTRACTORS.get(self._name) if given is None else resolve(given)

    def features(
        self, objects: Sequence[Any], vocabulary: bytes, label: Label, progress: Progress = no_progress
    ) -> Sequence[Any]:
        if not (rows := _image_rows(objects)):
            return objects
        if self.extractor is None:
            raise InvalidInput(
                f"the collection has an extractor of its own, {self._name!r};"
                " open it from Python with extractor=Extractor(...)"
            )
        images, features = [objects[row] for row in rows], list(objects)
        if self.extractor is SIFT and not vocabulary:  # a query, before any image has been stored
            vocabulary = learn_vocabulary(images, lambda n: label(rows[n]))
        made = extract(
            images, self.extractor, vocabulary=vocabulary, label=lambda n: label(rows[n]), progress=progress
        )
        for row, item in zip(rows, made, strict=True):
            features[row] = item
        return features


class ImageUpsert(Change[list[str]]):
    """Reads every image before it uploads any, and again only for another vocabulary."""

    def __init__(
        self, images: ImageConverter, objects: Any, payloads: Sequence[Any] | None, of: Callable[..., Upsert]
    ) -> None:
        """`of` makes the call's Upsert from objects and payloads."""
        self._images, self._of = images, of
        self._objects = objects = arguments.sequence(objects, "objects")
        given = [None] * len(objects) if payloads is None else payloads
        given = arguments.sequence(given, "payloads", len(objects))
        self._files = [_file(objects[n], f"row {n}") if own is None else own for n, own in enumerate(given)]
        of(objects, given)  # a bad id or metadata is refused before the long work
        self._upserts: dict[bytes, Upsert] = {}  # by vocabulary

    def plan(self, transaction: Transaction, reader: Reader) -> tuple[Records, Records, list[str]]:
        state, objects, label = transaction.snapshot.state, self._objects, "row {}".format
        if self._images.extractor is SIFT and not state.vocabulary and (rows := _image_rows(objects)):
            state.vocabulary = next(iter(self._upserts), None) or learn_vocabulary(
                [objects[row] for row in rows], lambda n: label(rows[n])
            )
        if state.vocabulary not in self._upserts:
            features = self._images.features(objects, state.vocabulary, label, transaction.draft.progress)
            self._upserts[state.vocabulary] = self._of(features, self._files)
        return self._upserts[state.vocabulary].plan(transaction, reader)


def _image_rows(objects: Sequence[Any]) -> list[int]:
    return [row for row, item in enumerate(objects) if is_image(item)]


def _file(item: Any, label: str) -> Path | bytes | None:
    """Pixels become a PNG, or a record that they replace would keep the file of its former image."""
    if isinstance(item, str | os.PathLike):
        return Path(item)
    if isinstance(item, bytes):
        return item
    if not is_image(item):
        return None
    from veilsearch.client.images.decoding import decode

    decode(item, label).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
