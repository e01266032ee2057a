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
    from veilsearch.client.results import Cost, Hit, Info, Record, Result, Verified

# Imported on first use, so that a command that needs only a key or an error does not wait for SciPy.
_MODULES = {
    "asynchronous": ["AsyncClient", "AsyncCollection"],
    "client": ["Client"],
    "collection": ["Collection"],
    "images": ["Extractor"],
    "crypto.keys": ["Key"],
    "metrics": ["Graph", "Metric", "Signature"],
    "results": ["Cost", "Hit", "Info", "Record", "Result", "Verified"],
}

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
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
