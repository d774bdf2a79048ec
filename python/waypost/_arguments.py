"""Checks of arguments, so that a wrong one fails early. `what` names it in the message."""

import operator
import os
import re
import signal
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from waypost._errors import UsageError
from waypost._urls import Url

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def to_path(value: PathLike, what: str) -> Path:
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{what} must be a path, not {type(value).__name__}")
    text = os.fsdecode(value)
    if "://" in text:
        raise UsageError(f"{what} must be a path on this machine, not the URL {Url(text)!r}")
    if scheme := re.match(r"[a-z][a-z0-9]+:/", text):
        raise UsageError(
            f"{what} starts with {scheme[0]!r}, as a URL does after pathlib has dropped a slash; "
            "where a URL is taken, as by mirror= and load, pass it as a string; pass a path of "
            "that name as an absolute one"
        )
    if not text or "\0" in text:
        raise UsageError(f"{what} must be a path, and {text!r} is none")
    return Path(text).expanduser()


def to_integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    number = operator.index(value)
    if abs(number) >= 2**63:
        raise UsageError(f"{what} must fit in 64 bits, and {number} does not")
    return number


def to_list(value: Any) -> list[Any]:
    """A single value is taken as a list of one, and None as an empty one."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def check_choice(value: object, what: str, *choices: str) -> None:
    if value not in choices:
        others = ", ".join(map(repr, choices[:-1]))
        raise UsageError(f"{what} must be {others} or {choices[-1]!r}, not {value!r}")


def to_names(value: Any, what: str) -> list[str]:
    """One name is taken as a list of one, and not as its letters."""
    names = to_list(value)
    if value is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a list of names, not {value!r}")
    return names


def to_timeout(value: float | None) -> float | None:
    if value is not None and not isinstance(value, int | float):
        raise TypeError(f"timeout must be a number of seconds or None, not {value!r}")
    if value is not None and not value >= 0:
        raise UsageError(f"timeout cannot be {value}; pass None to wait without a limit")
    return value


def to_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict such as {{'val_loss': 0.3}}, not {metrics!r}")
    return {name: _to_metric(name, value) for name, value in metrics.items()}


def _to_metric(name: object, value: Any) -> float:
    if not isinstance(name, str):
        raise TypeError(f"the name of a metric must be a string, not {name!r}")
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(
        f"metric {name!r} must be one real number, not {value!r:.80}; "
        "pass other values to save as state="
    )


def to_signal(value: int | str) -> int:
    if isinstance(value, str) and value in signal.Signals.__members__:
        return signal.Signals[value]
    number = to_integer(value, "a signal in stop_on, such as signal.SIGTERM,")
    if not 0 < number < signal.NSIG:
        raise UsageError(f"stop_on holds {number}, which is no signal")
    return number
