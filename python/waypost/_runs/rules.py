"""Keep rules. A checkpoint stays while any rule wants it.

A rule with `only` needs just those top-level entries, such as ["model"]. A checkpoint that only
such rules keep is rewritten without the rest.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from waypost import _core
from waypost._arguments import check_choice, to_integer, to_list, to_names
from waypost._errors import UsageError

Interval: TypeAlias = int | timedelta


def to_interval(interval: Interval, what: str, only: Sequence[str] = ()) -> _core.Every:
    if isinstance(interval, timedelta):
        return _core.Every.seconds(interval.total_seconds(), only)
    return _core.Every.steps(to_integer(interval, f"{what}, unless it is a timedelta,"), only)


@dataclass(frozen=True)
class _KeepRule:
    only: Sequence[str] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.only is not None:
            if not (names := tuple(to_names(self.only, "only"))):
                raise UsageError("only is empty; name what to keep, as in only=['model']")
            object.__setattr__(self, "only", names)
        self._native()

    def _native(self) -> object:
        raise NotImplementedError

    def __repr__(self) -> str:
        names: tuple[str, ...] = self.__match_args__
        own = [f"{name}={getattr(self, name)!r}" for name in names]
        only = [f"only={list(self.only)!r}"] if self.only else []
        return f"{type(self).__name__}({', '.join(own + only)})"


@dataclass(frozen=True, repr=False)
class Last(_KeepRule):
    """Keeps the `n` newest checkpoints. With `only`, it needs just those entries of them."""

    n: int

    def _native(self) -> _core.Last:
        return _core.Last(to_integer(self.n, "the count of Last"), self.only or ())


@dataclass(frozen=True, repr=False)
class Best(_KeepRule):
    """Keeps the `n` best by `metric`: the lowest or the highest, as `mode` says.

    NaN or no value is never best, and ties go to the earlier. With `only`, it needs just those
    entries of them.
    """

    n: int
    metric: str
    mode: Literal["min", "max"]

    def _native(self) -> _core.Best:
        if not isinstance(self.metric, str):
            raise TypeError(f"the metric of Best must be a name, not {self.metric!r}")
        check_choice(self.mode, "the mode of Best", "min", "max")
        count = to_integer(self.n, "the count of Best")
        return _core.Best(count, self.metric, self.mode == "max", self.only or ())


@dataclass(frozen=True, repr=False)
class Every(_KeepRule):
    """Keeps the first save in each `interval`: a number of steps, or a `timedelta`.

    With `only`, it needs just those entries of them.
    """

    interval: Interval

    def _native(self) -> _core.Every:
        return to_interval(self.interval, "the interval of Every", self.only or ())


Rule: TypeAlias = Last | Best | Every


def to_rules(keep: Rule | Iterable[Rule] | None) -> list[Any]:
    rules = to_list(keep)
    if keep is not None and not rules:
        raise UsageError("keep is empty; pass None to keep all, or [Last(1)] to keep the newest")
    for rule in rules:
        if not isinstance(rule, Rule):
            raise TypeError(f"keep takes rules such as [Last(2), Every(1000)], not {rule!r}")
    return [rule._native() for rule in rules]
