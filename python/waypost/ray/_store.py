"""The public handle to a store in a Ray cluster."""

from typing import Any, TypeVar, cast

from waypost import _core
from waypost._stores.base import StoreBase, checked_name
from waypost._tracking.registry import register
from waypost.ray._link import Link
from waypost.ray._remote import RemoteStore

_Self = TypeVar("_Self", bound="SharedStore")


class SharedStore(StoreBase):
    """`waypost.SharedStore` for the tasks and actors of a Ray cluster. Call `ray.init` first.

    `SharedStore()` creates a store under a unique name, and `SharedStore(name)` a named one, or
    raises `BusyError`. A handle that is pickled joins the store where it is unpickled. The store
    ends with the handle that created it. A call that gets no answer, or no large value, within
    `timeout` seconds raises `TimeoutError`.
    """

    def __init__(self, name: str | None = None, *, timeout: float = 60) -> None:
        self._start(Link.create(None if name is None else checked_name(name), timeout))

    @classmethod
    def open(cls: type[_Self], name: str, *, timeout: float = 60) -> _Self:
        """Joins a store from any job of the cluster, or raises `FileNotFoundError`."""
        store = cls.__new__(cls)
        store._start(Link.join(checked_name(name), timeout))
        return store

    def _start(self, link: Link) -> None:
        super().__init__(cast(_core.Store, RemoteStore(link)))
        self._timeout_s = link.timeout_s

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (type(self), self.name, self._timeout_s)

    def __repr__(self) -> str:
        return f"<waypost.ray.SharedStore {self.name!r}>"


def _reopen(kind: type[SharedStore], name: str, timeout_s: float) -> SharedStore:
    return kind.open(name, timeout=timeout_s)


register(lambda obj: isinstance(obj, SharedStore), "waypost.ray._tracked:TrackedStore")
