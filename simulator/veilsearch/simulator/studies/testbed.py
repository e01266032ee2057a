"""Where a study runs: services of its own behind the proxy, or temporary collections in a deployment."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import numpy as np

from veilsearch.client import Client, Collection, Key, NotFound, Result, VeilsearchError
from veilsearch.services import Services
from veilsearch.simulator.link import Link
from veilsearch.simulator.proxy import UNSHAPED, Proxy
from veilsearch.simulator.studies.workload import Workload, as_given

KB = 1024  # as in the paper


@dataclass(frozen=True, repr=False)
class Deployment:
    """The user's own services. Their link is measured as it is: TLS would refuse the proxy's address."""

    location: str
    key: Key
    client_options: Mapping[str, Any] = field(default_factory=dict)


class TrialCollection(NamedTuple):
    name: str
    seconds: float


class Sample(NamedTuple):
    """One query's cost, or the mean of several."""

    rounds: float
    nbytes: float  # of messages, both ways
    seconds: float
    cpu_s: float  # the part of `seconds` that the calling thread spent computing

    @classmethod
    def mean(cls, samples: Sequence["Sample"]) -> Self:
        return cls(*np.mean(samples, axis=0).tolist())


@dataclass(frozen=True)
class Querier:
    """A new client that queries a collection, over a link that it has to itself."""

    collection: Collection
    proxy: Proxy | None

    def ask(self, query: Any, k: int, **options: Any) -> tuple[Result, Sample]:
        started_s = time.thread_time()
        result = self.collection.query(query, k, **options)
        cost, cpu_s = result.cost, time.thread_time() - started_s
        return result, Sample(cost.rounds, cost.bytes_sent + cost.bytes_received, cost.seconds, cpu_s)

    def ask_each(self, queries: Any, k: int, **options: Any) -> tuple[list[Result], Sample]:
        """One query after another. Behind the proxy, the mean's bytes are those on the wire."""
        before = self.proxy.counters() if self.proxy else None
        results, samples = zip(*(self.ask(query, k, **options) for query in queries), strict=True)
        mean = Sample.mean(samples)
        if self.proxy and before:
            mean = mean._replace(nbytes=(self.proxy.counters() - before).total / len(samples))
        return list(results), mean


class Testbed:
    """Every client has a state folder of its own, so none starts with another's cache, or with the user's."""

    def __init__(self, deployment: Deployment | None) -> None:
        self._given = deployment
        self._services: Services | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._given is None:
                folder = stack.enter_context(TemporaryDirectory(prefix="veilsearch-study-"))
                self._services = stack.enter_context(Services(folder))
                self._deployment = Deployment(self._services.location, Key.generate())
            else:
                self._deployment = self._given
                self._given.key.require_owner()
            self._owner = stack.enter_context(self._client(self._deployment.location))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextmanager
    def built(self, workload: Workload, scheme: str, **options: Any) -> Iterator[TrialCollection]:
        """A collection of the workload's records, dropped however the block ends."""
        name, started = f"study-{secrets.token_hex(8)}", time.perf_counter()
        try:
            # The builder closes first, because an oblivious collection has one client at a time.
            with self._client(self._deployment.location) as builder:
                collection = builder.create_collection(name, workload.metric, scheme, **options)
                collection.upsert(None, as_given(workload.records))
                seconds = time.perf_counter() - started
            yield TrialCollection(name, seconds)
        except BaseException as error:
            try:
                with suppress(NotFound):
                    self._owner.drop_collection(name)
            except VeilsearchError:
                error.add_note(f"the collection {name} may remain; `veilsearch drop {name}` removes it")
            raise
        self._owner.drop_collection(name)

    @contextmanager
    def reader(
        self, built: TrialCollection, link: Link = UNSHAPED, *, cached: bool = True
    ) -> Iterator[Querier]:
        with ExitStack() as stack:
            proxy = stack.enter_context(Proxy(self._services.address, link)) if self._services else None
            location = f"grpc://{proxy.address}" if proxy else self._deployment.location
            client = stack.enter_context(self._client(location, **({} if cached else {"cache_bytes": 0})))
            yield Querier(client.collection(built.name), proxy)

    @contextmanager
    def _client(self, location: str, **options: Any) -> Iterator[Client]:
        with TemporaryDirectory(prefix="veilsearch-study-") as folder:
            options = {**self._deployment.client_options, **options, "state_dir": Path(folder)}
            with Client(location, self._deployment.key, **options) as client:
                yield client
