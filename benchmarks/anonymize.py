"""Time and memory of `veilsearch anonymize`, beside splitting the same file's lines in Python.

    python benchmarks/anonymize.py DATA [--sizes ROWS...] [--repeats 3]

Run it on a quiet Linux machine. Both sides are whole processes, and the quickest repeat counts. The larger
files are drawn from BMS-WebView-2's rows, each with one item replaced so that few are copies. Near-copies
still give each other away, so those files run with `--max-guess 1`: one fit of the guesser, and no merging.
"""

import argparse
import gzip
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from datasets import existing
from reporting import table

LARGER_SIZES = (100_000, 300_000, 1_000_000)
SPLIT = "import sys; baskets = [line.split() for line in open(sys.argv[1])]"


def run(command: list[str | Path]) -> tuple[float, float]:
    """Seconds, and peak resident MB."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        notes = process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(notes or f"{command[0]} was killed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def measure(file: Path, rows: int, sensitive: list[str], repeats: int, *options: str) -> list[str]:
    program = Path(sys.executable).with_name("veilsearch")
    command = [program, "anonymize", file, "--sensitive", ",".join(sensitive), *options]
    split_s, _ = min(run([sys.executable, "-c", SPLIT, file]) for _ in range(repeats))
    whole_s, peak_mb = min(run([*command, "--out", file.with_suffix(f".{n}")]) for n in range(repeats))
    times = [f"{split_s:.2f}", f"{whole_s:.2f}", f"{whole_s / split_s:.1f}", f"{whole_s / rows * 1e6:.1f}"]
    return [f"{rows:,}", *times, f"{peak_mb:,.0f}"]


def measure_each(lines: list[str], sizes: list[int], repeats: int) -> Iterator[list[str]]:
    items = sorted({item for line in lines for item in line.split()})
    rng = random.Random(0)
    sensitive = rng.sample(items, 10)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "bms2.dat")
        file.write_text("\n".join(lines))
        yield ["BMS-WebView-2", *measure(file, len(lines), sensitive, repeats)]
        for rows in sizes:
            file = Path(folder, f"{rows}.dat")
            with file.open("w") as text:
                for _ in range(rows):
                    print(rng.choice(items), *rng.choice(lines).split()[1:], file=text)
            yield ["drawn from it", *measure(file, rows, sensitive, repeats, "--max-guess", "1")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sizes", nargs="+", type=int, default=LARGER_SIZES)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    lines = (
        gzip.decompress(existing(given.data, "transactions/bms2.dat.gz").read_bytes()).decode().splitlines()
    )
    table(
        "input|rows|split (s)|anonymize (s)|ratio|µs a row|peak (MB)",
        measure_each(lines, given.sizes, given.repeats),
    )


if __name__ == "__main__":
    main()
