"""Members who overstep, before an honest service and before one that stores whatever it is given."""

import os
import sqlite3
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import count

import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from veilsearch.client import Client, IntegrityError, NotFound, PermissionDenied
from veilsearch.client.crypto.sealing import ChunkCipher, Kind
from veilsearch.client.errors import Damaged
from veilsearch.client.transport.meter import Meter
from veilsearch.services import index
from veilsearch.services.errors import Forbidden
from veilsearch.services.storage.base import Commit, StoredHead
from veilsearch.services.storage.vault import Vault
from veilsearch.v1 import chain
from veilsearch.v1.index_pb2 import WriteRequest
from veilsearch.v1.limits import HISTORY_LINKS
from veilsearch.v1.manifest_pb2 import Manifest, SignedManifest

ROWS = np.arange(400).reshape(200, 2)


class Team:
    """A collection with members, and a hand on the storage behind it."""

    def __init__(self, stack, folder, key):
        self._stack, self.folder, self._machines = stack, folder, count()
        self.key, self.slot = key, key.slot("c")
        self.client = self.connect(key, "owner")
        self.owned = self.client.create_collection("c", "l1")
        self.owned.upsert(None, ROWS)
        self.keys = {
            name: self.owned.grant(name, write=name != "reader") for name in ("reader", "writer", "other")
        }
        self.storage = stack.enter_context(closing(Vault(folder / "vault")))

    def connect(self, key, machine=None):
        state = self.folder / f"state {machine or next(self._machines)}"
        return self._stack.enter_context(Client(self.folder / "vault", key, state_dir=state))

    def head_of(self, member):
        return self.connect(self.keys[member]).collection("c")._engine.head(Meter())

    def forged(self, signer, head, retired=b"", **fields):
        """A commit that follows the stored head, made from another head by a client that checks nothing."""
        parent, lease = self.storage.head(self.slot).version, os.urandom(16)
        manifest = Manifest(format=2, slot=self.slot, sequence=parent.sequence + 1, parent=parent.digest)
        head.epoch.seal_state(manifest, head.state)
        manifest.MergeFrom(Manifest(write_id=lease, changes_hash=chain.changes_hash(b"", retired), **fields))
        key, body = self.keys[signer], manifest.SerializeToString()
        sign = Ed25519PrivateKey.from_private_bytes(key._material.signing).sign
        return WriteRequest(
            slot=self.slot,
            retired=retired,
            commit=SignedManifest(manifest=body, signature=sign(chain.MANIFEST_CONTEXT + body)),
            permit=sign(chain.PERMIT_CONTEXT + self.slot + lease) + key.member,
        )

    def offer(self, request):
        return index.Write(self.storage).take(request)

    def force(self, request):
        signed, manifest = request.commit, Manifest.FromString(request.commit.manifest)
        head = StoredHead(chain.version_of(signed, manifest), signed.SerializeToString())
        self.storage.commit(Commit(manifest, head, chain.link_of(signed, manifest), [], []))
        assert self.storage.head(self.slot) == head

    def sql(self, statement, *values):
        [path] = self.folder.glob("vault/*/*/index.sqlite")
        with closing(sqlite3.connect(path)) as db, db:
            return db.execute(statement, values).fetchall()


@pytest.fixture
def team(key, tmp_path):
    with ExitStack() as stack:
        yield Team(stack, tmp_path, key)


def test_a_writers_own_commit_is_accepted(team):
    """So the refusals below are not of the way in which the tests forge."""
    team.offer(team.forged("writer", head := team.head_of("writer")))
    assert team.owned.info().version == head.version.sequence + 1


def with_pin(head, **fields):
    pin = type(head.epoch.roster.pin)()
    pin.CopyFrom(head.epoch.roster.pin)
    pin.MergeFrom(type(pin)(**fields))
    return with_epoch(head, roster=replace(head.epoch.roster, pin=pin))


def with_epoch(head, **fields):
    return replace(head, contents=replace(head.contents, epoch=replace(head.epoch, **fields)))


OVERSTEPS = {
    "a reader writes": lambda team, head: team.forged("reader", team.head_of("reader")),
    "a reader borrows a certificate": lambda team, head: team.forged("reader", head),
    "a writer poses as the owner": lambda team, head: team.forged("writer", with_epoch(head, writer=None)),
    "a writer grants": lambda team, head: team.forged("writer", with_pin(head, address=os.urandom(16))),
    "a writer removes the roster": lambda team, head: team.forged("writer", with_epoch(head, roster=None)),
    "a writer rotates": lambda team, head: team.forged("writer", head, epoch=os.urandom(16)),
    "a writer changes the id": lambda team, head: team.forged("writer", head, collection_id=os.urandom(16)),
    "a writer drops": lambda team, head: team.forged("writer", head, dropped=True),
}


@pytest.mark.parametrize("overstep", OVERSTEPS)
def test_the_service_and_every_client_refuse(team, overstep):
    request = OVERSTEPS[overstep](team, team.head_of("writer"))
    with pytest.raises(Forbidden, match="not signed by the collection's owner or a writer"):
        team.offer(request)
    team.force(request)
    for client in (team.client, team.connect(team.key), team.connect(team.keys["other"])):
        with pytest.raises(IntegrityError, match="did not sign"):
            client.collection("c")


def test_the_service_tells_a_reader_from_a_revoked_writer(team):
    heads = {name: team.head_of(name) for name in ("reader", "writer")}
    team.owned.revoke("writer")
    for name, message in {"reader": "can only search and read", "writer": "is revoked"}.items():
        request = team.forged(name, heads[name])
        lease = Manifest.FromString(request.commit.manifest).write_id
        with pytest.raises(Forbidden, match=message):
            team.offer(WriteRequest(slot=team.slot, lease=lease, permit=request.permit, pages=[b"page"]))
    with pytest.raises(Forbidden, match="is revoked"):
        team.offer(request)


def test_a_writer_cannot_undo_a_grant(team):
    before = team.head_of("writer")
    team.owned.grant("late")
    with pytest.raises(Forbidden, match="only the owner's key can change a collection's roster"):
        team.offer(request := team.forged("writer", before))
    team.force(request)
    team.storage.stage(team.slot, bytes(16), [before.epoch.roster.page])
    with pytest.raises(IntegrityError, match="earlier roster"):
        team.owned.count()


def test_a_writer_cannot_retire_the_roster(team):
    head = team.head_of("writer")
    team.offer(team.forged("writer", head, retired=head.epoch.roster.pin.address, purge=True))
    assert team.connect(team.keys["other"]).collection("c").verify().records == 200


def extend_as_revoked(team, head, commits=1):
    """The server has kept the old roster, and stores what the revoked writer signs."""
    for _ in range(commits):
        team.force(team.forged("writer", head))
    team.storage.stage(team.slot, bytes(16), [head.epoch.roster.page])


@pytest.mark.parametrize("commits", [1, 40])
def test_a_revoked_writers_history_is_caught(team, commits):
    before, unaware = team.head_of("writer"), team.connect(team.keys["other"], "member").collection("c")
    team.owned.revoke("writer")
    for key, machine in ((team.keys["other"], "member"), (team.key, "first seen after")):
        team.connect(key, machine).collection("c")
    team.connect(team.keys["other"]).collection("c").upsert(None, [[0, 0]])
    extend_as_revoked(team, before, commits)
    for call in (
        team.owned.count,
        lambda: team.owned.upsert(None, [[0, 0]]),
        unaware.count,  # though another process on its machine saw the revocation
        lambda: team.connect(team.key, "owner").collection("c"),
        lambda: team.connect(team.key, "first seen after").collection("c"),
        lambda: team.connect(team.keys["other"], "member").collection("c"),
    ):
        with pytest.raises(IntegrityError, match="earlier roster"):
            call()
    with pytest.raises(IntegrityError, match="--revoked"):
        team.client.accept("c")


def test_it_is_caught_beyond_the_links(team):
    before = team.head_of("writer")
    team.owned.revoke("writer")
    team.sql("UPDATE head SET sequence = sequence + ?", 2 * HISTORY_LINKS)
    extend_as_revoked(team, before)
    with pytest.raises(IntegrityError, match="earlier roster"):
        team.owned.count()


def test_it_is_caught_after_a_deceived_owner_has_built_on_it(team):
    before = team.head_of("writer")
    team.owned.revoke("writer")
    extend_as_revoked(team, before)
    team.connect(team.key).collection("c").grant("late")
    with pytest.raises(IntegrityError, match="earlier roster"):
        team.owned.count()


@pytest.mark.parametrize("created_again", [False, True])
def test_a_writer_cannot_bring_a_dropped_collection_back(team, created_again):
    before = team.head_of("writer")
    team.client.drop_collection("c")
    if created_again:
        team.client.create_collection("c", "l1")
    with suppress(NotFound):
        team.connect(team.key, "first seen after").collection("c")
    extend_as_revoked(team, before)
    for machine in ("owner", "first seen after"):
        with pytest.raises(IntegrityError, match="earlier roster"):
            team.connect(team.key, machine).collection("c")


def test_a_replayed_head_is_caught_until_accepted(team):
    [old] = team.sql("SELECT * FROM head")
    page = team.head_of("writer").epoch.roster.page
    team.owned.revoke("writer")
    team.sql("REPLACE INTO head VALUES (?, ?, ?, ?)", *old)
    team.sql("DELETE FROM links WHERE sequence > ?", old[1])
    team.storage.stage(team.slot, bytes(16), [page])
    with pytest.raises(IntegrityError, match="rolled back"):
        team.owned.members()
    with pytest.raises(IntegrityError, match="revoke those members again"):
        team.client.accept("c")
    team.client.accept("c", revoked=True)
    assert "writer" in [member.name for member in team.owned.members()]


@pytest.mark.parametrize("fault", ["renamed", "unreadable", "roster lost"])
def test_the_owner_can_list_and_drop_what_is_spoilt(team, fault):
    head = team.head_of("writer")
    if fault == "renamed":
        state = msgspec.structs.replace(head.state, name="d")
        team.offer(team.forged("writer", replace(head, contents=replace(head.contents, state=state))))
    elif fault == "unreadable":
        team.offer(team.forged("writer", head, sealed_state=b"nonsense"))
    else:
        team.sql("DELETE FROM pages WHERE address = ?", head.epoch.roster.pin.address)
        with pytest.raises(IntegrityError, match="roster"):
            team.owned.verify()
    client = team.connect(team.key)
    with pytest.raises(Damaged):
        client.collection("c")
    assert client.collections() == [] and len(client.damaged_collections()) == 1
    client.drop_collection("c")
    assert client.damaged_collections() == []


def test_a_revoked_key_opens_nothing_that_is_stored_later(team, monkeypatch):
    """The writers that remain have not heard of the revocation when they begin."""
    old = team.head_of("writer").epoch
    stale = [team.connect(team.keys["other"]).collection("c") for _ in range(4)]
    stale.append(team.connect(team.key).collection("c"))
    for collection in stale:
        collection.get()
    team.owned.revoke("writer")
    kept, blobs = [], []

    def keeping(method, keep):
        original = getattr(Vault, method)

        def call(vault, *arguments):
            result = original(vault, *arguments)
            keep(result, *arguments)
            return result

        monkeypatch.setattr(Vault, method, call)

    keeping("stage", lambda _, slot, lease, pages: kept.extend(pages))
    keeping("put_blobs", lambda _, slot, lease, some: blobs.extend(some))
    keeping(
        "commit", lambda head, won: head == won.head and kept.extend([*won.pages, won.manifest.sealed_state])
    )
    stale[0].upsert(["small"], [[1, 1]])
    stale[1].upsert(["with a payload"], [[1, 1]], payloads=[b"scan"])
    stale[2].upsert(None, ROWS)
    stale[3].upsert(None, np.arange(4000).reshape(2000, 2))
    stale[4].upsert(["the owner's"], [[1, 1]])

    def opens(epoch):
        found = 0
        for page, kind in ((page, kind) for page in kept for kind in Kind):
            with suppress(IntegrityError):
                found += bool(epoch.cipher.open(kind, page))
        for address, blob in blobs:
            with suppress(IntegrityError):
                cipher = ChunkCipher(epoch.secrets.payload, epoch.secrets.context, address)
                found += bool(cipher.open(0, True, blob[:-16]))
        return found

    assert blobs and (opens(old), opens(team.head_of("other").epoch)) == (0, len(kept) + len(blobs))
    with pytest.raises(PermissionDenied, match="revoked"):
        team.head_of("writer")
    for entry in team.head_of("other").epoch.roster.entries.values():
        with pytest.raises(IntegrityError):
            team.keys["writer"].secrets(team.head_of("other").epoch.secrets.context, entry.wrapped)


def test_no_name_or_secret_is_stored(team):
    member = team.owned.grant("planted-name", write=True)
    team.connect(member).collection("c").upsert(None, [[0, 0]])
    stored = b"".join(file.read_bytes() for file in team.folder.rglob("*") if file.is_file())
    assert member.member in stored  # so the search can find things
    secrets, private = team.head_of("writer").epoch.secrets, member._material
    planted = [b"planted-name", secrets.search, secrets.payload, private.signing, private.exchange]
    assert [needle for needle in planted if needle in stored] == []
    assert repr(member) == "<member Key>"
