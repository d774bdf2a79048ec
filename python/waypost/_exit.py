"""What becomes of background saves when the process ends."""

import atexit
import os
import sys

from waypost import _core
from waypost._errors import relay_warnings

_guarded_pid = 0


def _finish() -> bool:
    failed = _core.finish_all_saves()
    relay_warnings()
    return failed


def _finish_child() -> None:
    if _finish():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def guard_exit() -> None:
    """The core sets the status at `exit`, which children of `multiprocessing` may never call."""
    global _guarded_pid
    if _guarded_pid == os.getpid():
        return
    _guarded_pid = os.getpid()
    atexit.register(_finish)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _finish_child, exitpriority=-1000)
