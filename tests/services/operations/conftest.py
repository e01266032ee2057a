import os
from unittest.mock import patch

import pytest

from testkit import backends


@pytest.fixture(scope="package")
def scaled():
    """The settings that put services on PostgreSQL and S3, and the database's server."""
    backends.require()
    with backends.postgres() as database, backends.seaweedfs() as s3, patch.dict(os.environ, s3.environment):
        yield {"database": database.new_database(), "objects": s3.new_prefix()}, database
