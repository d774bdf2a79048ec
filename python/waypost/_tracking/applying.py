"""Makes the changes that a resume or a pull has planned: all of them, or none."""

import sys
from collections.abc import Callable, Mapping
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


def apply_changes(restoring: Restoring, rng: Mapping[str, Any] | None) -> None:
    """Makes all the planned changes, or raises and makes none.

    The global generators end in the states of `rng`, and show no draw that a loader made. With
    None they are neither read nor set, which is quicker, and safe beside threads that draw.
    """
    if unmatched := sorted(restoring.selection.unmatched):
        raise UsageError(f"only= or skip= names {some(unmatched)}, which matches nothing")
    generators: Callable[[], dict[str, Any]] = dict if rng is None else global_states
    rng_before = generators()
    undos: list[Undo] = []
    confirm = restoring.confirm or (lambda: None)
    confirm()
    try:
        for hard_to_undo in (False, True):
            # The states are read between the two passes. That keeps the restored state of a
            # tracked generator that is a global one, and drops the draws that loaders make.
            settled = generators()
            for change in restoring.changes:
                if change.hard_to_undo == hard_to_undo and change.back_up is not None:
                    undos.append(change.back_up())
                    change.apply()
        lacking = set_global_states({**settled, **(rng or {})})
        confirm()
    except BaseException:
        _undo(undos)
        set_global_states(rng_before)
        raise
    for change in restoring.changes:
        if change.back_up is None:
            change.apply()
    if lacking:
        restoring.warnings.append(
            f"the resume is not exact: this process lacks the random generators {some(lacking)}"
        )


def _undo(undos: list[Undo]) -> None:
    for undo in reversed(undos):
        try:
            undo()
        except Exception as error:  # The others must still go back.
            print(f"waypost: an object refused its earlier state: {error!r}", file=sys.stderr)
