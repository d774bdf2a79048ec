"""What every shared store does in Python: checking arguments, decoding values, and `pull`.

The backend is a `_core.Store`, or the Ray object with the same calls. It returns a scalar as
itself, and any other value as a `Loader`. A target is an object that `pull` copies into.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from waypost import _core
from waypost._arguments import to_integer, to_names, to_timeout
from waypost._codec.decode import Decoding, decode, has_torch
from waypost._codec.encode import encoded
from waypost._tracking import copy_into

_Self = TypeVar("_Self", bound="StoreBase")
_ABSENT = object()
_Loader = _core.Loader
# A target such as a plain dict has no weak references, so only a few of those are remembered.
_MOST_HELD_TARGETS = 16


def _decoded(found: Any, *, copy: bool) -> Any:
    if type(found) is not _Loader:
        return found
    # Whoever can write to a store can run code as this user anyway, so any class is allowed.
    return decode(found, Decoding(None, mmap=not copy, use_torch=has_torch()))


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the name of a store must be a string, not {name!r}")
    return name


class StoreBase:
    """The calls of a store, on any backend."""

    def __init__(self, core: _core.Store) -> None:
        self._core = core
        # This maps a key and a target's id to that target, and the version last pulled into it.
        self._pulled: dict[tuple[str, int], tuple[Callable[[], object], int]] = {}

    @property
    def name(self) -> str:
        """What `open` takes."""
        return self._core.name

    def __getitem__(self, key: str) -> Any:
        found = self._core.view(key, _ABSENT)
        if found is _ABSENT:
            raise KeyError(key)
        return _decoded(found, copy=True) if type(found) is _Loader else found

    def __setitem__(self, key: str, value: Any) -> None:
        if not self._core.set_scalar(key, value):
            self.update({key: value})

    def __delitem__(self, key: str) -> None:
        """Removes the key's value and its series."""
        if not self._core.erase(key):
            raise KeyError(key)

    def __contains__(self, key: str) -> bool:
        return self._core.contains(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def get(self, key: str, default: Any = None) -> Any:
        """A copy of the value, or `default`."""
        return _decoded(self._core.view(key, default), copy=True)

    def keys(self) -> list[str]:
        """The keys that have a value, oldest first."""
        return self._core.keys()

    def update(self, mapping: Mapping[str, Any]) -> None:
        """Sets several keys in one atomic write."""
        values = dict(mapping)
        to_names(list(values), "the keys")
        with encoded(values, vet=False) as snapshot:
            self._core.update(snapshot)

    def get_many(self, keys: Iterable[str]) -> dict[str, Any]:
        """Copies of several values at one instant. Absent keys are left out."""
        values: dict[str, Any] = _decoded(self._core.view_many(to_names(keys, "keys")), copy=True)
        return values

    def increment(self, key: str, delta: float = 1) -> Any:
        """Adds atomically, and returns the sum. An absent key counts as 0."""
        if type(delta) is not int and type(delta) is not float:
            delta = _to_number(delta, "delta")
        return self._core.increment(key, delta)

    def append(self, key: str, value: Any, *, t: float) -> None:
        """Adds the point `(t, value)` to the key's series."""
        if type(t) is not int and type(t) is not float:
            t = _to_number(t, "t")
        if not self._core.append_scalar(key, t, value):
            with encoded((t, value), vet=False) as snapshot:
                self._core.append(key, snapshot)

    def series(self, key: str) -> list[tuple[Any, Any]]:
        """The `(t, value)` points in the order of appending; none for an absent key."""
        points: list[tuple[Any, Any]] = _decoded(self._core.series(key), copy=True)
        return points

    def series_keys(self) -> list[str]:
        """The keys that have a series, oldest first."""
        return self._core.series_keys()

    def version(self, key: str) -> int:
        """0 while the key is absent. Each write gives a version above all that it has had."""
        return self._core.version(key)

    def wait(self, key: str, newer_than: int, timeout: float | None = None) -> int:
        """Sleeps until the version is above `newer_than` and returns it, or `TimeoutError`."""
        newer_than = to_integer(newer_than, "newer_than")
        if newer_than < 0:
            return self.version(key)
        return self._core.wait(key, newer_than, to_timeout(timeout))

    def pull(self, key: str, into: Any) -> bool:
        """Copies the value into a model, or anything else that a `Run` can track.

        False if the key is absent, or this handle has pulled this version into it. If names or
        shapes differ, raises `MismatchError` and changes nothing.
        """
        version = self._core.version(key)
        known = self._pulled.get((key, id(into)))
        if known is not None and known[1] == version and known[0]() is into:
            return False
        found = self._core.view_with_version(key)
        if found is None:
            return False
        copy_into(into, key, _decoded(found[0], copy=False), found[0].name)
        self._remember(key, into, found[1])
        return True

    def _remember(self, key: str, target: object, version: int) -> None:
        place = (key, id(target))
        pulled = self._pulled
        pulled.pop(place, None)
        try:
            pulled[place] = (weakref.ref(target, lambda _: pulled.pop(place, None)), version)
        except TypeError:
            pulled[place] = (lambda: target, version)
            held = [at for at, (ref, _) in list(pulled.items()) if type(ref) is not weakref.ref]
            for at in [each for each in held if each[0] == key][:-_MOST_HELD_TARGETS]:
                pulled.pop(at, None)

    def view(self, key: str) -> Any:
        """The value with no tensor copied. It never changes, and writes to it stay private."""
        found = self._core.view(key, _ABSENT)
        if found is _ABSENT:
            raise KeyError(key)
        return _decoded(found, copy=False)

    def state_dict(self) -> dict[str, Any]:
        """Everything at one instant: views of the values, and any series under "__series__"."""
        state: dict[str, Any] = _decoded(self._core.state(), copy=False)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces everything in one write. Versions go on rising."""
        with encoded(state, vet=False) as snapshot:
            self._core.load_state(snapshot)

    def close(self) -> None:
        """Closes this handle. Views stay valid."""
        self._core.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _to_number(value: Any, what: str) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
    except (ValueError, RuntimeError):
        number = None
    if not isinstance(number, int | float):
        raise TypeError(f"{what} must be a number, not {value!r:.80}")
    return int(number) if isinstance(number, int) else float(number)
