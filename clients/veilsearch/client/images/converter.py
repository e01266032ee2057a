"""What an image collection does before any scheme sees it: images become features, and files payloads."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from veilsearch.client.engines.reader import Reader
from veilsearch.client.engines.upsert import Upsert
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
from veilsearch.client.inputs.filters import Where
from veilsearch.client.metrics import Label, Metric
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


class ImageUpsert(Upsert):
    """Reads every image before it uploads any, and again only for another vocabulary."""

    def __init__(
        self,
        images: ImageConverter,
        ids: Any,
        metadata: Any,
        replace_where: Where | None,
        objects: Any,
        payloads: Any,
    ) -> None:
        objects = arguments.sequence(objects, "objects")
        given = (
            [None] * len(objects)
            if payloads is None
            else arguments.sequence(payloads, "payloads", len(objects))
        )
        files = [_file(objects[row], f"row {row}") if own is None else own for row, own in enumerate(given)]
        # As lists, so that they make one batch.
        ids, metadata = (list(each) if isinstance(each, Iterator) else each for each in (ids, metadata))
        super().__init__(ids, metadata, replace_where, objects, files)
        self._images, self._objects = images, objects
        self._vocabulary: bytes | None = None  # that the features were made with

    def prepare(self, transaction: Transaction, reader: Reader) -> None:
        state, objects, label = transaction.state, self._objects, "row {}".format
        if self._images.extractor is SIFT and not state.vocabulary and (rows := _image_rows(objects)):
            state.vocabulary = self._vocabulary or learn_vocabulary(
                [objects[row] for row in rows], lambda n: label(rows[n])
            )
        if self._vocabulary != state.vocabulary:
            features = self._images.features(objects, state.vocabulary, label, transaction.draft.progress)
            self._first, self._vocabulary = replace(self._first, objects=features), state.vocabulary
        super().prepare(transaction, reader)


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
