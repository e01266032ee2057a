"""Asks services how they are, by gRPC's standard health check."""

from collections.abc import Sequence
from pathlib import Path

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from veilsearch.client.transport.channel import cause_of, connect, tls
from veilsearch.client.transport.location import Location
from veilsearch.services.settings import GRPC_NAMES


def check(
    location: str, services: Sequence[str], ca_file: Path | None, timeout_s: float, **elsewhere: str | None
) -> list[tuple[str, str, str]]:
    """A service, an address and a status for each replica of each. `elsewhere` is as for a Location."""
    place = Location.parse(location, **elsewhere)
    credentials = tls(place, ca_file)

    def status(service: str, address: str) -> str:
        # Under the service's own name, so that an ingress routes it and no other service can answer.
        method = f"/{GRPC_NAMES[service]}/Check"
        codecs = HealthCheckRequest.SerializeToString, HealthCheckResponse.FromString
        try:
            with connect(address, credentials) as channel:
                reply = channel.unary_unary(method, *codecs)(HealthCheckRequest(), timeout=timeout_s)
        except grpc.RpcError as error:
            return f"{error.code().name}: {cause_of(error.details() or '')}"
        return "SERVING" if reply.status == HealthCheckResponse.SERVING else "NOT_SERVING"

    return [
        (service, address, status(service, address))
        for service in services
        for address in place.addresses(service)
    ]
