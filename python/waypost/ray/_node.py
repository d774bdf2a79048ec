"""One copy of each large value for all the handles on a node.

Ray brings an object to a node once, but lends it to every worker as the same shared pages, which
torch would write to. So the first reader moves it to a native store, whose views are private.
"""

import contextlib
import threading
from typing import Any

import ray

from waypost import _core
from waypost._errors import BusyError
from waypost.ray._link import Link
from waypost.ray._messages import Large, Row
from waypost.ray._sweeper import create_swept_store

_SLOWEST_COPY_BYTES_PER_S = 100e6


class NodeCopies:
    """The key "7" holds large value 7, and "7 claims" counts those who offered to copy it."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._store: _core.Store | None = None

    def resolve(self, rows: list[Row]) -> None:
        """Puts a `Loader` in the place of each large value."""
        evicted = False
        for key, value, _, _ in rows:
            if value and type(large := value[0]) is Large:
                store = self._joined()
                while (found := store.view(str(large.number), None)) is None:
                    if not evicted:
                        self._evict(store)
                        evicted = True
                    self._copy(store, str(large.number), self._fetch(key, large))
                value[0] = found

    def _joined(self) -> _core.Store:
        with self._lock:
            self._link.actor()  # A closed handle must not join again.
            while self._store is None:
                try:
                    self._store = _core.Store.join(self._link.place)
                except FileNotFoundError:
                    with contextlib.suppress(BusyError):
                        self._store = create_swept_store(self._link.place)
            return self._store

    def _evict(self, store: _core.Store) -> None:
        in_use, newest = self._link.call("numbers_in_use")
        for key in store.keys():  # noqa: SIM118
            number = int(key.split()[0])
            if number < newest and number not in in_use:
                store.erase(key)

    def _fetch(self, key: str, large: Large) -> memoryview:
        where = f"{key!r} in the store {self._link.name!r}"
        try:
            packed: Any = ray.get(large.ref, timeout=self._link.timeout_s)
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(
                f"{where} did not reach this node in {self._link.timeout_s:g} s; "
                "open the store with a longer timeout"
            ) from None
        except ray.exceptions.RayError as error:
            self._link.call("ask", "contains", key)  # This raises the cause if the actor died.
            raise OSError(f"Ray could not bring {where} to this node: {error}") from error
        return memoryview(packed).cast("B")

    @staticmethod
    def _copy(store: _core.Store, number: str, packed: memoryview) -> None:
        if store.increment(f"{number} claims", 1) > 1:
            # The first claimant may have died, and then this one copies after all.
            with contextlib.suppress(TimeoutError):
                store.wait(number, 0, 1 + packed.nbytes / _SLOWEST_COPY_BYTES_PER_S)
                return
        store.set_packed(number, packed)

    def close(self) -> None:
        with self._lock:
            if self._store is not None:
                self._store.close()
