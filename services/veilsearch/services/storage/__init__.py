"""Where the services keep manifests, pages, rows and blobs."""

from collections.abc import Callable
from pathlib import Path

from veilsearch.services.errors import CannotStore
from veilsearch.services.settings import Settings
from veilsearch.services.storage.base import Retention, Storage
from veilsearch.services.storage.databases import storage_errors
from veilsearch.services.storage.embedded import EmbeddedStorage


def open_storage(
    data: str | None = None,
    database: str | None = None,
    objects: str | None = None,
    retention: Retention | None = None,
    cache_bytes: int = Settings.page_cache_bytes,
    on_purge: Callable[[bytes], None] | None = None,
) -> Storage:
    """A folder, or a PostgreSQL database with an S3 bucket.

    Only the second has a page cache, and calls `on_purge` with each slot that any replica has purged.
    """
    if data and not database and not objects:
        with storage_errors():
            Path(data).mkdir(parents=True, exist_ok=True)
        return EmbeddedStorage(Path(data), retention, mapped=True)
    if data or not database or not objects:
        raise CannotStore("name the storage with either --data, or both --database and --objects")
    try:
        from veilsearch.services.storage.scaled import ScaledStorage
    except ImportError as error:
        raise CannotStore(
            f"PostgreSQL and S3 need the extra `scale` ({error}); run: pip install 'veilsearch[scale]'"
        ) from error
    return ScaledStorage(database, objects, retention, max(cache_bytes, 0), on_purge)
