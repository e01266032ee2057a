"""The spelling of a remote location: a scheme, then one or more replicas.

`grpc://` and `grpcs://` name the first of the services' three ports. `https://` names one port for them all.
"""

from contextlib import suppress
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from veilsearch.client.errors import InvalidInput
from veilsearch.services.settings import PORT_OFFSETS, PORTS, Settings, is_loopback, join_address
from veilsearch.v1.text import redacted

Address = tuple[str, int]

HTTPS_PORT = 443


class Location(NamedTuple):
    secure: bool
    services: dict[str, list[Address]]  # each one's replicas, sorted

    @classmethod
    def parse(cls, location: str, **elsewhere: str | None) -> Self:
        """`elsewhere` gives the addresses of any service that is not beside IndexService."""
        scheme, _, listed = location.partition("://")
        one_port = scheme.lower() == "https"
        first_port, last_port = (HTTPS_PORT, 65535) if one_port else (Settings.port, 65536 - PORTS)
        replicas = _addresses(listed.replace(f"{scheme}://", ""), first_port, last_port)
        if scheme.lower() not in ("grpc", "grpcs", "https") or not replicas:
            raise InvalidInput(
                "a location is grpc://HOST:PORT, grpcs://HOST:PORT, https://HOST for an ingress, or a folder;"
                " list replicas as grpcs://a:7400,b:7400"
            )
        services = {}
        for service, offset in (dict.fromkeys(PORT_OFFSETS, 0) if one_port else PORT_OFFSETS).items():
            if given := elsewhere.get(service):
                services[service] = _addresses(str(given), first_port + offset, 65535)
            else:
                services[service] = [(host, port + offset) for host, port in replicas]
            if not services[service]:
                raise InvalidInput(f"the address of the {service} service is HOST:PORT, or a list of them")
        return cls(scheme.lower() != "grpc", services)

    @property
    def on_loopback(self) -> bool:
        return all(is_loopback(host) for replicas in self.services.values() for host, _ in replicas)

    def addresses(self, service: str) -> list[str]:
        return [join_address(*replica) for replica in self.services[service]]


def _addresses(listed: str, default_port: int, last_port: int) -> list[Address]:
    """The addresses in a list with commas, sorted; or an empty list if any is malformed."""
    with suppress(ValueError):
        found = set()
        for address in listed.split(","):
            url = urlsplit(f"//{address.strip()}")
            port = default_port if url.port is None else url.port
            extras = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
            if extras or not url.hostname or not url.hostname.isprintable() or not 0 < port <= last_port:
                return []
            if redacted(address) != address:  # a token, which a lookup would hand to the name servers
                return []
            found.add((url.hostname, port))
        return sorted(found)
    return []
