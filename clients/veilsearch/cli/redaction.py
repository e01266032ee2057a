"""Keeps keys, tokens and passwords out of messages, which end up in logs and in bug reports."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer import TyperException
from typer.core import TyperGroup

from veilsearch.client.errors import InvalidInput
from veilsearch.v1 import text
from veilsearch.v1.text import HIDDEN

_PRIVATE_KEY = re.compile(r"veilsearch_key\W{0,3}:|PRIVATE KEY-----")
_EXTRA_ARGUMENTS = re.compile(r"(?<=extra argument)(\S*) \(.*", re.DOTALL)


def redacted(message: str) -> str:
    """Hide passwords in URLs, access tokens, and any argument that is the token or passphrase in use."""
    for name in ("TOKEN", "TO_TOKEN", "PASSPHRASE", "TO_PASSPHRASE", "NEW_PASSPHRASE"):
        if (secret := os.environ.get(f"VEILSEARCH_{name}")) and secret in sys.argv:
            message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, message)
    return text.redacted(message)


def refuse_misplaced_key(parameter: str, value: object) -> None:
    """As a name or a path, a key's text would be quoted in errors, or become a file's name."""
    if parameter not in ("key", "to_key") and _PRIVATE_KEY.search(str(value)):
        raise InvalidInput(
            f"the text of a private key was given as {parameter.upper()}; only --key and VEILSEARCH_KEY"
            " take a key's text"
        )


class RedactingGroup(TyperGroup):
    """A group of commands whose usage errors do not repeat an argument that may be a secret."""

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        with _redacting_usage_errors():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: Any) -> Any:
        with _redacting_usage_errors():
            return super().invoke(ctx)


@contextmanager
def _redacting_usage_errors() -> Iterator[None]:
    try:
        yield
    except TyperException as error:
        from veilsearch.client.crypto.keys import ENCODED_SECRET, is_key_text

        # Nothing marks a passphrase as one, and one typed after --passphrase is an extra argument.
        message = _EXTRA_ARGUMENTS.sub(r"\1; quote a value that has spaces", error.message)
        if is_key_text(message) or _PRIVATE_KEY.search(message):
            message = "that is a key's text, which only --key and VEILSEARCH_KEY take"
        error.message = ENCODED_SECRET.sub(HIDDEN, redacted(message))
        raise
