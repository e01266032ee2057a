"""The arguments of an upsert as checked batches: one if they are sequences, or many if any is an iterator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs import arguments, frames, json_values

ITERATED_ROWS = 2048  # in a batch
EMPTY_METADATA = b"{}"  # where no bytes at all mean that none was given


@dataclass(frozen=True)
class InputBatch:
    start: int  # its first row's number in the call
    ids: list[str] | None
    objects: Sequence[Any]
    metadata: list[bytes]  # encoded; empty if none was given for any row
    payloads: Sequence[Any]  # as given, or empty

    @classmethod
    def checked(cls, start: int, ids: Any, objects: Any, metadata: Any, payloads: Any) -> Self:
        size = len(objects := arguments.sequence(objects, "objects"))
        ids = None if ids is None else arguments.ids(ids, distinct=True, length=size, start=start)
        documents = (
            () if metadata is None else arguments.sequence(frames.as_dicts(metadata), "metadata", size)
        )
        payloads = () if payloads is None else arguments.sequence(payloads, "payloads", size)
        batch = cls(start, ids, objects, [], payloads)
        for row, document in enumerate(documents):
            what = f"the metadata of {batch.label(row)}"
            batch.metadata.append(
                b"" if document is None else json_values.encode(document, what) or EMPTY_METADATA
            )
        return batch

    def label(self, row: int) -> str:
        return f"row {self.start + row}" + ("" if self.ids is None else f" (id {self.ids[row]!r})")


def batches(ids: Any, objects: Any, metadata: Any, payloads: Any) -> Iterator[InputBatch]:
    """There is always one, which may be empty. Iterators are read in step, so they may share a source."""
    given = {"ids": ids, "objects": objects, "metadata": metadata, "payloads": payloads}
    if not any(isinstance(column, Iterator) for column in given.values()):
        yield InputBatch.checked(0, ids, objects, metadata, payloads)
        return
    given |= {"ids": [ids] if isinstance(ids, str) else ids}
    if not isinstance(metadata, Iterator):
        given["metadata"] = frames.as_dicts(metadata)
    columns = [
        column if column is None or isinstance(column, Iterator) else iter(arguments.sequence(column, what))
        for what, column in given.items()
    ]
    start = 0
    while True:
        parts = [None if column is None else list(islice(column, ITERATED_ROWS)) for column in columns]
        if start and not any(parts):
            return
        if start and len({len(part) for part in parts if part is not None}) > 1:
            shortest = min(
                (len(part), what) for what, part in zip(given, parts, strict=True) if part is not None
            )
            raise InvalidInput(
                f"the {shortest[1]} end after {start + shortest[0]:,} records, before the rest"
            )
        yield (batch := InputBatch.checked(start, *parts))
        if len(batch.objects) < ITERATED_ROWS:
            return
        start += ITERATED_ROWS
