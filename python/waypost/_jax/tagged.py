"""The stored form of typed keys, and of arrays with a dtype that torch lacks, such as int4.

Each is a plain dict of two items: its raw bits under "data", and under a tag the name of the key's
implementation or of the dtype.
"""

import contextlib
from typing import Any

from waypost._jax.arrays import imported, is_installed, is_key
from waypost._trees import is_built_in, replace, walk

_PREFIX = "waypost.jax."
_KEY_TAG, _DTYPE_TAG = f"{_PREFIX}key", f"{_PREFIX}dtype"


def to_tagged(array: Any) -> dict[str, Any]:
    import numpy

    if not is_key(array):
        return {_DTYPE_TAG: array.dtype.name, "data": numpy.asarray(array).view("uint8")}
    random = imported().random
    if not isinstance(name := random.key_impl(array), str):
        raise TypeError(
            "JAX cannot find this key's implementation by name, so only jax.random.key_data(key) "
            "can be stored"
        )
    return {_KEY_TAG: name, "data": numpy.array(random.key_data(array))}


def from_tagged(value: Any) -> Any:
    """Returns any other value as it is, and a tagged one too if nothing here can build it."""
    if type(value) is not dict or len(value) != 2 or not hasattr(value.get("data"), "flags"):
        return value
    data = value["data"]
    with contextlib.suppress(ImportError, AttributeError, TypeError, ValueError):
        if isinstance(name := value.get(_KEY_TAG), str) and is_installed():
            return imported().random.wrap_key_data(data.copy(), impl=name)
        if isinstance(name := value.get(_DTYPE_TAG), str):
            import ml_dtypes
            import numpy

            return data.view(numpy.dtype(getattr(ml_dtypes, name)))
    return value


def without_tags(tree: Any, pickled: bytes) -> Any:
    """`pickled` is what the tree was built from. Few have a tag, and the others need no walk."""
    if _PREFIX.encode() not in pickled:
        return tree
    nodes = [(path, value) for path, value, _ in walk(tree, enter=is_built_in)]
    built = {id(value): from_tagged(value) for _, value in nodes}  # What was one key stays one.
    return replace(tree, {path: built[id(old)] for path, old in nodes if built[id(old)] is not old})
