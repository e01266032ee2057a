"""The schemes: how records are laid out in pages, and which pages a search reads. None does any I/O."""

from functools import cache
from importlib import import_module

from veilsearch.client.errors import InvalidInput
from veilsearch.client.schemes.base import Scheme

# Imported on first use, so that nobody pays for the libraries of a scheme that they do not use.
SCHEMES = {
    "ehi": "ehi.scheme:Ehi",
    "sketch": "sketch.scheme:Sketch",
    "oblivious": "oblivious:Oblivious",
    "brute": "brute:Brute",
    "mpt": "mpt.scheme:Mpt",
    "fdh": "fdh.scheme:Fdh",
    "emd-lsh": "emd_lsh.scheme:EmdLsh",
    "partial-hash": "partial_hash.scheme:PartialHash",
    "aspe": "aspe.scheme:Aspe",
}
DEFAULT_SCHEME = "ehi"


def scheme_class(name: str) -> type[Scheme]:
    if not isinstance(name, str) or name not in SCHEMES:
        raise InvalidInput(f"there is no scheme {name!r}; this version has {', '.join(SCHEMES)}")
    return _imported(name)


@cache
def _imported(name: str) -> type[Scheme]:
    module, _, attribute = SCHEMES[name].partition(":")
    found: type[Scheme] = getattr(import_module(f"{__name__}.{module}"), attribute)
    return found
