"""The one walk over nested Python state.

A tree is any value. Mappings, lists and tuples are its containers, and a key path is the keys and
indices that lead from the root to a value. A value's counterpart is what a second tree holds at
the same key path, or None.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

KeyPath: TypeAlias = tuple[Any, ...]

SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_CONTAINERS = (dict, list, tuple, Mapping)  # The abstract class is slow to test, so it is last.
_MOST_LEVELS = 16


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def is_built_in(container: Any, _: Any = None) -> bool:
    """Reading another kind of mapping may run its code, as OmegaConf's interpolations do."""
    return isinstance(container, dict | list | tuple)


def walk(
    tree: Any, other: Any = None, enter: Callable[[Any, Any], object] = lambda *_: True
) -> Iterator[tuple[KeyPath, Any, Any]]:
    """Yields the key path, value and counterpart in `other` of all but scalars, level by level.

    After yielding a container, the walk asks `enter(container, counterpart)` whether to go inside.
    """
    yield (), tree, other
    queue: deque[tuple[KeyPath, Any, Any]] = deque()
    if isinstance(tree, _CONTAINERS) and enter(tree, other):
        queue.append(((), tree, other))
    entered: dict[tuple[int, int], Any] = {}  # Holding the containers keeps their ids unique.
    while queue:
        path, tree, other = queue.popleft()
        if isinstance(tree, (list, tuple)):
            items: Any = enumerate(tree)
            others: Any = dict(enumerate(other)) if isinstance(other, (list, tuple)) else {}
        else:
            items, others = tree.items(), other if isinstance(other, Mapping) else {}
        if not isinstance(tree, tuple):  # A cycle always has a mutable container in it.
            if (id(tree), id(other)) in entered:
                continue
            entered[id(tree), id(other)] = tree, other
        is_last_level = len(path) + 1 == _MOST_LEVELS
        for key, value in items:
            if type(value) not in SCALARS:
                node = (*path, key), value, others.get(key)
                yield node
                if isinstance(value, _CONTAINERS) and not is_last_level and enter(value, node[2]):
                    queue.append(node)


def replace(
    tree: Any, values: Mapping[KeyPath, Any], writable: Callable[[Any], Any] = lambda each: each
) -> Any:
    """Returns the tree with `values` at their key paths. Dicts and lists are changed in place."""
    if not values or () in values:
        return values.get((), tree)
    by_key: defaultdict[Any, dict[KeyPath, Any]] = defaultdict(dict)
    for path, value in values.items():
        by_key[path[0]][path[1:]] = value
    items = list(tree) if isinstance(tree, tuple) else writable(tree)
    for key, inner in by_key.items():
        items[key] = replace(items[key], inner, writable)
    return getattr(type(tree), "_make", tuple)(items) if isinstance(tree, tuple) else items


def replaced(tree: Any, values: Mapping[KeyPath, Any]) -> Any:
    """Like `replace`, but copies the containers that it changes."""
    return replace(tree, values, copy.copy)
