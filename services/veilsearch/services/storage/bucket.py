"""The objects of one store in an S3 bucket, and what the bucket's errors mean."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from obstore.exceptions import BaseError
from obstore.store import S3Store

from veilsearch.services.errors import CannotStore
from veilsearch.services.storage import bucket_access
from veilsearch.services.storage.base import Unreachable

T = TypeVar("T")

RETRIES = 4  # by obstore, of a lost connection and of a status that says "later"
PAUSES_S = (0.1, 0.4)  # before the further attempts at what obstore takes for final
BUSY_STATUSES = ("408", "429", "500", "502", "503", "504")
BUSY_CODES = ("RequestTimeout", "InternalError", "SlowDown", "ServiceUnavailable", "OperationAborted")
EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")
REGION_CODES = ("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
LOST = "the bucket has lost an object, or the end of one"


class Missing(CannotStore):
    """The bucket has no such object, or it is too short."""


class _Passing(Unreachable):
    """A failure that may pass, and that obstore has not retried."""


class _Expired(CannotStore):
    """The keys have expired."""


def _meaning(error: Exception) -> CannotStore:
    """Only the status and the code are passed on: a server's reply can quote the key and the signature."""
    text = str(error)
    status = _found(r"status code: (\d{3})", text)
    code = _found(r"<Code>(\w+)</Code>", text) or _found(r"\(code: (\w+)\)", text)  # of one key in a delete
    said = f"{status} {code}".strip()
    if code == "NoSuchBucket":
        return CannotStore("the bucket does not exist; create it")
    if status in ("404", "416") or isinstance(error, FileNotFoundError):
        return Missing(LOST)
    if code in REGION_CODES or status in ("301", "307") or "redirect without LOCATION" in text:
        return CannotStore("the bucket is in another region; set AWS_REGION and AWS_ENDPOINT_URL to its own")
    if code in EXPIRED_CODES:
        return _Expired(
            "the object store's keys have expired; start with new ones,"
            f" or name a source that renews them in {bucket_access.SOURCE}"
        )
    if code == "RequestTimeTooSkewed":
        return CannotStore("the object store says that this machine's clock is wrong; set it")
    if status in ("401", "403") or code == "AccessDenied":
        return CannotStore(f"the object store refused the keys ({said}); check them and their rights")
    if status in BUSY_STATUSES or code in BUSY_CODES:
        kind = Unreachable if status in BUSY_STATUSES else _Passing
        return kind(f"the object store is busy or down ({said}); check it and its disk")
    if said:
        return CannotStore(f"the object store failed ({said}); check it and its disk")
    return Unreachable("the object store did not answer; check that it is running, and its URL")


def _found(pattern: str, text: str) -> str:
    return found[1] if (found := re.search(pattern, text)) else ""


class Bucket:
    def __init__(self, url: str) -> None:
        if not (place := re.fullmatch(r"s3://([\w.-]+)((?:/[\w=-][\w.=-]*)*)/?", url, re.ASCII)):
            raise CannotStore("the objects' URL is malformed; use s3://BUCKET or s3://BUCKET/PREFIX")
        self._name, self._prefix, self._access = (
            place[1],
            place[2].strip("/"),
            bucket_access.from_environment(),
        )
        self._store = self._connect()

    def put(self, name: str, data: bytes) -> None:
        self._call(lambda store: store.put(name, data, use_multipart=False))

    def get(self, name: str) -> bytes:
        return bytes(self._call(lambda store: store.get(name).bytes()))

    def get_range(self, name: str, start: int, end: int) -> memoryview:
        """One request. obstore's own `get_ranges` panics on an object that was cut short."""
        data = memoryview(self._call(lambda store: store.get_range(name, start=start, end=end)))
        if len(data) < end - start:
            raise Missing(LOST)
        return data

    def names(self, folder: str, pattern: str) -> Iterator[list[str]]:
        """In batches, the names within a folder that match. Any other object is not ours."""
        with self._errors():
            for batch in self._store.list(folder, chunk_size=1000):
                listed = (found["path"].removeprefix(f"{folder}/") for found in batch)
                if names := [name for name in listed if re.fullmatch(pattern, name)]:
                    yield names

    def delete(self, names: Sequence[str]) -> None:
        self._call(lambda store: store.delete(names))

    def _connect(self) -> S3Store:
        with self._errors():
            return S3Store(
                self._name,
                prefix=self._prefix or None,
                config=self._access.config,
                client_options={"allow_http": True, "connect_timeout": "5s", "timeout": "60s"},
                retry_config={"max_retries": RETRIES, "retry_timeout": timedelta(seconds=10)},
            )

    def _call(self, request: Callable[[S3Store], T]) -> T:
        for pause_s in PAUSES_S:
            try:
                with self._errors():
                    return request(self._store)
            except _Passing:
                time.sleep(pause_s)
            except _Expired:
                if not self._access.renewing:
                    raise
                self._store = self._connect()  # which forgets the keys that obstore still trusted
        with self._errors():
            return request(self._store)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            if self._access.is_from_source(str(error)):
                status = _found(r"status code: (\d{3})", str(error)) or "no answer"
                raise Unreachable(
                    f"the source that {bucket_access.SOURCE} names gave no keys ({status});"
                    " check it, and the role"
                ) from None
            raise _meaning(error) from None
