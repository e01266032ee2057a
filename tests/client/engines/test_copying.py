"""A copy has all that its source has. It appears whole or not at all, and so does a revocation."""

import shutil
import signal
import tracemalloc
from itertools import count

import numpy as np
import pytest

from formats.make import COLLECTIONS, PAYLOAD
from testkit import samples, subjects
from testkit.killing import killed_at
from veilsearch.client import AlreadyExists, Client, InvalidInput, Key, NotFound, PermissionDenied

ROWS = np.arange(400).reshape(200, 2)


@pytest.fixture
def source(key, tmp_path):
    with Client(tmp_path / "source", key) as client:
        yield client


@pytest.fixture
def target(services):
    with Client(services.location, Key.generate()) as client:
        yield client


def described(collection):
    info = collection.info()
    records = {r.id: (repr(r.object), r.metadata, r.payload_size) for r in collection.export()}
    return info.metric, info.scheme, info.options, info.columns, info.extractor, info.form, records


@pytest.mark.parametrize("name", COLLECTIONS)
def test_every_scheme_and_form(source, target, name):
    metric, scheme, _, item = COLLECTIONS[name]
    original = source.create_collection(name, metric, scheme, allow_leakage=True)
    original.upsert(None, list(map(item, range(20))), [{"n": n} if n else None for n in range(20)])
    original.delete(["19"])
    assert source.copy_collection(name, to=target).records == 19
    copy = target.collection(name)
    assert described(copy) == described(original)
    assert copy.query(item(7), k=1)[0].id == "7"
    assert copy.upsert(None, [item(20)]) == ["20"]


def test_options_columns_and_payloads_and_no_members(source, target):
    original = source.create_collection("c", "l1", "mpt", columns=["x", "y"], anchors=3)
    original.upsert(None, np.arange(5000).reshape(2500, 2))  # more than one batch
    original.upsert(["a", "b"], ROWS[:2], payloads=[PAYLOAD, b""])
    original.grant("analyst")
    assert source.copy_collection("c", to=target).payloads == 2
    copy = target.collection("c")
    assert described(copy) == described(original)
    assert copy.get_payloads(["a", "b"]) == {"a": PAYLOAD, "b": b""}
    assert copy.members() == []


def test_an_empty_collection(source, target):
    source.create_collection("c", "l1")
    assert source.copy_collection("c", to=target).records == 0
    assert target.collections() == ["c"]


def test_images_keep_their_vocabulary(source, target, tmp_path):
    pytest.importorskip("cv2")
    samples.write_pictures(tmp_path / "photos")
    paths = sorted(tmp_path.glob("photos/red/*"))[:5]
    original = source.create_collection("c", extractor="sift")
    original.upsert(None, paths)
    source.copy_collection("c", to=target)
    copy = target.collection("c")
    assert copy._engine.head(None).state.vocabulary == original._engine.head(None).state.vocabulary != b""
    assert [hit.id for hit in copy.query(paths[2])] == [hit.id for hit in original.query(paths[2])]
    assert copy.open_payload("2").read() == paths[2].read_bytes()


def test_a_payload_is_streamed(source, key, tmp_path):
    with (tmp_path / "scan").open("wb") as file:
        file.truncate(160 << 20)
    source.create_collection("c", "l1").upsert(["0"], [[0]], payloads=[tmp_path / "scan"])
    with Client(tmp_path / "target", key) as target:
        tracemalloc.start()
        try:
            source.copy_collection("c", to=target)
            assert tracemalloc.get_traced_memory()[1] < 120 << 20
        finally:
            tracemalloc.stop()


def test_refusals_leave_the_target_as_it_was(source, target, tmp_path):
    original = source.create_collection("c", "l1")
    original.upsert(["0"], [[0]], payloads=[b"scan"])
    with pytest.raises(InvalidInput, match="to must be a Client"):
        source.copy_collection("c", to=tmp_path)
    with Client(tmp_path / "source", original.grant("analyst", payloads=False)) as member:
        with pytest.raises(PermissionDenied, match="only the owner's key can receive"):
            source.copy_collection("c", to=member)
        with pytest.raises(PermissionDenied, match="cannot open payloads"):
            member.copy_collection("c", to=target)
    with pytest.raises(NotFound, match="no collection"):
        target.collection("c")
    target.create_collection("c", "edit")
    with pytest.raises(AlreadyExists, match="already has"):
        source.copy_collection("c", to=target)
    assert target.collection("c").info().metric == "edit"


def after_each_kill(operation, key, tmp_path):
    """The folders that the kills leave, until the operation outlasts them."""
    for moment in count():
        shutil.copytree(tmp_path / "source", (folder := tmp_path / str(moment)) / "source")
        child = subjects.processes().Process(target=killed_at, args=(moment, operation, folder, key))
        child.start()
        child.join()
        if child.exitcode == 0:
            return
        assert child.exitcode == -signal.SIGKILL
        yield folder


@pytest.fixture
def members(key, tmp_path):
    with Client(tmp_path / "source", key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(None, ROWS, payloads=[b"scan"] + [None] * 199)
        return [collection.grant(name, write=True) for name in ("ingest", "leaver")]


@pytest.mark.slow
def test_a_killed_revoke_leaves_the_old_state_or_the_new(key, members, tmp_path):
    outcomes = []
    for folder in after_each_kill("revoke", key, tmp_path):
        owner, ingest, leaver = (
            Client(folder / "source", k, state_dir=folder / "state") for k in (key, *members)
        )
        with owner, ingest, leaver:
            outcomes.append(revoked := len(owner.collection("c").members()) == 1)
            ingest.collection("c").upsert(None, [[0, 0]])
            assert (found := ingest.collection("c").verify()).records == 201 and found.payloads == 1
            if revoked:
                with pytest.raises(PermissionDenied, match="revoked"):
                    leaver.collection("c")
            else:
                assert leaver.collection("c").delete(["5"]) == 1
    assert outcomes == [False] * (len(outcomes) - 1) + [True] and len(outcomes) > 4


@pytest.mark.slow
def test_a_killed_copy_leaves_nothing_or_all(key, members, tmp_path):
    outcomes = []
    for folder in after_each_kill("copy", key, tmp_path):
        source, target = (
            Client(folder / name, key, state_dir=folder / "state") for name in ("source", "target")
        )
        with source, target:
            outcomes.append(copied := target.collections() == ["c"])
            if not copied:
                with pytest.raises(NotFound):
                    target.collection("c")
                source.copy_collection("c", to=target)
            assert described(target.collection("c")) == described(source.collection("c"))
    assert outcomes == [False] * (len(outcomes) - 1) + [True] and len(outcomes) > 4
