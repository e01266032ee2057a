"""What a server sees, and what it gets away with. The tests play the server by editing its files."""

import os
import shutil
import socket
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from testkit.folding import folded_and_logged
from testkit.registry import VECTOR_SCHEMES
from veilsearch.client import Client, IntegrityError, InvalidInput
from veilsearch.client.crypto import sealing
from veilsearch.client.crypto.sealing import Kind, PageCipher
from veilsearch.services import Services
from veilsearch.services.launcher import free_ports
from veilsearch.v1 import chain
from veilsearch.v1.manifest_pb2 import Manifest, SignedManifest

ROWS = np.arange(400).reshape(200, 2)


def database(folder, key, name="c"):
    slot = key.slot(name)
    return folder / slot[:32].hex() / slot[32:].hex() / "index.sqlite"


def sql(path, statement, *values):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement, values).fetchall()


def every_byte(*folders):
    return b"".join(file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def stored(services, client, key):
    """A collection on the real services, and its database."""
    collection = client.create_collection("c", "l1")
    collection.upsert(None, ROWS, payloads=[os.urandom(200_000)] + [None] * 199)
    return collection, database(Path(services.settings.data), key)


class Wiretap:
    """Forwards the three ports, and keeps every byte."""

    def __init__(self, target_port):
        self.port, self.heard, self._sockets = free_ports(), [], []
        for offset in range(3):
            self._sockets.append(listener := socket.create_server(("127.0.0.1", self.port + offset)))
            threading.Thread(target=self._accept, args=(listener, target_port + offset), daemon=True).start()

    def _accept(self, listener, port):
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self._sockets += ends
                for source, sink in (ends, ends[::-1]):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.heard.append(heard := bytearray())
                    threading.Thread(target=self._copy, args=(source, sink, heard), daemon=True).start()

    def _copy(self, source, sink, heard):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                heard += data
                sink.sendall(data)

    def close(self):
        for each in self._sockets:
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("scheme", VECTOR_SCHEMES)
@folded_and_logged
def test_nothing_planted_reaches_the_services_or_the_state_folder(key, tmp_path, state_dir, scheme):
    value = np.float64(1234.56789012345)
    rows = np.random.default_rng(0).normal(size=(300, 4))
    rows[:, 1] = value
    with (
        Services(tmp_path / "server") as services,
        closing(Wiretap(services.settings.port)) as tap,
        Client(f"grpc://127.0.0.1:{tap.port}", key) as client,
    ):
        vectors = client.create_collection(
            "planted-name", "l2", scheme, allow_leakage=True, columns=[f"planted-{n}" for n in range(4)]
        )
        ids = [f"planted-id-{n}" for n in range(300)]
        vectors.upsert(
            ids, rows, [{"planted-key": "planted-value"}] * 300, [b"planted-payload" * 9] + [None] * 299
        )
        vectors.query(rows[0], where={"planted-key": "planted-value"})
        vectors.query(id=ids[1])
        vectors.delete(ids[2:4])
        assert vectors.open_payload(ids[0]).read(7) == b"planted"
        words = client.create_collection("planted-words", "edit")
        words.upsert(None, [f"planted-word-{n}" for n in range(100)])
        words.query("planted-query")
        client.collections()
        wire, disk = b"".join(tap.heard), every_byte(tmp_path / "server", state_dir)
        secrets = vectors.reader_key()._material

    assert (
        key.slot("planted-name") in wire and key.slot("planted-name") in disk
    )  # so the search can find things
    planted = [
        b"planted",
        value.tobytes(),
        secrets.search,
        secrets.payload,
        key._material.master,
        key._material.signing,
    ]
    assert [needle for needle in planted if needle in wire or needle in disk] == []


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE pages SET body = CAST(substr(body, 1, 99) || iif(substr(body, 100, 1) = x'00', x'01', x'00')"
        " || substr(body, 101) AS BLOB) WHERE rowid = ?1",
        "UPDATE pages SET body = (SELECT body FROM pages WHERE rowid != ?1 LIMIT 1) WHERE rowid = ?1",
        "DELETE FROM pages WHERE rowid = ?1",
    ],
    ids=["altered", "swapped", "dropped"],
)
@folded_and_logged
def test_damage_to_any_page_is_an_error(services, key, stored, damage):
    collection, path = stored
    collection.update(["1"], [{"tag": 1}])
    live = "SELECT rowid, address, lease, body FROM pages WHERE address NOT IN (SELECT address FROM retired)"
    rows = sql(path, live)
    assert len(rows) == collection.verify().pages
    for row in rows:
        sql(path, damage, row[0])
        with pytest.raises(IntegrityError):
            collection.verify()
        with Client(services.location, key, cache_bytes=0) as cold, pytest.raises(IntegrityError):
            uncached = cold.collection("c")
            uncached.query([0, 0], k=200), uncached.get(["0"]), uncached.count({"tag": 1}), uncached.warm()
        sql(path, "REPLACE INTO pages (rowid, address, lease, body) VALUES (?, ?, ?, ?)", *row)
    assert collection.verify().records == 200


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:70_000],
        lambda data: b"",
        lambda data: data[:70_000] + bytes([data[70_000] ^ 1]) + data[70_001:],
    ],
    ids=["one byte short", "truncated", "emptied", "one bit flipped"],
)
def test_damage_to_a_blob_is_an_error(stored, damage):
    collection, path = stored
    [blob] = (path.parent / "blobs").iterdir()
    blob.write_bytes(damage(blob.read_bytes()))
    for read in (lambda: collection.open_payload("0").read(), collection.verify):
        with pytest.raises(IntegrityError):
            read()


def test_a_reader_cannot_forge_a_chunk(stored):
    collection, path = stored
    [blob] = (path.parent / "blobs").iterdir()
    reader = collection.reader_key()._material
    forged = sealing.ChunkCipher(reader.payload, reader.context, bytes.fromhex(blob.name)).seal(
        0, False, bytes(65_536)
    )
    blob.write_bytes(forged + blob.read_bytes()[len(forged) :])
    with pytest.raises(IntegrityError):
        collection.open_payload("0").read(1)


def test_a_replayed_manifest_is_refused_until_accepted(services, key, stored):
    collection, path = stored
    [old] = sql(path, "SELECT * FROM head")
    collection.delete(["0"])
    sql(path, "REPLACE INTO head VALUES (?, ?, ?, ?)", *old)
    sql(path, "DELETE FROM links WHERE sequence > ?", old[1])
    for call in (lambda: collection.query([0, 0]), lambda: collection.upsert(["x"], [[0, 0]])):
        with pytest.raises(IntegrityError, match="rolled back"):
            call()
    with Client(services.location, key) as later:
        for call in (lambda: later.collection("c"), later.collections):
            with pytest.raises(IntegrityError, match="veilsearch accept"):
                call()
        later.accept("c")
        assert later.collection("c").count() == 200


@pytest.mark.parametrize("commits_on_the_fork", [1, 3])
def test_a_fork_is_refused(key, tmp_path, commits_on_the_fork):
    vault, fork = tmp_path / "vault", tmp_path / "fork"
    with Client(vault, key) as client:
        client.create_collection("c", "l1")
    shutil.copytree(vault, fork)
    for folder, commits in ((vault, 1), (fork, commits_on_the_fork)):
        with Client(folder, key, state_dir=None if folder == vault else tmp_path / "other") as client:
            for _ in range(commits):
                client.collection("c").upsert(None, [[1]])
    shutil.rmtree(vault)
    with Client(vault, key) as client:
        for call in (lambda: client.create_collection("c", "l1"), client.collections):
            with pytest.raises(IntegrityError, match="vanished"):
                call()
    fork.rename(vault)
    with Client(vault, key) as client:
        with pytest.raises(IntegrityError, match=r"history of .* differs"):
            client.collection("c")
        client.accept(all=True)
        assert client.collection("c").count() == commits_on_the_fork


def replace_manifest(path, sign, **fields):
    manifest = Manifest.FromString(
        SignedManifest.FromString(sql(path, "SELECT signed FROM head")[0][0]).manifest
    )
    manifest.MergeFrom(Manifest(**fields))
    body = manifest.SerializeToString()
    signed = SignedManifest(manifest=body, signature=sign(chain.MANIFEST_CONTEXT + body))
    sql(path, "UPDATE head SET signed = ?, sequence = sequence + 1", signed.SerializeToString())


def test_a_manifest_by_another_signer_or_for_another_slot_is_refused(key, stored):
    collection, path = stored
    replace_manifest(path, Ed25519PrivateKey.generate().sign)
    with pytest.raises(IntegrityError, match="did not sign"):
        collection.count()
    replace_manifest(path, key.sign, slot=key.slot("other"))
    with pytest.raises(IntegrityError, match="another collection"):
        collection.count()


def test_an_unknown_format_is_refused(key, stored):
    collection, path = stored
    replace_manifest(path, key.sign, format=3)
    with pytest.raises(InvalidInput, match=r"format 3.*upgrade"):
        collection.count()


def test_a_damaged_cache_only_costs_rounds(services, key, stored, state_dir):
    files = [file for file in (state_dir / "cache").rglob("*") if file.is_file()]
    assert files
    for file in files:
        file.write_bytes(os.urandom(256))
    with Client(services.location, key) as later:
        assert later.collection("c").query([2, 3])[0].id == "1"


@pytest.mark.parametrize("scheme", VECTOR_SCHEMES)
@folded_and_logged
def test_after_compact_a_deleted_object_is_nowhere(services, client, key, state_dir, scheme):
    rows = np.random.default_rng(0).normal(size=(30, 4))
    collection = client.create_collection("c", "l2", scheme, allow_leakage=True)
    collection.upsert(["doomed", *map(str, range(29))], rows, payloads=[b"scan"] + [None] * 29)
    collection.upsert(["doomed"], rows[:1], [{"edited": True}])
    path, reader = database(Path(services.settings.data), key), collection.reader_key()._material
    cipher = PageCipher(reader.search, reader.context)

    def opened():
        pages = [body for (body,) in sql(path, "SELECT body FROM pages")]
        pages += [file.read_bytes() for file in (state_dir / "cache").rglob("*") if file.is_file()]
        pages += [
            Manifest.FromString(
                SignedManifest.FromString(sql(path, "SELECT signed FROM head")[0][0]).manifest
            ).sealed_state
        ]
        found = {}
        for page in pages:
            for kind in Kind:
                with suppress(IntegrityError):
                    found[page] = cipher.open(kind, page)
            assert page in found
        return found

    def holding(pages):
        return [
            page for page, content in pages.items() if rows[0].tobytes() in content or b"doomed" in content
        ]

    copies = holding(opened())
    assert len(copies) >= 2
    collection.delete(["doomed"])
    collection.compact()
    assert holding(opened()) == []
    raw = every_byte(path.parent, state_dir)
    assert not any(page[start : start + 32] in raw for page in copies for start in (17, len(page) - 32))
    assert list((path.parent / "blobs").iterdir()) == []
