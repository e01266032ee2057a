"""What each kind of write does to records, in whichever engine.

A change is a function of the records that it touches. So the same one can be applied to what is stored, and
again to what others have written while it was being built into an index.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from veilsearch.client.engines.reader import Reader
from veilsearch.client.errors import NotFound
from veilsearch.client.inputs import json_values
from veilsearch.client.inputs.filters import Filter
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.store.records import Records, Stored
from veilsearch.client.store.view import Transaction

T = TypeVar("T")


class Effect(NamedTuple):
    old: Records  # the stored records that go
    new: Records  # those that come


class Change(ABC, Generic[T]):
    def prepare(self, transaction: Transaction, reader: Reader) -> None:
        """Fit the change to a version, and note in its state what the change fixes. Every attempt asks."""

    @property
    def uploaded(self) -> Collection[bytes]:
        """The references of the payloads that `prepare` has uploaded under the write's lease."""
        return ()

    @abstractmethod
    def touched(self, reader: Reader) -> Iterable[Records]:
        """The stored records that `apply` needs to see."""

    @abstractmethod
    def apply(self, stored: Records, among: Collection[str] | None = None) -> Effect:
        """Its effect on the records with these ids, or on all. `stored` has those of them that it touches."""

    @abstractmethod
    def result(self, touched: int) -> T:
        """What the caller gets, if so many stored records went."""


@dataclass
class Delete(Change[int]):
    ids: list[str] | None
    where: Filter | None

    def touched(self, reader: Reader) -> Iterable[Records]:
        return reader.select(self.ids, self.where)

    def apply(self, stored: Records, among: Collection[str] | None = None) -> Effect:
        named = stored if self.ids is None else stored[stored.among(set(self.ids))]
        return Effect(named.passing(self.where), Records.none())

    def result(self, touched: int) -> int:
        return touched


@dataclass
class UpdateWhere(Change[int]):
    where: Filter
    patch: dict[str, Any]

    def touched(self, reader: Reader) -> Iterable[Records]:
        return reader.select(None, self.where)

    def apply(self, stored: Records, among: Collection[str] | None = None) -> Effect:
        old = stored.passing(self.where)
        return Effect(old, replace(old, metadata=boxed(_patched(each, self.patch) for each in old.rows())))

    def result(self, touched: int) -> int:
        return touched


@dataclass
class Update(Change[int]):
    patches: Mapping[str, dict[str, Any]]  # by id

    def touched(self, reader: Reader) -> Iterable[Records]:
        return [reader.get(self.patches)]

    def apply(self, stored: Records, among: Collection[str] | None = None) -> Effect:
        old = stored[stored.among(self.patches)]
        if missing := (self.patches.keys() if among is None else self.patches.keys() & among) - set(old.ids):
            raise NotFound(
                f"there is no record {min(missing)!r}, so nothing was changed; upsert adds records"
            )
        patched = (_patched(each, self.patches[each.id]) for each in old.rows())
        return Effect(old, replace(old, metadata=boxed(patched)))

    def result(self, touched: int) -> int:
        return touched


def _patched(stored: Stored, patch: dict[str, Any]) -> bytes:
    merged = json_values.decode(stored.metadata) | patch
    kept = {key: value for key, value in merged.items() if value is not None or key not in patch}
    return json_values.encode(kept, f"the metadata of {stored.id!r}")
