"""Which forms of object each built-in metric takes, and the space that each pair makes."""

from collections.abc import Callable, Sequence, Set, Sized
from typing import Any

import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs import frames
from veilsearch.client.metrics import distances, emd, graphs
from veilsearch.client.metrics.custom import Metric, custom_space
from veilsearch.client.metrics.forms import Categories, Label, Layout, Sets, Text
from veilsearch.client.metrics.hashes import Hashes, HexHashes, packed
from veilsearch.client.metrics.signatures import Signatures, as_array
from veilsearch.client.metrics.space import Space
from veilsearch.client.metrics.vectors import Bits, Directions, Vectors

CUSTOM = Layout("custom")


def _cosine(width: int | None) -> Space:
    return Space(
        Directions(width),
        distances.chord,
        to_reported=distances.chord_to_cosine,
        from_reported=distances.cosine_to_chord,
        absolute_slack=1e-12,  # normalising rounds each vector, however near the two are
    )


METRICS: dict[str, dict[str, Callable[[int | None], Space]]] = {
    "l1": {"vectors": lambda width: Space(Vectors(width), distances.l1)},
    "l2": {"vectors": lambda width: Space(Vectors(width), distances.l2)},
    "linf": {"vectors": lambda width: Space(Vectors(width), distances.linf)},
    "cosine": {"vectors": _cosine},
    "dot": {"vectors": lambda width: Space(Vectors(width), distances.negative_dot)},
    "hamming": {
        "vectors": lambda width: Space(Vectors(width), distances.differing_numbers),
        "strings": lambda width: Space(Text(width), distances.differing_characters),
        "categories": lambda width: Space(Categories(width), distances.differing_categories),
    },
    "bits": {
        "bytes": lambda width: Space(Hashes(width), distances.differing_bits),
        "hex": lambda width: Space(HexHashes(width), distances.differing_bits),
    },
    "jaccard": {
        "sets": lambda width: Space(Sets(None), distances.jaccard_sets),
        "bits": lambda width: Space(Bits(width), distances.jaccard_bits),
        "categories": lambda width: Space(Categories(width), distances.jaccard_categories),
    },
    "edit": {"strings": lambda width: Space(Text(None), distances.edits)},
    "emd": {
        "signatures": lambda width: Space(
            Signatures(width), emd.distances, lower_bounds=emd.lower_bounds, absolute_slack=1e-12
        )
    },
    "graph": {"graphs": lambda width: Space(graphs.Graphs(None), graphs.distances)},
}
ANY_LENGTH = {"edit"}
NOT_METRICS = {"dot"}


def built_in(metric: object) -> str:
    if not isinstance(metric, str) or metric not in METRICS:
        raise InvalidInput(f"there is no metric {metric!r}; choose from {', '.join(METRICS)}")
    return metric


def open_space(metric: str | Metric, layout: Layout) -> Space:
    """The space of a metric, named or a user's own, over objects with this layout."""
    if isinstance(metric, Metric):
        return custom_space(metric)
    if layout == CUSTOM:
        raise InvalidInput(
            f"the collection has a metric of its own, {metric!r}; open it with metric=Metric(...)"
        )
    if metric not in METRICS:
        raise InvalidInput(f"this version does not know the metric {metric!r}; upgrade veilsearch")
    return METRICS[metric][layout.form](layout.width)


def infer_layout(metric: str, objects: Sequence[Any], label: Label) -> Layout:
    """The layout that a collection's first objects call for."""
    forms, first = METRICS[metric], frames.plain(objects[0], label(0))
    if "graphs" in forms:
        return Layout("graphs")
    if "signatures" in forms:
        return Layout("signatures", as_array(first, label(0)).shape[1] - 1)
    if "bytes" in forms:
        return Layout("hex" if isinstance(first, str) else "bytes", len(packed(objects, 0, label(0))))
    form = next((form for form in _forms_of(first, objects) if form in forms), None)
    if form is None:
        raise InvalidInput(
            f"{label(0)} is a {type(first).__name__}, but {metric} compares {' or '.join(forms)}"
        )
    fixed = form != "sets" and metric not in ANY_LENGTH
    return Layout(form, len(first) if fixed else None)


def _forms_of(first: Any, objects: Sequence[Any]) -> list[str]:
    """What these objects could be, likeliest first."""
    if isinstance(first, str):
        return ["strings"]
    if isinstance(first, Set):
        return ["sets"]
    if not isinstance(first, Sized) or isinstance(first, bytes | dict) or getattr(first, "ndim", 1) == 0:
        return []
    try:
        values = frames.as_array(objects, "the objects")
    except InvalidInput:  # such as ragged rows, which the form will report by row
        values = np.asarray(None)
    if values.dtype.kind not in "biuf":
        return ["categories", "vectors"]
    binary = values.size and values.min() >= 0 and values.max() <= 1 and np.isin(values, (0, 1)).all()
    return ["vectors", "bits" if binary else "categories"]
