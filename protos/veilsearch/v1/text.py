"""Text from elsewhere, made safe for an error message, a log or a terminal."""

import re

_SECRETS = re.compile(
    r"(?<=://)\S*(?=@)|(?<=password=)[^\s&]+"  # in a URL or a connection string
    r"|vs[rw]_[\w-]{43}"  # a token
    r"|(?s:-----BEGIN.*)"  # a certificate or a private key, given in place of its file
)


def printable(text: object) -> str:
    """Spell out control characters, so that text cannot drive a terminal or forge a line of a log."""
    if (text := str(text)).isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def redacted(text: object) -> str:
    """Hide passwords and tokens. A library's message may quote the URL that it was given."""
    return _SECRETS.sub("***", str(text))
