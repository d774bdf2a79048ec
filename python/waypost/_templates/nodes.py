"""Opens the containers of a template, one level at a time.

A node is a container of any class. A leaf is an array, or a value that a safe load builds. What has
a name of its own, as a function does, is static: it is never stored, and a template keeps its own.
"""

import argparse
import copy
import dataclasses
import enum
import functools
import sys
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from waypost import _core
from waypost._jax.arrays import is_jax_leaf
from waypost._jax.pytrees import is_nnx_object, is_nnx_variable, open_nnx_object, open_pytree
from waypost._templates.ref import Ref
from waypost._trees import SCALARS

PLAIN_DICTS = (dict, OrderedDict, Counter)
PLAIN_CONTAINERS = (*PLAIN_DICTS, list, tuple)  # A file holds these as they are.


class Node(NamedTuple):
    items: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]  # It makes another such container, with these items.
    takes_any_keys: bool = False
    is_sequence: bool = False


def is_own_template(obj: Any) -> bool:
    """Whether a run tracks the object by the leaves of its tree."""
    return type(obj) is Ref or is_nnx_object(obj) or is_nnx_variable(obj)


def array_kind(value: Any) -> str | None:
    """The framework of an array. Returns None for any other value."""
    if isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return "numpy"
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "torch"
    return "jax" if is_jax_leaf(value) else None


@functools.lru_cache(256)
def dtype_name(dtype: Any) -> str:
    """It is the same in all frameworks."""
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def is_static(value: Any) -> bool:
    is_function = callable(value) and hasattr(value, "__name__")
    return is_function or type(value) is functools.partial


def is_plain_value(value: Any) -> bool:
    kind = type(value)
    if kind in SCALARS or isinstance(value, getattr(sys.modules.get("numpy"), "generic", ())):
        return True
    module = kind.__module__.removesuffix("._local")  # Python 3.13 has its paths there.
    is_torch_dtype = (module, kind.__name__) == ("torch", "dtype")
    return is_torch_dtype or (kind is not object and _core.is_safe_name(module, kind.__qualname__))


def open_node(value: Any) -> Node | None:
    """Returns None for what is no container."""
    kind = type(value)
    if kind in SCALARS:
        return None
    if kind in (list, tuple, deque):
        make: Any = functools.partial(deque, maxlen=value.maxlen) if kind is deque else kind
        return Node(dict(enumerate(value)), lambda new: make(new.values()), True, True)
    if isinstance(value, dict):
        return Node(dict(value), functools.partial(_with_items, value), True)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        names = kind._fields
        items = dict(zip(names, value, strict=True))
        return Node(items, lambda new: kind._make(new[name] for name in names))
    if kind is Ref:
        return Node({"value": value.value}, lambda new: Ref(new["value"]))
    if isinstance(value, enum.Enum):
        return Node({"value": value.value}, lambda new: kind(new["value"]))
    if (
        opened := open_nnx_object(value) if is_nnx_object(value) else open_pytree(value)
    ) is not None:
        return Node(*opened)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in dataclasses.fields(value)]
        items = {name: getattr(value, name, None) for name in names}
        return Node(items, functools.partial(_with_fields, value))
    if kind in (argparse.Namespace, types.SimpleNamespace):
        return Node(dict(vars(value)), lambda new: kind(**new), True)
    return None


def _with_items(original: Any, items: dict[Any, Any]) -> Any:
    if type(original) is dict:
        return items
    made = copy.copy(original)
    made.clear()
    for key, item in items.items():
        made[key] = item
    return made


def _with_fields(original: Any, fields: dict[str, Any]) -> Any:
    made = copy.copy(original)  # `__post_init__` must not run again, on values that it has changed.
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    return made
