"""`SharedStorage` as a Ray actor, which keeps its state in its own memory."""

import copy
import logging
import numbers
from collections.abc import Mapping
from typing import Any

import ray

from waypost._arguments import PathLike
from waypost.compat import _shared_storage

__all__ = ["SharedStorage"]


class _OwnStore:
    """What `SharedStorage` asks of a store. Ray runs one call at a time, and copies each result."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._series: dict[str, list[tuple[int, Any]]] = {}

    def keys(self) -> list[str]:
        return list(self._values)

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def get_many(self, keys: list[str]) -> dict[str, Any]:
        return {key: self._values[key] for key in keys if key in self._values}

    def update(self, mapping: Mapping[str, Any]) -> None:
        # Arguments may lie in Ray's object store, and would stay pinned there.
        self._values.update(copy.deepcopy(dict(mapping)))

    def increment(self, key: str, delta: Any) -> None:
        value = self._values.get(key, 0)
        if not isinstance(value, numbers.Number):
            raise TypeError(f"{key!r} holds a {type(value).__name__}, and not a number to add to")
        self._values[key] = value + delta

    def append(self, key: str, value: Any, *, t: int) -> None:
        self._series.setdefault(key, []).append((t, copy.deepcopy(value)))

    def series(self, key: str) -> list[tuple[int, Any]]:
        return self._series.get(key, [])

    def state_dict(self) -> dict[str, Any]:
        return {**self._values, _shared_storage.SERIES_KEY: self._series}


@ray.remote
class SharedStorage(_shared_storage.SharedStorage):
    """Start it with `SharedStorage.remote(checkpoint, config)`."""

    def _new_store(self) -> Any:
        return _OwnStore()

    def save_checkpoint(self, path: PathLike | None = None) -> None:
        """Also logs a failure, since callers rarely collect the result."""
        try:
            super().save_checkpoint(path)
        except Exception:
            logging.getLogger("waypost").exception("the checkpoint was not saved")
            raise
