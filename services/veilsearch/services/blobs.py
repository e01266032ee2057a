"""BlobStore without its transport: the gRPC server and a folder location both run this code."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor

from veilsearch.services.errors import BadRequest, require_length
from veilsearch.services.permits import Permits
from veilsearch.services.shares import Hold, unlimited
from veilsearch.services.storage.base import BlobWriter, Storage
from veilsearch.v1 import chain, limits
from veilsearch.v1.batches import by_size
from veilsearch.v1.blobs_pb2 import GetReply, GetRequest, PutRequest, Range

BATCH_BLOBS, BATCH_BYTES = 256, 8 << 20
READ_BYTES, READ_AHEAD_BYTES = 4 << 20, 16 << 20  # in one read of the storage, and in those that run together


class Upload:
    """One call to Put. Blobs that come whole in one request are stored in batches, so end with `flush`."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._permits = storage, Permits(storage)
        self._writer: BlobWriter | None = None
        self._address, self._size = b"", 0
        self._batch: list[tuple[bytes, bytes]] = []
        self._batch_for, self._batch_bytes = (b"", b""), 0  # a slot and a lease

    def take(self, request: PutRequest) -> None:
        if self._writer is None:
            self._address, self._size = require_length(request.address, limits.ADDRESS_BYTES, "address"), 0
            self._permits.require(slot := request.slot, lease := request.lease, request.permit)
            if request.last:
                self._add_to_batch(slot, lease, request.data)
                return
            self._writer = self._storage.create_blob(slot, lease, self._address)
        elif request.address != self._address:
            raise BadRequest("a blob began before the one before it had ended")
        data = request.data
        self._size += len(data)
        if self._size > limits.MAX_BLOB_BYTES:
            raise BadRequest(f"a payload is larger than {limits.MAX_PAYLOAD_BYTES >> 30} GiB")
        self._writer.write(data)
        if request.last:
            self._writer.finish()
            self.close()

    def flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if batch:
            self._storage.put_blobs(*self._batch_for, batch)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _add_to_batch(self, slot: bytes, lease: bytes, data: bytes) -> None:
        if (slot, lease) != self._batch_for:
            self.flush()
        self._batch.append((self._address, data))
        self._batch_for, self._batch_bytes = (slot, lease), self._batch_bytes + len(data)
        if len(self._batch) >= BATCH_BLOBS or self._batch_bytes >= BATCH_BYTES:
            self.flush()


def get(
    storage: Storage, request: GetRequest, readers: Executor | None = None, hold: Hold = unlimited
) -> Iterator[GetReply]:
    """With `readers`, reads run side by side, so that they share the wait for a distant bucket."""
    slot = require_length(request.slot, limits.SLOT_BYTES, "slot")
    if len(request.ranges) > limits.MAX_RANGES:
        raise BadRequest(f"a request names at most {limits.MAX_RANGES} ranges")
    for span in request.ranges:
        require_length(span.address, limits.ADDRESS_BYTES, "address")
        if span.offset + span.length > limits.MAX_BLOB_BYTES:
            raise BadRequest("a range ends beyond the largest blob")

    def read(span: Range) -> bytes:
        return storage.read_blob(slot, span.address, span.offset, span.length)

    ahead_bytes = READ_AHEAD_BYTES if readers else limits.PART_BYTES
    pieces = _pieces(request.ranges, min(READ_BYTES, ahead_bytes))
    for spans in by_size(pieces, lambda span: span.length, ahead_bytes):
        hold(sum(span.length for span in spans))
        for span, data in zip(spans, readers.map(read, spans) if readers else map(read, spans), strict=True):
            yield from (GetReply(data=piece) for piece in chain.in_pieces(data))
            if len(data) < span.length:
                return


def _pieces(ranges: Iterable[Range], most_bytes: int) -> Iterator[Range]:
    for whole in ranges:
        for offset in range(whole.offset, end := whole.offset + whole.length, most_bytes):
            yield Range(address=whole.address, offset=offset, length=min(most_bytes, end - offset))
