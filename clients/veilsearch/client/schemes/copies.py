"""Copies of stored objects that an index keeps beside its records, such as pivots and anchors.

A key opens them as it does the records, so a copy must go in the write that removes its last record.
"""

from collections.abc import Hashable

import numpy as np

from veilsearch.client.inputs.arguments import QuerySpec
from veilsearch.client.metrics import Batch
from veilsearch.client.metrics.forms import Form
from veilsearch.client.schemes.base import PagedScheme
from veilsearch.client.schemes.nearest import Nearest
from veilsearch.client.store.records import Records, Rows, Stored
from veilsearch.client.store.snapshot import Snapshot
from veilsearch.client.store.steps import Steps

FIRST_NEAREST, WIDENING = 4, 4


def orphaned(scheme: PagedScheme, copies: Batch, old: Records, new: Records) -> Steps[Rows]:
    """The rows of the copies whose last record goes when `new` replaces `old`.

    Only a copy that equals one of `old` costs a search, for a duplicate that stays. An approximate scheme may
    miss that, and the copy is then replaced needlessly.
    """
    if not len(copies):
        return np.empty(0, np.intp)
    form, removed = scheme.snapshot.space.form, set(old.ids)
    leaving = set(_contents(form, old.objects)).difference(_contents(form, new.objects))
    contents = _contents(form, copies)
    suspects = {content: row for row, content in enumerate(contents) if content in leaving}
    searches = yield from search_for(scheme, copies[list(suspects.values())], QuerySpec(None, radius=0.0))
    for search in searches:
        staying = Records.of([hit for _, hit in search.best if hit.id not in removed])
        leaving.difference_update(_contents(form, staying.objects))
    return np.flatnonzero([content in leaving for content in contents])


def changed_objects(snapshot: Snapshot, old: Records, new: Records) -> tuple[Batch, Batch]:
    """The objects that go and those that come when `new` replaces `old`. Kept ones are in neither."""
    if not len(old) or not len(new):
        return old.objects, new.objects
    before, after = (
        zip(each.ids, _contents(snapshot.space.form, each.objects), strict=True) for each in (old, new)
    )
    kept = {id for id, _ in set(before).intersection(after)}
    return old.objects[~old.among(kept)], new.objects[~new.among(kept)]


def nearest_staying(scheme: PagedScheme, objects: Batch, old: Records) -> Steps[Batch]:
    """For each object, that of the nearest record that is not in `old`. There must be one."""
    removed, found, k = set(old.ids), dict[int, Stored](), FIRST_NEAREST
    while rows := [row for row in range(len(objects)) if row not in found]:
        for row, search in zip(
            rows, (yield from search_for(scheme, objects[rows], QuerySpec(k))), strict=True
        ):
            if staying := [hit for _, hit in search.best if hit.id not in removed]:
                found[row] = staying[0]
        k *= WIDENING
    return Records.of([found[row] for row in range(len(objects))]).objects


def search_for(scheme: PagedScheme, objects: Batch, spec: QuerySpec) -> Steps[list[Nearest]]:
    """A finished search for each object, in the indexes alone."""
    searches = [Nearest(scheme.snapshot.space, objects[row : row + 1], spec) for row in range(len(objects))]
    if searches:
        yield from scheme.search(searches)
    return searches


def _contents(form: Form, objects: Batch) -> list[Hashable]:
    """Values that are equal for equal objects, in whichever type or order those were stored."""
    if objects.dtype != object:
        return [row.tobytes() for row in objects.astype(float) + 0.0]  # adding 0 turns −0.0 into 0.0
    if objects.ndim > 1:
        return list(map(tuple, objects))
    return [
        item if isinstance(item, str | frozenset) else form.pack(objects[row : row + 1], [1])[0]
        for row, item in enumerate(objects)
    ]
