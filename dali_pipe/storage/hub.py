"""Files on the Hugging Face Hub, read at the commit that a repository had when this process first asked."""

import functools
import os
import re
import threading
from typing import Any
from urllib.parse import unquote

_REPOSITORY = re.compile(r"hf://(?!buckets/)(?:(dataset|space|model)s/)?([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?")
commits: dict[str, str] = {}  # by the start of a URL. A child process adopts them
one_at_a_time = threading.RLock()  # or each thread would list the same folder


def is_repository(url: str) -> bool:
    return bool(_REPOSITORY.match(url))


@functools.cache
def _filesystem(process: int) -> Any:
    """One for all threads, since it holds the listings."""
    from huggingface_hub import HfFileSystem

    return HfFileSystem(skip_instance_cache=True)


def filesystem() -> Any:
    return _filesystem(os.getpid())


def pinned(url: str) -> str:
    """A commit never changes, so its listings are fetched once and a read needs no check."""
    from huggingface_hub import HfApi

    match = _REPOSITORY.match(url)
    assert match
    (kind, name, revision), start = match.groups(), match[0]
    with one_at_a_time:
        if start not in commits:
            commits[start] = str(HfApi().repo_info(name, repo_type=kind, revision=revision and unquote(revision)).sha)
    return f"{start.partition('@')[0]}@{commits[start]}{url[len(start) :]}"


def unpin(url: str) -> None:
    """After writing there."""
    if match := _REPOSITORY.match(url):
        commits.pop(match[0], None)
