"""What saving costs, and a schedule that goes by that."""

import contextlib
import numbers
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from waypost import _core
from waypost._arguments import to_list
from waypost._errors import UsageError
from waypost._runs.rules import Interval, to_interval


@dataclass(frozen=True)
class Overhead:
    """For `every=`: saves as often as costs this `share` of the time, such as 0.01.

    The first `due` is true, since only a save shows what one costs. None is true while a save is
    being written.
    """

    share: float

    def __post_init__(self) -> None:
        self._native()

    def _native(self) -> _core.Overhead:
        if not isinstance(self.share, numbers.Real):
            raise TypeError(f"the share of Overhead must be a number, not {self.share!r}")
        return _core.Overhead(float(self.share))


Schedule: TypeAlias = Interval | Overhead | Iterable[Interval | Overhead] | None


def to_schedule(every: Schedule) -> tuple[list[_core.Every], _core.Overhead | None]:
    given = to_list(every)
    overheads = [each._native() for each in given if isinstance(each, Overhead)]
    if len(overheads) > 1:
        raise UsageError("every has more than one Overhead; give one")
    intervals = [to_interval(each, "every") for each in given if not isinstance(each, Overhead)]
    return intervals, next(iter(overheads), None)


@dataclass(frozen=True)
class Stats:
    """What the saves of one `Run` have cost since it was opened. Each rank has its own.

    Attributes:
        saves: How many were made, without those that failed.
        blocked_s: The time in `save` and `wait`, and that steps waited for an overlapped copy.
        write_s: The time spent writing and retiring, in the background or not.
        bytes: How much was written.
        overhead: The share of the time that was spent blocked.
    """

    saves: int
    blocked_s: float
    write_s: float
    bytes: int
    overhead: float


@contextlib.contextmanager
def blocking(engine: _core.Engine) -> Iterator[None]:
    """Counts the time inside as time for which the loop could not train."""
    started_s = time.perf_counter()
    try:
        yield
    finally:
        engine.note_blocked(time.perf_counter() - started_s)
