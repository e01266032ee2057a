"""`sketch` as a scheme: its option, when it trains, and which of its parts does what."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, partial
from typing import Annotated

import msgspec

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.errors import InvalidInput
from veilsearch.client.metrics import Batch
from veilsearch.client.schemes.base import Options, Places
from veilsearch.client.schemes.brute import Brute
from veilsearch.client.schemes.copies import orphaned
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.schemes.sketch.calibration import FEWEST_RECORDS, Training
from veilsearch.client.schemes.sketch.layout import SLOTS, Block, Directory, Root
from veilsearch.client.schemes.sketch.loaded import LoadedCodes, encode_model_page
from veilsearch.client.schemes.sketch.model import METRICS, STRAY_SHARE
from veilsearch.client.schemes.sketch.search import search
from veilsearch.client.schemes.sketch.writer import BlockWriter, page_shape
from veilsearch.client.store.addresses import AddressList
from veilsearch.client.store.records import Records, RecordSource, Rows
from veilsearch.client.store.snapshot import Draft
from veilsearch.client.store.steps import Steps
from veilsearch.client.support.worker import Worker

# Training again is worth it once strays beyond the expected make up this share of the collection.
DRIFT_SHARE, DRIFT_RECORDS = 0.01, 16

_decode_index = msgspec.msgpack.Decoder(Root | list[bytes]).decode


class SketchOptions(Options, frozen=True):
    recall: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.98


class Sketch(Brute):
    """A collection too small to learn from is stored and searched as `brute` does it."""

    exact = False
    server_learns = (
        "which records are read: repeated and nearby queries and, over time, which records are neighbours"
    )
    options_type = SketchOptions
    query_options = frozenset({"recall"})
    options: SketchOptions

    @classmethod
    def check_metric(cls, metric: str, options: Options) -> None:
        if metric not in METRICS:
            raise InvalidInput(f'sketch takes {", ".join(METRICS)}, not {metric}; use scheme="ehi" for that')

    @cached_property
    def _root(self) -> Root | None:
        index = _decode_index(self.snapshot.state.index) if self.snapshot.state.index else None
        return index if isinstance(index, Root) else None

    def forget(self, old: Records, new: Records) -> Steps[bool]:
        if (root := self._root) is None:
            return True
        loaded, _ = yield from LoadedCodes.load(self.snapshot, root)
        return not len((yield from orphaned(self, old.objects[loaded.model.holds(old.objects)], old, new)))

    def has_drifted(self, gone: Batch, come: Batch) -> Steps[bool]:
        count = self.snapshot.state.count - len(gone) + len(come)
        if (root := self._root) is None:
            return count >= FEWEST_RECORDS
        if (added := root.added + len(come)) > root.trained_on or 2 * count < root.trained_on:
            return True
        model = (yield from LoadedCodes.load(self.snapshot, root))[0].model
        strays = max(root.strays + model.strays(come) - model.strays(gone), 0)
        self._root = msgspec.structs.replace(root, added=added, strays=strays)  # for the edit to store
        return strays - 2 * STRAY_SHARE * added > max(DRIFT_RECORDS, DRIFT_SHARE * count)

    def build_from(self, draft: Draft, source: RecordSource) -> Steps[Rows]:
        """Of each record it keeps only the cell, the code and the page's address."""
        if source.count < FEWEST_RECORDS:
            self._root = None
            return (yield from super().build_from(draft, source))
        draft.progress("training", 0, 1)
        training = Training(draft.state.metric, source)
        draft.progress("training", 1, 1)
        root = Root(b"", (), *page_shape(self.snapshot.space.form, source), source.count, by_slot=True)
        writer = BlockWriter(draft, root, Directory((), []), training.model.code_bytes)
        with Worker() as worker:  # calibrating is arithmetic, which runs well beside sealing and uploading
            for part in source.parts():
                compared = worker.submit(partial(training.compare, part.objects))
                yield from writer.write_records(part, training.code(part.objects).cells, source.count)
                compared.result()
            plans = worker.submit(training.plans)
            yield from draft.flush(idle=True)
        places = yield from writer.write_blocks(training.cells, training.codes)
        model_page = draft.put(Kind.INDEX, encode_model_page(training.model, plans.result()))
        writer.finish(msgspec.structs.replace(root, model=model_page))
        return places

    def edit(self, draft: Draft, removed: Places, added: Records) -> Steps[Places]:
        if (root := self._root) is None:
            return (yield from super().edit(draft, removed, added))
        loaded, everything = yield from LoadedCodes.load(self.snapshot, root)
        model, places = loaded.model, {}
        writer = BlockWriter(draft, root, everything.directory, model.code_bytes)
        displaced = yield from writer.remove(set(removed.values()))
        if len(records := Records.join([added, displaced[~displaced.among(removed)]])):
            coded = model.code(records.objects)
            yield from writer.write_records(records, coded.cells, len(records))
            labels = yield from writer.write_blocks(coded.cells, coded.codes)
            places = dict(zip(records.ids.tolist(), labels.tolist(), strict=True))
        writer.finish(root)
        return places

    def search(self, searches: Sequence[Nearest]) -> Steps[None]:
        if self._root and 2 * self.snapshot.state.total >= FEWEST_RECORDS:  # the log may have deleted most
            searches = yield from search(self.snapshot, self._root, searches, self.options.recall)
        if searches:
            yield from super().search(searches)

    def searched_whole(self) -> Steps[list[bytes]]:
        return [] if self._root else (yield from super().searched_whole())

    def locate(self, places: Collection[int] | None) -> Steps[dict[int, bytes]]:
        if (root := self._root) is None:
            return (yield from super().locate(places))
        entries, size = (yield from Directory.load(self.snapshot, root)).entries, SLOTS // root.page_records
        per_page = root.page_records if root.by_slot else 1  # places
        numbers = range(len(entries)) if places is None else {place // per_page // size for place in places}
        filled = [number for number in numbers if entries[number].codes]
        pages = yield from self.snapshot.index_plaintexts([entries[number].codes for number in filled])
        found: dict[int, bytes] = {}
        for number, page in zip(filled, pages, strict=True):
            block = Block.decode(page, root.page_records)
            found.update(
                zip(
                    (number * size + block.pages).tolist(), block.addresses[block.pages].tolist(), strict=True
                )
            )
        if places is None:
            return {page * per_page: address for page, address in found.items()}
        return {place: found[place // per_page] for place in places}

    def record_pages(self) -> Steps[Iterable[bytes]]:
        if (root := self._root) is None:
            return (yield from super().record_pages())
        entries, found = (yield from Directory.load(self.snapshot, root)).entries, AddressList()

        def take(page: bytes) -> None:
            block = Block.decode(page, root.page_records)
            found.extend(block.addresses[block.pages].tolist())

        yield from self.snapshot.visit_index_pages((entry.codes for entry in entries if entry.codes), take)
        return found

    def warm(self) -> Steps[None]:
        if self._root is None:
            return (yield from super().warm())
        loaded, everything = yield from LoadedCodes.load(self.snapshot, self._root)
        yield from loaded.warm(self.snapshot, everything.directory)

    def audit(self) -> Steps[None]:
        if self._root:
            entries = (yield from Directory.load(self.snapshot, self._root)).entries
            yield from self.snapshot.index_plaintexts([entry.metadata for entry in entries if entry.metadata])
