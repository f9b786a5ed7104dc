"""Where s3fs's defaults do not suit many small reads, or hide a failure."""

import contextlib
import fnmatch
import glob
import posixpath
import re
import socket
from collections.abc import Callable
from typing import Any

_CONNECTIONS = 128  # a training and a validation reader's threads; botocore's default is 10
WORTH_A_LISTING = 50  # objects, which take as long to ask for one by one as a page of 1,000
_UNSENT, _REQUEST = 256 << 10, 4096  # bytes: that a socket may hold back, and of a request without a body


def is_s3(path: str) -> bool:
    return path.startswith(("s3://", "s3a://"))


class CountingSocket(socket.socket):
    """Tells a slow upload from a stuck one. The kernel holds back little of what it has accepted."""

    sent = 0  # by all of them, in bodies

    def send(self, *arguments: Any) -> int:
        return self._counted(super().send(*arguments))

    def sendmsg(self, *arguments: Any) -> int:
        return self._counted(super().sendmsg(*arguments))

    @staticmethod
    def _counted(size: int) -> int:
        CountingSocket.sent += size if size > _REQUEST else 0
        return size


def _open_socket(address: tuple[Any, ...]) -> CountingSocket:
    made = CountingSocket(*address[:3])
    with contextlib.suppress(OSError):
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT)
    return made


def filesystem(url: str) -> Any:
    """Our options give way to the user's own fsspec configuration."""
    import fsspec

    configured = (fsspec.config.conf.get("s3", {}) | fsspec.config.conf.get("s3a", {})).get("config_kwargs", {})
    connector = {"socket_factory": _open_socket} | configured.get("connector_args", {})
    options = {"max_pool_connections": _CONNECTIONS} | configured | {"connector_args": connector}
    made = fsspec.core.url_to_fs(url, config_kwargs=options)[0]
    made.retries = 1  # botocore's and ours are enough, and they multiply
    return made


def abort_uploads(filesystem: Any, prefix: str) -> None:
    """The parts that a killed upload has left are invisible, and cost money for good."""
    bucket, key, _ = filesystem.split_path(prefix)
    with contextlib.suppress(OSError):  # this takes rights of its own
        listing = filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key)
        for upload in listing.get("Uploads", ()):
            if upload["Key"] == key or (prefix.endswith("/") and upload["Key"].startswith(f"{key.rstrip('/')}/")):
                names = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                filesystem.call_s3("abort_multipart_upload", **names)


def is_misconfigured(error: Exception) -> bool:
    """botocore's complaints about credentials, profiles and names, as opposed to those about the network."""
    from botocore import exceptions

    passing = (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        exceptions.CredentialRetrievalError,
    )
    return isinstance(error, exceptions.BotoCoreError) and not isinstance(error, passing)


def exists(filesystem: Any, bucket: str) -> bool:
    try:
        filesystem.call_s3("head_bucket", Bucket=bucket.partition("://")[2])
    except FileNotFoundError:
        return False
    except PermissionError:  # rights may cover only a prefix of it
        pass
    return True


def get(filesystem: Any, path: str, offset: int, size: int | None, check: Callable[[int], None]) -> tuple[bytes, str]:
    """One request for the bytes and their ETag. `cat_file` drops the ETag, and sends a HEAD before a whole file.

    `check` sees the length before the body is fetched.
    """
    from fsspec.asyn import sync

    bucket, key, version = filesystem.split_path(path)
    wanted = {} if size is None else {"Range": f"bytes={offset}-{offset + size - 1}"}
    wanted |= filesystem.req_kw | ({"VersionId": version} if version else {})

    async def fetch() -> tuple[bytes, str]:
        response = await filesystem._call_s3("get_object", Bucket=bucket, Key=key, **wanted)
        try:
            check(response.get("ContentLength", 0))
            return await response["Body"].read(), response.get("ETag", "")
        finally:
            response["Body"].close()

    return sync(filesystem.loop, fetch)


def match(filesystem: Any, pattern: str) -> dict[str, dict[str, Any]]:
    """Like `glob`, which takes a listing that failed for an empty one, and so can lose shards without a word."""
    from fsspec.utils import glob_translate

    pattern = filesystem._strip_protocol(pattern)
    bucket, *steps = pattern.split("/")
    found: dict[str, dict[str, Any]] = {bucket: {"type": "directory"}}
    for number, step in enumerate(steps, 1):
        if "**" in step:
            wanted = re.compile(glob_translate(pattern))
            below = (filesystem.find(folder, withdirs=True, detail=True) for folder in found)
            return {name: item for items in below for name, item in items.items() if wanted.match(name)}
        if glob.has_magic(step) or number == len(steps):
            found = {
                item["name"]: item
                for folder in found
                for item in _children(filesystem, folder)
                if fnmatch.fnmatchcase(posixpath.basename(item["name"]), step)
                and (number == len(steps) or item["type"] == "directory")
            }
        else:
            found = {f"{folder}/{step}": item for folder, item in found.items()}
    return found


def listed(filesystem: Any, paths: list[str]) -> dict[str, dict[str, Any]]:
    """Those of one folder's objects that a listing shows, for as long as it shows enough of them to pay."""
    by_key, found = {filesystem.split_path(path)[1]: path for path in paths}, dict[str, dict[str, Any]]()
    asked = {"Bucket": filesystem.split_path(paths[0])[0], "Prefix": posixpath.commonprefix(list(by_key))}
    asked |= {"StartAfter": min(by_key)[:-1], "Delimiter": "/"} | filesystem.req_kw
    while True:
        page = filesystem.call_s3("list_objects_v2", **asked)
        items = [item for item in page.get("Contents", ()) if item["Key"] in by_key]
        found |= {by_key[item["Key"]]: item | {"type": "file", "size": item["Size"]} for item in items}
        if not page.get("IsTruncated") or min(len(items), len(by_key) - len(found)) < WORTH_A_LISTING:
            return found
        asked["ContinuationToken"] = page["NextContinuationToken"]


def _children(filesystem: Any, folder: str) -> list[dict[str, Any]]:
    try:
        listing = filesystem.ls(folder, detail=True)
    except FileNotFoundError:
        return []
    return [item for item in listing if item["name"].rstrip("/") != folder]
