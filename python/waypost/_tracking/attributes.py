"""State that an object keeps in attributes, and that its `state_dict` leaves out.

A mark is a cheap stand-in for an attribute's value. A run takes an object's marks when it is
tracked, and compares them at each save. An optimizer's plain numbers are then restored, and for
any other object there is a warning.
"""

import time
import zlib
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

from waypost._errors import some
from waypost._tracking.base import (
    Capturing,
    Change,
    Restoring,
    Tracked,
    is_a,
    is_optimizer,
    is_tensor,
)
from waypost._tracking.inner import optimizers_within
from waypost._trees import SCALARS

_YEAR_S = 365 * 86400


def _mark(value: Any) -> object:
    if type(value) in (int, float):
        is_time_of_day = type(value) is float and time.time() - _YEAR_S < value <= time.time()
        return None if is_time_of_day else value
    if isinstance(value, list | dict | set | deque):
        return "length", len(value)
    if is_tensor(value):
        return "tensor", id(value), 0 if value.is_inference() else value._version
    if is_a(value, "numpy", "ndarray") or is_a(value, "numpy", "generic"):
        return "array", zlib.crc32(value.flat[:256].tobytes())
    return None


def _counters(obj: Any) -> dict[str, object]:
    """The numbers in the attributes of the optimizers within, under names such as "1.count"."""
    return {
        f"{position}.{name}": value
        for position, optimizer in enumerate(optimizers_within(obj))
        for name, value in vars(optimizer).items()
        if type(value) in (int, float)
    }


def marks_of(obj: Any) -> dict[str, object]:
    marks = {name: _mark(value) for name, value in getattr(obj, "__dict__", {}).items()}
    return {name: mark for name, mark in marks.items() if mark is not None} | _counters(obj)


def marks_after_resume(obj: Any, first: Mapping[str, object]) -> dict[str, object]:
    """What loading has set is no sign of hidden state. Optimizers keep their first marks."""
    if is_optimizer(obj):
        return dict(first)
    return marks_of(obj) | {name: first[name] for name in _counters(obj) if name in first}


def groups_when_tracked(optimizer: Tracked, capturing: Capturing) -> int | None:
    mark = capturing.first_marks.get(optimizer.path, {}).get("param_groups")
    return mark[1] if isinstance(mark, tuple) else None


def note_counters(tracked: Tracked, capturing: Capturing) -> None:
    """Notes those that have changed, as a wrapper's count of steps does."""
    first = capturing.first_marks.get(tracked.path, {})
    counters = _counters(tracked.obj).items()
    if changed := {name: value for name, value in counters if first.get(name, value) != value}:
        capturing.notes[tracked.path]["counters"] = changed


def plan_counters(tracked: Tracked, restoring: Restoring) -> None:
    if not restoring.selection.wants(f"{tracked.path}.state"):
        return
    noted, live = restoring.notes.get(tracked.path, {}).get("counters", {}), _counters(tracked.obj)
    for label in noted.keys() & live.keys():
        position, _, name = label.partition(".")
        attributes = vars(optimizers_within(tracked.obj)[int(position)])
        assign = partial(attributes.__setitem__, name, noted[label])
        restoring.changes.append(Change(tracked.path, assign, None))


def _changed(tracked: Tracked, capturing: Capturing) -> dict[str, object]:
    attributes = getattr(tracked.obj, "__dict__", {})
    first = capturing.first_marks.get(tracked.path, {})
    now = {name: _mark(attributes[name]) for name in first if name in attributes}
    return {name: mark for name, mark in now.items() if repr(mark) != repr(first[name])}


def warn_if_left_out(tracked: Tracked, state: Any, capturing: Capturing) -> None:
    """Warns if the object has changed, and its state dict shows nothing of that.

    An attribute beside a state dict that does change is most often a cache or a timer.
    """
    if state is not None and not isinstance(state, Mapping):
        return
    state = state or {}
    if any(type(value) not in SCALARS for value in state.values()):
        return
    changed = _changed(tracked, capturing)
    first = capturing.first_marks.get(tracked.path, {})
    fixed = [mark for name, mark in first.items() if name not in changed]
    shows_change = any(
        value not in fixed or (key not in first and value in changed.values())
        for key, value in state.items()
        if type(value) in (int, float)
    )
    if changed and not shows_change and not changed.keys() & state.keys():
        capturing.warn(
            tracked.path,
            "attributes",
            f"a resume would not be exact: {tracked.path!r} has changed its {some(changed)}, but "
            f"its state_dict leaves that out. Make {type(tracked.obj).__name__}'s state_dict "
            "return it, and its load_state_dict set it",
        )
