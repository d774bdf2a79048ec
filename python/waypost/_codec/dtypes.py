"""The core's dtype numbers, in torch and in NumPy."""

import functools
from typing import Any

from waypost import _core
from waypost._errors import Error

_CODES = {name: code for code, name in enumerate(_core.DTYPE_NAMES)}


@functools.cache
def torch_codes() -> dict[Any, int]:
    """The core's number for each dtype that the installed torch has."""
    import torch

    return {getattr(torch, name): code for name, code in _CODES.items() if hasattr(torch, name)}


@functools.cache
def torch_dtype(code: int) -> Any:
    import torch

    name = _core.DTYPE_NAMES[code]
    if not hasattr(torch, name):
        raise Error(f"the file holds {name} tensors, which torch {torch.__version__} lacks")
    return getattr(torch, name)


@functools.lru_cache(256)  # NumPy works out a dtype's name anew each time.
def numpy_code(dtype: Any) -> int | None:
    """The core's number for a NumPy dtype, or None if torch has no such dtype."""
    return _CODES.get(getattr(dtype, "name", ""))


@functools.cache
def numpy_dtype(code: int) -> Any:
    import numpy

    name = _core.DTYPE_NAMES[code]
    try:
        if name.startswith(("bfloat", "float8")):
            import ml_dtypes

            return numpy.dtype(getattr(ml_dtypes, name))
        return numpy.dtype(name)
    except ImportError as error:
        raise Error(f"NumPy needs the ml_dtypes package for {name}; install it") from error
    except (AttributeError, TypeError) as error:
        raise Error(f"NumPy has no {name}; load this file with torch") from error
