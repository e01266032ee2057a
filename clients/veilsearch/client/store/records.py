"""Records in bulk, as columns, and the pages that hold them in every scheme."""

from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple, Protocol, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.inputs.filters import Filter
from veilsearch.client.metrics import Batch
from veilsearch.client.metrics.forms import Form, boxed, spans
from veilsearch.client.store.snapshot import Draft, Snapshot
from veilsearch.client.store.steps import Steps, fetch

Rows = NDArray[np.intp]

SAMPLE_BYTES = 8 << 20


class Stored(NamedTuple):
    """One record. Its metadata and its payload's reference are still encoded, and empty if it has none."""

    id: str
    object: Any
    metadata: bytes
    payload: bytes


@dataclass(frozen=True)
class Records:
    ids: Batch
    objects: Batch
    metadata: Batch
    payloads: Batch

    @classmethod
    def none(cls) -> Self:
        return cls(*[boxed([])] * 4)

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        filled = [part for part in parts if len(part)]
        if len(filled) <= 1:
            return filled[0] if filled else cls.none()
        return cls(
            *(np.concatenate(column) for column in zip(*(part.columns for part in filled), strict=True))
        )

    @classmethod
    def of(cls, rows: Sequence[Stored]) -> Self:
        if not rows:
            return cls.none()
        ids, objects, metadata, payloads = zip(*rows, strict=True)
        batch = np.stack(objects) if getattr(objects[0], "ndim", 0) == 1 else boxed(objects)
        return cls(boxed(ids), batch, boxed(metadata), boxed(payloads))

    @property
    def columns(self) -> tuple[Batch, Batch, Batch, Batch]:
        return self.ids, self.objects, self.metadata, self.payloads

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Rows | NDArray[np.bool_] | slice) -> Self:
        return type(self)(*(column[rows] for column in self.columns))

    def rows(self) -> Iterable[Stored]:
        return map(Stored, *self.columns)

    def among(self, ids: Container[str]) -> NDArray[np.bool_]:
        return np.fromiter(map(ids.__contains__, self.ids), bool, len(self))

    def passing(self, where: Filter | None) -> Self:
        return (
            self if where is None else self[np.fromiter(map(where.matcher(), self.metadata), bool, len(self))]
        )

    def references(self) -> set[bytes]:
        """Of the payloads that any of them have."""
        return set(filter(None, self.payloads))

    def nbytes(self, form: Form) -> NDArray[np.int64]:
        """About how many bytes each takes in a page."""
        details = sum(
            np.fromiter(map(len, column), np.int64) for column in (self.ids, self.metadata, self.payloads)
        )
        return form.nbytes(self.objects) + details + 1


@dataclass(frozen=True)
class RecordSource:
    """One or more records that may not fit in memory, to be read any number of times, always in one order.

    If there are several parts, each is a random sample, of some tens of megabytes at most.
    """

    count: int
    parts: Callable[[], Iterator[Records]]

    @classmethod
    def of(cls, records: Records) -> Self:
        return cls(len(records), lambda: iter([records]))

    def sample(self, size: int, form: Form) -> Records:
        """This many at random; or fewer, if they are so large that they would crowd the memory."""
        drawn, nbytes = Records.none(), 0
        for part in self.parts():
            more = part[np.random.default_rng().permutation(len(part))[: size - len(drawn)]]
            drawn, nbytes = Records.join([drawn, more]), nbytes + int(more.nbytes(form).sum())
            if len(drawn) == min(size, self.count) or nbytes > SAMPLE_BYTES:
                break
        return drawn


class Candidates(Protocol):
    """Records as a search looks at them: all the objects, and the rest only of the nearest."""

    @property
    def objects(self) -> Batch: ...

    def __len__(self) -> int: ...

    def __getitem__(self, row: int) -> Stored: ...


class Unpaged:
    """Records that are in no page, as Candidates."""

    def __init__(self, records: Records) -> None:
        self._records, self.objects = records, records.objects

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, row: int) -> Stored:
        return Stored(*(column[row] for column in self._records.columns))


class _Page(msgspec.Struct, array_like=True, gc=False):
    count: int
    objects: bytes
    details: msgspec.Raw  # decoded only when one of the page's records is near enough to matter


_Details = tuple[list[str], list[bytes], list[bytes]]  # a column that is all empty is stored as []
_decode_page = msgspec.msgpack.Decoder(_Page).decode
_decode_details = msgspec.msgpack.Decoder(_Details).decode


def encode_pages(form: Form, records: Records, sizes: Sequence[int]) -> Iterable[bytes]:
    """A page for each consecutive run of records."""
    ids, metadata, payloads = records.ids.tolist(), records.metadata.tolist(), records.payloads.tolist()
    for (start, stop), objects in zip(spans(sizes), form.pack(records.objects, sizes), strict=True):
        optional: list[list[bytes]] = [
            column if any(column) else [] for column in (metadata[start:stop], payloads[start:stop])
        ]
        yield msgspec.msgpack.encode((stop - start, objects, (ids[start:stop], *optional)))


def write_pages(draft: Draft, records: Records, sizes: Sequence[int]) -> list[bytes]:
    return [draft.put(Kind.RECORDS, page) for page in encode_pages(draft.snapshot.space.form, records, sizes)]


class DecodedPages:
    """The records of some pages, with all their objects in one batch."""

    def __init__(self, form: Form, plaintexts: Iterable[bytes]) -> None:
        self._pages = list(map(_decode_page, plaintexts))
        self.starts = list(accumulate([page.count for page in self._pages], initial=0))
        self.objects = form.unpack([page.objects for page in self._pages]) if self._pages else boxed([])
        self._decoded: dict[int, _Details] = {}

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, row: int) -> Stored:
        """Its object is not a view, which would keep all the pages alive as long as one hit."""
        page = bisect_right(self.starts, row) - 1
        if (details := self._decoded.get(page)) is None:
            details = self._decoded[page] = self._details(page)
        (ids, metadata, payloads), position = details, row - self.starts[page]
        item = self.objects[row].copy() if self.objects.ndim > 1 else self.objects[row]
        return Stored(ids[position], item, metadata[position], payloads[position])

    def records(self) -> Records:
        if not self._pages:
            return Records.none()
        columns = zip(*map(self._details, range(len(self._pages))), strict=True)
        ids, metadata, payloads = (boxed(chain.from_iterable(column)) for column in columns)
        return Records(ids, self.objects, metadata, payloads)

    def by_page(self) -> list[Records]:
        records = self.records()
        return [records[start:stop] for start, stop in spans(page.count for page in self._pages)]

    def _details(self, page: int) -> _Details:
        ids, metadata, payloads = _decode_details(self._pages[page].details)
        return ids, metadata or [b""] * len(ids), payloads or [b""] * len(ids)


def read_pages(snapshot: Snapshot, addresses: Iterable[bytes]) -> Steps[DecodedPages]:
    return DecodedPages(snapshot.space.form, (yield from fetch(addresses, Kind.RECORDS)))
