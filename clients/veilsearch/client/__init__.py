"""The client library: it holds the keys and runs the rounds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from veilsearch.client.errors import (
    AlreadyExists,
    IntegrityError,
    InvalidInput,
    NotFound,
    PermissionDenied,
    Unavailable,
    VeilsearchError,
)

if TYPE_CHECKING:
    from veilsearch.client.asynchronous import AsyncClient, AsyncCollection
    from veilsearch.client.client import Client
    from veilsearch.client.collection import Collection
    from veilsearch.client.crypto.keys import Key
    from veilsearch.client.images import Extractor
    from veilsearch.client.metrics import Graph, Metric, Signature
    from veilsearch.client.results import Cost, Hit, Info, Member, Record, Result, Verified

# Imported on first use, lightest first, so that a command that needs only a key does not wait for NumPy.
_MODULES = ("results", "crypto.keys", "metrics", "images", "client", "asynchronous")

__all__ = [
    "AlreadyExists",
    "AsyncClient",
    "AsyncCollection",
    "Client",
    "Collection",
    "Cost",
    "Extractor",
    "Graph",
    "Hit",
    "Info",
    "IntegrityError",
    "InvalidInput",
    "Key",
    "Member",
    "Metric",
    "NotFound",
    "PermissionDenied",
    "Record",
    "Result",
    "Signature",
    "Unavailable",
    "VeilsearchError",
    "Verified",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module in _MODULES if name in __all__ else ():
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
