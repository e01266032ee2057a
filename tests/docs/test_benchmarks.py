"""Each benchmark command in the manual runs to its last table, at a tiny size. No time is judged."""

import re
import subprocess
import sys

import numpy as np
import pytest

from testkit import backends, samples
from testkit.manual import BENCHMARK, ROOT, commands, environment

# What each script gets after the manual's own arguments, and a pattern for a cell of its last table.
TINY = {
    "anonymize.py": ("--sizes 400 --repeats 1", "drawn from it"),
    "chaos.py": ("--kills 3 --link-faults 3 --deployments 1 --schemes ehi", "lose the reply"),
    "concurrency.py": ("--writes-each 1 --schemes ehi", "`ehi`"),
    "embeddings.py": ("--sets SIFT", "read every record"),
    "embeddings_scale.py": ("300", "300"),
    "exact.py": ("--queries 2", "the same, float32"),
    "images.py": ("", "sift|least|the whole load, originals included|`emd-lsh`"),
    "in_use.py": ("--scale 0.02 documents million", "median ms of a query"),
    "members.py": ("--members 2 --records 100 --repeats 3", "a writer"),
    "oblivious.py": ("--sets generated --records 300 --queries 2", "brute"),
    "operations.py": ("--sizes 200 --schemes ehi --repeats 1", "compact"),
    "paper_schemes.py": ("--sets MUSH --queries 3", "fdh"),
    "proxy_accuracy.py": ("--cases 1 --report-only", r"1 \| 1 \| 2 \| 16 \| 20,000"),
    "resources.py": ("--payload-mib 1", "5 GiB a payload"),
    "storage.py": ("--records 300 --queries 3 --payloads 5 --large-mb 1 --report-only", "read it"),
    "streaming.py": ("--records 600", "rotate"),
}
PEERS = " --peers PEERS --postgres POSTGRES| --peers PYTHON"  # which are installed apart
ON_BACKENDS = ("concurrency.py", "resources.py", "storage.py")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    data = tmp_path_factory.mktemp("benchmarks") / "DATA"
    for name in ("yeast/yeast.csv", "shuttle/shuttle.csv", "temps/temps.csv.gz"):
        samples.write_table(data / name, samples.POINTS[:62])
    samples.write_table(data / "mush/mush.csv", np.random.default_rng(0).choice(list("abc"), (62, 4)))
    np.save(samples.placed(data / "sift10k/base.npy"), samples.POINTS[:600])
    samples.write_baskets(data)
    samples.write_pictures(data / "corel1k", ".jpg")
    return data.parent


def script_of(command):
    return command.removeprefix(BENCHMARK).split()[0]


def run_tiny(command, folder):
    script, *arguments = re.sub(PEERS, "", command.removeprefix(BENCHMARK)).split()
    return subprocess.run(
        [sys.executable, ROOT / "benchmarks" / script, *arguments, *TINY[script][0].split()],
        cwd=folder,
        env=environment() | {"VEILSEARCH_STATE_DIR": str(folder / "state")},
        capture_output=True,
        text=True,
        timeout=240,
    )


@pytest.mark.parametrize("command", commands(BENCHMARK, prose=True))
def test_benchmark(command, folder):
    script = script_of(command)
    if script in ON_BACKENDS:
        backends.require()
    done = run_tiny(command, folder)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert re.search(rf"\| ({TINY[script][1]}) \|", done.stdout.strip().split("\n\n")[-1]), done.stdout
