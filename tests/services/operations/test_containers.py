"""The compose files, with their commands, environments and health checks run as plain processes.

Each host name becomes an address of its own on loopback, and each volume a folder. With
VEILSEARCH_CLEAN_INSTALL=1 the programs come from running the Dockerfile's build stage.
"""

import os
import random
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from graphlib import TopologicalSorter
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import yaml

from testkit import backends
from testkit.waiting import eventually
from veilsearch.client import Client

ROOT = Path(__file__).parents[3]
SECRETS = {"DATABASE_PASSWORD": "for-the-database", "S3_SECRET": "for-the-bucket"}

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux answers on all of 127.0.0.0/8"),
    pytest.mark.timeout(900),
]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    if os.environ.get("VEILSEARCH_CLEAN_INSTALL") != "1":
        return Path(sys.executable).parent
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("install")
    stage = (ROOT / "docker/Dockerfile").read_text().split("\nFROM ")[1]
    for verb, rest in re.findall(r"^(COPY|RUN) (.*)", stage, re.MULTILINE):
        if verb == "COPY":
            subprocess.run(["cp", "-r", *rest.split()[:-1], source / rest.split()[-1]], cwd=ROOT, check=True)
        else:
            command = rest.replace("/opt/veilsearch", str(target)).replace("python", sys.executable, 1)
            subprocess.run(command, shell=True, cwd=source, check=True)
    return target / "bin"


class Compose(ExitStack):
    def __init__(self, file, folder, programs, variables):
        super().__init__()
        text = (ROOT / "docker" / file).read_text()
        text = re.sub(r"\$\{(\w+):[-?][^}]*\}", lambda match: variables[match[1]], text).replace("$$", "$")
        network = f"127.{random.SystemRandom().randrange(1, 255)}.{random.SystemRandom().randrange(255)}"
        names = sorted(set(re.findall(r"\w+\.internal", text)))
        self.hosts = {name: f"{network}.{number}" for number, name in enumerate(names, 2)}
        text = re.sub(r"\w+\.internal", lambda match: self.hosts[match[0]], text)
        text = text.replace("=127.0.0.1", f"={network}.1").replace("/srv/", f"{folder}/")
        assert "0.0.0.0" not in text and "::" not in text
        self.services, self.folder, self.processes = yaml.safe_load(text)["services"], folder, {}
        self.path = os.pathsep.join(map(str, (programs, "/usr/bin", "/bin")))
        self.identities = {}

    def up(self):
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        for name in TopologicalSorter(needs).static_order():
            for other, need in needs[name].items():
                self.wait(other, need["condition"])
            service = self.services[name]
            for volume in service.get("volumes", []):
                Path(volume.split(":")[1]).mkdir(parents=True, exist_ok=True)
            self.processes[name] = self.start(name, [*service.get("entrypoint", []), *service["command"]])
            self.callback(self.stop, name)

    def start(self, name, command):
        environment = {
            "PATH": self.path,
            "HOME": str(self.folder),
            **self.services[name].get("environment", {}),
        }
        with (self.folder / f"{name}.log").open("ab") as log:
            options = {"stdout": log, "stderr": log, **self.identities.get(name, {})}
            return subprocess.Popen(command, cwd=self.folder, env=environment, **options)

    def wait(self, name, condition="service_healthy"):
        def is_healthy():
            assert self.processes[name].poll() is None, self.log(name)
            return self.start(name, self.services[name]["healthcheck"]["test"][1:]).wait() == 0

        if condition == "service_healthy":
            eventually(is_healthy, 180)
        else:
            assert self.processes[name].wait() == 0, self.log(name)

    def stop(self, name):
        process = self.processes[name]
        process.kill() if name == "s3" else process.terminate()  # which would wait for clients to notice
        process.wait()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()


@pytest.mark.parametrize("file", ["compose.yaml", "compose.scale.yaml"])
def test_compose_accepts_the_file(file):
    if not shutil.which("docker-compose"):
        stop = pytest.fail if os.environ.get("VEILSEARCH_REQUIRE_BACKENDS") == "1" else pytest.skip
        stop("docker-compose is not installed")
    command = ["docker-compose", "-f", ROOT / "docker" / file, "config", "-q"]
    subprocess.run(command, env=os.environ | SECRETS, check=True)


@pytest.mark.slow
def test_a_container_for_each_service_runs_the_study(tmp_path, programs):
    with Compose("compose.yaml", tmp_path, programs, {"QUERIES": "1"}) as compose:
        compose.up()
        compose.wait("client", "service_completed_successfully")
        assert "auto" in compose.log("client")
        token = (tmp_path / "credentials/client/write.token").read_bytes()
        assert compose.start("credentials", compose.services["credentials"]["command"]).wait() == 0
        assert (tmp_path / "credentials/client/write.token").read_bytes() == token
    assert {process.returncode for process in compose.processes.values()} == {0}
    assert int(re.search(r"(\d+)\s*$", compose.log("proxy"))[1]) > 100_000  # the bytes that it carried


@pytest.mark.slow
def test_two_replicas_share_postgres_and_s3(programs, key):
    backends.require()
    # Not under pytest's own folder, which the user `postgres` may not enter.
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        folder.chmod(0o755)
        (folder / "postgres").mkdir()
        # What the entrypoint of PostgreSQL's image does on its first start.
        postgres = backends.Postgres(folder / "postgres")
        single = [postgres.command[0], "--single", "-D", postgres.data, "postgres"]
        options = {"cwd": folder, "check": True, "capture_output": True, **postgres.identity}
        subprocess.run(single, input=b"CREATE DATABASE veilsearch\n", **options)
        with (postgres.data / "postgresql.conf").open("a") as configuration:
            configuration.write("unix_socket_directories = ''\n")

        variables = SECRETS | {"DATABASE_PASSWORD": postgres.password}
        with Compose("compose.scale.yaml", folder, programs, variables) as compose:
            compose.identities["postgres"] = postgres.identity
            for program in (postgres.command[0], backends.program("weed")):
                compose.path += os.pathsep + str(Path(program).parent)
            # SeaweedFS keeps a socket in /tmp for each gRPC port, and here /tmp is not its own.
            parts = ("master", "volume", "filer", "s3")
            for part, port in zip(parts, backends.free_ports(len(parts)), strict=True):
                compose.services["s3"]["command"].append(f"-{part}.port.grpc={port}")
                compose.callback(Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink, missing_ok=True)
            compose.up()
            compose.wait("one")
            compose.wait("two")
            one, two = compose.hosts["one.internal"], compose.hosts["two.internal"]
            access = {
                "ca_file": folder / "credentials/client/ca.crt",
                "token": (folder / "credentials/client/write.token").read_text(),
            }
            with Client(f"grpcs://{one}", key, **access) as client:
                client.create_collection("c", "l1").upsert(["a"], [[1]], payloads=[b"scan"])
            compose.stop("one")
            with Client(f"grpcs://{one},{two}", key, **access) as client:
                assert client.collection("c").open_payload("a").read() == b"scan"

            unsigned = ["curl", "--silent", f"http://{compose.hosts['s3.internal']}:8333/veilsearch"]
            assert "AccessDenied" in subprocess.check_output(unsigned, env={"PATH": compose.path}, text=True)
        logs = compose.log("one") + compose.log("two")
        assert "serving" in logs
        assert not any(secret in logs for secret in (*variables.values(), access["token"].strip()))
