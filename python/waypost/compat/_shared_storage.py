"""The weights, counters and series that a MuZero job's workers share."""

from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from typing import IO, Any

from waypost import _core
from waypost._arguments import PathLike
from waypost._files import save
from waypost.compat._arguments import to_folder
from waypost.compat._storage_values import LiveDict, SharedValues

_NO_VALUE: Any = object()


def _checked_keys(keys: object) -> list[Any]:
    if not isinstance(keys, list):
        raise TypeError(f"keys must be a string or a list, not {type(keys).__name__}")
    return keys


class SharedStorage:
    """A dict in shared memory. Pass it to `multiprocessing` workers as it is.

    A saved dict carries the series as an attribute, so `SharedStorage(load(path), config)` brings
    them back.
    """

    def __init__(self, checkpoint: Mapping[Any, Any], config: Any) -> None:
        if not isinstance(checkpoint, Mapping):
            raise TypeError(f"checkpoint must be a dict, not {type(checkpoint).__name__}")
        self.config = config
        self._values: SharedValues = self._new_values()
        self._values.update(checkpoint)
        for key, points in getattr(checkpoint, "_series", {}).items():
            for t, value in points:
                self.add_timestamp_info(key, value, t)

    def _new_values(self) -> Any:
        return SharedValues()

    @property
    def current_checkpoint(self) -> MutableMapping[Any, Any]:
        """The dict itself. Reading a key gives a copy, so assign a value to change it."""
        return LiveDict(self._values)

    @current_checkpoint.setter
    def current_checkpoint(self, checkpoint: Mapping[Any, Any]) -> None:
        values = dict(checkpoint)
        self._values.update(values)
        for key in set(self._values.keys()).difference(values):
            self._values.delete(key)

    def get_info(self, keys: str | list[Any]) -> Any:
        """The value, or None. For a list, a dict without the absent keys."""
        if isinstance(keys, str):
            return self._values.get(keys)
        return self._values.get_many(_checked_keys(keys))

    def set_info(self, keys: str | Mapping[Any, Any], values: Any = _NO_VALUE) -> None:
        """Sets one key, or all those of a dict at once."""
        if isinstance(keys, str) and values is not _NO_VALUE:
            keys = {keys: values}
        elif not isinstance(keys, Mapping):
            raise TypeError("set_info takes a string and a value, or one dict")
        self._values.update(keys)

    def inc_counter(self, key: str, delta: Any = 1) -> None:
        """Does `value += delta` atomically, for any types that add. An absent key starts at 0."""
        if not isinstance(key, str):
            raise TypeError(f"a counter's key must be a string, not {key!r}")
        self._values.add(key, delta)

    def get_checkpoint(self) -> dict[Any, Any]:
        """A deep copy of the dict."""
        return LiveDict(self._values).copy()

    def add_timestamp_info(self, key: Any, val: Any, t: float) -> None:
        """Appends `(int(t), val)` to the key's series, which is separate from the dict."""
        self._values.append(key, int(t), val)

    def get_timestamp_info(self, keys: str | list[Any]) -> Any:
        """The `(t, value)` points, or None. For a list, a dict of the series that exist."""
        if isinstance(keys, str):
            return self._values.series(keys) or None
        return {key: points for key in _checked_keys(keys) if (points := self._values.series(key))}

    def save_checkpoint(self, path: PathLike | IO[bytes] | None = None) -> None:
        """Replaces `path`, by default `<config.results_path>/model.checkpoint`, atomically."""
        _core.refuse_in_drill("a helper of waypost.compat")
        if not path:
            path = to_folder(self.config.results_path, "results_path") / "model.checkpoint"
        contents: Any
        contents, series = self._values.everything()
        if series:
            # The way that a state dict carries `_metadata`: in the same file, and in no key.
            contents = OrderedDict(contents)
            contents._series = series
        save(contents, path)
