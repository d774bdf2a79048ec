"""Makes the changes that a resume or a pull has planned: all of them, or none.

An interruption is what a signal handler raises, as at Ctrl-C. It can come between any two lines.
Before the point of no return it undoes the changes, and after it the rest are made all the same.
"""

import sys
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from waypost._errors import UsageError, some
from waypost._tracking.base import Restoring, Undo
from waypost._tracking.containers import adapt
from waypost._tracking.generators import global_states, set_global_states


def copy_into(obj: Any, path: str, saved: Any, file: str, source: str = "the store") -> None:
    """Restores one object, wholly or not at all. The three strings are for messages."""
    restoring = Restoring(file, source=source)
    restoring.add(adapt(path, obj), saved)
    apply_changes(restoring, rng=None)


def apply_changes(
    restoring: Restoring,
    rng: Mapping[str, Any] | None,
    postpone: Callable[[BaseException], object] | None = None,
) -> None:
    """Makes all the planned changes, or raises and makes none.

    The global generators end in the states of `rng`, and show no draw that a loader made. With
    None they are neither read nor set, which is quicker, and safe beside threads that draw.
    An interruption that comes too late to undo the changes is raised once all are made, or is given
    to `postpone`. A rehearsal only makes the last checks.
    """
    if unmatched := sorted(restoring.selection.unmatched):
        raise UsageError(f"only= or skip= names {some(unmatched)}, which matches nothing")
    confirm = restoring.confirm or (lambda: None)
    if restoring.is_rehearsal:
        confirm()
        return
    generators: Callable[[], dict[str, Any]] = dict if rng is None else global_states
    final = deque(change.apply for change in restoring.changes if change.back_up is None)
    # These steps must be taken whatever happens: at first the undos, and later the final changes.
    owed: deque[Undo] = deque([partial(set_global_states, generators())])
    confirm()
    try:
        for hard_to_undo in (False, True):
            # The states are read between the two passes. That keeps the restored state of a
            # tracked generator that is a global one, and drops the draws that loaders make.
            settled = generators()
            for change in restoring.changes:
                if change.hard_to_undo == hard_to_undo and change.back_up is not None:
                    owed.appendleft(change.back_up())
                    change.apply()
        if lacking := set_global_states({**settled, **(rng or {})}):
            restoring.warnings.append(
                f"the resume is not exact: this process lacks the random generators {some(lacking)}"
            )
        confirm()
        owed = final  # This is the point of no return.
        _take_steps(owed)
    except BaseException as error:
        is_complete = _insist(owed)
        if owed is not final or not is_complete or postpone is None:
            raise
        postpone(error)
    finally:
        restoring.changes.clear()  # They hold what was read, and some refer back to `restoring`.


def _take_steps(steps: deque[Undo]) -> None:
    while steps:
        steps[0]()
        steps.popleft()


def _insist(steps: deque[Undo]) -> bool:
    """Takes the steps, again after each interruption. Returns false if one had to be left out."""
    is_complete, failed = True, None
    while steps:
        try:
            _take_steps(steps)
        except Exception as error:
            if steps and steps[0] is failed:  # A second failure is the step's own.
                print(f"waypost: an object refused its state: {error!r}", file=sys.stderr)
                is_complete = False
                steps.popleft()
            failed = steps[0] if steps else None
        except KeyboardInterrupt:
            continue
    return is_complete
