"""Makes a build of a few thousand records take as many parts and regions as one of millions."""

STREAMING = ("sketch", "ehi", "brute")  # the schemes whose builds hold only a part at a time


def shrink_parts(monkeypatch, part_bytes=40_000):
    for name, value in {
        "store.spool.MEMORY_BYTES": 2 * part_bytes,
        "store.spool.PART_BYTES": part_bytes,
        "schemes.sketch.calibration.RECORDS_PER_GROUP": 1000,
        "schemes.ehi.regions.REGION_BYTES": 5 * part_bytes,
    }.items():
        monkeypatch.setattr(f"veilsearch.client.{name}", value)
