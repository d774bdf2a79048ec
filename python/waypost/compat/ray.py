"""`SharedStorage` as a Ray actor, which keeps its state in its own memory."""

import copy
import logging
from collections.abc import Mapping
from typing import IO, Any

import ray

from waypost._arguments import PathLike
from waypost.compat import _shared_storage
from waypost.compat._storage_values import added

__all__ = ["SharedStorage"]


class _OwnValues:
    """Has the calls of `SharedValues`. Ray runs one call at a time, and copies each result."""

    def __init__(self) -> None:
        self._values: dict[Any, Any] = {}
        self._series: dict[Any, list[tuple[int, Any]]] = {}

    def keys(self) -> list[Any]:
        return list(self._values)

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def get_many(self, keys: list[Any]) -> dict[Any, Any]:
        return {key: self._values[key] for key in keys if key in self._values}

    def update(self, values: Mapping[Any, Any]) -> None:
        # Arguments may lie in Ray's object store, and would stay pinned there.
        self._values.update(copy.deepcopy(dict(values)))

    def delete(self, key: Any) -> None:
        del self._values[key]

    def add(self, key: str, delta: Any) -> None:
        # The value is copied too, since another key may hold the same object.
        self._values[key] = added(*copy.deepcopy((self._values.get(key, 0), delta)))

    def append(self, key: Any, t: int, value: Any) -> None:
        self._series.setdefault(key, []).append((t, copy.deepcopy(value)))

    def series(self, key: Any) -> list[tuple[int, Any]]:
        return self._series.get(key, [])

    def everything(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        return self._values, self._series


@ray.remote
class SharedStorage(_shared_storage.SharedStorage):
    """Start it with `SharedStorage.remote(checkpoint, config)`."""

    def _new_values(self) -> Any:
        return _OwnValues()

    def save_checkpoint(self, path: PathLike | IO[bytes] | None = None) -> None:
        """Also logs a failure, since callers rarely collect the result."""
        try:
            super().save_checkpoint(path)
        except Exception:
            logging.getLogger("waypost").exception("the checkpoint was not saved")
            raise
