import os
from unittest.mock import patch

import pytest


@pytest.fixture(scope="package")
def scaled(running_backends):
    """The settings that put services on PostgreSQL and S3, and the database's server."""
    database, s3 = running_backends
    with patch.dict(os.environ, s3.environment):
        yield {"database": database.new_database(), "objects": s3.new_prefix()}, database
