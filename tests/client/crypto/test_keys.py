import base64
import json
import os
import traceback
from pathlib import Path

import pytest

from veilsearch.client import (
    AlreadyExists,
    Client,
    IntegrityError,
    InvalidInput,
    Key,
    NotFound,
    PermissionDenied,
    VeilsearchError,
)
from veilsearch.client.crypto import sealing
from veilsearch.client.crypto.sealing import Kind, PageCipher


def test_a_key_file_is_private_and_never_overwritten(key, tmp_path):
    key.save(path := tmp_path / "owner.key")
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(AlreadyExists):
        Key.generate().save(path)
    assert Key.load(path).slot("c") == key.slot("c")


@pytest.mark.parametrize("passphrase", [None, "open sesame"])
def test_a_key_goes_to_text_and_back(key, tmp_path, passphrase):
    text = key.dumps(passphrase)
    assert (
        Key.loads(text, passphrase).slot("c")
        == Key.loads(text.encode(), passphrase).slot("c")
        == key.slot("c")
    )
    (tmp_path / "owner.key").write_text(text)
    assert Key.load(tmp_path / "owner.key", passphrase).slot("c") == key.slot("c")


@pytest.mark.parametrize(
    "mangled",
    [
        str,
        str.encode,
        Path,
        json.dumps,
        lambda text: text[25:],
        lambda text: text[:-9],
        lambda text: text.replace('"', ""),
        lambda text: base64.b64encode(text.encode()).decode(),
    ],
)
def test_no_error_quotes_a_key(key, tmp_path, mangled):
    given = mangled(key.dumps())
    vault = tmp_path / "vault"
    calls = [Key.load, lambda text: Key.loads(str(text)[:-1] + "x"), lambda text: Client(vault, text)]
    for call in calls:
        with pytest.raises(VeilsearchError) as caught:
            call(given)
        printed = "".join(traceback.format_exception(caught.value))
        assert not any(str(given)[at : at + 16] in printed for at in range(60, len(str(given)) - 16))


def test_a_saved_key_and_its_name_are_synced(key, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    key.save(path := tmp_path / "owner.key")
    assert synced == [path.stat().st_ino, tmp_path.stat().st_ino]


def test_a_passphrase_locks_the_file(key, tmp_path):
    key.save(path := tmp_path / "owner.key", passphrase="caf\u00e9")
    assert set(json.loads(path.read_text())) == {"veilsearch_key", "locked"}
    assert Key.load(path, passphrase="cafe\u0301").slot("c") == key.slot("c")
    for wrong in (None, "cafe"):
        with pytest.raises(PermissionDenied, match="passphrase"):
            Key.load(path, passphrase=wrong)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_survives_an_editor(key, tmp_path, encoding):
    key.save(path := tmp_path / "owner.key")
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert Key.load(path).slot("c") == key.slot("c")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xff\x00", "not a veilsearch key"),
        (b'{"veilsearch_key": 1}', "not a veilsearch key"),
        (
            b'{"veilsearch_key": 1, "secrets": {"kind": "owner", "master": "AA==", "signing": "AA=="}}',
            "damaged",
        ),
        (b'{"veilsearch_key": 2}', "format 2"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    with pytest.raises(NotFound, match="keygen"):
        Key.load(tmp_path / "owner.key")
    (tmp_path / "owner.key").write_bytes(content)
    with pytest.raises(InvalidInput, match=message):
        Key.load(tmp_path / "owner.key")


def test_a_page_opens_only_as_what_it_was_sealed_as():
    cipher = PageCipher(bytes(32), b"collection")
    page = cipher.seal(Kind.RECORDS, b"content", bytes(16))
    assert cipher.open(Kind.RECORDS, page) == b"content"
    for other, kind in ((cipher, Kind.INDEX), (PageCipher(bytes(32), b"another"), Kind.RECORDS)):
        with pytest.raises(IntegrityError):
            other.open(kind, page)
    with pytest.raises(InvalidInput, match="format"):
        cipher.open(Kind.RECORDS, b"\x02" + page[1:])


def test_lengths_fall_into_few_classes():
    cipher = PageCipher(bytes(32), b"")
    lengths = {len(cipher.seal(Kind.RECORDS, bytes(size), bytes(16))) for size in range(2000)}
    assert lengths == {256, 384, 512, 768, 1024, 1536, 2048}
    assert [sealing.padme(size) for size in (0, 1000, 1025, 1_000_000)] == [256, 1024, 1088, 1_015_808]
