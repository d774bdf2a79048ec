"""Where a `SharedStorage` keeps its dict and its series."""

import io
import numbers
import pickle
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from waypost._codec.encode import encoded
from waypost._errors import LimitError, MismatchError
from waypost._stores.local import SharedStore
from waypost._tracking.base import is_tensor

_SERIES_KEY = "__series__"  # In a store's state dict.
_PICKLED, _SERIES = "\x01", "\x02"  # These start the store's keys that are not the user's own.


def added(value: Any, delta: Any) -> Any:
    """Does `value += delta`, outside autograd, since a graph cannot be stored."""
    value, delta = (each.detach() if is_tensor(each) else each for each in (value, delta))
    value += delta
    return value


def _to_store_key(key: Any) -> str:
    """A store takes only strings, and reserves one, so any other key is pickled."""
    if isinstance(key, str) and key != _SERIES_KEY and not key.startswith((_PICKLED, _SERIES)):
        return str.__str__(key)
    if isinstance(key, numbers.Integral) and type(key).__module__ == "numpy":
        key = int(key)  # As in a dict, it is the same key as the number.
    hash(key)  # What cannot be a dict's key is a TypeError.
    pickled = io.BytesIO()
    pickler = pickle.Pickler(pickled)
    pickler.fast = True  # Otherwise equal tuples could differ in which items they share.
    pickler.dump(key)
    return _PICKLED + pickled.getvalue().hex()


def _from_store_key(key: str) -> Any:
    return pickle.loads(bytes.fromhex(key[1:])) if key.startswith(_PICKLED) else key


def _with_users_keys(values: Mapping[str, Any]) -> dict[Any, Any]:
    return {_from_store_key(key): value for key, value in values.items()}


class SharedValues:
    """Keeps them in a `SharedStore`. Values are copied on the way in and out."""

    def __init__(self) -> None:
        self._store = SharedStore()

    def keys(self) -> list[Any]:
        return [_from_store_key(key) for key in self._store]

    def get(self, key: str) -> Any:
        return self._store.get(_to_store_key(key))

    def get_many(self, keys: Iterable[Any]) -> dict[Any, Any]:
        return _with_users_keys(self._store.get_many(map(_to_store_key, keys)))

    def update(self, values: Mapping[Any, Any]) -> None:
        self._store.update({_to_store_key(key): value for key, value in values.items()})

    def delete(self, key: Any) -> None:
        del self._store[_to_store_key(key)]

    def add(self, key: str, delta: Any) -> None:
        """Atomic. The store adds plain numbers itself, and any other sum is made here."""
        store, key = self._store, _to_store_key(key)
        if type(delta) is float or (type(delta) is int and abs(delta) < 2**63):
            try:
                store.increment(key, delta)
                return
            except (MismatchError, LimitError):
                pass  # The key holds something else, or the sum passes 64 bits.
        while True:  # Until no other worker has written the key meanwhile.
            version = store.version(key)
            with encoded(added(store.get(key, 0), delta), vet=False) as total:
                if store._core.replace(key, version, total):
                    return

    def append(self, key: Any, t: int, value: Any) -> None:
        self._store.append(_SERIES + _to_store_key(key), value, t=t)

    def series(self, key: Any) -> list[tuple[int, Any]]:
        return self._store.series(_SERIES + _to_store_key(key))

    def everything(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """The dict and the series at one instant, with no tensor copied."""
        state = dict(self._store.state_dict())
        series = {key[1:]: points for key, points in state.pop(_SERIES_KEY, {}).items()}
        return _with_users_keys(state), _with_users_keys(series)


class LiveDict(MutableMapping[Any, Any]):
    """The stored dict. A read gives a copy of the value, and a write reaches every worker."""

    def __init__(self, values: SharedValues) -> None:
        self._values = values

    def __getitem__(self, key: Any) -> Any:
        return self._values.get_many([key])[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._values.update({key: value})

    def __delitem__(self, key: Any) -> None:
        self._values.delete(key)

    def __contains__(self, key: object) -> bool:
        return key in self._values.keys()  # noqa: SIM118

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values.keys())

    def __len__(self) -> int:
        return len(self._values.keys())

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        """It is saved and copied as an `OrderedDict`, which torch's safe loader takes."""
        return OrderedDict, (), None, None, iter(self.copy().items())

    def copy(self) -> dict[Any, Any]:
        keys = self._values.keys()
        while True:  # Until no key has been added meanwhile, so that no write is seen in part.
            values = self._values.get_many(keys)
            if (now := self._values.keys()) == keys:
                return values
            keys = now
