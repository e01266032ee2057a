"""The client needs nothing that only Unix has."""

import subprocess
import sys

# These two libraries choose their system calls by platform, so they are loaded before Unix's are hidden.
PROGRAM = """
import importlib, os, pkgutil, signal, sys
import filelock, platformdirs

for name in "fcntl grp pty pwd resource syslog termios tty".split():
    sys.modules[name] = None
for name in "fchown fdatasync fork geteuid getuid killpg pread pwrite register_at_fork statvfs".split():
    vars(os).pop(name, None)
del signal.SIGHUP, signal.SIGKILL, signal.pause

import veilsearch.cli.main
import veilsearch.client
from veilsearch.client import Client, Key

for module in pkgutil.walk_packages(veilsearch.client.__path__, "veilsearch.client."):
    importlib.import_module(module.name)

Key.generate().save("owner.key")
with Client("vault", Key.load("owner.key")) as client:
    words = client.create_collection("words", "edit")
    words.upsert(["a", "b"], ["kitten", "puppy"], payloads=[b"mew", b"woof"])
    words.delete(["b"])
    words.compact()
    client.create_collection("points", "l2", "oblivious").upsert(["p"], [[1.0, 2.0]])
with Client("vault", Key.load("owner.key")) as client:
    words = client.collection("words")
    [hit] = words.query("mitten")
    print(hit.id, words.open_payload(hit.id).read(), client.collection("points").query([0, 0])[0].id)
    client.drop_collection("words")
"""


def test_every_module_imports_and_a_vault_works_without_the_unix_modules(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("a b'mew' p\n", "")
