"""Users' JSON, which is metadata and filters: checked against the limits, then encoded."""

import math
import re
from collections.abc import Container, Mapping, Set
from datetime import UTC, date, datetime, time
from typing import Any

import msgspec
import numpy as np

from veilsearch.client.errors import InvalidInput
from veilsearch.client.inputs import frames
from veilsearch.client.inputs.limits import MAX_INTEGER_BITS, MAX_JSON_BYTES, MAX_JSON_DEPTH

Moment = date | time | np.datetime64  # a datetime is a date, and pandas' Timestamp is a datetime

_CONTAINERS = (dict, list, tuple)  # made once, since a load tests every value
_TOO_LARGE = f"is larger than {MAX_JSON_BYTES >> 10} KiB; large things belong in a payload"
_MIDNIGHT, _IN_UTC = "T00:00:00", "+00:00"
_ISO_TEXT = re.compile(r"(\d{4}-\d\d-\d\d)(?:(T\d\d:\d\d:\d\d(?:\.\d+)?)(?:\+00:00)?)?", re.ASCII)


def encode(document: object, what: str, *, sets_under: Container[str] = ()) -> bytes:
    """The stored form of a JSON object. An empty one takes no bytes.

    A set has no order to store, so it stands for a list only under the keys in `sets_under`.
    """
    given, document = type(document), frames.plain(document, what)
    if not isinstance(document, dict | Mapping):  # dict first, since the check for a Mapping is slow
        raise InvalidInput(f"{what} must be a dict, not {given.__name__}")
    try:
        encoded = msgspec.json.encode(_Copier(what, sets_under).copy(document))
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} holds text that is not valid Unicode") from None
    except ValueError as error:
        raise InvalidInput(f"{what} {error}") from None
    if len(encoded) > MAX_JSON_BYTES:
        raise InvalidInput(f"{what} {_TOO_LARGE}")
    return encoded if document else b""


def decode(encoded: bytes) -> dict[str, Any]:
    document: dict[str, Any] = msgspec.json.decode(encoded) if encoded else {}
    return document


def iso_text(moment: Moment) -> str:
    """A date, a time or both as ISO 8601 text, which is the same whichever library's type held it.

    A datetime with a time zone is moved to UTC, so that the texts sort as the moments do.
    The ValueError for one that has no such text reads on from a subject, such as "the metadata".
    """
    if moment != moment:
        raise ValueError("holds NaT, a missing date; use None")
    if isinstance(moment, np.datetime64):
        if isinstance(native := moment.item(), date):
            return native.isoformat()
        if np.datetime_data(moment.dtype)[0] == "ns":  # finer than a datetime
            whole = moment.astype("M8[us]")
            return iso_text(whole) if whole == moment else str(moment)
    else:
        try:
            if isinstance(moment, datetime) and moment.utcoffset() is not None:
                moment = moment.astimezone(UTC)
            if isinstance(moment, time) or 1 <= moment.year <= 9999:
                return moment.isoformat()
        except OverflowError:
            pass
    raise ValueError(
        "holds a date outside the years 1 to 9999, or finer than nanoseconds; convert it to text"
    )


def spellings(text: str) -> list[str]:
    """The texts that a filter takes as equal: a day is its midnight, and a time without a zone is in UTC."""
    if not (match := _ISO_TEXT.fullmatch(text)):
        return [text]
    day, clock = match[1], match[2] or _MIDNIGHT
    return [day] * (clock == _MIDNIGHT) + [day + clock, day + clock + _IN_UTC]


class _Copier:
    """Copies one document into JSON's own types, so that what is read back equals what was stored."""

    def __init__(self, what: str, sets_under: Container[str]) -> None:
        self._what, self._sets_under = what, sets_under
        self._budget = MAX_JSON_BYTES  # stops the copy of a huge document early

    def copy(self, value: Any, depth: int = 1) -> object:
        self._budget -= len(value) if isinstance(value, str) else 1
        if self._budget < 0:
            raise ValueError(_TOO_LARGE)
        if isinstance(value, str):
            return str.__str__(value)  # its characters, whatever a subclass such as an Enum prints
        if value is None or value is True or value is False:
            return value
        if isinstance(value, int):
            if value.bit_length() > MAX_INTEGER_BITS:
                raise ValueError(f"holds an integer of over {MAX_INTEGER_BITS} bits; convert it to text")
            return int(value)
        if isinstance(value, float):
            if not math.isfinite(value):
                raise ValueError("holds NaN or infinity, which JSON lacks; use None")
            return float(value)
        if not isinstance(value, _CONTAINERS):
            return self.copy(self._converted(value), depth)
        if depth > MAX_JSON_DEPTH:
            raise ValueError(f"is nested more than {MAX_JSON_DEPTH} levels deep")
        if not isinstance(value, dict):
            return [self.copy(item, depth + 1) for item in value]
        copy = {}
        for key, item in value.items():
            if not isinstance(key, str):
                raise ValueError("has a key that is not a string")
            if key in self._sets_under and isinstance(item, Set):
                item = list(item)
            copy[str.__str__(key)] = self.copy(item, depth + 1)
        return copy

    def _converted(self, value: Any) -> object:
        if isinstance(value, Moment):
            return iso_text(value)
        if type(converted := frames.plain(value, f"a value in {self._what}")) is not type(value):
            return converted
        if isinstance(value, Mapping):
            return dict(value)
        raise ValueError(
            f"holds a {type(value).__name__}, which JSON lacks; use text, a number, a list or None"
        )
