"""The real PostgreSQL and S3, for the benchmarks that run on them. It needs `dev`."""

import os
import sys
from contextlib import ExitStack

from testkit import backends


def scaled_storage(stack: ExitStack) -> dict[str, str]:
    """Start both servers until the stack closes, and return the settings that put services on them."""
    return scaled_servers(stack)[0]


def scaled_servers(stack: ExitStack) -> tuple[dict[str, str], backends.Postgres]:
    """As `scaled_storage`, with the database's server."""
    if absent := backends.missing():
        sys.exit(f"not installed: {', '.join(absent)}; run .ci/backends and install the extra `scale`")
    database, s3 = stack.enter_context(backends.postgres()), stack.enter_context(backends.seaweedfs(64))
    os.environ.update(s3.environment)
    return {"database": database.new_database(), "objects": s3.new_prefix()}, database
