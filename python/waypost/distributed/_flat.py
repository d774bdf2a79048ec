"""Nested state as flat entries, under the keys that stock DCP gives them.

DCP is `torch.distributed.checkpoint`. It opens dicts, and lists that hold tensors; any other value
is an entry. The outline is the opened containers, with a marker in place of each entry. A dict is
scattered if each rank has other items of it, as with a ZeRO optimizer's state.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from waypost._errors import UsageError
from waypost._trees import KeyPath, dotted, walk

_MOST_ITEMS = 1024  # A longer list, such as a replay memory, is stored whole.
_CONTAINERS = (dict, list)

Scattered = dict[str, dict[Any, Any]]  # The outlines of such dicts, by path.


@dataclass(frozen=True)
class Captured:
    """One rank's state at a save."""

    shared: dict[str, tuple[KeyPath, Any]]  # By key.
    # These five are some of those keys.
    extra: set[str]  # From the arguments of `save`, for which only rank 0 counts.
    buffers: set[str]  # Modules' buffers and the entries of a `Batches`, which may rightly differ.
    sole: set[str]  # Inside scattered dicts.
    trained: set[str]  # Trainable parameters and optimizers' state, which DDP keeps equal.
    frozen: set[str]  # The other parameters.
    objects: list[str]  # The names of the shared objects.
    scattered: list[str]
    outline: dict[str, Any]
    whole: dict[str, Any]  # What `shared` was made from.
    own: dict[str, Any]
    notes: dict[str, Any]
    searched: bytes  # Where NaN means a divergence, as the core takes it.

    def compared(self) -> dict[str, Any]:
        """What should be the same on all ranks: the entries, and each object's outline by name."""
        exempt = self.extra | self.sole
        values = {key: value for key, (_, value) in self.shared.items() if key not in exempt}
        skipped = set(map(id, scattered_in(self.outline, self.scattered).values()))
        for name in self.objects:
            if isinstance(self.outline[name], _CONTAINERS):
                values[name] = _describe(self.outline[name], skipped)
        return values


def _describe(outline: Any, skipped: set[int]) -> str:
    """The containers' types and their keys in order, but for the containers with these ids."""
    if id(outline) in skipped:
        return ""
    keys, items = (list(outline), outline.values()) if isinstance(outline, dict) else ([], outline)
    inner = [_describe(item, skipped) if isinstance(item, _CONTAINERS) else "." for item in items]
    return f"{type(outline).__name__}{keys!a}({','.join(inner)})"


def _is_opened(value: Any, above: tuple[int, ...], shard: type) -> bool:
    if not isinstance(value, _CONTAINERS) or id(value) in above:
        return False
    if isinstance(value, dict):
        return True
    if len(value) > _MOST_ITEMS:
        return isinstance(value[0], shard)
    inside = (*above, id(value))
    return any(isinstance(item, torch.Tensor) or _is_opened(item, inside, shard) for item in value)


def map_entries(
    value: Any,
    path: KeyPath,
    change: Callable[[KeyPath, Any], Any],
    shard: type = DTensor,
    above: tuple[int, ...] = (),
) -> Any:
    """A copy of the containers, with what `change` returns in place of each entry.

    A list of the type `shard` is opened however long it is, since no one rank has its values.
    """
    if not _is_opened(value, above, shard):
        return change(path, value)
    above = (*above, id(value))
    copied, is_dict = copy.copy(value), isinstance(value, dict)
    for key, item in value.items() if is_dict else enumerate(value):
        inner = (*path, str(key) if is_dict else key)
        if isinstance(item, _CONTAINERS):
            copied[key] = map_entries(item, inner, change, shard, above)
        else:
            copied[key] = change(inner, item)
    return copied


def marker(key: str) -> str:
    """What stands for an entry in an outline. The core knows it too."""
    return "\0" + key


def flatten(state: dict[str, Any]) -> tuple[dict[str, tuple[KeyPath, Any]], dict[str, Any]]:
    """Returns the entries by key, and the outline."""
    entries: dict[str, tuple[KeyPath, Any]] = {}

    def take(path: KeyPath, value: Any) -> str:
        key = dotted(path)
        if key in entries:
            raise UsageError(f"two entries would both be stored as {key!r}; rename one")
        entries[key] = (path, value)
        return marker(key)

    return entries, map_entries(state, (), take)


def scattered_in(outline: dict[str, Any], paths: Collection[str]) -> Scattered:
    """Finds the dicts at these paths."""
    found: Scattered = {}
    for path, value, _ in walk(outline) if paths else ():
        if dotted(path) in paths:
            found[dotted(path)] = value
            if len(found) == len(paths):
                break
    return found


def join_scattered(parts: list[Scattered]) -> Scattered:
    """Puts together what the ranks have."""
    joined: Scattered = {}
    for part in parts:
        for path, items in part.items():
            if twice := items.keys() & joined.setdefault(path, {}).keys():
                raise UsageError(
                    f"several ranks hold '{path}.{min(twice)}', as its optimizer is sharded over "
                    "only some of the run's ranks; pass that optimizer to track_local"
                )
            joined[path].update(items)
    return {path: dict(sorted(items.items())) for path, items in joined.items()}
