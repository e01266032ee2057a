import os
import zlib

# Under xdist every core has a worker, and BLAS threads that spin as they wait would take the others' time.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest

from testkit import backends
from testkit.folding import fold_after_each_write, settle_after_each_write
from veilsearch.client import Client, Key
from veilsearch.services import Services
from veilsearch.simulator import Link, Proxy


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="draw other samples, pivots and anchors")
    parser.addoption("--slow", action="store_true", help="run the slow trials as well")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    """A test on PostgreSQL and S3 is slow, since they take a quarter of a minute to start."""
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        named = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
        if named & {"running_backends", "scaled"}:
            item.add_marker(pytest.mark.slow)
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Builds draw their samples from the system. Here each test's come from its name, so a run repeats."""
    unseeded = np.random.default_rng
    seeds = np.random.SeedSequence([item.config.getoption("seed"), zlib.crc32(item.nodeid.encode())])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            np.random, "default_rng", lambda seed=None: unseeded(seeds.spawn(1)[0] if seed is None else seed)
        )
        return (yield)


@pytest.fixture(autouse=True)
def state_dir(tmp_path, monkeypatch):
    """No test reads or writes the real state folder."""
    monkeypatch.setenv("VEILSEARCH_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    """Real service processes. Each test has its own key, so none sees another's collections."""
    with Services(tmp_path_factory.mktemp("services")) as running:
        yield running


@pytest.fixture(scope="session")
def running_backends():
    """PostgreSQL and S3, which are slow to start. Each test makes its own database and prefix in them."""
    backends.require()
    with backends.postgres() as postgres, backends.seaweedfs() as s3:
        yield postgres, s3


@pytest.fixture
def key():
    return Key.generate()


@pytest.fixture
def client(services, key):
    with Client(services.location, key) as opened:
        yield opened


@pytest.fixture(params=["grpc", "folder"])
def location(request, tmp_path):
    return request.getfixturevalue("services").location if request.param == "grpc" else tmp_path / "vault"


@pytest.fixture
def eager_folds(monkeypatch):
    fold_after_each_write(monkeypatch)


@pytest.fixture(params=["folded", "logged"])
def log_mode(request, monkeypatch):
    if request.param == "folded":
        request.getfixturevalue("eager_folds")
    else:
        settle_after_each_write(monkeypatch)
    return request.param


@pytest.fixture
def proxy(services):
    with Proxy(services.address, Link()) as running:
        yield running
