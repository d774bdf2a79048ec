"""A save that goes on in the background."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from waypost import _core
from waypost._arguments import to_timeout
from waypost._errors import relaying
from waypost._exit import guard_exit
from waypost._public import refuse_construction

_T = TypeVar("_T")


class Pending(Generic[_T]):
    """A save in progress. Dropping this does not cancel it."""

    _native: _core.PendingFile | _core.PendingCheckpoint
    _convert: Callable[[Any], _T]

    def __init__(self, *_: object) -> None:
        refuse_construction(self, "save_async and Run.save return one")

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._native.done()

    @relaying
    def wait(self, timeout: float | None = None) -> _T:
        """Returns once the save is durable. Raises its failure, or `TimeoutError`."""
        return self._convert(self._native.wait(to_timeout(timeout)))


def to_pending(
    native: _core.PendingFile | _core.PendingCheckpoint, convert: Callable[[Any], _T]
) -> Pending[_T]:
    pending: Pending[_T] = Pending.__new__(Pending)
    pending._native, pending._convert = native, convert
    guard_exit()
    return pending
