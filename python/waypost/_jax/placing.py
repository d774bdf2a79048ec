"""Makes JAX arrays of loaded ones, on the devices of the live arrays that they replace.

On the CPU, JAX takes over an aligned buffer without copying it. It never writes to such a buffer,
even when the array is donated, but it would see the writes of others. So it gets only buffers from
`new_buffer`, which nothing else holds.
"""

import contextlib
import functools
import importlib
import math
import sys
from collections.abc import Mapping
from typing import Any

from waypost._errors import MismatchError
from waypost._jax.arrays import imported, is_abstract, is_jax_array, is_jax_leaf, is_unbound
from waypost._trees import SCALARS, is_built_in, replaced, walk

# A loaded NumPy array that was a JAX one has one of these as its origin.
STRONG, WEAK = "jax", "weak jax"
_ALIGNMENT = 64


@functools.cache
def _block_class() -> Any:
    import numpy

    return type("Block", (numpy.ndarray,), {})


def new_buffer(shape: tuple[int, ...], dtype: Any) -> Any:
    import numpy

    block = _block_class()(math.prod(shape) * dtype.itemsize + _ALIGNMENT, "uint8")
    return numpy.ndarray(shape, dtype, block, -block.ctypes.data % _ALIGNMENT)


def _sharding_of(live: Any) -> Any:
    """Returns None if the array is free to move, or has no place yet."""
    if not is_jax_leaf(live) or (sharding := live.sharding) is None:
        return None
    if is_unbound(sharding):
        types = imported().sharding
        mesh = types.get_mesh()
        return None if mesh.empty else types.NamedSharding(mesh, sharding.spec)
    return sharding if is_abstract(live) or live.committed or sharding.num_devices > 1 else None


def _can_divide(sharding: Any, shape: tuple[int, ...]) -> bool:
    try:
        sharding.shard_shape(shape)
    except (ValueError, IndexError, AssertionError):
        return False
    return len(getattr(sharding, "spec", ())) <= len(shape)


def with_weak_type(array: Any) -> Any:
    """JAX has no public call that does this to more than a number."""
    convert = importlib.import_module("jax.extend.core.primitives").convert_element_type_p
    return convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def needs_x64(dtype: Any) -> bool:
    """Whether JAX would now narrow the dtype without a word."""
    return bool(imported().dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype)


def place(saved: Any, live: Any, origin: str | None) -> Any:
    """`saved` is a NumPy or JAX array. Without an origin, `live` says if a NumPy one is weak."""
    jax, sharding = imported(), _sharding_of(live)
    if needs_x64(saved.dtype):
        raise MismatchError(
            f"a JAX array was saved as {saved.dtype}, which JAX now cuts to 32 bits; first call "
            "jax.config.update('jax_enable_x64', True)"
        )
    if (
        sharding is not None
        and saved.shape != live.shape
        and not _can_divide(sharding, saved.shape)
    ):
        sharding = None
    is_weak = False
    if not is_jax_array(saved):
        is_weak = origin == WEAK if origin else getattr(live, "weak_type", False)
        if not isinstance(saved.base, _block_class()):
            saved, shared = new_buffer(saved.shape, saved.dtype), saved
            saved[...] = shared
    if sharding is not None and not sharding.is_fully_addressable:
        # `device_put` would wait for the other processes, to compare their values with these.
        return jax.make_array_from_callback(saved.shape, sharding, saved.__getitem__)
    is_free = sharding is None and is_jax_array(live)
    with jax.default_device(*live.sharding.device_set) if is_free else contextlib.nullcontext():
        return jax.device_put(with_weak_type(jax.device_put(saved)) if is_weak else saved, sharding)


def with_jax_arrays(saved: Any, live: Any, origins: Mapping[int, str]) -> Any:
    """Places each array of a tree that was a JAX one, or whose counterpart in `live` is."""
    numpy, jax = sys.modules.get("numpy"), sys.modules.get("jax")
    if numpy is None or (not origins and (jax is None or live is None)):
        return saved

    def may_hold_any(container: Any, other: Any) -> object:
        return is_built_in(container) and (origins or other is not None)

    placed = {}
    for path, value, other in walk(saved, live, may_hold_any):
        if isinstance(value, numpy.ndarray):
            origin = origins.get(id(value))
            if origin in (STRONG, WEAK) or (is_jax_leaf(other) and _suits_jax(value.dtype)):
                placed[path] = place(value, other, origin)
        elif is_jax_array(value):
            placed[path] = place(value, other, None)
        elif jax is not None and not is_built_in(value) and _is_same_tree(value, other):
            each_leaf = functools.partial(with_jax_arrays, origins=origins)
            placed[path] = jax.tree_util.tree_map(each_leaf, value, other)
    return replaced(saved, placed)


def _suits_jax(dtype: Any) -> bool:
    types = imported().numpy
    return (dtype.kind == "b" or types.issubdtype(dtype, types.number)) and not needs_x64(dtype)


def _is_same_tree(one: Any, other: Any) -> bool:
    """Whether both are of a class that JAX can open, with the same keys."""
    trees = imported().tree_util
    if type(one) is not type(other) or type(one) in SCALARS or not trees.is_tree_node(type(one)):
        return False
    return bool(trees.tree_structure(one) == trees.tree_structure(other))
