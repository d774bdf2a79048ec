"""A save that goes on in the background, and how the end of the process waits for it."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from waypost import _core
from waypost._arguments import to_timeout
from waypost._errors import relay_warnings, relaying
from waypost._public import refuse_construction

_T = TypeVar("_T")
_guarded_pid = 0  # The process whose exit is arranged to wait for the saves.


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
    _guard_exit()
    return pending


def _finish() -> bool:
    failed = _core.finish_all_saves()
    relay_warnings()
    return failed


def _finish_child() -> None:
    if _finish():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _guard_exit() -> None:
    """Makes the process wait for its saves at exit, and fail if one failed unnoticed."""
    global _guarded_pid
    if _guarded_pid == os.getpid():
        return
    _guarded_pid = os.getpid()
    atexit.register(_finish)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        # The core sets the status in `exit`, which such a child may never call.
        from multiprocessing.util import Finalize

        Finalize(None, _finish_child, exitpriority=-1000)
