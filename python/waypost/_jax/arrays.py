"""Tells JAX's values from others, and says which arrays cannot be saved."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

ON_SEVERAL_HOSTS = (
    "spans several hosts, and this process holds only its own part. Gather it with "
    "jax.experimental.multihost_utils.process_allgather(tree, tiled=True), and save the result "
    "from one process"
)
_DELETED = (
    "was deleted, as happens when it is donated to a jitted function. Save the array that the "
    "function returned; for a Ref, assign that to .value first"
)


class UnreadableArray(Exception):
    """Its text completes a sentence that starts with "the JAX array"."""


def imported() -> Any:
    return sys.modules.get("jax") or importlib.import_module("jax")


def is_installed() -> bool:
    if "jax" in sys.modules:
        return sys.modules["jax"] is not None
    return importlib.util.find_spec("jax") is not None


@functools.lru_cache(256)
def _is_array_class(kind: type) -> bool:
    """`isinstance` runs Python code for `jax.Array`, and a save asks this of every value."""
    return issubclass(kind, getattr(sys.modules.get("jax"), "Array", ()))


def is_jax_array(obj: object) -> bool:
    kind: type = type(obj)
    return _is_array_class(kind)


def is_abstract(obj: Any) -> bool:
    """Whether this is a shape and a dtype without values, as `jax.eval_shape` makes."""
    return isinstance(obj, getattr(sys.modules.get("jax"), "ShapeDtypeStruct", ()))


def is_jax_leaf(obj: Any) -> bool:
    return is_jax_array(obj) or is_abstract(obj)


def is_key(array: Any) -> bool:
    dtypes = imported().dtypes
    return bool(dtypes.issubdtype(array.dtype, dtypes.prng_key))


def spans_hosts(leaf: Any) -> bool:
    sharding = leaf.sharding
    if is_abstract(leaf) and (sharding is None or is_unbound(sharding)):
        return False
    return not sharding.is_fully_addressable


def is_unbound(sharding: Any) -> bool:
    """Whether the sharding names the axes of a mesh, and no devices."""
    return isinstance(getattr(sharding, "mesh", None), imported().sharding.AbstractMesh)


def check_readable(array: Any) -> None:
    if array.is_deleted():
        raise UnreadableArray(_DELETED)
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise UnreadableArray(ON_SEVERAL_HOSTS)
