"""Each backend as a `site`: a place that any number of replicas can open, and whose bytes a test can see."""

import os
from contextlib import ExitStack, closing
from copy import copy
from hashlib import sha256
from unittest.mock import Mock

import pytest

from testkit import backends
from veilsearch.client import Client
from veilsearch.client.transport import folder
from veilsearch.services.storage import open_storage
from veilsearch.services.storage.base import Commit, Retention, StoredHead
from veilsearch.v1 import chain
from veilsearch.v1.limits import SLOT_BYTES
from veilsearch.v1.manifest_pb2 import Manifest


class Site:
    def __init__(self, stack, data=None, database=None, objects=None):
        self._stack, self.data, self.database, self.objects = stack, data, database, objects

    @property
    def flags(self):
        given = {"--data": self.data, "--database": self.database, "--objects": self.objects}
        return [f"{flag}={value}" for flag, value in given.items() if value]

    def open(self, grace_s=300, lease_s=3600, **options):
        data, retention = self.data and str(self.data), Retention(grace_s, lease_s)
        storage = open_storage(data, self.database, self.objects, retention, **options)
        return self._stack.enter_context(closing(storage))


class Folder(Site):
    def bulk(self):
        """The files or objects that hold pages and blobs."""
        return {path: path.read_bytes() for path in self.data.rglob("*") if path.is_file()}

    def every_byte(self):
        return b"".join(self.bulk().values())


class Servers(Site):
    def __init__(self, stack, postgres, s3, pooler=None):
        super().__init__(stack, None, (pooler or postgres).new_database(), s3.new_prefix())
        self.postgres, self.s3, self.store = postgres, s3, s3.store(self.objects)

    def sql(self, query):
        import psycopg

        with psycopg.connect(self.database, autocommit=True) as db:
            cursor = db.execute(query)
            return cursor.fetchall() if cursor.description else None

    def copy(self):
        """Another site on the same bucket, made by CREATE DATABASE ... TEMPLATE. Replicas are cut off."""
        import psycopg

        twin, name = copy(self), self.database.rpartition("/")[2]
        twin.database = self.postgres.url(new := f"copy_{os.urandom(6).hex()}")
        with psycopg.connect(self.postgres.url(), autocommit=True) as db:
            db.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name])
            db.execute(f"CREATE DATABASE {new} TEMPLATE {name}")
        return twin

    def bulk(self):
        names = [found["path"] for found in self.store.list().collect()]
        return {name: bytes(self.store.get(name).bytes()) for name in names if not name.endswith("format")}

    def every_byte(self):
        """The bucket, and the very files of the database's tables."""
        self.sql("CHECKPOINT")
        [(oid,)] = self.sql("SELECT oid FROM pg_database WHERE datname = current_database()")
        files = (self.postgres.data / "base" / str(oid)).iterdir()
        return b"".join([*self.bulk().values(), *(file.read_bytes() for file in files)])


class Writer:
    """Commits to one slot straight through the Storage protocol, which checks no signature."""

    def __init__(self, storage, slot=None):
        self.storage, self.slot = storage, slot or os.urandom(SLOT_BYTES)

    def head(self):
        head = self.storage.head(self.slot)
        return head.version if head else chain.NO_VERSION

    def prepare(self, pages=(), blobs=None, retire=(), rows=(), **flags):
        """Upload, and return the commit. `retire` takes pages and blob addresses."""
        lease, parent, blobs = os.urandom(16), self.head(), blobs or {}
        if pages:
            self.storage.stage(self.slot, lease, pages)
        for address, data in blobs.items():
            with closing(self.storage.create_blob(self.slot, lease, address)) as blob:
                for piece in chain.in_pieces(data):
                    blob.write(piece)
                blob.finish()
        manifest = Manifest(
            slot=self.slot, sequence=parent.sequence + 1, parent=parent.digest, write_id=lease, **flags
        )
        signed = manifest.SerializeToString()
        link = lease + sha256(signed).digest()
        added = [*map(chain.address_of, pages), *blobs]
        retired = [item if len(item) == 16 else chain.address_of(item) for item in retire]
        return Commit(manifest, StoredHead(chain.follow(parent, [link]), signed), link, added, retired, rows)

    def commit(self, *arguments, **options):
        commit = self.prepare(*arguments, **options)
        self.storage.commit(commit)
        return commit

    def stored(self, pages):
        return set(self.storage.pages(self.slot, [chain.address_of(page) for page in pages]))

    def blob(self, address, offset=0, length=1 << 30):
        return self.storage.read_blob(self.slot, address, offset, length)

    def at(self, storage):
        """The same slot, through another replica."""
        return Writer(storage, self.slot)


@pytest.fixture
def new_site(request, tmp_path_factory, monkeypatch):
    def new(kind):
        if kind == "embedded":
            return Folder(stack, tmp_path_factory.mktemp("data"))
        postgres, s3 = request.getfixturevalue("running_backends")
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
        pooler = stack.enter_context(backends.pgbouncer(postgres)) if kind == "pooled" else None
        return Servers(stack, postgres, s3, pooler)

    with ExitStack() as stack:
        yield new


@pytest.fixture(params=["embedded", "scaled", pytest.param("pooled", marks=pytest.mark.slow)])
def site(request, new_site):
    return new_site(request.param)


@pytest.fixture
def scaled(new_site):
    return new_site("scaled")


@pytest.fixture
def requests_of(monkeypatch):
    """Begin to record a replica's requests to the bucket, as the calls of a mock."""
    monkeypatch.setattr("veilsearch.services.storage.claim.MARK_EVERY_S", 3600)

    def requests_of(storage):
        spy = storage._bucket._store = Mock(wraps=storage._bucket._store)
        return spy.method_calls

    return requests_of


@pytest.fixture
def start():
    """Make a slot in a storage, and return its Writer."""

    def start(storage):
        writer = Writer(storage)
        writer.commit()
        return writer

    return start


@pytest.fixture
def client_of(key, tmp_path_factory, monkeypatch):
    """A real client, with no memory of the past, whose service code runs on the given storage."""

    def client_of(storage):
        with monkeypatch.context() as patch:
            patch.setattr(folder, "Vault", lambda _: storage)
            scratch = tmp_path_factory.mktemp("client")
            return stack.enter_context(Client(scratch / "unused", key, state_dir=scratch))

    with ExitStack() as stack:
        yield client_of
