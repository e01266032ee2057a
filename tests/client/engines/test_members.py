"""Members: what each may do, and that they carry on through grants, rotations and restores."""

import threading
from contextlib import ExitStack, closing
from itertools import count

import numpy as np
import pytest

from testkit.waiting import eventually
from veilsearch.client import (
    AlreadyExists,
    AsyncClient,
    Client,
    InvalidInput,
    Key,
    Member,
    NotFound,
    PermissionDenied,
)
from veilsearch.client.engines.paged.writer import PagedWriter
from veilsearch.client.transport.meter import Meter
from veilsearch.services import Services, backup
from veilsearch.services.storage.vault import Vault

ROWS = np.arange(400).reshape(200, 2)


@pytest.fixture
def opened(location, tmp_path):
    """Opens the collection with a key, as if on a machine of its own."""
    machines = count()
    with ExitStack() as stack:

        def open_with(key):
            client = Client(location, Key.loads(key.dumps()), state_dir=tmp_path / f"state {next(machines)}")
            return stack.enter_context(client).collection("c")

        yield open_with


@pytest.fixture
def owned(location, key):
    with Client(location, key) as client:
        collection = client.create_collection("c", "l1")
        collection.upsert(None, ROWS, payloads=[b"scan"] + [None] * 199)
        yield collection


def test_a_writer_appends_folds_loads_and_compacts(owned, opened):
    reader, writer = opened(owned.grant("analyst")), opened(owned.grant("ingest", write=True))
    writer.upsert(["new"], [[-1, -1]], payloads=[b"photo"])
    assert writer.delete(["1"]) == 1
    writer._engine.fold()
    writer.upsert(None, np.arange(4000).reshape(2000, 2))
    writer.compact()
    for collection in (owned, reader, opened(owned.grant("late"))):
        assert collection.query([-1, -1], k=1)[0].id == "new"
        assert collection.get_payloads(["0", "new"]) == {"0": b"scan", "new": b"photo"}
        assert collection.verify().records == 2200
    assert owned.members() == [
        Member("analyst", False, True),
        Member("ingest", True, True),
        Member("late", False, True),
    ]


def test_each_refusal_says_which_it_is(location, owned, opened):
    reader, key = opened(owned.grant("analyst")), owned.grant("ingest", write=True)
    writer = opened(key)
    for call in (lambda: reader.upsert(None, [[0, 0]]), lambda: reader.delete(["0"]), reader.compact):
        with pytest.raises(PermissionDenied, match="can only search and read"):
            call()
    with Client(location, key) as client:
        assert client.collections() == ["c"]
        for action, call in {
            "grant": lambda: writer.grant("friend"),
            "revoke": lambda: writer.revoke("analyst"),
            "rotate": writer.rotate,
            "read the members": writer.members,
            "drop": lambda: client.drop_collection("c"),
            "create": lambda: client.create_collection("d", "l1"),
        }.items():
            with pytest.raises(
                PermissionDenied, match=f"writer's key, and only the owner's key can {action}"
            ):
                call()
    owned.revoke("ingest")
    for call in (lambda: writer.upsert(None, [[0, 0]]), lambda: writer.query([0, 0]), lambda: opened(key)):
        with pytest.raises(PermissionDenied, match="key is revoked"):
            call()
    assert reader.count() == 200


def test_bad_names_change_nothing(owned):
    owned.grant("analyst")
    version = owned.info().version
    with pytest.raises(AlreadyExists, match="already a member"):
        owned.grant("analyst", write=True)
    with pytest.raises(NotFound, match="no member 'nobody'"):
        owned.revoke("nobody")
    with pytest.raises(InvalidInput, match="a member's name"):
        owned.grant("")
    with pytest.raises(InvalidInput, match="write must be True or False"):
        owned.grant("ingest", write="no")
    assert owned.info().version == version


def test_oblivious_has_no_members(client):
    with pytest.raises(InvalidInput, match="oblivious has no members"):
        client.create_collection("c", "l2", "oblivious").grant("analyst")


def test_a_writer_without_payloads_keeps_them_and_cannot_open_them(owned, opened):
    writer = opened(owned.grant("tagger", write=True, payloads=False))
    writer.update(["0"], [{"seen": True}])
    writer.compact()
    owned.rotate()
    for call in (
        lambda: writer.open_payload("0"),
        lambda: writer.upsert(["x"], [[0, 0]], payloads=[b"photo"]),
        lambda: opened(writer.reader_key()).open_payload("0"),
    ):
        with pytest.raises(PermissionDenied, match="cannot open payloads"):
            call()
    assert writer._engine.slot.head(None).epoch.secrets.payload is None
    assert owned.get_payloads(["0"]) == {"0": b"scan"}


def test_the_others_carry_on_and_reader_keys_end(owned, opened):
    shared, writer = opened(owned.reader_key()), opened(owned.grant("ingest", write=True))
    for round in range(2):  # the name is free again
        leaver = opened(owned.grant("leaver"))
        assert round or shared.count() == 200
        owned.revoke("leaver")
        writer.upsert([f"new {round}"], [[0, 0]], payloads=[b"photo"])
        for ended in (shared, leaver):
            with pytest.raises(PermissionDenied, match="revoked"):
                ended.count()
    assert opened(owned.reader_key()).verify().payloads == 3
    assert [member.name for member in owned.members()] == ["ingest"]


def test_a_name_that_is_created_again_has_no_members(location, key, owned, opened):
    writer = opened(member := owned.grant("ingest", write=True))
    with Client(location, key) as client:
        client.drop_collection("c")
        again = client.create_collection("c", "l1")
        assert again.members() == []
        for call in (lambda: writer.upsert(None, [[0, 0]]), lambda: opened(member)):
            with pytest.raises(PermissionDenied, match="revoked"):
                call()
        assert opened(again.grant("ingest", write=True)).upsert(None, [[0, 0]]) == ["0"]


def test_revoke_succeeds_beside_live_writers(owned, opened):
    writers = [opened(owned.grant(name, write=True)) for name in ("a", "b", "leaver")]
    stored, errors, stop = [[], [], []], {}, threading.Event()

    def write(number):
        try:
            while not stop.is_set():
                id = f"{number}-{len(stored[number])}"
                writers[number].upsert([id], [[0, 0]], payloads=[id.encode() if number == 0 else None])
                stored[number].append(id)
        except Exception as error:
            errors[number] = error

    threads = [threading.Thread(target=write, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: all(stored))
        owned.revoke("leaver")
        before = list(map(len, stored))
        eventually(lambda: errors and all(len(stored[n]) > before[n] + 1 or n in errors for n in range(2)))
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert list(errors) == [2], errors
    assert "revoked" in str(errors[2])
    assert owned.get().keys() >= {id for ids in stored for id in ids}
    assert owned.get_payloads(stored[0]) == {id: id.encode() for id in stored[0]}
    owned.verify()


@pytest.mark.parametrize("long_write", ["a writer's compact", "rotate", "revoke"])
def test_a_grant_during_a_long_write_lasts(key, owned, opened, monkeypatch, long_write):
    writer, granting, late = opened(owned.grant("ingest", write=True)), opened(key), []
    build = PagedWriter._build

    def build_then_grant(*arguments):
        build(*arguments)
        late.append(granting.grant("late", write=True))

    with monkeypatch.context() as patch:
        patch.setattr(PagedWriter, "_build", build_then_grant)
        {"rotate": owned.rotate, "revoke": lambda: owned.revoke("ingest")}.get(long_write, writer.compact)()
    [member] = map(opened, late)
    member.upsert(None, [[0, 0]])
    assert member.verify().records == 201
    assert [each.name for each in owned.members()] == ["ingest", "late"][long_write == "revoke" :]


def test_a_stream_of_grants_does_not_starve_a_rotation(key, owned, opened):
    granting, keys, stop = opened(key), [], threading.Event()

    def grant():
        while not stop.is_set():
            keys.append(granting.grant(str(len(keys))))

    (thread := threading.Thread(target=grant)).start()
    try:
        eventually(lambda: len(keys) > 10)
        owned.rotate()
    finally:
        stop.set()
        thread.join()
    assert len(owned.members()) == len(keys)
    assert [opened(each).count() for each in keys[-5:]] == [200] * 5


def test_revoke_does_not_wait_for_the_leavers_long_write(owned, opened, monkeypatch):
    leaver, build = opened(owned.grant("leaver", write=True)), PagedWriter._build

    def revoke_then_build(*arguments):
        monkeypatch.setattr(PagedWriter, "_build", build)
        owned.revoke("leaver")
        build(*arguments)

    monkeypatch.setattr(PagedWriter, "_build", revoke_then_build)
    with pytest.raises(PermissionDenied, match="revoked"):
        leaver.upsert(None, np.arange(4000).reshape(2000, 2))
    assert owned.verify().records == 200


def test_a_grant_first_folds_a_log_that_supersedes(owned):
    owned.delete(["5"])
    assert owned._engine.head(None).state.log.supersedes
    owned.grant("analyst")
    assert not owned._engine.head(None).state.log.tail


def test_two_hundred_members_cost_no_rounds_and_few_bytes(client, services, monkeypatch, tmp_path):
    def costs(collection):
        driver, sizes = collection._engine.slot.driver, []
        write = driver.write

        def measured(requests, meter):
            reply = write(requests, meter)
            sizes.append(sum(each.ByteSize() for each in [*requests(), reply]))
            return reply

        collection.warm()
        with monkeypatch.context() as patch:
            patch.setattr(driver, "write", measured)
            for _ in range(20):
                collection.upsert(None, [np.arange(16) / 7])
        assert len(sizes) == 20
        return sum(sizes), collection.query(np.zeros(16)).cost

    alone, team = (client.create_collection(name, "l1", "brute") for name in "ab")
    for collection in (alone, team):
        collection.upsert(None, np.arange(3200).reshape(200, 16))
    index = team._engine.head(None).state.index
    keys = [team.grant(f"member {n}", write=True) for n in range(200)]
    assert team._engine.head(None).state.index == index  # a grant rewrites nothing
    with Client(services.location, keys[0], state_dir=tmp_path / "member") as member:
        (plain_bytes, plain), (member_bytes, shared) = costs(alone), costs(member.collection("b"))
    assert member_bytes <= 1.2 * plain_bytes
    assert (shared.rounds, shared.bytes_received) == (plain.rounds, plain.bytes_received)


@pytest.mark.slow
def test_every_replica_follows_the_roster(running_backends, key, tmp_path, monkeypatch):
    database, s3 = running_backends
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    storage = {"database": database.new_database(), "objects": s3.new_prefix()}
    with Services(**storage) as first, Services(**storage) as second, Client(first.location, key) as client:
        owned = client.create_collection("c", "l1")
        with Client(
            second.location, owned.grant("ingest", write=True), state_dir=tmp_path / "other"
        ) as member:
            writer = member.collection("c")
            writer.upsert(None, ROWS, payloads=[b"scan"] + [None] * 199)
            writer.compact()
            assert owned.verify().records == 200
            owned.revoke("ingest")
            with pytest.raises(PermissionDenied, match="the service says: this member's key is revoked"):
                writer._engine.slot.stage(bytes(16), [b"page"], Meter())


def test_a_restored_backup_admits_the_same_writers(key, tmp_path):
    with Client(tmp_path / "old", key) as client:
        member = client.create_collection("c", "l1").grant("ingest", write=True)
    with Client(tmp_path / "old", member) as client:
        client.collection("c").upsert(None, ROWS)  # so the head is a writer's
    with closing(Vault(tmp_path / "old")) as old, closing(Vault(tmp_path / "new")) as new:
        backup.back_up(old, tmp_path / "backup")
        backup.restore(new, tmp_path / "backup")
    with Client(tmp_path / "new", member, state_dir=tmp_path / "other") as client:
        client.collection("c").upsert(None, [[0, 0]])
        assert client.collection("c").verify().records == 201


@pytest.mark.asyncio
async def test_awaited(location, key, tmp_path):
    async with AsyncClient(location, key) as client, AsyncClient(tmp_path / "copy", key) as other:
        collection = await client.create_collection("c", "l1")
        await collection.upsert(None, ROWS)
        assert (await collection.grant("ingest", write=True)).writes
        assert await collection.members() == [Member("ingest", True, True)]
        await collection.revoke("ingest")
        assert await collection.members() == []
        assert (await client.copy_collection("c", to=other)).records == 200
