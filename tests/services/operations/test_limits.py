"""Each stated limit is refused under a memory cap. benchmarks/resources.py also times the refusals."""

import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from testkit import straining, subjects


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory as Linux does")
@pytest.mark.slow
def test_each_limit_is_refused_under_a_memory_cap(services, tmp_path):
    pytest.importorskip("PIL")
    with ProcessPoolExecutor(1, subjects.processes()) as pool:
        assert len(pool.submit(straining.refuse_each_limit, services.location, tmp_path).result()) >= 10
