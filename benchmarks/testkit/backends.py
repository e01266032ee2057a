"""Real PostgreSQL, PgBouncer and SeaweedFS servers on loopback, which `.ci/backends` installs.

with postgres() as database, seaweedfs() as s3:
    os.environ.update(s3.environment)
    storage = open_storage(None, database.new_database(), s3.new_prefix())
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from veilsearch.services import launcher

START_TIMEOUT_S = 120
BUCKET = "veilsearch"


def program(name):
    """On the PATH, or else where `.ci/backends` puts it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folders = [
        *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
        cache / "veilsearch/programs/bin",
        "/usr/sbin",
    ]
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(map(str, folders)))


def missing():
    """What is not installed."""
    libraries = [name for name in ("psycopg", "psycopg_pool", "obstore") if not find_spec(name)]
    return libraries + [name for name in ("initdb", "nginx", "pgbouncer", "weed") if not program(name)]


def require():
    """Skip the test unless the servers can run; with VEILSEARCH_REQUIRE_BACKENDS=1, fail it."""
    import pytest

    if absent := missing():
        stop = pytest.fail if os.environ.get("VEILSEARCH_REQUIRE_BACKENDS") == "1" else pytest.skip
        stop(f"not installed: {', '.join(absent)}; run .ci/backends and install the extra `scale`")


def free_ports(count):
    first = launcher.free_ports(count)
    return list(range(first, first + count))


def _unprivileged(folder):
    """Popen's arguments for a server that refuses to run as root. It is given the folder."""
    if os.geteuid() != 0:
        return {}
    for path in (folder, *folder.iterdir()):
        shutil.chown(path, "postgres", "postgres")
    return {"user": "postgres", "group": "postgres", "extra_groups": []}


class Server:
    """A process that can be stopped and started again, on the same ports and data."""

    stop_signal = signal.SIGKILL
    identity = {}  # noqa: RUF012

    def __init__(self, folder):
        self.folder, self.process = folder, None

    def start(self):
        log = self.folder / "log"
        # Popen's own `user=` needs a full fork, which can abort the child while gRPC is at work here.
        ids = [f"--re{kind}={self.identity['user']}" for kind in ("uid", "gid") if self.identity]
        command = ["setpriv", *ids, "--clear-groups", *self.command] if ids else self.command
        with log.open("ab") as output:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output)
        give_up = time.monotonic() + START_TIMEOUT_S
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > give_up:
                raise RuntimeError(f"{self.command[0]} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)

    def stop(self):
        """Abruptly, as in a crash."""
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()


class SqlServer(Server):
    """One that speaks PostgreSQL's protocol on `port`, and asks for `password`."""

    def url(self, database="postgres"):
        return f"postgresql://veilsearch:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        import psycopg

        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.url(), autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def is_ready(self):
        import psycopg

        with suppress(psycopg.OperationalError), psycopg.connect(self.url(), connect_timeout=5):
            return True
        return False


class Postgres(SqlServer):
    stop_signal = signal.SIGQUIT  # which ends its children too, and leaves recovery to the next start

    def __init__(self, folder):
        super().__init__(folder)
        [self.port], self.password = free_ports(1), secrets.token_hex(12)
        self.data, password_file = folder / "data", folder / "password"
        password_file.write_text(self.password)
        self.identity = _unprivileged(folder)
        initdb = Path(program("initdb")).resolve()
        options = ["-U", "veilsearch", "-A", "scram-sha-256", "-E", "UTF8", "--locale=C", "--no-sync"]
        command = [initdb, "-D", self.data, f"--pwfile={password_file}", *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, **self.identity)
        self.command = [initdb.with_name("postgres"), "-D", self.data, "-c", "unix_socket_directories="]
        self.command += ["-h", "127.0.0.1", "-p", str(self.port)]


class PgBouncer(SqlServer):
    """In transaction mode, with few server connections, which it hands out in turn."""

    def __init__(self, folder, server):
        super().__init__(folder)
        [self.port], self.password, self.server = free_ports(1), server.password, server
        (folder / "users").write_text(f'"veilsearch" "{self.password}"\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n"
            "max_client_conn = 500\nserver_login_retry = 1\nserver_idle_timeout = 5\n"
        )
        self.identity = _unprivileged(folder)
        self.command = [program("pgbouncer"), "pgbouncer.ini"]


class SeaweedFS(Server):
    def __init__(self, folder, volumes):
        super().__init__(folder)
        self.key, self.secret = secrets.token_hex(10), secrets.token_hex(20)
        credentials = [{"accessKey": self.key, "secretKey": self.secret}]
        owner = {
            "name": "veilsearch",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [owner]}))
        flags = [f"{part}.port{rpc}" for part in ("s3", "master", "volume", "filer") for rpc in ("", ".grpc")]
        ports = dict(zip(flags, free_ports(len(flags)), strict=True))
        self.port, self._ports = ports["s3.port"], ports.values()
        self.command = [
            *(program("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-filer", "-s3", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
            *("-s3.config=s3.json", "-master.volumeSizeLimitMB=64", f"-volume.max={volumes}"),
            *("-volume.preStopSeconds=0", "-master.peers=none"),  # so it waits for no client or election
            *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")),
            *(f"-{flag}={port}" for flag, port in ports.items()),
        ]

    @property
    def environment(self):
        """What a service needs in order to reach this server, and no other."""
        endpoint = f"http://127.0.0.1:{self.port}"
        return {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
        }

    def stop(self):
        super().stop()
        for port in self._ports:  # it keeps a socket there for each, whatever its flags say
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()

    def new_prefix(self):
        """The URL of an empty part of the bucket."""
        return f"s3://{BUCKET}/test-{secrets.token_hex(6)}"

    def store(self, url=f"s3://{BUCKET}"):
        """An obstore client, for looking at what is stored."""
        from obstore.store import S3Store

        endpoint = self.environment["AWS_ENDPOINT_URL"]
        return S3Store(
            BUCKET,
            prefix=url.removeprefix(f"s3://{BUCKET}").strip("/") or None,
            endpoint=endpoint,
            config={"aws_endpoint_url_s3": endpoint},  # or that variable would outrank `endpoint`
            region="us-east-1",
            access_key_id=self.key,
            secret_access_key=self.secret,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def is_ready(self):
        from obstore.exceptions import BaseError

        store = self.store()
        with suppress(BaseError, OSError):
            for _ in range(2):  # the first makes the bucket, and the second may wait for its volumes
                store.put("ready", b"ready")
            return store.get("ready").bytes() == b"ready"
        return False


@contextmanager
def _running(kind, *arguments):
    # Not under pytest's own folder, which the user `postgres` may not enter.
    with TemporaryDirectory(prefix=f"veilsearch-{kind.__name__.lower()}-") as folder:
        server = kind(Path(folder), *arguments)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def postgres():
    return _running(Postgres)


def pgbouncer(postgres_server):
    """A pooler before that server. Its `url()` and `new_database()` give URLs that lead through it."""
    return _running(PgBouncer, postgres_server)


def seaweedfs(volumes=16):
    """It holds 64 MB a volume."""
    return _running(SeaweedFS, volumes)
