"""The clients of the stores that fsspec knows, and what their errors mean."""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dali_pipe.base.errors import InputError
from dali_pipe.storage import credentials, hub, s3

T = TypeVar("T")
_renewed_at = 0.0


@functools.cache
def _web() -> Any:
    from fsspec.implementations.http import HTTPFileSystem

    class Web(HTTPFileSystem):
        def encode_url(self, url: str) -> Any:
            return super().encode_url(credentials.with_secrets(url))

    return Web


def filesystem_of(url: str) -> Any:
    import fsspec

    try:
        if s3.is_s3(url):
            return s3.filesystem(url)
        if url.startswith(("http://", "https://")):
            return _web()()
        return hub.filesystem() if url.startswith("hf://") else fsspec.core.url_to_fs(credentials.with_secrets(url))[0]
    except ImportError as error:
        advice = "Run: pip install s3fs (daliclip's 's3' extra)" if url.startswith("s3") else str(error)
        raise InputError(f"{url}: the package for this kind of storage is missing. {advice}") from error
    except ValueError as error:
        raise InputError(f"{url}: {error}") from error


def locate(url: str) -> tuple[Any, str]:
    """The client, and the name to read by."""
    return filesystem_of(url), hub.pinned(url) if hub.is_repository(url) else url


def locate_afresh(url: str) -> tuple[Any, str]:
    """The same, where a listing that the client has kept may be out of date."""
    filesystem, name = locate(url)
    if not hub.is_repository(url):
        filesystem.invalidate_cache()
    return filesystem, name


def http_status(error: BaseException | None) -> int | None:
    """Each client keeps it elsewhere, and some only in the error that theirs was raised from."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs
        return 403
    places = (getattr(owner, name, None) for owner in (error, response) for name in ("status_code", "status", "code"))
    return next(
        (status for status in places if isinstance(status, int) and 400 <= status < 600), http_status(error.__cause__)
    )


def with_current_credentials(url: str, attempt: Callable[[], T]) -> T:
    """A client reads its credentials once. If they have expired, a new one may find their successors."""
    global _renewed_at
    try:
        return attempt()
    except Exception as error:
        if http_status(error) not in (400, 401, 403):
            raise
    if time.monotonic() - _renewed_at > 1:  # many threads fail together
        _renewed_at = time.monotonic()
        filesystem_of(url).clear_instance_cache()
    return attempt()
