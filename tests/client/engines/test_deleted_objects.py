"""A key that is issued after a delete opens nothing of the deleted object, and answers stay right."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from formats.make import PASSPHRASE, vector
from testkit.folding import always_folded, folded_and_logged
from testkit.oracle import assert_same_up_to_rounding, ranked
from testkit.registry import VECTOR_SCHEMES
from veilsearch.client import Client, Graph, Key, Metric, Signature
from veilsearch.client.crypto.sealing import PageCipher
from veilsearch.client.engines.paged.reader import PagedReader
from veilsearch.client.schemes import anchors
from veilsearch.client.schemes.ehi.tree import Tree
from veilsearch.client.schemes.sketch.loaded import LoadedCodes
from veilsearch.client.store.slot import Slot

ROWS = np.random.default_rng(0).normal(size=(1200, 4))
ANCHORED = ["ehi", "mpt", "fdh"]


class Vault:
    """A folder, with a record of the commits that are made to it."""

    def __init__(self, folder, client, monkeypatch):
        self.folder, self.client, self.live, self.builds = folder, client, set(), 0
        self._monkeypatch, commit = monkeypatch, Slot.commit

        def committing(slot, parent, manifest, meter, pages=(), added=(), retired=(), rows=(), **more):
            commit(slot, parent, manifest, meter, pages, added, retired, rows, **more)
            self.live = {*added} if manifest.rebuilt else {*self.live, *added} - {*retired}
            self.builds += manifest.rebuilt

        monkeypatch.setattr(Slot, "commit", committing)

    def create(self, metric, scheme, objects, **options):
        collection = self.client.create_collection("c", metric, scheme, allow_leakage=True, **options)
        collection.upsert(None, objects, [{"n": n} for n in range(len(objects))])
        return collection

    def opened(self, collection):
        """All that a new reader key opens: the state and every live page."""
        plaintexts, open_page = {}, PageCipher.open

        def opening(cipher, kind, page):
            return plaintexts.setdefault(page, open_page(cipher, kind, page))

        with self._monkeypatch.context() as patch, Client(self.folder, collection.reader_key()) as reader:
            patch.setattr(PageCipher, "open", opening)
            assert reader.collection("c").verify().pages == len(self.live)
        return b"".join(plaintexts.values())


@pytest.fixture
def vault(tmp_path, key, monkeypatch):
    with Client(tmp_path / "vault", key) as client:
        yield Vault(tmp_path / "vault", client, monkeypatch)


def kept(collection):
    """The pivots or the anchors, as users get objects."""

    def read(view):
        snapshot = view.snapshot
        if snapshot.state.scheme == "ehi":
            objects = view.run(Tree(snapshot).top()).pivots
        else:
            objects = view.run(anchors.load(snapshot, PagedReader(view).scheme.root.anchors))
        return list(map(snapshot.space.form.export, objects))

    return collection._engine.run(read)


def delete(collection, n):
    collection.delete([str(n)])


def overwrite(collection, n):
    collection.upsert([str(n)], ROWS[[n]] + 0.01)


def replace_where(collection, n):
    collection.upsert([f"new {n}"], ROWS[[n]] + 0.01, replace_where={"n": n})


@pytest.mark.parametrize("remove", [delete, overwrite, replace_where])
@pytest.mark.parametrize("scheme", VECTOR_SCHEMES)
@folded_and_logged
def test_no_live_page_holds_a_removed_object(vault, scheme, remove):
    collection, left = vault.create("l2", scheme, ROWS[:600]), set(range(600))
    opened = vault.opened(collection)
    for _ in range(4):
        copies = {n: opened.count(ROWS[n].tobytes()) for n in left}
        assert min(copies.values()) >= 1
        left.remove(n := max(copies, key=copies.get))
        remove(collection, n)
        opened = vault.opened(collection)
        assert ROWS[n].tobytes() not in opened


@pytest.mark.parametrize(("scheme", "dtype"), [("partial-hash", bool), ("emd-lsh", float)])
@folded_and_logged
def test_nor_does_one_of_hashes_or_signatures(vault, scheme, dtype):
    rows = np.random.default_rng(0).normal(size=(40, 64)).clip(0).astype(dtype)
    if scheme == "emd-lsh":
        collection, needles = vault.create("emd", scheme, [Signature([row], [1]) for row in rows]), rows
    else:
        collection, needles = vault.create("hamming", scheme, rows), np.packbits(rows, axis=1)
    collection.delete(list(map(str, range(5))))
    opened = vault.opened(collection)
    assert [opened.count(needle.tobytes()) for needle in needles] == [0] * 5 + [1] * 35


FORMS = {
    "strings": ("edit", lambda n: f"word {n * 7919}"),
    "sets": ("jaccard", lambda n: {n, 8 * n + 8, 16 * n + 16, "shared"}),
    "categories": ("hamming", lambda n: [str(n), str(n % 5), None]),
    "mixed types": ("cosine", lambda n: np.array([n + 1, n % 7, -0.0], np.float32 if n % 2 else np.float64)),
    "packed bits": ("bits", lambda n: (n * 7919).to_bytes(4)),
    "signatures": ("emd", lambda n: Signature([[n, 0], [0, n % 5]], [1, 2])),
    "graphs": ("graph", lambda n: Graph(["C", n], [(0, 1, "single")])),
    "own": (Metric("own", lambda a, b: abs(a - b), lambda n: str(n).encode(), int), int),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scheme", ANCHORED)
@always_folded
def test_an_anchor_of_any_form_goes_with_its_record(vault, scheme, form):
    metric, item = FORMS[form]
    options = {"pivots": 4} if scheme == "ehi" else {"anchors": 12}
    collection = vault.create(metric, scheme, list(map(item, range(40))), **options)
    [hit] = collection.query(kept(collection)[0], k=1)
    collection.delete([hit.id])
    assert all(collection.query(anchor, k=40)[0].distance < 1e-12 for anchor in kept(collection))


@pytest.mark.parametrize("scheme", ANCHORED)
@always_folded
def test_an_anchor_stays_while_a_record_has_its_object(vault, scheme):
    collection = vault.create("l2", scheme, np.tile(ROWS[:5], (40, 1)))
    before = kept(collection)
    collection.update(["0"], [{"edited": True}])
    for n in range(20):
        delete(collection, n)
    assert np.array_equal(kept(collection), before)
    assert vault.builds == 1
    collection.delete(list(map(str, range(20, 200, 5))))
    assert ROWS[0].tobytes() not in vault.opened(collection)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("mpt", {}),
        ("mpt", {"buckets": "equal"}),
        ("mpt", {"min_gap": 1}),
        ("fdh", {}),
        ("fdh", {"bits": "balls"}),
    ],
    ids=str,
)
@always_folded
def test_an_eighth_of_the_anchors_go_without_a_build_or_a_loss_of_hits(vault, scheme, options):
    collection = vault.create("l2", scheme, ROWS[200:], anchors=128, **options)
    stored = {str(n): row for n, row in enumerate(ROWS[200:])}
    id_of = {row.tobytes(): id for id, row in stored.items()}
    anchored = [id_of[anchor.tobytes()] for anchor in kept(collection)]
    doomed = [id for id in anchored if anchored.count(id) == 1][:16]
    collection.upsert(doomed, moved := [-stored[id] for id in doomed])
    stored.update(zip(doomed, moved, strict=True))
    assert vault.builds == 1

    results = collection.query_many(ROWS[:200], k=1)
    true = np.linalg.norm(ROWS[:200, None] - list(stored.values()), axis=2).min(axis=1)
    assert np.isclose([result[0].distance for result in results], true).mean() >= (
        1 if scheme == "mpt" else 0.9
    )
    assert collection.verify().records == 1000
    collection.delete([next(id for id in anchored if id not in doomed)])
    assert vault.builds == 2


@always_folded
def test_an_outlier_that_a_sketch_has_learnt_goes_with_its_record(vault):
    rows = np.random.default_rng(0).normal(size=(1500, 8))
    rows[0] = 30
    collection = vault.create("l2", "sketch", rows)

    def error():
        """The share of the outlier's square that its code loses."""

        def read(view):
            return view.run(LoadedCodes.load(view.snapshot, PagedReader(view).scheme._root))[0].model

        return collection._engine.run(read).code(rows[:1]).errors[0] / np.square(rows[0]).sum()

    while error() > 1e-2:  # training holds a third of the records out
        assert vault.builds < 20
        collection.compact()
    builds = vault.builds
    collection.delete(list(map(str, range(1, 200))))
    assert vault.builds == builds
    delete(collection, 0)
    assert error() > 0.1


@folded_and_logged
def test_a_record_that_is_the_centre_of_aspe_goes(vault):
    rows = np.arange(1, 22)[:, None] * ROWS[0]
    collection = vault.create("l2", "aspe", rows)
    assert vault.opened(collection).count(rows[10].tobytes()) == 3
    delete(collection, 10)
    assert rows[10].tobytes() not in vault.opened(collection)


@pytest.mark.parametrize("scheme", ANCHORED)
@always_folded
def test_an_anchor_that_an_earlier_release_stored_goes_too(tmp_path, scheme):
    with tarfile.open(Path(__file__).parents[2] / "formats" / "format-1.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    with Client(tmp_path / "vault", Key.load(tmp_path / "owner.json", PASSPHRASE)) as client:
        collection = client.collection(scheme)
        n = int(4 * kept(collection)[0][-1])
        delete(collection, n)
        assert vector(n) not in [anchor.tolist() for anchor in kept(collection)]
        stored = {record.id: record.object for record in collection.export()}
        assert_same_up_to_rounding(collection.query(vector(n), k=3), ranked("l1", stored, vector(n)), 3)
