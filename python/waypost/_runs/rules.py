"""Keep rules. A checkpoint stays while any rule wants it."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from waypost import _core
from waypost._arguments import check_choice, to_integer, to_list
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
    """Keeps the `n` best by `metric`: the lowest or the highest, as `mode` says.

    NaN or no value is never best, and ties go to the earlier.
    """

    n: int
    metric: str
    mode: Literal["min", "max"]

    def __post_init__(self) -> None:
        self._native()

    def _native(self) -> _core.Best:
        if not isinstance(self.metric, str):
            raise TypeError(f"the metric of Best must be a name, not {self.metric!r}")
        check_choice(self.mode, "the mode of Best", "min", "max")
        return _core.Best(to_integer(self.n, "the count of Best"), self.metric, self.mode == "max")


@dataclass(frozen=True)
class Every:
    """Keeps the first save in each `interval`: a number of steps, or a `timedelta`."""

    interval: Interval

    def __post_init__(self) -> None:
        self._native()

    def _native(self) -> _core.Every:
        return to_interval(self.interval, "the interval of Every")


Rule: TypeAlias = Last | Best | Every


def to_rules(keep: Rule | Iterable[Rule] | None) -> list[Any]:
    rules = to_list(keep)
    if keep is not None and not rules:
        raise UsageError("keep is empty; pass None to keep all, or [Last(1)] to keep the newest")
    for rule in rules:
        if not isinstance(rule, Rule):
            raise TypeError(f"keep takes rules such as [Last(2), Every(1000)], not {rule!r}")
    return [rule._native() for rule in rules]
