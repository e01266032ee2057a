"""The bucket's endpoint and keys, from the environment.

obstore tries one source of keys after another, and ends at the cloud's metadata address. So it is given
either keys, or an environment in which the first source that it finds is the one that the operator named.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any
from urllib.parse import urlsplit

from veilsearch.services.errors import CannotStore

SOURCE = "VEILSEARCH_S3_CREDENTIALS"
# In the order in which obstore tries them: each source, with the sets of variables that make it choose it.
SOURCES: dict[str, list[tuple[str, ...]]] = {
    "keys": [("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")],
    "web-identity": [("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN")],
    "container": [
        ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ],
    "instance": [()],
}


@dataclass(frozen=True)
class Access:
    config: Any = field(repr=False)  # for obstore
    renewing: bool

    def is_from_source(self, error: str) -> bool:
        """Whether a request that failed was one for keys, and not one to the bucket."""
        if not self.renewing:
            return False
        asked = re.search(r"Error performing \w+ (\S+)", error)
        if asked is None:
            return "token file" in error.lower()
        return _host(asked[1]) != _host(self.config["endpoint"])


def _host(url: str) -> tuple[str | None, int]:
    parts = urlsplit(url)
    return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def from_environment() -> Access:
    source = _setting(SOURCE) or "keys"
    if source not in SOURCES:
        raise CannotStore(f"{SOURCE} names no source of keys; use one of {', '.join(SOURCES)}")
    if renewing := source != "keys":
        _require_first(source)
    config = _source_addresses() if renewing else _keys()
    endpoint = _required("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    if not _is_endpoint(endpoint):
        raise CannotStore("AWS_ENDPOINT_URL is malformed; use https://HOST or http://HOST:PORT")
    region = _setting("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1"
    return Access(config | {"endpoint": endpoint, "region": region}, renewing)


def _keys() -> dict[str, str]:
    """AWS_SESSION_TOKEN, if it is set, goes with them."""
    return {
        "access_key_id": _required("AWS_ACCESS_KEY_ID"),
        "secret_access_key": _required("AWS_SECRET_ACCESS_KEY"),
    }


def _source_addresses() -> dict[str, str]:
    """Those that the operator has set in the place of AWS's own."""
    names = ("AWS_ENDPOINT_URL_STS", "AWS_METADATA_ENDPOINT")
    return {name.lower(): address for name in names if (address := _setting(name))}


def _require_first(source: str) -> None:
    earlier = (names for other in takewhile(source.__ne__, SOURCES) for names in SOURCES[other])
    if name := next((name for names in earlier for name in names if name in os.environ), None):
        raise CannotStore(f"{SOURCE} is {source}, but {name} is set and would be used instead; unset it")
    if not any(all(map(_setting, names)) for names in SOURCES[source]):
        needed = ", or ".join(" and ".join(names) for names in SOURCES[source])
        raise CannotStore(f"{SOURCE} is {source}, which needs {needed}; set that in the environment")


def _setting(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _required(*names: str) -> str:
    if (value := _setting(*names)) is None:
        raise CannotStore(f"the object store needs {names[-1]}; set it in the environment")
    if not re.fullmatch("[!-~]+", value):
        raise CannotStore(f"{names[-1]} holds a space or a character that is not ASCII; remove it")
    return value


def _is_endpoint(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        plain = re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", url, re.ASCII)
        return bool(plain and parts.hostname and parts.port != 0)
    return False
