"""Finds text that was typed with accents apart from their letters, as macOS spells file names.

CSV files, sheets and word lists store such text composed (NFC). JSON, Parquet and Python store it as it is.
"""

import unicodedata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from veilsearch.client import Collection


def spellings(text: str) -> list[str]:
    """The text as typed and, if that differs, composed."""
    return list(dict.fromkeys([text, unicodedata.normalize("NFC", text)]))


def stored_ids(collection: "Collection", ids: list[str]) -> list[str]:
    """Each id as typed if a record has it, and otherwise composed."""
    decomposed = [id for id in ids if len(spellings(id)) > 1]
    found = collection.get(decomposed) if decomposed else {}
    return [id if id in found else spellings(id)[-1] for id in ids]
