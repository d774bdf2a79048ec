"""Nested state as flat entries, under the keys that stock DCP gives them."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from waypost._errors import UsageError

KeyPath: TypeAlias = tuple[str | int, ...]

_MOST_ITEMS = 1024  # A longer list, such as a replay memory, is stored whole.


def _is_opened(value: Any, above: tuple[int, ...]) -> bool:
    if not isinstance(value, dict | list) or id(value) in above:
        return False
    if isinstance(value, dict):
        return True
    inside = (*above, id(value))
    return len(value) <= _MOST_ITEMS and any(
        isinstance(item, torch.Tensor) or _is_opened(item, inside) for item in value
    )


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def map_entries(
    value: Any, path: KeyPath, change: Callable[[KeyPath, Any], Any], above: tuple[int, ...] = ()
) -> Any:
    """A copy of the containers, with what `change` returns in place of each entry."""
    if not _is_opened(value, above):
        return change(path, value)
    above = (*above, id(value))
    copied = copy.copy(value)
    if isinstance(value, dict):
        for key, item in value.items():
            copied[key] = map_entries(item, (*path, str(key)), change, above)
    else:
        for index, item in enumerate(value):
            copied[index] = map_entries(item, (*path, index), change, above)
    return copied


def marker(key: str) -> str:
    """What stands for an entry in an outline. The core knows it too."""
    return "\0" + key


def flatten(state: dict[str, Any]) -> tuple[dict[str, tuple[KeyPath, Any]], dict[str, Any]]:
    """Returns the entries by key, and the outline: the containers, with markers in them."""
    entries: dict[str, tuple[KeyPath, Any]] = {}

    def take(path: KeyPath, value: Any) -> str:
        key = key_of(path)
        if key in entries:
            raise UsageError(f"two entries would both be stored as {key!r}; rename one")
        entries[key] = (path, value)
        return marker(key)

    return entries, map_entries(state, (), take)
