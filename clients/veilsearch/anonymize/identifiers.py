"""Refuses to publish a column that seems to say who a row's person is."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

from veilsearch.anonymize.transactions import Transactions, column_counts
from veilsearch.client.errors import InvalidInput
from veilsearch.client.files.cells import is_number, name_key
from veilsearch.client.files.roles import DISTINCT_ROWS, ID_NAME
from veilsearch.client.support.wording import listed

PLAIN_ITEMS = "item"  # the column name of the items that have none, as in rows.csv
FEW_ROWS_PER_PERSON = 10

_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)")
_IDENTIFYING_NAME = re.compile(
    r"\b((first|last|sur|fore|full|given|family|middle|maiden|nick|user|vor|nach|[fl])?name|nom|nombre"
    r"|(e ?)?mail|(tele|cell)?phone|tel|mobile|fax|address|street|passport|ssn|social security|iban|mrn"
    r"|dob|birth ?(date|day)|date of birth|login|uu?id|guid|ip|imei)\b"
    r"|^(patient|customer|client|user|person|member|employee|student|subject|participant|respondent|account"
    r"|card)( ?(id|no|nr|num|number|code|key|ref))?$"
)
_EMAIL = re.compile(r"[^\s@]@[\w-]+(\.[\w-]+)*\.[^\W\d]{2}")
_IDENTIFYING_VALUES = {
    "phone numbers": re.compile(r"\+\d[\d ()./-]{7,}|\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}|0\d{2,4}[ /-]?\d{6,8}"),
    "IP addresses": re.compile(r"(\d{1,3}\.){3}\d{1,3}"),
    "personal numbers": re.compile(r"\d{3}-\d\d-\d{4}|[A-Z]{2}\d\d( ?[A-Z\d]){11,30}"),
    "unique codes": re.compile(r"(?i:[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12,})"),
}
_SERIAL_OR_FULL_NAME = re.compile(
    r"[A-Za-z]+[ _-]?\d{4,}|\d{8,}|[^\W\da-z][^\d\s]*( [^\W\da-z][^\d\s]*){1,3}"
)


def refuse_identifiers(data: Transactions, keep: Collection[str]) -> None:
    """`keep` names the columns that the publisher has looked at and wants in the release."""
    columns: defaultdict[str, Counter[str]] = defaultdict(Counter)
    plain = []
    for item, count in zip(data.public_names, column_counts(data.public).tolist(), strict=True):
        column, _, value = item.partition("=")
        if column and value:
            columns[column][value] = count
        else:
            plain.append(item)
    signs = {column: _sign(column, values) for column, values in sorted(columns.items())}
    if plain and not signs.get(PLAIN_ITEMS):
        signs[PLAIN_ITEMS] = "holds e-mail addresses" if _has_email(plain) else None

    kept, known = set(map(name_key, keep)), set(map(name_key, signs))
    if unknown := [name for name in keep if name_key(name) not in known]:
        raise InvalidInput(
            f"--keep names {listed(unknown)}, but the public columns are {listed(list(signs))}; correct it"
        )
    found = [f"{name[:40]!r} {sign}" for name, sign in signs.items() if sign and name_key(name) not in kept]
    if found:
        raise InvalidInput(
            f"the release may name people: the column {'; '.join(found)}. "
            "Leave each out with --drop, or publish it with --keep"
        )


def _sign(column: str, values: Counter[str]) -> str | None:
    """Why a column seems to identify people, each of whom may have several rows."""
    words = " ".join(_WORD_BREAK.split(column)).strip().casefold()
    if ID_NAME.fullmatch(column) or _IDENTIFYING_NAME.search(words):
        return "is named like an identifier"
    if _has_email(values):
        return "holds e-mail addresses"
    for kind, pattern in _IDENTIFYING_VALUES.items():
        if _mostly(pattern, values):
            return f"holds {kind}"
    if len(values) < DISTINCT_ROWS:
        return None
    if len(values) == values.total() and all(map(str.isdecimal, values)):
        return "differs in every row"
    if _mostly(_SERIAL_OR_FULL_NAME, values):
        return "holds names or serial numbers"
    is_text = 2 * sum(map(is_number, values)) < len(values)
    if is_text and values.total() <= FEW_ROWS_PER_PERSON * len(values):
        return "has few rows for each value"
    return None


def _has_email(values: Collection[str]) -> bool:
    return any("@" in value and _EMAIL.search(value) for value in values)


def _mostly(pattern: re.Pattern[str], values: Collection[str]) -> bool:
    return 2 * sum(1 for value in values if pattern.fullmatch(value)) > len(values)
