"""URLs, which may hold credentials, and how to show them without those."""

import os
import re
from typing import Any

# A colon that no port follows starts a password, which people paste without escaping it.
_USER = re.compile(r"(?<=://)(?:[^/?#@]*:(?!\d+[/?#]).*|[^?#]*)@")
_QUERY = re.compile(r"[?#].*", re.DOTALL)


def is_url(value: object) -> bool:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return isinstance(text, str) and "://" in text


def without_credentials(url: str) -> str:
    return _QUERY.sub("", _USER.sub("", url))


def credentials_in(url: str) -> set[str]:
    """The user info and the query, whole and in their parts."""
    users = [each.removesuffix("@") for each in _USER.findall(url)]
    queries = [each[1:] for each in _QUERY.findall(url)]
    parts = [part for user in users for part in user.split(":", 1)]
    values = [field.partition("=")[2] for query in queries for field in query.split("&")]
    return {*users, *queries, *parts, *values}


class Url(str):
    """A URL that prints and pickles without its credentials. Only `whole` has them."""

    whole: str

    def __new__(cls, url: Any) -> "Url":
        text = os.fspath(url)
        self = super().__new__(cls, without_credentials(text))
        self.whole = getattr(text, "whole", text)
        return self

    @property
    def name(self) -> str:
        return self.rstrip("/").rpartition("/")[2]

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.whole.rstrip('/')}/{name}")

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
