"""A URL's user info and query may be secret. They are cut off where it enters, and put back only for a request."""

import functools
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest

VARIABLE = "DALICLIP_URLS"  # whole URLs, for a job whose command must not hold them
_AZURE = ("az", "abfs", "abfss", "wasb", "wasbs")
_HAVE_A_LOGIN = ("s3", "s3a", "gs", "gcs", "hf", *_AZURE)
_WHOLE = re.compile(r"([a-z][a-z0-9+]{0,15})://((?:(?!::[a-z/.]).)*)", re.IGNORECASE | re.DOTALL)
_IN_PROSE = re.compile(r"[a-z][a-z0-9+]{0,15}://\S*[^\s:,.;')]", re.IGNORECASE)
# A password may have a slash, which a port's number cannot.
_USER = re.compile(r"[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$))[^@]*@")


class Secret(NamedTuple):
    user: str = ""  # with its @
    query: str = ""  # with its ?


_known: dict[str, Secret] = {}  # by the URL without them


def _split(scheme: str, rest: str) -> tuple[str, Secret, str]:
    """The URL without its secrets, those, and the #split that follows."""
    user = user_match[0] if (user_match := _USER.match(rest)) else ""
    user = "" if scheme in _AZURE and ":" not in user else user  # there it names a container
    place, mark, query = rest.removeprefix(user).partition("?")
    if not (scheme.lower() in ("http", "https") or re.match(r"[\w-]+=", query)) or scheme == "file":  # a glob
        return f"{scheme}://{place}{mark}{query}", Secret(user), ""
    query, hash_mark, split = query.partition("#")
    return f"{scheme}://{place}", Secret(user, mark + query), hash_mark + split


def without_secrets(text: str) -> str:
    """For a value that is a URL, or several joined by '::'."""

    def cut(match: re.Match[str]) -> str:
        url, _, split = _split(match[1], match[2])
        return url + split

    return _WHOLE.sub(cut, text)


def redacted(prose: str) -> str:
    """For a message, which may quote a library's."""
    return _IN_PROSE.sub(lambda match: without_secrets(match[0]), prose)


def remember(texts: Iterable[str], where: str) -> None:
    """Keep the secrets of the URLs that the user gave for this process's requests."""
    given: dict[str, Secret] = {}
    for match in (match for text in texts for match in _WHOLE.finditer(text)):
        url, secret, _ = _split(match[1], match[2])
        if any(secret) and match[1].lower() in _HAVE_A_LOGIN:
            raise InputError(
                f"{where}: {url} is given with credentials or a query, which this store does not take from a URL. "
                "Give credentials in the environment."
            )
        if given.setdefault(url, secret) != secret or "{" in secret.query:
            raise InputError(f"{where}: {url} stands for several files that differ only in their query. Download them.")
    _known.update({url: secret for url, secret in given.items() if any(secret) or url not in _known})
    with_secrets.cache_clear()


def known() -> dict[str, Secret]:
    """For a child process, through a pipe."""
    return {url: secret for url, secret in _known.items() if not url.startswith(_HAVE_A_LOGIN)}


def adopt(secrets: dict[str, Secret]) -> None:
    _known.update(secrets)
    with_secrets.cache_clear()


@functools.lru_cache(4096)
def with_secrets(url: str) -> str:
    """Those of the most alike URL on the same host: a pattern's serve its shards, and a table's its images."""
    scheme, _, rest = url.partition("://")
    origin = f"{scheme}://{rest.partition('/')[0]}/"
    exported = (_split(match[1], match[2]) for match in map(_WHOLE.match, os.getenv(VARIABLE, "").split()) if match)
    given = {bare: secret for bare, secret, _ in exported}
    given |= {bare: secret for bare, secret in _known.items() if any(secret) or not given}
    nearby = [candidate for candidate in given if f"{candidate}/".startswith(origin)]
    if not nearby or without_secrets(url) != url:
        return url
    patterns = [
        candidate
        for candidate in nearby
        if re.fullmatch(".*".join(map(re.escape, re.split(r"\{.*?\}|\*", candidate))), url)
    ]
    nearby = patterns or nearby
    secret = given.get(url) or given[max(nearby, key=lambda candidate: len(os.path.commonprefix([candidate, url])))]
    return f"{scheme}://{secret.user}{rest}{secret.query}"


def as_key(name: str) -> str:
    """A sample's name without a URL's secrets. A digest stands for them, since they may tell samples apart."""
    return name if "://" not in name or (bare := without_secrets(name)) == name else f"{bare}#{digest(name)[:12]}"
