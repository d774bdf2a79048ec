"""Exceptions and warnings. I/O failures are plain `OSError`s."""

import functools
import inspect
import os
import pickle
import warnings
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from waypost import _core

_P = ParamSpec("_P")
_T = TypeVar("_T")
_PACKAGE = os.path.dirname(__file__) + os.sep


class Error(Exception):
    """The base of Waypost's errors."""


class DamagedError(Error, RuntimeError, pickle.UnpicklingError):
    """Stored bytes are not what was written, or are no checkpoint at all.

    Its other bases are what `torch.load` raises for such a file.
    """


class UnsafeError(Error, pickle.UnpicklingError):
    """Loading would run code that the caller has not allowed. Its other base is torch's error."""


class LimitError(Error):
    """A file or value is nested deeper, or is larger, than the stated limits."""


class MismatchError(Error):
    """A sound checkpoint does not fit the objects that should receive it."""


class BusyError(Error):
    """Another process holds what was asked for."""


class UsageError(Error, ValueError):
    """An argument is wrong, or the call is not valid now. It is a `ValueError` too."""


def also(ours: Any, theirs: type[BaseException], message: str) -> Exception:
    """An error of our kind that a handler for `theirs`, which torch would raise, catches too."""
    standard = _standard_base(theirs)
    return ours(message) if issubclass(ours, standard) else _both(ours, standard)(message)


def _standard_base(kind: type[BaseException]) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ in ("builtins", "_pickle"))


def in_place_of(cause: Exception, ours: Any, message: str) -> Exception:
    """Like `also`, for an error that was caught. Handlers find its class and its attributes."""
    theirs: Any = type(cause)
    try:
        error = _both(ours, theirs)(message)
    except TypeError:  # Not every class can be a base beside ours.
        error = also(ours, type(cause), message)
    vars(error).update(vars(cause))
    if isinstance(cause, ImportError) and isinstance(error, ImportError):
        error.name, error.msg = cause.name, cause.msg
    return error


def own_kind(error: Exception) -> type[Exception]:
    """The error's class, without the base that `also` or `in_place_of` has added."""
    return getattr(type(error), "_own_kind", type(error))


def as_runtime_error_too(error: OSError) -> OSError:
    """`torch.save` raises a `RuntimeError` when it cannot write to a path."""
    kind: Any = type(error)
    return _with_runtime_error(kind)(*OSError.__reduce__(error)[1])


@functools.cache
def _with_runtime_error(kind: Any) -> type[OSError]:
    members = {
        "__module__": kind.__module__,
        "__reduce__": lambda error: (kind, OSError.__reduce__(error)[1]),
    }
    return type(kind.__name__, (kind, RuntimeError), members)


@functools.cache
def _both(ours: Any, theirs: Any) -> type[Exception]:
    members = {
        "__module__": ours.__module__,
        "_own_kind": ours,
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__reduce__": lambda error: (also, (ours, _standard_base(theirs), str(error))),
    }
    return type(ours.__name__, (ours, theirs), members)


def warn(message: str) -> None:
    """Warns at the line that called this package."""
    level, depth, frame = 1, 1, inspect.currentframe()
    while frame is not None:
        depth += 1
        if frame.f_code.co_filename.startswith(_PACKAGE):
            level = depth
        frame = frame.f_back
    warnings.warn(message, stacklevel=level)


def relay_warnings() -> None:
    for message in _core.take_warnings():
        warn(message)


def relaying(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Makes a function end by issuing the warnings that the core's threads have queued."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        finally:
            relay_warnings()

    return wrapper


def some(names: Iterable[object], show: Callable[[object], str] = repr) -> str:
    """Lists the first few names for a message, as in "'a', 'b' and 3 more"."""
    listed = list(names)
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return ", ".join(map(show, listed[:8])) + more or "nothing"
