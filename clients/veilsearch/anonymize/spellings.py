"""Decides which items are sensitive. A spelling that is missed here would be published."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

from veilsearch.client.errors import InvalidInput

_ZERO_DECIMALS = re.compile(r"((?:^|=)-?\d+)\.0+$")  # an item, or a table's column=value
_SEPARATORS = re.compile(r"[,;|\t\r\n]|(?<=\d)\s+(?=\d)")
_SEPARATORS_OR_SPACES = re.compile(r"[,;|\s]")
# Colour codes, HTML and Markdown, and the marks that join two words.
_DECORATION = re.compile(r"\x1b\[[\d;]*m|</?\w[^<>]*>|&#?\w+;|[*`_]|(?<=[^\W\d])[-\s]+(?=[^\W\d])")


def find_spellings(names: list[str], sensitive: Iterable[str], *, mostly_single: bool) -> dict[str, str]:
    """Each of `names` that spells a sensitive item, with the one name under which that item is counted.

    Where baskets are `mostly_single` items, the spaces in a name may be the file's real separator.
    """
    wanted = {fold(item): item for item in sensitive}
    if not wanted:
        raise InvalidInput("no sensitive item was named, so the release would hide nothing")
    keys = {name: fold(name) for name in names}
    if "" in keys:
        raise InvalidInput("a basket holds an empty item; remove it")
    spelling = {key: name for name, key in keys.items()}
    for key, item in wanted.items():
        if key not in spelling:
            close = difflib.get_close_matches(key, spelling, n=1)
            step = f"did you mean {spelling[close[0]]!r}?" if close else "check its spelling"
            raise InvalidInput(f"the sensitive item {item!r} is in no row; {step}")
        if item in keys:
            spelling[key] = item
    public = (name for name, key in keys.items() if key not in wanted)
    _refuse_lookalikes(public, wanted.values(), _SEPARATORS_OR_SPACES if mostly_single else _SEPARATORS)
    return {name: spelling[key] for name, key in keys.items() if key in wanted}


def fold(item: str) -> str:
    """What the spellings of one item share: case, spacing, quotes and invisible marks do not count."""
    text = " ".join(unicodedata.normalize("NFKC", item).casefold().split())
    if not text.isprintable():
        text = "".join(filter(str.isprintable, text))
    text = "=".join(part.strip("\"' ") for part in text.split("="))  # a table's cell, as well as a whole item
    return _ZERO_DECIMALS.sub(r"\1", text.rstrip("."))


def _refuse_lookalikes(public: Iterable[str], sensitive: Iterable[str], separators: re.Pattern[str]) -> None:
    """These may be other items or the sensitive one, decorated or left in an unsplit line. The user knows."""

    def bare(text: str) -> str:
        return fold(_DECORATION.sub("", text))

    bare_sensitive = {bare(item): item for item in sensitive}
    for name in public:
        for part in filter(None, map(bare, {name, *separators.split(name)})):
            if part in bare_sensitive:
                raise InvalidInput(
                    f"the item {name[:80]!r} would be public, but it seems to hold {bare_sensitive[part]!r}; "
                    "correct it in the file, or name it as sensitive too"
                )
