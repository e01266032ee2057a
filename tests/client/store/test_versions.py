"""The memory of versions, and `accept`. A restore is played by copying a vault's folder back."""

import shutil

import pytest

from veilsearch.client import Client, IntegrityError, InvalidInput, PermissionDenied, Unavailable
from veilsearch.services.launcher import free_ports


class Vault:
    def __init__(self, folder, key):
        self.folder, self.key = folder, key

    def __call__(self, action, at="vault", key=None, **settings):
        with Client(self.folder / at, key or self.key, **settings) as client:
            return action(client)

    def add(self, name, at="vault"):
        self(lambda client: client.create_collection(name, "l1", exist_ok=True).upsert(None, [[1]]), at)

    def count(self, name, at="vault", **settings):
        return self(lambda client: client.collection(name).count(), at, **settings)

    def copy(self, source, target):
        shutil.rmtree(self.folder / target, ignore_errors=True)
        shutil.copytree(self.folder / source, self.folder / target)


@pytest.fixture
def vault(tmp_path, key):
    """Two collections of one record each, and a copy of that in "backup"."""
    vault = Vault(tmp_path, key)
    vault.add("a"), vault.add("b"), vault.copy("vault", "backup")
    return vault


def test_accept_takes_one_name_or_all(vault):
    for arguments in ({}, {"name": "a", "all": True}):
        with pytest.raises(InvalidInput, match="one collection, or --all"):
            vault(lambda client, arguments=arguments: client.accept(**arguments))


def test_accepting_one_collection_leaves_the_other_guarded(vault):
    vault.add("a"), vault.add("b"), vault.copy("backup", "vault")
    with pytest.raises(IntegrityError, match=r"'a' was rolled back.*`veilsearch accept a`"):
        vault.count("a")
    vault(lambda client: client.accept("a"))
    assert vault.count("a") == 1
    for call in (lambda client: client.collection("b"), Client.collections):
        with pytest.raises(IntegrityError, match="'b' was rolled back"):
            vault(call)


@pytest.mark.parametrize("arguments", [{"name": "a"}, {"all": True}])
def test_accept_pins_the_head_that_is_there(vault, arguments):
    vault.add("a"), vault.copy("vault", "newer backup"), vault.add("a"), vault.copy("newer backup", "vault")
    vault(lambda client: client.accept(**arguments))
    vault.copy("backup", "vault")
    with pytest.raises(IntegrityError, match="rolled back"):
        vault.count("a")


def test_accept_forgets_nothing_without_a_server(key, state_dir):
    with Client(f"grpc://127.0.0.1:{free_ports()}", key, timeout_s=0.1) as client:
        for arguments in ({"name": "a"}, {"all": True}):
            with pytest.raises(Unavailable):
                client.accept(**arguments)


def test_going_back_past_a_rotate_must_be_asked_for(vault):
    reader = vault(lambda client: client.collection("a").reader_key())
    vault(lambda client: client.collection("a").rotate()), vault.add("b"), vault.copy("backup", "vault")
    for arguments in ({"name": "a"}, {"all": True}):
        with pytest.raises(IntegrityError, match="revoked"):
            vault(lambda client, arguments=arguments: client.accept(**arguments))
    assert vault.count("b") == 1
    with pytest.raises(IntegrityError, match="rolled back"):
        vault.add("a")
    vault(lambda client: client.accept("a", revoked=True))
    assert vault.count("a", key=reader) == 1
    vault(lambda client: client.collection("a").rotate())
    with pytest.raises(PermissionDenied):
        vault.count("a", key=reader)


def test_accepting_that_a_collection_is_gone_does_not_let_a_revoked_epoch_back(vault):
    vault(lambda client: client.collection("a").rotate())
    shutil.rmtree(vault.folder / "vault")
    vault(lambda client: client.accept(all=True))
    assert vault(Client.collections) == []
    vault.copy("backup", "vault")
    with pytest.raises(IntegrityError, match="rolled back"):
        vault.count("a")
    with pytest.raises(IntegrityError, match="revoked"):
        vault(lambda client: client.accept("a"))


def test_a_moved_vault_keeps_its_protection(vault):
    vault.add("a"), vault.copy("vault", "moved")
    assert vault.count("a", at="moved") == 2
    with pytest.raises(IntegrityError, match="rolled back"):
        vault.count("a", at="backup")
    vault.add("a", at="moved")
    with pytest.raises(IntegrityError, match="rolled back"):
        vault.count("a", at="vault")


@pytest.mark.parametrize("forked", [False, True])
def test_at_a_new_address_a_newer_head_must_descend_from_the_one_seen(vault, tmp_path, forked):
    vault.add("a"), vault.copy("backup" if forked else "vault", "moved")
    for _ in range(3):
        vault(
            lambda client: client.collection("a").upsert(None, [[2]]), "moved", state_dir=tmp_path / "other"
        )
    if forked:
        with pytest.raises(IntegrityError, match="differs"):
            vault.count("a", at="moved")
    else:
        assert vault.count("a", at="moved") == 5


def test_an_accepted_copy_goes_its_own_way(vault):
    vault.add("a")
    vault(lambda client: client.accept("a"), at="backup")
    for at in ("backup", "vault", "vault", "backup"):
        vault.add("a", at)
    assert (vault.count("a"), vault.count("a", at="backup")) == (4, 3)


def test_one_name_at_two_locations_is_two_collections(vault):
    vault.add("a"), vault.add("a", at="second")
    assert (vault.count("a"), vault.count("a", at="second")) == (2, 1)


def test_a_drop_that_was_undone_cannot_be_shown_again(vault):
    vault(lambda client: client.drop_collection("a")), vault.copy("vault", "dropped")
    vault.copy("backup", "vault"), vault(lambda client: client.accept("a"))
    assert vault.count("a") == 1
    vault.copy("dropped", "vault")
    with pytest.raises(IntegrityError, match="differs"):
        vault.count("a")


def test_a_reader_accepts_too(vault, tmp_path):
    reader = {
        "key": vault(lambda client: client.collection("a").reader_key()),
        "state_dir": tmp_path / "other",
    }
    vault.add("a"), vault.count("a", **reader), vault.copy("backup", "vault")
    with pytest.raises(IntegrityError, match="rolled back"):
        vault.count("a", **reader)
    vault(lambda client: client.accept(all=True), **reader)
    assert vault.count("a", **reader) == 1


def test_versions_that_the_first_release_remembered_still_guard(vault, state_dir):
    vault.add("a")
    label, version = vault(lambda client: (client.label("a"), client._slot("a").remembered()))
    shutil.rmtree(state_dir / "versions" / "histories" / label)
    [file] = (state_dir / "versions").glob(f"*/{label}")
    file.write_text(f"{version.sequence} {version.digest.hex()}\n")
    with pytest.raises(IntegrityError, match="rolled back"):
        vault.copy("vault", "newest"), vault.copy("backup", "vault"), vault.count("a")
    vault.copy("newest", "vault")
    assert vault.count("a") == 2
    with pytest.raises(IntegrityError, match="rolled back"):
        vault.count("a", at="backup")


def test_a_damaged_memory_is_named_and_reset(vault, state_dir):
    [file] = (state_dir / "versions" / "histories" / vault(lambda client: client.label("a"))).iterdir()
    file.write_bytes(b"")
    with pytest.raises(IntegrityError, match="is damaged"):
        vault.count("a")
    vault(lambda client: client.accept("a"))
    assert vault.count("a") == 1
