"""`nodes_per_round="auto"`, judged on a modelled link: rounds × RTT + bytes / rate, with no clock."""

import numpy as np
import pytest

from testkit.oracle import pairs, ranked
from veilsearch.client import Client
from veilsearch.client.schemes.ehi import writer
from veilsearch.client.schemes.ehi.tree import Tree
from veilsearch.client.transport.meter import LinkTimes, Prices
from veilsearch.simulator import PROFILES

MODELLED = {name: Prices(link.rtt_ms / 1e3, 8e-6 / link.down_mbit) for name, link in PROFILES.items()}


@pytest.fixture
def link(monkeypatch):
    """Sets what every client believes about its link. None is loopback."""
    return lambda name: monkeypatch.setattr(LinkTimes, "prices", lambda self: MODELLED.get(name))


@pytest.fixture
def owner(tmp_path, key):
    with Client(tmp_path / "vault", key) as client:
        yield client


def clustered(rng, size):
    centres = rng.normal(size=(30, 8)) * 4
    return rng.normal(centres[rng.integers(30, size=size)], rng.uniform(0.3, 1.5, (size, 1))).round(2)


def curves(rng, size):
    return rng.normal(size=(size, 16)).cumsum(axis=1).round(1)


def stored(owner, objects, metadata=None, **options):
    collection = owner.create_collection("c", "l1", **options)
    collection.upsert(None, objects, metadata)
    return collection


def costs(collection, queries, k, **options):
    each = [collection.query(query, k, **options).cost for query in queries]
    return np.array([(cost.rounds, cost.bytes_sent + cost.bytes_received) for cost in each])


@pytest.mark.slow
@pytest.mark.parametrize("generate", [clustered, curves])
def test_auto_is_within_a_tenth_of_the_best_fixed_lambda(owner, link, generate):
    queries, records = np.split(generate(np.random.default_rng(1), 8100), [100])
    collection = stored(owner, records)
    for k in (1, 10):
        fixed = [costs(collection, queries, k, nodes_per_round=2**n).mean(axis=0) for n in range(3, 10)]
        for name, prices in MODELLED.items():
            link(name)
            auto_s = costs(collection, queries, k).mean(axis=0) @ prices
            assert auto_s <= 1.1 * min(np.array(fixed) @ prices), (name, k)


def test_loopback_stays_lean_and_a_long_link_buys_the_second_round(owner, link):
    queries, records = np.split(clustered(np.random.default_rng(2), 5040), [40])
    collection = stored(owner, records)
    link(None)
    lean, one_by_one = costs(collection, queries, 10), costs(collection, queries, 10, nodes_per_round=1)
    link("satellite")
    spending = costs(collection, queries, 10)
    assert lean[:, 0].max() == 2
    assert lean[:, 1].sum() <= 1.5 * one_by_one[:, 1].sum()
    assert spending[:, 0].mean() < 1.1
    assert spending[:, 1].sum() > lean[:, 1].sum()


def test_a_batch_does_not_buy_a_round_once_for_each_query(owner, link):
    queries, records = np.split(curves(np.random.default_rng(3), 20_020), [20])
    collection = stored(owner, records)
    link(None)
    lean = collection.query_many(queries, 10)[0].cost
    link("lan")
    assert collection.query_many(queries, 10)[0].cost.bytes_received <= 1.5 * lean.bytes_received


@pytest.mark.parametrize("name", [None, *MODELLED])
@pytest.mark.parametrize(("levels", "root_entries"), [(1, 512), (2, 128), (3, 32)])
def test_a_cold_query_takes_at_most_six_rounds(
    owner, tmp_path, key, link, monkeypatch, name, levels, root_entries
):
    monkeypatch.setattr(writer, "PAGE_ENTRIES", 8)
    monkeypatch.setattr(writer, "ROOT_ENTRIES", root_entries)
    queries, records = np.split(clustered(np.random.default_rng(4), 5008), [8])
    warm = stored(owner, records)
    assert warm._engine.run(lambda view: Tree(view.snapshot).root.level) == levels
    link(name)
    for number, query in enumerate(queries):
        k = (1, 10)[number % 2]
        with Client(tmp_path / "vault", key, state_dir=tmp_path / f"cold{number}") as cold:
            result = cold.collection("c").query(query, k)
        assert 1 + result.cost.rounds <= 6
        assert pairs(result) == pairs(warm.query(query, k, nodes_per_round=64))


@pytest.mark.parametrize("name", [None, "lan", "satellite"])
@pytest.mark.parametrize("cache_bytes", [0, 1 << 28])
def test_wrong_forecasts_never_change_an_answer(owner, tmp_path, key, link, monkeypatch, name, cache_bytes):
    """Ties, filters and deleted anchors all make the nearest anchors a poor guide to γ."""
    monkeypatch.setattr(writer, "ROOT_ENTRIES", 4)
    rng = np.random.default_rng(5)
    records = rng.integers(0, 12, (1200, 3))
    collection = stored(owner, records, [{"n": row % 40} for row in range(len(records))], leaf_size=4)
    doomed = [str(row) for row in np.flatnonzero(records[:, 0] < 2)]
    collection.delete(doomed)
    live = {str(row): item for row, item in enumerate(records) if item[0] >= 2}
    link(name)
    with Client(tmp_path / "vault", key, cache_bytes=cache_bytes) as client:
        collection = client.collection("c")
        for query in [*rng.integers(-3, 15, (12, 3)), *records[:4]]:
            ranking = ranked("l1", live, query)
            for k in (1, 10, 2000):
                assert pairs(collection.query(query, k)) == ranking[:k]
            assert (
                pairs(collection.query(query, 5, {"n": 7})) == [p for p in ranking if int(p[1]) % 40 == 7][:5]
            )
            assert pairs(collection.query(query, 5, radius=1)) == [p for p in ranking if p[0] <= 1][:5]


def observed(rounds):
    times = LinkTimes()
    for seconds, size in rounds:
        times.observe(seconds, size)
    return times


@pytest.mark.parametrize("name", MODELLED)
def test_prices_are_recovered_from_noisy_rounds(name):
    rng, (round_s, byte_s) = np.random.default_rng(6), MODELLED[name]
    sizes = rng.integers(5_000, 200_000, 64)
    stalls = rng.exponential(0.02, 64) * (rng.random(64) < 0.2)
    seconds = 3e-4 + round_s + sizes * byte_s + rng.exponential(5e-5, 64) + stalls
    prices = observed(zip(seconds, sizes, strict=True)).prices()
    assert prices == pytest.approx((3e-4 + round_s, byte_s), rel=0.2)


@pytest.mark.parametrize(("least_s", "delayed"), [(4e-4, 0.8), (1.2e-3, 1)], ids=["at times", "always"])
def test_a_busy_machine_is_not_taken_for_a_long_link(least_s, delayed):
    rng, times = np.random.default_rng(7), observed([(0.04, 400)])  # connecting
    for _ in range(500):
        assert times.prices() is None
        times.observe(
            least_s + rng.exponential(0.008) * (rng.random() < delayed), rng.integers(2_000, 40_000)
        )


def test_prices_follow_a_link_that_changes():
    long, short = [(0.6, 1000)] * 64, [(3e-4, 1000)]
    assert observed(long + short).prices() is None
    assert observed(short + long).prices().round_s == pytest.approx(0.6, rel=0.01)


@pytest.mark.slow
def test_a_real_client_learns_that_its_link_is_long(client, proxy, key, tmp_path):
    queries, records = np.split(clustered(np.random.default_rng(8), 3020), [20])
    stored(client, records)
    proxy.link = PROFILES["mobile"]
    with Client(f"grpc://{proxy.address}", key, state_dir=tmp_path / "far") as far:
        collection = far.collection("c")
        collection.warm()
        assert costs(collection, queries, 10)[:, 0].mean() < 1.4
