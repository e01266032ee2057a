"""The limits on what users pass in. docs/python.md states them."""

MAX_DIMENSIONS = 65_536
MAX_OBJECT_BYTES = 1 << 20
MAX_JSON_BYTES = 64 << 10  # of one record's metadata, or of a filter
MAX_JSON_DEPTH = 32
MAX_INTEGER_BITS = 1024  # in metadata
MAX_ID_BYTES = 1 << 10
MAX_NAME_BYTES = 255
MAX_GRAPH_NODES = 1024
MAX_K = 100_000
MAX_IMAGE_PIXELS = 100_000_000

# Larger values could overflow a sum of squares, and infinite distances cannot be ranked.
MAX_MAGNITUDE = 1e100
LARGEST_EXACT_INTEGER = 2**53  # in the float64 that distances are computed in
