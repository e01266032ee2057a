"""What health checks say, as the storage comes and goes."""

import asyncio
import threading

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from typer.testing import CliRunner

from testkit.waiting import eventually
from veilsearch.cli.main import app
from veilsearch.client.transport.health import check
from veilsearch.services import Services, health
from veilsearch.simulator import Proxy

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
STORING_DOWN = ["NOT_SERVING", "NOT_SERVING", "SERVING"]


def statuses(services):
    return [status for *_, status in check(services.location, ["index", "blobs", "lp"], None, 30)]


def test_health_follows_the_data_folder(tmp_path, capfd):
    with Services(tmp_path / "data") as services, grpc.insecure_channel(services.address) as channel:
        changes = (reply.status for reply in HealthStub(channel).Watch(HealthCheckRequest(), timeout=60))
        assert next(changes) == SERVING
        (tmp_path / "data").rename(tmp_path / "unmounted")
        assert next(changes) == NOT_SERVING
        assert statuses(services) == STORING_DOWN
        (tmp_path / "unmounted").rename(tmp_path / "data")
        assert next(changes) == SERVING
    assert "index WARNING not serving" in capfd.readouterr().err


@pytest.mark.slow
def test_health_follows_the_database(scaled):
    settings, database = scaled
    with Services(**settings) as services:
        assert statuses(services) == ["SERVING"] * 3
        database.stop()
        try:
            eventually(lambda: statuses(services) == STORING_DOWN)
        finally:
            database.start()
        eventually(lambda: statuses(services) == ["SERVING"] * 3, 60)


async def test_a_silent_storage_is_not_serving_and_is_probed_once(monkeypatch):
    monkeypatch.setattr(health, "PATIENCE_S", 0.05)
    probes, answered = [], threading.Event()
    checks = health.Health(lambda: probes.append(answered.wait()))
    replies = await asyncio.gather(*(checks._check() for _ in range(20)))
    answered.set()
    checks._prober.shutdown()
    assert ({reply.status for reply in replies}, len(probes)) == ({NOT_SERVING}, 1)


def test_health_takes_the_other_services_addresses(services):
    blobs, lp = (services.settings.address(service) for service in ("blobs", "lp"))
    with Proxy(services.address, ports=1) as alone:
        command = ["health", "--at", f"grpc://{alone.address}", "--blobs-address", blobs, "--solver-address"]
        well, mixed_up = (CliRunner().invoke(app, [*command, address]) for address in (lp, blobs))
    assert (well.exit_code, well.stdout.count(" SERVING")) == (0, 3)
    assert str(mixed_up.exception) == f"not serving: lp at {blobs}"
