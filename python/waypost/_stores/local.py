"""Values that the processes of one machine share through memory."""

import functools
from typing import Any, TypeVar

from waypost import _core
from waypost._stores.base import StoreBase, checked_name

_Self = TypeVar("_Self", bound="SharedStore")


@functools.cache
def _close_when_children_end() -> None:
    """Forked children of `multiprocessing` skip the exit handlers, and forget their finalizers."""
    import multiprocessing.util

    def arrange(_: object) -> None:
        multiprocessing.util.Finalize(None, _core.Store.close_all, exitpriority=-100)

    multiprocessing.util.register_after_fork(SharedStore, arrange)
    if multiprocessing.parent_process() is not None:
        arrange(None)


class SharedStore(StoreBase):
    """Weights, counters and series in shared memory, for the processes of one user.

    `SharedStore()` creates a store under a unique name, and `SharedStore(name)` a named one, or
    raises `BusyError`. A handle that is pickled joins the store where it is unpickled. The memory
    is freed when the last handle closes.
    """

    def __init__(self, name: str | None = None) -> None:
        self._start(_core.Store.create(None if name is None else checked_name(name)))

    @classmethod
    def open(cls: type[_Self], name: str) -> _Self:
        """Joins a store, or raises `FileNotFoundError`."""
        store = cls.__new__(cls)
        store._start(_core.Store.join(checked_name(name)))
        return store

    def _start(self, core: _core.Store) -> None:
        super().__init__(core)
        _close_when_children_end()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).open, (self.name,)

    def __repr__(self) -> str:
        return f"<waypost.SharedStore {self.name!r}>"
