"""`partial-hash` against a masked scan, and what its server is shown."""

import sqlite3
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from testkit.folding import always_folded, folded_and_logged
from testkit.oracle import DATA, needs_data, pairs, ranked
from veilsearch.client import Client, IntegrityError, InvalidInput, PermissionDenied
from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.schemes.partial_hash.scheme import PartialHash
from veilsearch.client.transport.driver import Driver

WIDTH = 64


def create(client, name="c", **options):
    return client.create_collection(name, "hamming", "partial-hash", allow_leakage=True, **options)


def hashes(count, width=WIDTH, seed=0):
    return np.random.default_rng(seed).integers(2, size=(count, width)).astype(bool)


def filled(client, count=400, **options):
    collection = create(client, **options)
    collection.upsert(None, hashes(count), [{"n": n} for n in range(count)])
    collection.warm()
    return collection


def flipped(bits, positions):
    return bits ^ np.isin(np.arange(len(bits)), positions)


def unpacked(packed):
    return np.unpackbits(np.frombuffer(packed, np.uint8)).astype(bool)


class Seen:
    """What the client sends for reading."""

    def __init__(self):
        self.requests, self.blobs = [], []

    def lookup(self):
        """The newest: its key, its masks and its radius."""
        masked = [lookup for request in self.requests for lookup in request.lookups][-1].masked
        return unpacked(masked.key), np.array(list(map(unpacked, masked.masks))), masked.radius

    def during(self, operation):
        self.requests, self.blobs = [], []
        operation()
        return self.requests, self.blobs


@pytest.fixture
def seen(monkeypatch):
    seen, read, get_blobs = Seen(), Driver.read, Driver.get_blobs

    def noting_read(driver, requests, meter):
        seen.requests += requests
        return read(driver, requests, meter)

    def noting_blob(driver, request):
        seen.blobs += dict.fromkeys(span.address for span in request.ranges)
        return get_blobs(driver, request)

    monkeypatch.setattr(Driver, "read", noting_read)
    monkeypatch.setattr(Driver, "get_blobs", noting_blob)
    return seen


def masked_scan(stored, query, masks, radius):
    return {
        id: bits
        for id, bits in stored.items()
        if any(np.count_nonzero(bits[mask] != query[mask]) <= radius for mask in masks)
    }


def test_it_needs_consent_and_hamming(client):
    with pytest.raises(InvalidInput, match=r"every hash.*allow_leakage"):
        client.create_collection("c", "hamming", "partial-hash")
    for metric in ("l2", "jaccard", "edit"):
        with pytest.raises(InvalidInput, match=f'"hamming" and "bits", not {metric}'):
            client.create_collection("c", metric, "partial-hash", allow_leakage=True)


@pytest.mark.parametrize(
    ("options", "objects", "message"),
    [
        ({}, [[0, 1], [2, 0]], "hash of '1' holds a value other than 0 and 1"),
        ({}, ["0101"], "rows of up to"),
        ({}, [["a", "b"]], "rows of up to"),
        ({}, np.zeros((1, 4097)), "up to 4,096"),
        ({"pieces": [3, 3]}, hashes(2, 8), "add up to 6 bits, but these hashes have 8"),
        ({"pieces": 9}, hashes(2, 8), "9 pieces"),
        ({"pieces": [6, 2], "omitted_bits": 3}, hashes(2, 8), "piece of 2 bits cannot omit 3"),
        ({"pieces": 2, "omitted_bits": [1, 1, 1]}, hashes(2, 8), "3 numbers for 2 pieces"),
    ],
)
def test_hashes_that_do_not_fit_are_refused(client, options, objects, message):
    collection = create(client, **options)
    with pytest.raises(InvalidInput, match=message):
        collection.upsert(None, objects)
    assert collection.count() == 0


@pytest.mark.parametrize(
    "options",
    [
        {"anonymity": 1},
        {"anonymity": 5, "omitted_bits": 2},
        {"probe_radius": -1},
        {"pieces": [0]},
        {"pieces": [10**30]},
    ],
)
def test_bad_options_are_refused(client, options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        create(client, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"omitted_bits": 8},
        {"pieces": [30, 20, 9, 5], "omitted_bits": [22, 10, 0, 1], "probe_radius": 0},
        {"pieces": 7, "probe_radius": 2},
        {"anonymity": 4},
    ],
    ids=str,
)
def test_candidates_equal_a_masked_scan_under_churn(client, seen, options, log_mode):
    collection, stored, rng = create(client, **options), {}, np.random.default_rng(1)
    for step, size in enumerate([1, 1, 1, 2, 150, 5, 1, 20, 3]):
        batch = {
            f"r{n}": bits for n, bits in zip(rng.permutation(300), hashes(size, seed=step), strict=False)
        }
        collection.upsert(list(batch), list(batch.values()))
        stored |= batch
        if step > 4:
            collection.delete(gone := sorted(stored)[step::30])
            stored = {id: bits for id, bits in stored.items() if id not in gone}
        if step == 6:
            collection.compact()
        query = flipped(list(stored.values())[-1], [step, 40])
        result = collection.query(query, k=1000)
        key, masks, radius = seen.lookup()
        assert (key == (query & masks.any(axis=0))).all()  # so no omitted bit is sent
        logged = collection._engine.run(lambda view: PagedReader(view).log.records.ids)
        candidates = masked_scan(stored, query, masks, radius) | {id: stored[id] for id in logged}
        assert pairs(result) == ranked("hamming", candidates, query)
        assert not result.exact
    assert collection.verify().records == len(stored)
    some = sorted(stored)[:3]
    assert [found.object.tolist() for found in collection.get(some).values()] == [
        stored[id].tolist() for id in some
    ]


def dense_cluster(count):
    """Hashes of which nearly every one is a candidate for each of the others."""
    return hashes(1) ^ (np.random.default_rng(3).random((count, WIDTH)) < 0.05)


@folded_and_logged
def test_the_next_candidates_take_the_place_of_deleted_ones(client, seen):
    collection, stored = create(client), dense_cluster(300)
    records = dict(zip(collection.upsert(None, stored), stored, strict=True))
    collection.delete(gone := [id for _, id in ranked("hamming", records, stored[0])[:50]])
    result = collection.query(stored[0])
    candidates = masked_scan({id: records[id] for id in records.keys() - gone}, stored[0], *seen.lookup()[1:])
    assert pairs(result) == ranked("hamming", candidates, stored[0])[:10]


def test_with_no_bit_hidden_only_the_nearest_candidates_are_fetched(client, seen):
    collection, stored = create(client), dense_cluster(1500)
    stored[-200:] = stored[-1]
    records = dict(zip(collection.upsert(None, stored), stored, strict=True))
    collection.warm()
    every = collection.query(stored[0], radius=WIDTH)
    for row, rounds in ((0, 1), (1, 1), (-1, 2)):  # the last ties with too many
        result = collection.query(stored[row])
        candidates = masked_scan(records, stored[row], *seen.lookup()[1:])
        assert pairs(result) == ranked("hamming", candidates, stored[row])[:10]
        assert (result.examined, result.cost.rounds) == (len(candidates), rounds)
    assert collection.query(stored[0]).cost.bytes_received < every.cost.bytes_received / 10


def test_with_a_bit_hidden_the_request_depends_on_neither_it_nor_k(client, seen):
    collection, stored = create(client, omitted_bits=[1, 0, 0, 0]), dense_cluster(300)
    collection.upsert(None, stored)
    collection.warm()
    first = seen.during(lambda: collection.query(stored[0], k=1))
    hidden = ~seen.lookup()[1].any(axis=0)
    assert first == seen.during(lambda: collection.query(stored[0] ^ hidden, k=5))
    assert [lookup.limit for request in first[0] for lookup in request.lookups] == [300]


def test_a_record_under_a_forged_key_is_rejected(tmp_path, key):
    with Client(tmp_path / "vault", key) as client:
        collection = filled(client, 20)
        with closing(sqlite3.connect(next((tmp_path / "vault").rglob("index.sqlite")))) as db, db:
            db.execute("UPDATE rows SET key = zeroblob(8) WHERE number = 3")
        for call in (lambda: collection.query(np.zeros(WIDTH, bool)), collection.verify):
            with pytest.raises(IntegrityError):
                call()


def test_each_piece_has_its_own_length_and_omissions(client, seen):
    filled(client, pieces=[40, 16, 8], omitted_bits=[10, 4, 0]).query(hashes(1)[0])
    masks = seen.lookup()[1]
    assert [[part.sum() for part in np.split(mask, [40, 56])] for mask in masks] == [
        [30, 0, 0],
        [0, 12, 0],
        [0, 0, 8],
    ]


@pytest.mark.parametrize("radius", [0, 1, 2])
def test_everything_within_the_guaranteed_distance_is_found_in_one_round(client, radius):
    collection, rng = filled(client, probe_radius=radius), np.random.default_rng(2)
    reach = 4 * (radius + 1) - 1
    queries = [flipped(bits, rng.permutation(WIDTH)[:reach]) for bits in hashes(400)[:50]]
    results = collection.query_many(queries, radius=reach)
    assert all((reach, str(n)) in pairs(result) for n, result in enumerate(results))
    assert results[0].cost.rounds == 1
    just_beyond = flipped(hashes(400)[0], [16 * piece + n for piece in range(4) for n in range(radius + 1)])
    assert "0" not in [hit.id for hit in collection.query(just_beyond, k=400)]


def test_omitting_more_bits_gives_more_candidates_and_reveals_no_new_bit(client, seen):
    collection, before, revealed = filled(client), set(), np.ones(WIDTH, bool)
    for omitted in (0, 8, 10, 12, 16):
        found = {hit.id for hit in collection.query(hashes(1)[0], k=400, omitted_bits=omitted)}
        now = seen.lookup()[1].any(axis=0)
        assert found > before
        assert not (now & ~revealed).any()
        before, revealed = found, now
    assert len(before) == 400


@pytest.mark.parametrize("options", [{}, {"anonymity": 10}], ids=str)
def test_a_filter_finds_far_records_and_reveals_no_bit(client, seen, options):
    collection, query = filled(client, **options), hashes(1)[0]
    late = {"n": {"$gte": 397}}
    expected = ranked("hamming", {str(n): hashes(400)[n] for n in (397, 398, 399)}, query)
    assert pairs(collection.query(query, k=3, where=late)) == expected
    assert seen.during(lambda: collection.query(query, k=3, where=late)) == seen.during(
        lambda: collection.query(~query, k=1, where={"n": 0})
    )
    assert pairs(collection.query(query, radius=5, where={"n": 0})) == [(0, "0")]
    assert not collection.query(query, radius=5, where=late)


def test_the_best_guess_is_right_about_once_in_k(client, seen):
    """Half of these bits are constant or copies, as in a real hash, and would waste the budget."""
    stored = hashes(1280)
    stored[:, :16], stored[:, 17:32] = True, stored[:, 16:17]
    collection = create(client, anonymity=10)
    collection.upsert(None, stored)
    chances = []
    for bits in stored[:100]:
        assert collection.query(bits, k=1)[0].distance == 0
        key, [mask], _ = seen.lookup()
        assert mask.sum() == 7
        chances.append(1 / (stored[:, mask] == key[mask]).all(axis=1).sum())
    assert 0.08 < np.mean(chances) < 0.125


@always_folded
def test_the_mask_stays_nested_as_the_collection_grows_and_shrinks(client, seen):
    collection, stored = create(client, anonymity=4), hashes(150)

    def mask(**options):
        collection.query(stored[0], **options)
        return set(np.flatnonzero(seen.lookup()[1]))

    masks = []
    for start in range(0, 150, 5):
        collection.upsert(None, stored[start : start + 5])
        masks.append(mask())
        assert 4 * 2 ** len(masks[-1]) <= start + 5
    assert all(earlier <= later for earlier, later in pairwise(masks))
    assert len(masks[-1]) == 5
    assert mask(anonymity=16) == masks[9]
    collection.delete(list(map(str, range(100))))
    collection.compact()
    assert mask() == masks[9]


def test_a_query_cannot_weaken_or_improvise_the_policy(client):
    collection = filled(client, anonymity=10)
    for options in ({"anonymity": 5}, {"anonymity": None}, {"omitted_bits": 1}):
        with pytest.raises(InvalidInput, match="anonymity"):
            collection.query(hashes(1)[0], **options)
    with pytest.raises(InvalidInput, match="when creating"):
        filled(client, name="plain").query(hashes(1)[0], anonymity=10)


@pytest.fixture
def crowd(client, seen, log_mode):
    """An anonymous collection with payloads, and two of its records that share their revealed bits."""
    collection, stored = create(client, anonymity=5, probe_radius=0), hashes(600)
    payloads = [f"picture {n}".encode() for n in range(600)]
    for part in (slice(598), slice(598, None)):
        collection.upsert(None, stored[part], payloads=payloads[part])
    group = max((collection.query(bits, k=600) for bits in stored[:5]), key=len)
    collection.warm()
    return collection, group


def test_under_anonymity_one_payload_is_refused(crowd, seen):
    collection, group = crowd
    with pytest.raises(PermissionDenied, match="query_payloads"):
        collection.open_payload(group[0].id)
    assert seen.blobs == []
    saved = {}
    collection.export_payloads(lambda id, file: saved.update({id: file.read()}))
    assert saved == {str(n): f"picture {n}".encode() for n in range(600)}


def test_under_anonymity_no_read_tells_two_candidates_apart(crowd, seen):
    collection, group = crowd
    first, *_, last = (hit for hit in group if int(hit.id) < 598)  # the log's are in every crowd
    for read in (
        lambda hit: collection.query(hit.object, k=1),
        lambda hit: collection.query(id=hit.id),
        lambda hit: collection.get([hit.id]),
        lambda hit: collection.query_payloads(hit.object, k=1),
    ):
        assert seen.during(lambda: read(first)) == seen.during(lambda: read(last))  # noqa: B023
    assert len(seen.blobs) == len(group) > 1
    [(hit, payload)] = collection.query_payloads(group[-1].object, k=1)
    assert (hit.id, payload) == (group[-1].id, f"picture {hit.id}".encode())


def test_without_anonymity_only_the_hits_payloads_are_fetched(client, seen):
    collection = create(client, omitted_bits=16)
    collection.upsert(None, hashes(9), payloads=[bytes([n]) for n in range(9)])
    assert [payload for _, payload in collection.query_payloads(hashes(9)[4], k=1)] == [b"\4"]
    assert len(seen.blobs) == 1


@pytest.mark.parametrize("options", [{}, {"anonymity": 2}], ids=str)
def test_a_published_key_searches_but_opens_no_image(services, client, tmp_path, options):
    collection = create(client, **options)
    collection.upsert(None, hashes(20), payloads=[b"picture"] * 20)
    with Client(services.location, collection.reader_key(payloads=False), state_dir=tmp_path) as public:
        seen = public.collection("c")
        assert seen.query(hashes(20)[7], k=1)[0].id == "7"
        for forbidden in (
            lambda: seen.open_payload("7"),
            lambda: seen.query_payloads(hashes(20)[7]),
            lambda: seen.export_payloads(print),
            lambda: seen.delete(["7"]),
        ):
            with pytest.raises(PermissionDenied):
                forbidden()


@always_folded
def test_small_writes_do_not_rebuild(client, monkeypatch):
    collection = filled(client, anonymity=10)
    monkeypatch.setattr(PartialHash, "build", lambda *_: pytest.fail("it rebuilt"))
    collection.upsert(["new"], hashes(1, seed=9))
    collection.delete(["3"])
    assert collection.query(hashes(1, seed=9)[0])[0].id == "new"
    assert collection.query(hashes(400)[3])[0].distance > 0


@needs_data
def test_edited_copies_of_photographs_lead_to_their_originals(client):
    from veilsearch.simulator.studies.images_corpus import EDITS, Corpus

    corpus = Corpus(DATA / "corel1k", seed=0)
    collection = create(client)
    collection.upsert(None, corpus.features("hash", 300))
    copies = corpus.copies(60)
    for edit in EDITS:
        results = collection.query_many(copies[edit], k=1)
        assert np.mean([bool(hits) and hits[0].id == str(n) for n, hits in enumerate(results)]) >= 0.98
