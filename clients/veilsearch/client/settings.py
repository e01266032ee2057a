"""A user's settings for a collection: the first state that they make, and whether they suit a stored one."""

import os
from collections.abc import Sequence
from typing import Any, cast

import msgspec

from veilsearch.client.errors import AlreadyExists, InvalidInput
from veilsearch.client.images.extractors import Extractor
from veilsearch.client.inputs import arguments, frames
from veilsearch.client.metrics import METRICS, Metric
from veilsearch.client.metrics.registry import CUSTOM, built_in
from veilsearch.client.schemes import scheme_class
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


def own_metric(state: State, metric: str | Metric | None, extractor: Extractor | None) -> Metric | None:
    """Check what a user opens a collection with, and return the metric if it is one of their own."""
    if metric is not None and _metric_name(metric) != state.metric:
        raise InvalidInput(f"the collection's metric is {state.metric!r}, not {_metric_name(metric)!r}")
    if extractor and extractor.name != state.extractor:
        raise InvalidInput(f"the collection's extractor is {state.extractor!r}, not {extractor.name!r}")
    metric = metric or (extractor.metric if extractor else None)
    own = isinstance(metric, Metric) and metric.name == state.metric and state.layout == CUSTOM
    return cast(Metric, metric) if own else None


def _metric_name(metric: str | Metric) -> str:
    return metric.name if isinstance(metric, Metric) else metric
