"""A record's location: what the map of ids holds for it, packed into one number.

The low 32 bits are its place in the scheme's index. Then come two flags, which spare an upsert the reading of
a record that has nothing to keep, and then its row in the metadata index. Format 1 stored the place alone.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from veilsearch.client.store.records import Records

Locations = dict[str, int]  # by id
PLACE, NO_METADATA, NO_PAYLOAD, ROW_SHIFT = (1 << 32) - 1, 1 << 32, 1 << 33, 34


def packed(records: Records, places: NDArray[Any], rows: NDArray[Any]) -> list[int]:
    bare = NO_METADATA * ~records.metadata.astype(bool) + NO_PAYLOAD * ~records.payloads.astype(bool)
    return list((places.astype(np.int64) | bare | rows.astype(np.int64) << ROW_SHIFT).tolist())


def places_of(locations: Locations) -> dict[str, int]:
    return {id: location & PLACE for id, location in locations.items()}
