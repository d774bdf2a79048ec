"""Notes between the background threads of the ranks, kept in the process group's store."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")
_SILENCE_S = (3.0, 20.0)  # The least and the most, whatever the run's timeout is.


class StoreBoard:
    """The `Board` of `waypost._mirror.orders`. It outlives `destroy_process_group`."""

    def __init__(self, store: Any, prefix: str, timeout_s: float) -> None:
        self.silence_s = min(max(timeout_s, _SILENCE_S[0]), _SILENCE_S[1])
        self._prefix = prefix
        self._original = store  # On rank 0, the server may end with this object.
        try:  # With a connection of its own, neither it nor the training thread delays the other.
            self._store = store.clone()
        except (AttributeError, RuntimeError):  # The stores of torch 2.6 have no `clone`.
            self._store = store
        self._posted: set[str] = set()  # The keys that are known to exist.
        self._is_lost = False

    def _use(self, work: Callable[[], _T]) -> _T:
        if not self._is_lost:
            try:
                return work()
            except (RuntimeError, OSError):
                self._is_lost = True
        raise ConnectionError("the process group's store cannot be reached")

    def post(self, notes: Mapping[str, object]) -> None:
        keys = [self._prefix + name for name in notes]
        self._use(lambda: self._store.multi_set(keys, list(map(pickle.dumps, notes.values()))))

    def read(self, names: Sequence[str]) -> list[Any]:
        keys = [self._prefix + name for name in names]

        def fetch() -> dict[str, bytes]:
            # The store would wait for a key that it lacks.
            there = [key for key in keys if key in self._posted or self._store.check([key])]
            self._posted.update(there)
            return dict(zip(there, self._store.multi_get(there), strict=True)) if there else {}

        found = self._use(fetch)
        return [pickle.loads(found[key]) if key in found else None for key in keys]
