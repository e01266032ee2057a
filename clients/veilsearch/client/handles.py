"""From a user's settings to a collection's first state, and from a stored state to a handle on it."""

import os
from collections.abc import Sequence
from typing import Any

import msgspec

from veilsearch.client import arguments, frames
from veilsearch.client.collection import Collection
from veilsearch.client.errors import AlreadyExists, InvalidInput
from veilsearch.client.images.album import Album
from veilsearch.client.images.extractors import Extractor
from veilsearch.client.metrics import METRICS, Metric
from veilsearch.client.metrics.registry import CUSTOM, built_in
from veilsearch.client.schemes import scheme_class
from veilsearch.client.store.manifests import Epoch
from veilsearch.client.store.session import Session
from veilsearch.client.store.slot import Contents, Slot
from veilsearch.client.store.state import State


def initial_state(
    name: str,
    metric: str | Metric,
    scheme: str,
    columns: Sequence[str] | None,
    allow_leakage: bool,
    options: dict[str, Any],
) -> State:
    if isinstance(metric, Metric):
        if not isinstance(metric.name, str) or not metric.name or metric.name in METRICS:
            raise InvalidInput("a metric of your own needs a name that no built-in metric has")
    else:
        built_in(metric)
    kind = scheme_class(scheme)
    parsed = kind.parse_options(options)
    kind.check_metric(_metric_name(metric), parsed)
    if kind.leaks(parsed) and not allow_leakage:
        raise InvalidInput(
            f"{scheme} shows the server {kind.server_learns}; to accept that, pass allow_leakage"
        )
    return State(
        name=name,
        scheme=scheme,
        options=msgspec.structs.asdict(parsed),
        metric=_metric_name(metric),
        layout=CUSTOM if isinstance(metric, Metric) else None,
        columns=None
        if columns is None
        else [str(frames.plain(column, "columns")) for column in arguments.sequence(columns, "columns")],
        generation=os.urandom(8),
    )


def check_same(state: State, metric: str | Metric, scheme: str | None, options: dict[str, Any]) -> None:
    stored = {"metric": state.metric, "scheme": state.scheme, **state.options}
    for setting, value in {
        "metric": _metric_name(metric),
        "scheme": scheme or state.scheme,
        **options,
    }.items():
        if stored.get(setting) != value:
            raise AlreadyExists(
                f"the collection {state.name!r} exists with {setting}={stored.get(setting)!r}, not {value!r};"
                " choose another name"
            )


def open_checked(
    slot: Slot, contents: Contents, metric: str | Metric | None, extractor: Extractor | None
) -> Collection:
    if metric is not None and _metric_name(metric) != contents.state.metric:
        raise InvalidInput(
            f"the collection's metric is {contents.state.metric!r}, not {_metric_name(metric)!r}"
        )
    if extractor and extractor.name != contents.state.extractor:
        raise InvalidInput(
            f"the collection's extractor is {contents.state.extractor!r}, not {extractor.name!r}"
        )
    return handle(slot, contents.epoch, contents.state, metric, extractor)


def handle(
    slot: Slot, epoch: Epoch, state: State, metric: str | Metric | None, extractor: Extractor | None
) -> Collection:
    metric = metric or (extractor.metric if extractor else None)
    own = (
        metric
        if isinstance(metric, Metric) and metric.name == state.metric and state.layout == CUSTOM
        else None
    )
    album = Album(state, extractor) if state.extractor else None
    if state.scheme == "oblivious":
        from veilsearch.client.oblivious import ObliviousCollection

        return ObliviousCollection(slot, epoch.collection_id, album)
    return Collection(Session(slot, epoch.collection_id, own), album)


def _metric_name(metric: str | Metric) -> str:
    return metric.name if isinstance(metric, Metric) else metric
