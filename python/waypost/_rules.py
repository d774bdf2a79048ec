"""Keep rules. A checkpoint stays while any rule wants it."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, TypeAlias

from waypost import _core
from waypost._arguments import to_integer
from waypost._errors import UsageError

Interval: TypeAlias = int | timedelta


def to_interval(interval: Interval, what: str) -> _core.Every:
    if isinstance(interval, timedelta):
        return _core.Every.seconds(interval.total_seconds())
    return _core.Every.steps(to_integer(interval, f"{what}, unless it is a timedelta,"))


@dataclass(frozen=True)
class Last:
    """Keeps the `n` newest checkpoints."""

    n: int

    def __post_init__(self) -> None:
        self._native()

    def _native(self) -> _core.Last:
        return _core.Last(to_integer(self.n, "the count of Last"))


@dataclass(frozen=True)
class Best:
    """Keeps the `n` best by a metric. NaN or no value is never best; ties go to the earlier."""

    n: int
    metric: str
    mode: Literal["min", "max"]

    def __post_init__(self) -> None:
        self._native()

    def _native(self) -> _core.Best:
        if not isinstance(self.metric, str):
            raise TypeError(f"the metric of Best must be a name, not {self.metric!r}")
        if self.mode not in ("min", "max"):
            raise UsageError(f"the mode of Best must be 'min' or 'max', not {self.mode!r}")
        return _core.Best(to_integer(self.n, "the count of Best"), self.metric, self.mode == "max")


@dataclass(frozen=True)
class Every:
    """Keeps the first save in each interval of steps or of time."""

    interval: Interval

    def __post_init__(self) -> None:
        self._native()

    def _native(self) -> _core.Every:
        return to_interval(self.interval, "the interval of Every")


Rule: TypeAlias = Last | Best | Every
