"""Takes arguments as leniently as the original helpers did, and under their keyword names."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from waypost._arguments import PathLike, to_integer, to_path

_T = TypeVar("_T")


def also_named(**originals: str) -> Callable[[Callable[..., _T]], Callable[..., _T]]:
    """With `n="n_remove"`, the function's argument `n` can be passed as `n_remove=` too."""

    def decorate(function: Callable[..., _T]) -> Callable[..., _T]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> _T:
            for name, original in originals.items():
                if original in kwargs and name not in kwargs:
                    kwargs[name] = kwargs.pop(original)
            return function(*args, **kwargs)

        return wrapper

    return decorate


def to_folder(value: PathLike, what: str) -> Path:
    """The empty string is the current folder, as it is to `os.path.join`."""
    return to_path("." if value == "" else value, what)


def to_whole(value: Any, what: str) -> int:
    """Takes whatever `int` does, such as 1e3, "7" or a tensor."""
    try:
        number = int(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise TypeError(f"{what} must be a whole number, not {value!r:.80}") from None
    return to_integer(number, what)


def to_limit(value: Any, what: str) -> int:
    """How many checkpoints to keep, where 0 keeps all. So does infinity, or a negative number."""
    return 0 if value == math.inf else max(0, to_whole(value, what))


def to_score(value: Any) -> float:
    """Takes whatever `float` does, such as "0.5" or a tensor."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"score must be one real number, not {value!r:.80}") from None
