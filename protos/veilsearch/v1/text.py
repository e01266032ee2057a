"""Text from elsewhere, made safe for an error message, a log or a terminal."""

import re

HIDDEN = "…"
# Each pattern's group is what comes before the secret, and is kept.
_SECRETS = [
    re.compile(r"(\w://?[^\s/:@]*:)\S*(?=@)"),  # a URL's password; a Path turns its two slashes into one
    re.compile(r"(://)[^\s/:@]+(?=@)"),  # a URL's user, where there is no password
    re.compile(r"""(\bpassword=)(?:'[^']*'|[^\s&'"]+)""", re.IGNORECASE),
    re.compile(r"(\b)vs[rw]_[\w-]{40,}"),  # a token
    re.compile(r"(-----BEGIN).*", re.DOTALL),  # a private key, given in place of its file
]


def printable(text: object) -> str:
    """Spell out control characters, so that text cannot drive a terminal or forge a line of a log."""
    if (text := str(text)).isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def redacted(text: object) -> str:
    """Hide passwords and tokens. A library's message may quote the URL that it was given."""
    shown = str(text)
    for secret in _SECRETS:
        shown = secret.sub(rf"\1{HIDDEN}", shown)
    return shown
