"""The calls of `_core.Store`, answered by the actor."""

import pickle
import time
from collections.abc import Sequence
from typing import Any

import ray

from waypost import _core
from waypost.ray._link import Link
from waypost.ray._messages import Large, Row
from waypost.ray._node import NodeCopies

# Ray sends anything smaller inside a call.
_LARGE_BYTES = 100 * 1024
# How long the actor keeps a waiter that may be dead, and a waiter trusts a silent actor.
_LONGEST_SLEEP_S = 10.0


class RemoteStore:
    def __init__(self, link: Link) -> None:
        self.name = link.name
        self._link = link
        self._copies = NodeCopies(link)

    # Packing costs little beside a call to the actor, so scalars take no path of their own.
    def set_scalar(self, key: str, value: object) -> bool:
        return False

    def append_scalar(self, key: str, t: object, value: object) -> bool:
        return False

    def update(self, values: _core.Snapshot) -> None:
        self._write("put", _core.pack_values(values))

    def append(self, key: str, point: _core.Snapshot) -> None:
        self._write("put", _core.pack_point(key, point))

    def load_state(self, state: _core.Snapshot) -> None:
        self._write("replace", _core.pack_state(state))

    def _write(self, verb: str, rows: list[Row]) -> None:
        self._link.actor()  # Raises before Ray is asked to hold anything.
        for key, value, _, _ in rows:
            if value and type(value[0]) is bytes and len(value[0]) >= _LARGE_BYTES:
                try:
                    # Unlike bytes, a buffer comes back from Ray without a copy.
                    value[0] = Large(ray.put(pickle.PickleBuffer(value[0])))
                except ray.exceptions.RayError as error:
                    raise OSError(f"Ray has no room for {key!r}; nothing was written") from error
        self._link.write(verb, rows)

    def increment(self, key: str, delta: float) -> Any:
        return self._link.write("increment", key, delta)

    def erase(self, key: str) -> bool:
        return bool(self._link.write("erase", key))

    def _read(self, keys: Sequence[str] | None, *, values: bool, points: bool) -> list[Row]:
        rows: list[Row] = self._link.call("read", keys, values, points)
        self._copies.resolve(rows)
        return rows

    def view(self, key: str, absent: object) -> Any:
        for _, (value,), _, _ in self._read([key], values=True, points=False):
            is_scalar = not isinstance(value, bytes | _core.Loader)
            return value if is_scalar else _core.unpack_value(value, self.name)
        return absent

    def view_with_version(self, key: str) -> tuple[_core.Loader, int] | None:
        for _, (value,), _, version in self._read([key], values=True, points=False):
            return _core.unpack_value(value, self.name), version
        return None

    def view_many(self, keys: Sequence[str]) -> _core.Loader:
        return _core.unpack_values(self._read(keys, values=True, points=False), self.name)

    def series(self, key: str) -> _core.Loader:
        return _core.unpack_series(self._read([key], values=False, points=True), self.name)

    def state(self) -> _core.Loader:
        return _core.unpack_state(self._read(None, values=True, points=True), self.name)

    def contains(self, key: str) -> bool:
        return bool(self._link.call("ask", "contains", key))

    def keys(self) -> list[str]:
        return list(self._link.call("ask", "keys"))

    def series_keys(self) -> list[str]:
        return list(self._link.call("ask", "series_keys"))

    def version(self, key: str) -> int:
        return int(self._link.call("ask", "version", key))

    def wait(self, key: str, newer_than: int, timeout_s: float | None) -> int:
        start = time.monotonic()
        while True:
            sleep_s = _LONGEST_SLEEP_S
            if timeout_s is not None:
                sleep_s = max(0, min(sleep_s, start + timeout_s - time.monotonic()))
            version: int = self._link.call("wait", key, newer_than, sleep_s, extra_s=sleep_s)
            if version > newer_than:
                return version
            if timeout_s is not None and time.monotonic() - start >= timeout_s:
                raise TimeoutError(
                    f"{key!r} is still at version {version} after {timeout_s:g} s; "
                    "is its writer running?"
                )

    def close(self) -> None:
        self._link.close()
        self._copies.close()
