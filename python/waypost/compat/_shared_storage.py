"""The weights, counters and series that a MuZero job's workers share."""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from waypost import _core
from waypost._arguments import PathLike, to_path
from waypost._errors import UsageError
from waypost._files import save
from waypost._stores.local import SharedStore

SERIES_KEY = "__series__"  # In a store's state dict.
_NO_VALUE: Any = object()


def _checked_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key must be a string, not {key!r}")
    return key


def _checked_keys(keys: object) -> list[str]:
    if not isinstance(keys, list):
        raise TypeError(f"keys must be a string or a list of them, not {type(keys).__name__}")
    return [_checked_key(key) for key in keys]


class SharedStorage:
    """A dict in shared memory. Pass it to `multiprocessing` workers as it is.

    A saved dict carries the series as an attribute, so `SharedStorage(load(path), config)` brings
    them back.
    """

    def __init__(self, checkpoint: Mapping[str, Any], config: Any) -> None:
        if not isinstance(checkpoint, Mapping):
            raise TypeError(f"checkpoint must be a dict, not {type(checkpoint).__name__}")
        self.config = config
        self._store = self._new_store()
        self.set_info(checkpoint)
        for key, points in getattr(checkpoint, "_series", {}).items():
            for t, value in points:
                self.add_timestamp_info(key, value, t)

    def _new_store(self) -> Any:
        return SharedStore()

    def get_info(self, keys: str | list[str]) -> Any:
        """The value, or None. For a list, a dict without the absent keys."""
        if isinstance(keys, str):
            return self._store.get(keys)
        return self._store.get_many(_checked_keys(keys))

    def set_info(self, keys: str | Mapping[str, Any], values: Any = _NO_VALUE) -> None:
        """Sets one key, or all those of a dict at once."""
        if isinstance(keys, str) and values is not _NO_VALUE:
            keys = {keys: values}
        elif not isinstance(keys, Mapping) or not (values is _NO_VALUE or values is None):
            raise TypeError("set_info takes a string and a value, or one dict")
        if SERIES_KEY in _checked_keys(list(keys)):
            raise UsageError(f"the key {SERIES_KEY!r} is reserved; choose another")
        self._store.update(keys)

    def inc_counter(self, key: str, delta: float = 1) -> None:
        """Atomic. An absent key starts at 0."""
        self._store.increment(_checked_key(key), delta)

    def get_checkpoint(self) -> dict[str, Any]:
        """A deep copy of the dict."""
        keys = self._store.keys()
        while True:  # Until no key has been added meanwhile, so that no write is seen in part.
            values = self._store.get_many(keys)
            if (now := self._store.keys()) == keys:
                return dict(values)
            keys = now

    def add_timestamp_info(self, key: str, val: Any, t: float) -> None:
        """Appends `(int(t), val)` to the key's series, which is separate from the dict."""
        self._store.append(_checked_key(key), val, t=int(t))

    def get_timestamp_info(self, keys: str | list[str]) -> Any:
        """The `(t, value)` points, or None. For a list, a dict of the series that exist."""
        if isinstance(keys, str):
            return self._store.series(keys) or None
        return {key: points for key in _checked_keys(keys) if (points := self._store.series(key))}

    def save_checkpoint(self, path: PathLike | None = None) -> None:
        """Replaces `path`, by default `<config.results_path>/model.checkpoint`, atomically."""
        _core.refuse_in_drill("a helper of waypost.compat")
        if path is None:
            path = Path(to_path(self.config.results_path, "results_path"), "model.checkpoint")
        contents: Any = dict(self._store.state_dict())
        if series := contents.pop(SERIES_KEY, None):
            # The way that a state dict carries `_metadata`: in the same file, and in no key.
            contents = OrderedDict(contents)
            contents._series = dict(series)
        save(contents, path)
