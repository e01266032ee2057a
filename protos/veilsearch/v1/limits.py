"""Sizes that clients and services agree on, and that both enforce."""

ADDRESS_BYTES = 16
LEASE_BYTES = 16
OWNER_BYTES = 32
SIGNATURE_BYTES = 64
SLOT_BYTES = OWNER_BYTES + 16
TAG_BYTES = 16

MAX_PAGE_BYTES = 32 << 20
MAX_PAYLOAD_BYTES = 5 << 30
MAX_BLOB_BYTES = MAX_PAYLOAD_BYTES + (256 << 20)  # with padding, tags and chunk hashes

MAX_KEY_BYTES = 1 << 20  # of a row in a server table
MAX_LOOKUPS = 32  # in one request; a round holds any number of requests
MAX_MASKS = 1024  # in one lookup
MAX_RANGES = 1024  # in one request for blobs

# Anything longer is sent in parts of about this size, so the message limit only has to fit one page.
PART_BYTES = 512 << 10
MAX_MESSAGE_BYTES = MAX_PAGE_BYTES + (8 << 20)

# A service keeps this many links, so a client this far behind can still rule out a fork.
HISTORY_LINKS = 65_536

MAX_TRANSPORT_SIDE = 1024
MAX_SIMPLEX_PIVOTS = 10_000_000
MAX_PROGRAM_VARIABLES = 65_536
MAX_PROGRAM_ROWS = 2 * MAX_PROGRAM_VARIABLES
