"""A bulk load: train the sketch, give every record a random leaf, and write the whole tree."""

import msgspec
import numpy as np

from veilsearch.client.crypto.sealing import Kind, size_class
from veilsearch.client.engines.oblivious.directory import LIVE, JournalEntry
from veilsearch.client.engines.oblivious.finding import Shortlister
from veilsearch.client.engines.oblivious.layout import FRAMING_BYTES, Root, Shape
from veilsearch.client.engines.oblivious.oram import Oram
from veilsearch.client.engines.oblivious.tree import BUCKET_SLOTS, STASH_SLOTS, STASHED, Tree
from veilsearch.client.errors import InvalidInput
from veilsearch.client.metrics.forms import Form
from veilsearch.client.schemes.oblivious import ObliviousOptions
from veilsearch.client.schemes.sketch.calibration import FEWEST_RECORDS, Training
from veilsearch.client.store.records import Records, RecordSource
from veilsearch.client.store.snapshot import Draft
from veilsearch.client.store.steps import Steps
from veilsearch.v1.limits import MAX_PAGE_BYTES

MAX_RECORD_BYTES = 48 << 10  # so that the stash fits a page
SPARE_SHARE = 32  # a build leaves room for at least one more record in this many


def build(draft: Draft, records: Records, options: ObliviousOptions, old: Root) -> Steps[Root]:
    count, sketch, coded, model = len(records), None, None, b""
    record_bytes = _record_bytes(draft.snapshot.space.form, records, options, old.shape)
    if count < FEWEST_RECORDS:
        shape = Shape(STASH_SLOTS, 0, Tree.holding(STASH_SLOTS), record_bytes, 0)
    else:
        draft.progress("training", 0, 1)
        learnt = Training(draft.state.metric, RecordSource.of(records))
        learnt.compare(records.objects)
        coded, plans = learnt.code(records.objects), learnt.plans()
        sketch = Shortlister.for_shortlist(learnt.model, plans, options.candidates)
        draft.progress("training", 1, 1)
        roomy = size_class(count + count // SPARE_SHARE + options.batch)
        capacity = options.capacity + options.batch if count <= options.capacity else roomy
        shape = Shape(capacity, count, Tree.holding(capacity), record_bytes, learnt.model.code_bytes)

    oram, numbers = Oram(draft.snapshot, shape, sketch), np.arange(count)
    directory = oram.directory
    if directory.page_bytes > MAX_PAGE_BYTES:
        raise InvalidInput("the client's state would pass 8 GB; lower capacity or metadata_bytes")
    directory.leaves[:], directory.status[:count] = shape.tree.random_leaves(shape.capacity), LIVE
    oram.finder.enter(numbers, records, coded)

    slots = shape.tree.place(directory.leaves[:count], np.arange(shape.tree.buckets))
    order = slots.argsort()
    slots = slots[order]
    stashed = order[slots == STASHED]
    oram.stash = shape.blocks(oram.form, stashed, records[stashed])
    for buckets in oram.runs():
        first = buckets[0] * BUCKET_SLOTS
        run = slice(*slots.searchsorted([first, first + len(buckets) * BUCKET_SLOTS]))
        blocks = shape.blocks(oram.form, order[run], records[order[run]])
        oram.write_buckets(draft, buckets, blocks, slots[run] - first)
        draft.progress("sealing", int(buckets[-1]) + 1, shape.tree.buckets)
        yield from draft.flush()

    if sketch:
        model = draft.put(Kind.INDEX, msgspec.msgpack.encode((sketch.model.encode(), sketch.plan)))
    nothing = JournalEntry(False, numbers[:0], False, numbers[:0])
    oram.ring = [directory.write(draft, turn, nothing) for turn in range(directory.pages)]
    return Root(old.holder, shape, model, oram.write_stash(draft))


def _record_bytes(form: Form, records: Records, options: ObliviousOptions, old: Shape | None) -> int:
    """A slot's size, from the vectors' type. Their encoded size would tell the server about their values."""
    if old and not len(records):
        return old.record_bytes
    size = int(records.objects[0].nbytes) + options.metadata_bytes
    # One record given as a list makes the whole batch 64-bit, though none of its values may need that.
    if old and old.record_bytes < size + FRAMING_BYTES and old.has_room_for(form, records):
        return old.record_bytes
    if size > MAX_RECORD_BYTES:
        raise InvalidInput(
            f"a vector and its metadata take {size:,} bytes, and oblivious allows {MAX_RECORD_BYTES:,};"
            " use a narrower type, such as float32, or fewer dimensions"
        )
    return size + FRAMING_BYTES
