"""Opens the classes that are registered with JAX, and Flax's nnx objects, one level at a time."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from waypost._trees import SCALARS

# The items by their keys, and a function that makes such a container with other items.
Opened: TypeAlias = tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]]


def _key_of(entry: Any) -> Any:
    names = [name for name in ("key", "name", "idx") if hasattr(entry, name)]
    key = getattr(entry, names[0]) if names else entry
    return key if type(key) in (str, int) else str(key)


def open_pytree(node: Any) -> Opened | None:
    jax = sys.modules.get("jax")
    if jax is None or not jax.tree_util.is_tree_node(type(node)):
        return None
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda each: each is not node)
    items = {_key_of(path[0]): item for path, item in pairs}
    if len(items) < len(pairs):
        items = dict(enumerate(item for _, item in pairs))
    keys = list(items)
    return items, lambda new: structure.unflatten([new[key] for key in keys])


def static_settings(node: Any) -> dict[str, str] | None:
    """The numbers and strings among the fields that Flax, Equinox or JAX marks as static."""
    if not dataclasses.is_dataclass(node) or sys.modules.get("jax") is None:
        return None
    return {
        each.name: repr(value)
        for each in dataclasses.fields(node)
        if each.metadata.get("static") or not each.metadata.get("pytree_node", True)
        if type(value := getattr(node, each.name, None)) in SCALARS
    }


def is_nnx_object(obj: Any) -> bool:
    """Whether this is a module, an optimizer or `Rngs`. Training changes those in place."""
    return isinstance(obj, getattr(sys.modules.get("flax.nnx"), "Pytree", ()))


def is_nnx_variable(obj: Any) -> bool:
    return isinstance(obj, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def open_nnx_object(obj: Any) -> Opened:
    """Unlike JAX, nnx lists a shared variable once, and keeps it shared."""
    nnx = sys.modules["flax.nnx"]
    items = dict(nnx.state(obj).raw_mapping)
    return items, lambda new: nnx.merge(nnx.graphdef(obj), nnx.State(new))


def nnx_state(obj: Any) -> Any:
    """What `update_nnx` needs to undo a change. It shares the arrays, and not the variables."""
    state = obj if is_nnx_variable(obj) else sys.modules["flax.nnx"].state(obj)
    return sys.modules["jax"].tree_util.tree_map(lambda leaf: leaf, state)


def update_nnx(obj: Any, state: Any) -> None:
    """Takes a variable for a variable, and otherwise an object's items."""
    sys.modules["flax.nnx"].update(obj, state)
