"""A folder that no service sweeps still loses what is retired, and only when no reader needs it."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from testkit.waiting import eventually
from veilsearch.services.storage.base import Retention
from veilsearch.services.storage.vault import Vault

ADDRESS = bytes(16)


@pytest.fixture
def folder(new_site):
    return new_site("embedded")


def retire_some(writer):
    """Return the bytes of a page and of a payload that are now retired."""
    page, payload = os.urandom(600), os.urandom(600)
    writer.commit([page, b"kept"], {ADDRESS: payload})
    writer.commit(retire=[page, ADDRESS])
    return page, payload


def traces(folder, secrets):
    left = folder.every_byte()
    return [secret[:32] in left for secret in secrets]


def test_closing_erases_what_is_retired(folder, start):
    with closing(Vault(folder.data)) as vault:
        secrets = retire_some(writer := start(vault))
        assert traces(folder, secrets) == [True, True]
    assert traces(folder, secrets) == [False, False]
    assert {path.name for path in folder.bulk()} == {"index.sqlite", "lock"}
    assert writer.at(folder.open()).stored([b"kept"]) == {b"kept"}


def test_an_open_vault_erases_after_the_grace_period_with_no_further_write(folder, start):
    secrets = retire_some(writer := start(folder.open()))
    with closing(Vault(folder.data, Retention(grace_s=0.3))) as reader:
        assert writer.at(reader).head().sequence == 3
        eventually(lambda: not writer.stored(secrets) and not next(folder.data.rglob("*-wal")).stat().st_size)
        assert traces(folder, secrets) == [False, False]


def test_a_reader_in_this_process_keeps_its_snapshot_until_it_closes(folder, start):
    with closing(Vault(folder.data)) as reader:
        with closing(Vault(folder.data)) as vault:
            reading = (writer := start(vault)).at(reader)
            reading.head()
            page, payload = retire_some(writer)
        assert (reading.stored([page]), reading.blob(ADDRESS)) == ({page}, payload)
    assert traces(folder, [page, payload]) == [False, False]


READING = """
import os, sys
from pathlib import Path
from veilsearch.services.storage.vault import Vault

if sys.argv[2:] and os.getuid() == 0:
    os.setuid(int(sys.argv[2]))
vault = Vault(Path(sys.argv[1]))
print(vault.head(*vault.slots()).version.sequence, flush=True)
sys.stdin.read()
vault.close()
"""


def test_a_reader_in_another_process_keeps_its_snapshot_until_it_closes(folder, start):
    writer, command = start(Vault(folder.data)), [sys.executable, "-c", READING, folder.data]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert int(reader.stdout.readline()) == 1
        secrets = retire_some(writer)
        writer.storage.close()
        assert traces(folder, secrets) == [True, True]
    assert traces(folder, secrets) == [False, False]


def test_a_user_who_may_not_write_reads_a_vault_that_its_owner_has_open(start):
    with TemporaryDirectory() as name, closing(Vault(Path(name))) as vault:  # pytest's own are private
        start(vault)
        for path in (Path(name), *Path(name).rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o444)
        command = [sys.executable, "-c", READING, name, "65534"]
        assert subprocess.check_output(command, input=b"") == b"1\n"
