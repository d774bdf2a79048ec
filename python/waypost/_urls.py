"""URLs, which may hold credentials, and how to show them without those."""

import os
import re
from typing import Any

# A colon that no port follows starts a password, which people paste without escaping it.
_PASSWORD = r"[^/?#@]*:(?!\d+[/?#]).*"
_WEB_USER = re.compile(rf"(?<=://)(?:{_PASSWORD}|[^?#]*)@")
_WEB_QUERY = re.compile(r"[?#].*", re.DOTALL)
# Off the web, "@", "?" and "#" may be part of a name. A query is known by what its fields are for.
_USER = re.compile(rf"(?<=://)(?:{_PASSWORD}|[^/?#]*)@")
SECRET_NAME = "key|secret|token|pass|credential|auth|connection_string|sas"
_OPTION_NAME = f"{SECRET_NAME}|sig|endpoint|region|profile|anon|versionid|generation"
_QUERY = re.compile(rf"\?(?:[^?]*&)?[\w.-]*(?:{_OPTION_NAME})[\w.-]*=.*", re.DOTALL | re.I)
_NOTHING = re.compile("(?!)")


def _patterns(url: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Returns what finds the user info in this URL, and what finds its query."""
    protocols = set(re.findall(r"(\w+)://", url.lower()))
    if protocols <= {"file", "local", "memory"}:
        return _NOTHING, _NOTHING
    return (_WEB_USER, _WEB_QUERY) if protocols & {"http", "https"} else (_USER, _QUERY)


def is_url(value: object) -> bool:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return isinstance(text, str) and "://" in text


def without_credentials(url: str) -> str:
    user, query = _patterns(url)
    return query.sub("", user.sub("", url))


def query_in(url: str) -> bool:
    return _patterns(url)[1].search(url) is not None


def credentials_in(url: str) -> set[str]:
    """The user info and the query, whole and in their parts."""
    user_pattern, query_pattern = _patterns(url)
    users = [each.removesuffix("@") for each in user_pattern.findall(url)]
    queries = [each[1:] for each in query_pattern.findall(url)]
    parts = [part for user in users for part in user.split(":", 1)]
    values = [field.partition("=")[2] for query in queries for field in query.split("&")]
    return {*users, *queries, *parts, *values}


class Url(str):
    """A URL that prints and pickles without its credentials. Only `whole` has them."""

    whole: str

    def __new__(cls, url: Any) -> "Url":
        if isinstance(url, Url):
            return url
        text = os.fspath(url)
        self = super().__new__(cls, without_credentials(text))
        self.whole = text
        return self

    @property
    def name(self) -> str:
        return self.rstrip("/").rpartition("/")[2]

    def __truediv__(self, name: str) -> "Url":
        below = str.__new__(Url, f"{self.rstrip('/')}/{name}")  # A name holds no credentials.
        below.whole = f"{self.whole.rstrip('/')}/{name}"
        return below

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
