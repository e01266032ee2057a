"""The peak memory and the time that `veilsearch add` takes to read a table, apart from storing it.

python benchmarks/reading_files.py --rows 200000 1000000
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FORMATS = {"parquet": "vector", "jsonl": "vector", "csv": "columns"}


def write(path: Path, rows: int, dimensions: int) -> None:
    import duckdb

    values = ["round(random(), 4)::FLOAT"] * dimensions
    if FORMATS[path.suffix[1:]] == "vector":
        objects = f"[{', '.join(values)}] AS vector"
    else:
        objects = ", ".join(f"{value} AS x{n}" for n, value in enumerate(values))
    metadata = "range % 90 AS age, 's' || range % 7 AS site"
    table = f"SELECT 'r' || range AS id, {objects}, {metadata} FROM range({rows})"
    duckdb.execute(f"COPY ({table}) TO ?", [str(path)])


def read(path: Path, whole: bool) -> None:
    """The batches that an upsert would get are checked and dropped."""
    from veilsearch.client.files import read_objects
    from veilsearch.client.inputs.batches import batches

    start, scratch = time.perf_counter(), None if whole else path.parent
    data = read_objects(path, metric="l2", metadata_columns=["age", "site"], scratch=scratch)
    rows = sum(len(b.objects) for b in batches(iter(data.ids), iter(data.objects), iter(data.metadata), None))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{path.suffix}: {rows:,} rows, {peak_mb:,.0f} MB, {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[200_000, 1_000_000])
    parser.add_argument("--dimensions", type=int, default=16)
    parser.add_argument("--whole", action="store_true", help="hold the table in memory, for comparison")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.step and given.step[0] == "write":
        write(Path(given.step[1]), given.rows[0], given.dimensions)
    elif given.step:
        read(Path(given.step[1]), given.whole)
    for rows, suffix in ((rows, suffix) for rows in given.rows for suffix in FORMATS if not given.step):
        with tempfile.TemporaryDirectory() as folder:
            for step in ("write", "read"):  # a process each, so that the peak is the reader's own
                words = [*sys.argv, "--rows", str(rows), "--step", step, f"{folder}/table.{suffix}"]
                subprocess.run([sys.executable, *words], check=True)
