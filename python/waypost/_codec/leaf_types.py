"""Gives NumPy scalars and JAX arrays their types back.

A file holds them as Python's numbers and as tensors, which any loader takes, but a float32 that
came back as a float would round differently. So a save notes their places, as a pattern: a dtype's
name for such a scalar, an origin from `placing.py` for a JAX array, None for a value without any,
and for a container a list of `[count, pattern]`, one for each stretch of items that are alike.
"""

import itertools
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

from waypost import _core
from waypost._codec.dtypes import numpy_code, numpy_dtype
from waypost._jax.arrays import is_installed, is_jax_array
from waypost._jax.placing import STRONG, WEAK

_CONTAINERS = (dict, list, tuple, deque)
_MOST_LEVELS = 32


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _holds_any(tree: Any, leaf_types: Any) -> bool:
    """Every save asks this, so it looks at whole levels at once."""
    level = [tree]
    for _ in range(_MOST_LEVELS):
        kinds = set(map(type, level))
        if any(issubclass(kind, leaf_types) for kind in kinds):
            return True
        opened = {kind for kind in kinds if issubclass(kind, _CONTAINERS)}
        if not opened:
            break
        containers = {id(each): each for each in level if type(each) in opened}.values()
        level = list(itertools.chain.from_iterable(map(_items, containers)))
    return False


def find_leaf_types(tree: Any) -> Any:
    """Returns the tree's pattern."""
    numpy = sys.modules.get("numpy")
    jax_array = getattr(sys.modules.get("jax"), "Array", ())
    if numpy is None or not _holds_any(tree, (numpy.generic, jax_array)):
        return None
    names: dict[type, str | None] = {}

    def pattern_of(value: Any, above: tuple[int, ...]) -> Any:
        if isinstance(value, numpy.generic):
            if type(value) not in names:
                code = numpy_code(value.dtype)
                names[type(value)] = None if code is None else _core.DTYPE_NAMES[code]
            return names[type(value)]
        if is_jax_array(value):
            return WEAK if getattr(value, "weak_type", False) else STRONG
        if not isinstance(value, _CONTAINERS) or id(value) in above or len(above) == _MOST_LEVELS:
            return None
        above = (*above, id(value))
        patterns = (pattern_of(item, above) for item in _items(value))
        stretches = [[len(list(alike)), each] for each, alike in itertools.groupby(patterns)]
        return stretches if any(each for _, each in stretches) else None

    return pattern_of(tree, ())


def with_leaf_types(tree: Any, pattern: Any, origins: dict[int, str]) -> Any:
    """Returns the tree with the pattern's scalars. Its mutable containers are changed in place.

    An array only gets an entry in `origins`, since it is not yet known which devices it belongs on.
    """
    if pattern in (STRONG, WEAK):
        if hasattr(tree, "flags") and is_installed():
            origins[id(tree)] = pattern
        return tree
    if isinstance(pattern, str):
        if type(tree) not in (bool, int, float, complex):
            return tree
        return numpy_dtype(_core.DTYPE_NAMES.index(pattern)).type(tree)
    if not pattern or not isinstance(tree, _CONTAINERS):
        return tree
    if sum(count for count, _ in pattern) != len(tree):
        return tree
    patterns = (each for count, each in pattern for _ in range(count))
    items = list(map(with_leaf_types, _items(tree), patterns, itertools.repeat(origins)))
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", type(tree))(items)
    if isinstance(tree, dict):
        for key, item in zip(list(tree), items, strict=True):
            tree[key] = item
    else:
        tree.clear()
        tree.extend(items)
    return tree
