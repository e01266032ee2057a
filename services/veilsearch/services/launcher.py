"""Starts the services as processes, restarts one that dies, and stops them all."""

import logging
import os
import random
import socket
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

from veilsearch.services.children import Child
from veilsearch.services.settings import DRAIN_S, PORT_OFFSETS, PORTS, CannotServe, Settings

log = logging.getLogger("veilsearch.services")

POLL_S = 0.1
STOP_TIMEOUT_S = DRAIN_S + 2


class Services:
    """Every service of one deployment, by default on loopback. Port 0 picks free ports.

    `with Services("./data") as services:` gives `services.location` to pass to a Client.
    """

    def __init__(self, data: str | os.PathLike[str] | None = None, port: int = 0, **settings: Any) -> None:
        given = {"data": data, "port": port, **settings}
        paths = {name: os.fspath(value) for name, value in given.items() if isinstance(value, os.PathLike)}
        self.settings = Settings(**given | paths)
        self._children: dict[str, Child] = {}
        self._stopping = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, name="supervisor", daemon=True)

    @property
    def address(self) -> str:
        """IndexService's HOST:PORT, as a Proxy takes it. The other two services are on the next ports."""
        return self.settings.address("index")

    @property
    def location(self) -> str:
        """The grpc:// or grpcs:// location to pass to a Client."""
        return f"{'grpcs' if self.settings.credentials else 'grpc'}://{self.address}"

    @property
    def pids(self) -> dict[str, int]:
        """Each service's process id, which changes when the service is restarted."""
        return {service: child.pid for service, child in self._children.items()}

    def __enter__(self) -> Self:
        if not self.settings.port:
            self.settings = replace(self.settings, port=free_ports())
        try:
            for service in PORT_OFFSETS:
                self._spawn(service)
            for service in PORT_OFFSETS:
                self._await_ready(service)
        except BaseException:
            self._stop_children()
            raise
        self._supervisor.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._supervisor.join()
        self._stop_children()

    def _spawn(self, service: str) -> None:
        environment = {"GRPC_VERBOSITY": "NONE", **os.environ}
        self._children[service] = Child("-m", "veilsearch.services", service, env=environment)
        self._children[service].send(self.settings)

    def _await_ready(self, service: str) -> None:
        try:
            self._children[service].receive()
        except OSError as error:
            raise CannotServe(f"the {service} service did not start: {error}") from None

    def _supervise(self) -> None:
        while not self._stopping.wait(POLL_S):
            for service, child in list(self._children.items()):
                if child.poll() is None:
                    continue
                log.warning("the %s service exited with code %s; restarting it", service, child.returncode)
                child.stop()
                try:
                    self._spawn(service)
                    self._await_ready(service)
                except OSError as error:
                    log.error("%s", error)
                    self._stopping.wait(10 * POLL_S)

    def _stop_children(self) -> None:
        for child in self._children.values():
            child.terminate()
        for child in self._children.values():
            child.stop(STOP_TIMEOUT_S)


def free_ports(count: int = PORTS) -> int:
    """The first of a run of free ports.

    They lie below the range that outgoing connections draw from, so they stay free across a restart.
    """
    for _ in range(100):
        port = random.SystemRandom().randrange(10_000, 30_000)
        with suppress(OSError), ExitStack() as probes:
            for offset in range(count):
                probes.enter_context(socket.socket()).bind(("127.0.0.1", port + offset))
            return port
    raise CannotServe("found no free ports on loopback")
