"""Optional libraries: a missing one becomes a message that names the extra to install."""

from collections.abc import Iterator
from contextlib import contextmanager

from veilsearch.client.errors import InvalidInput


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the imports of an extra's libraries."""
    try:
        yield
    except ImportError as error:
        raise InvalidInput(
            f"{purpose} needs the extra `{extra}` ({error}); run: pip install 'veilsearch[{extra}]'"
        ) from error
