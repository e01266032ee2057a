"""LoadedCodes memory while a large payload passes, and each stated limit's refusal under a memory cap.

    python benchmarks/resources.py [--payload-mib 1024] [--scaled]

It needs Linux. --scaled passes the payload through PostgreSQL and SeaweedFS too.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import scaled_storage
from reporting import in_new_process, table
from testkit import straining
from veilsearch.services import Services


def peaks_mb(storage, folder, payload_bytes):
    """Of the client, BlobStore and IndexService."""
    with Services(**storage) as services:
        peaks = [in_new_process(straining.pass_payload, services.location, folder, payload_bytes)]
        peaks += [straining.status_bytes(services.pids[each], "VmHWM") for each in ("blobs", "index")]
    return [f"{peak / 1e6:.0f}" for peak in peaks]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--payload-mib", type=int, default=1024)
    parser.add_argument("--scaled", action="store_true")
    given = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        storages = {"SQLite and a folder": {"data": folder / "data"}}
        if given.scaled:
            storages["PostgreSQL and S3"] = scaled_storage(stack)
        table(
            "peak resident MB|client|BlobStore|IndexService",
            ([name, *peaks_mb(each, folder, given.payload_mib << 20)] for name, each in storages.items()),
        )
        with Services(folder / "data") as services:
            refusals_s = in_new_process(straining.refuse_each_limit, services.location, folder)
    table("limit|longest refusal, processor ms", ([name, f"{s * 1e3:.1f}"] for name, s in refusals_s.items()))


if __name__ == "__main__":
    main()
