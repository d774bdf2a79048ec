"""The pickler's recipes for JAX arrays. Each has a plain form and an exact one; see `encode.py`."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from waypost import _slots
from waypost._codec.dtypes import numpy_code
from waypost._devices.staging import DeviceTensors
from waypost._jax.arrays import check_readable, imported, is_jax_array, is_key
from waypost._jax.shards import Shards, host_view
from waypost._jax.tagged import to_tagged
from waypost._slots import Role
from waypost._trees import is_built_in, replaced, walk


class Recipe:
    """Pickles as what it is given, in the form that `__reduce__` returns."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __reduce__(self) -> Any:
        return self.parts


def with_pickled_keys(tree: Any) -> Any:
    """`torch.load` opens a file with objects only if it may build anything. It can then build a
    typed key too, so in such a tree the keys get their exact form."""
    if sys.modules.get("jax") is None:
        return tree
    nodes = [(path, value) for path, value, _ in walk(tree, enter=is_built_in)]
    keys = {path: value for path, value in nodes if is_jax_array(value) and is_key(value)}
    if not keys or all(is_built_in(each) or hasattr(each, "dtype") for _, each in nodes):
        return tree
    return replaced(tree, {path: _as_object(key) for path, key in keys.items()})


def _as_object(key: Any) -> Recipe:
    """The pickler takes `__newobj__` only from an object of that class, so this names the call."""
    _, (kind,), state = _exact_key(key)
    return Recipe(_slots.recipe, (kind, (), True, None, None), state)


def _exact_key(key: Any) -> tuple[Any, ...]:
    return tuple(key.__reduce_ex__(4)[:3])


@functools.lru_cache(256)
def _row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reduce_jax_array(
    array: Any, add_row: Callable[[object, tuple[Any, ...]], Any], devices: DeviceTensors
) -> Any:
    """`add_row` takes the owner of some memory and a row of the table, and returns its recipe."""
    import numpy

    check_readable(array)
    to_jax, code = imported().numpy.asarray, numpy_code(array.dtype)
    if code is None:
        tagged = to_tagged(array)
        if is_key(array):
            return _slots.either, (tagged, *_exact_key(array))
        exact = Recipe(numpy.ndarray, (array.shape, array.dtype, tagged["data"].view()))
        return _slots.either, (tagged, to_jax, (exact,))
    shape, view = array.shape, host_view(array)
    if view is None:
        place: object = devices.add_source(Shards(array))
    else:
        view = numpy.asarray(view, order="C")
        place = view.ctypes.data
    row = place, code, shape, _row_major_strides(shape), int(Role.NUMPY), False
    return _slots.either, (Recipe(*add_row(view, row)), to_jax, (Recipe(*add_row(view, row)),))
