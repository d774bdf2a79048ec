"""What `only` and `skip` leave of a resume. A pattern is one dotted path from either list."""

import copy
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_ABSENT = object()


def _is_within(path: str, pattern: str) -> bool:
    return path == pattern or path.startswith(pattern + ".")


def _as_shown(key: Any) -> str:
    """The key as `waypost show` spells it."""
    if isinstance(key, tuple):
        return f"({', '.join(map(_as_shown, key))})"
    return str(key).removesuffix(".0") if isinstance(key, float) else str(key)


def covering(keys: Collection[str], others: Collection[str]) -> list[str]:
    """The shortest paths that hold these keys and none of the others."""
    taken = {each for key in others for each in _prefixes(key)}
    found = (next((each for each in _prefixes(key) if each not in taken), key) for key in keys)
    return list(dict.fromkeys(found))


def _prefixes(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


class Selection:
    def __init__(self, only: list[str] | None, skip: list[str]) -> None:
        self._only = only
        self._skip = skip
        self._patterns = (*(only or ()), *skip)
        self.unmatched = set(self._patterns)

    def wants(self, path: str) -> bool:
        """Whether any part of `path` is to be restored."""
        self.unmatched = {pattern for pattern in self.unmatched if not _is_within(path, pattern)}
        if any(_is_within(path, pattern) for pattern in self._skip):
            self.unmatched = {
                pattern for pattern in self.unmatched if not _is_within(pattern, path)
            }
            return False
        return self._only is None or any(
            _is_within(path, pattern) or _is_within(pattern, path) for pattern in self._only
        )

    def skipping(self, paths: Iterable[str]) -> "Selection":
        return Selection(self._only, [*self._skip, *paths])

    def skip_argument(self, paths: Iterable[str]) -> str:
        """The `skip=` that a message advises. It is never cut short, and has the caller's paths
        too, so that it can take the place of the caller's."""
        listed = dict.fromkeys([*self._skip, *paths])
        outermost = [each for each in listed if listed.keys().isdisjoint(_prefixes(each)[:-1])]
        return f"skip={outermost}"

    def is_divided(self, path: str) -> bool:
        """Whether a pattern names something inside `path`."""
        return any(each.startswith(path + ".") for each in self._patterns)

    def skips_inside(self, path: str) -> bool:
        return any(each.startswith(path + ".") for each in self._skip)

    def inside(self, path: str, key: Any) -> str:
        """The path of a container's item. A pattern may spell its key as `show` or Python does."""
        if isinstance(key, tuple | float):
            shown, printed = f"{path}.{_as_shown(key)}", f"{path}.{key}"
            if not any(_is_within(each, printed) for each in self._patterns):
                return shown
        return f"{path}.{key}"

    def merge(self, path: str, current: Any, saved: Any) -> Any:
        """`saved`, with the parts that are left alone taken from `current`."""
        if not self.is_divided(path):
            return saved
        if isinstance(saved, dict):
            merged: Any = copy.copy(saved)
            merged.clear()
            live = current if isinstance(current, Mapping) else {}
            for key, value in self._merge_items(path, live, saved).items():
                merged[key] = value
            return merged
        if isinstance(saved, list | tuple | deque):
            live = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
            items = self._merge_items(path, live, dict(enumerate(saved))).values()
            if isinstance(saved, deque):
                return deque(items, saved.maxlen)
            return getattr(type(saved), "_make", type(saved))(items)
        if type(current) is type(saved) and getattr(saved, "__dict__", None):
            merged = copy.copy(saved)
            merged.__dict__ = self._merge_items(path, vars(current), vars(saved))
            return merged
        # What has no parts in Python, such as a set or a sparse tensor, is left alone as a whole.
        return current if current is not None and self.skips_inside(path) else saved

    def _merge_items(
        self, path: str, current: Mapping[Any, Any], saved: Mapping[Any, Any]
    ) -> dict[Any, Any]:
        merged = {}
        for key in {**saved, **current}:
            inner = self.inside(path, key)
            if not self.wants(inner):
                merged[key] = current.get(key, _ABSENT)
            elif key in saved:
                merged[key] = self.merge(inner, current.get(key), saved[key])
        return {key: value for key, value in merged.items() if value is not _ABSENT}
