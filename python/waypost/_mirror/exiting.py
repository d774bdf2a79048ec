"""How the end of the process waits for the mirrors, and fails if one of them lacks a save.

Python ends in three stages: it runs `threading`'s hooks, waits for the threads that are not
daemons, and runs the `atexit` hooks. A child of `multiprocessing` may skip the last. So:
  1. In the first stage, our hook starts one more thread, which the second stage waits for.
  2. That thread waits for all the others, since they may still save.
  3. It has the mirrors finish their uploads, or on another rank than 0, its share of them.
  4. Nothing of ours is sure to run later, so from then on each save waits for its own upload.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable

from waypost import _core

_is_ending = False
_watchers: dict[Callable[[], None], Callable[[], bool]] = {}  # The arguments of `watch`.
_watched_pid = 0
_has_failed = False


def main_has_ended() -> bool:
    return not threading.main_thread().is_alive()


def is_ending() -> bool:
    """Whether step 4 has come."""
    return _is_ending


def _is_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def fail(reason: object) -> None:
    """Has the process end with status 1."""
    global _has_failed
    _has_failed = True
    print(f"waypost: {reason}", file=sys.stderr)
    _core.fail_at_exit()


def _join_other_threads() -> None:
    # The main thread counts as ended once `threading`'s hooks have run.
    while others := [
        each
        for each in threading.enumerate()
        if each.is_alive() and not each.daemon and each is not threading.current_thread()
    ]:
        others[0].join()


def _end() -> None:
    global _is_ending
    _is_ending = True
    for finish in list(_watchers):
        finish()
    if _has_failed and _is_child():
        # The core sets the status in `exit`, which such a child may never call.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def watch(finish: Callable[[], None], has_work: Callable[[], bool] = lambda: False) -> None:
    """Has `finish` called once at the end of this process, unless that `is_ending` already."""
    global _watched_pid, _has_failed, _is_ending
    _watchers[finish] = has_work
    if _watched_pid == os.getpid():
        return
    pid = _watched_pid = os.getpid()
    _is_ending = _has_failed = False

    def end_last() -> None:
        _join_other_threads()
        _end()
        finished.set()

    def start_last_thread() -> None:
        if pid != os.getpid():  # A forked child inherits the hooks.
            return
        try:
            threading.Thread(target=end_last, name="waypost exit", daemon=False).start()
        except RuntimeError:  # Some versions of Python start no thread this late.
            _end()
            finished.set()

    def check_finished() -> None:
        is_cut_short = pid == os.getpid() and not finished.is_set()
        if is_cut_short and any(each() for each in _watchers.values()):
            fail(
                "the wait for the mirror was interrupted; to finish it, open the run with the "
                "same arguments, and close it"
            )

    finished = threading.Event()
    if main_has_ended() and threading.current_thread() is threading.main_thread():
        _is_ending = True  # This is an `atexit` hook.
        return
    atexit.register(check_finished)
    try:
        threading._register_atexit(start_last_thread)  # type: ignore[attr-defined]
    except RuntimeError:  # The first stage is over.
        start_last_thread()
