import gzip

import pytest


@pytest.fixture
def saved(tmp_path):
    """Save text or bytes under a name, gzipped if the name says so."""

    def save(content, name="data.csv"):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return save
